package prepare

import (
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"

	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/dra/memorycap"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// vLLM wants its fraction of the total to be free once its context exists, and PyTorch allocates
// that much beside its context. So both work if the two fit in the share, even on a full GPU.
func TestFractionLeavesRoomForTheContext(t *testing.T) {
	const mebi, context = 1 << 20, 700 << 20
	random := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		parent := &gpu.GPU{MemoryBytes: (8<<10 + random.Int64N(180<<10)) * mebi, ReservedBytes: random.Int64N(800 * mebi)}
		share := min((2*context/mebi+random.Int64N(parent.MemoryBytes/mebi))*mebi, catalog.ShareableBytes(parent))
		grant := Grant{Kind: catalog.WholeGPU, ShareID: "id", MemoryBytes: share}
		totals := []int64{parent.MemoryBytes, parent.UsableBytes()}
		if grant.IsShare(parent) && random.IntN(2) == 0 {
			grant.Capped, totals = true, []int64{share}
		}
		var edits specs.ContainerEdits
		grant.addMemoryEdits(&edits, &memorycap.Caps{}, parent)
		text, _ := strings.CutPrefix(edits.Env[1], envMemoryFraction+"=")
		fraction, err := strconv.ParseFloat(text, 64)
		if err != nil || grant.Capped != (len(edits.Hooks) == 1) {
			t.Fatalf("%+v has the edits %+v", grant, edits)
		}
		for _, total := range totals {
			wanted := int64(fraction * float64(total))
			if wanted+context > share || wanted < share-contextAllowance-parent.ReservedBytes-2*mebi {
				t.Fatalf("%+v of %+v: the fraction %s of %d is %d bytes", grant, parent, text, total, wanted)
			}
		}
	}
}

func TestFractionFitsTheLimitOfMPS(t *testing.T) {
	grant := Grant{Kind: catalog.WholeGPU, MemoryBytes: 80 << 30, MPS: &MPSClient{MemoryMiB: 11 << 10}}
	var edits specs.ContainerEdits
	grant.addMemoryEdits(&edits, nil, &gpu.GPU{MemoryBytes: 80 << 30})
	if want := envMemoryFraction + "=0.125000"; edits.Env[1] != want {
		t.Errorf("got %q, want %s", edits.Env, want)
	}
}

func TestRebuildDoesNotWaitForAGPUToTakeTheCap(t *testing.T) {
	n := newNode(t, twoH100s)
	share := claimFor("share", "gpu-0=10Gi")
	n.prepare(share)
	n.stop()
	n.must(os.RemoveAll(n.path("state/claims")))
	prober := memorycap.Prober{Clock: n.clock, Install: func(string) error { return nil }}
	n.conditions.Caps = prober.Refresh(t.Context(), memorycap.Node{Machine: &gpu.Machine{}, HasCall: true})
	n.start()

	n.prepare(claimFor("other", "gpu-1"))
	if rebuilt := n.lookUp(share.UID); rebuilt == nil || !rebuilt.Grants[0].Capped {
		t.Errorf("the share is rebuilt as %+v, want it capped", rebuilt)
	}
}
