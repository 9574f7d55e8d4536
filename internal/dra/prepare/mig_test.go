package prepare

import (
	"context"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestInstancesComeAndGoAlone(t *testing.T) {
	n := newNode(t, twoH100s)
	offered := n.Snapshot().Inventory.Slices(nil, catalog.Features{Counters: true})
	small, middle, large := claimFor("small", mig1g), claimFor("middle", mig2g), claimFor("large", mig3g)
	n.prepare(small)
	n.prepare(middle)
	n.prepare(large)
	n.wantLayout("0:mig", "0:1g.10gb@6", "0:2g.20gb@4", "0:3g.40gb@0")
	before := n.layout()
	stale, err := n.hardware.Discover(t.Context())
	n.must(err)

	n.unprepare(middle)
	// The agent may have read the machine just before.
	n.conditions.Inventory.Machine = stale
	n.observeAndWait()
	if diff := cmp.Diff(offered, n.Snapshot().Inventory.Slices(nil, catalog.Features{Counters: true})); diff != "" {
		t.Errorf("the driver's own instances changed the slices (-before +after):\n%s", diff)
	}

	other := claimFor("other", "gpu-0-mig-1g20gb-15-4")
	n.prepare(other)
	n.wantLayout("0:mig", "0:1g.10gb@6", "0:1g.20gb@4", "0:3g.40gb@0")
	for _, key := range []string{"0:1g.10gb@6", "0:3g.40gb@0"} {
		if got := n.layout()[key]; got != before[key] {
			t.Errorf("%s was %s and is %s", key, before[key], got)
		}
	}
	n.unprepare(small, other, large)
	n.wantNothingLeft()
}

func TestMIGModeOfOthers(t *testing.T) {
	n := newNode(t, "model: H100-80GB\ncount: 2\ngpus: [{index: 0, mig: []}, {index: 1, model: A100-40GB, mig: []}]\n")
	slices := claimFor("slices", mig1g, "gpu-1-mig-1g5gb-19-0")
	n.prepare(slices)
	n.unprepare(slices)
	n.wantNothingLeft("0:mig", "1:mig")

	n.wantRefusal(claimFor("a100", "gpu-1"), "does not offer")
	n.prepare(claimFor("h100", "gpu-0"))
	n.wantLayout("1:mig")
}

func TestFixedInstancesAreNeverDestroyed(t *testing.T) {
	const withFixed = twoH100s + "gpus: [{index: 0, mig: [1g.10gb@6]}]\n"
	t.Run("one that a claim used", func(t *testing.T) {
		n := newNode(t, withFixed)
		before := n.layout()
		claim := claimFor("a", mig1g, mig3g)
		n.prepare(claim)
		n.start()
		n.unprepare(claim)
		if diff := cmp.Diff(before, n.layout()); diff != "" {
			t.Errorf("layout (-before +after):\n%s", diff)
		}
	})
	t.Run("one made since the agent last looked", func(t *testing.T) {
		n := newNode(t, twoH100s)
		n.writeMachine(withFixed + "bootID: boot-1\n")
		claim := claimFor("a", mig1g)
		n.prepare(claim)
		n.unprepare(claim)
		n.wantNothingLeft("0:mig", "0:1g.10gb@6")
	})
	t.Run("one made while the claim is being prepared", func(t *testing.T) {
		n := newNode(t, twoH100s)
		n.conditions.Hardware = &afterRead{n.hardware, func(string) { n.writeMachine(withFixed + "bootID: boot-1\n") }}
		n.observeAndWait()
		n.wantRefusal(claimFor("a", mig1g), "did not make")
		n.wantNothingLeft("0:mig", "0:1g.10gb@6")
	})
	t.Run("one made in the place of ours", func(t *testing.T) {
		n := newNode(t, twoH100s)
		claim := claimFor("a", mig1g)
		n.prepare(claim)
		n.changeMachine(withFixed)
		n.wantRefusal(claim, "did not make")
		n.unprepare(claim)
		n.wantNothingLeft("0:mig", "0:1g.10gb@6")
	})
	t.Run("one made in the place of ours, which could not be destroyed", func(t *testing.T) {
		n := newNode(t, twoH100s)
		claim := claimFor("a", mig1g)
		n.prepare(claim)
		n.changeMachine(twoH100s + "gpus: [{index: 0, busy: true}]\n")
		n.unprepare(claim)
		n.changeMachine(withFixed)
		n.wantNothingLeft("0:mig", "0:1g.10gb@6")
	})
	t.Run("one that has no compute instance", func(t *testing.T) {
		n := newNode(t, withFixed)
		n.conditions.Hardware = noComputeInstances{n.hardware}
		n.observeAndWait()
		n.wantRefusal(claimFor("a", mig1g), "did not make")
		n.wantNothingLeft("0:mig", "0:1g.10gb@6")
	})
	t.Run("one made where ours was before a reboot", func(t *testing.T) {
		n := newNode(t, twoH100s)
		claim := claimFor("a", mig1g)
		n.prepare(claim)
		n.stop()
		n.writeMachine(withFixed + "bootID: boot-2\n")
		n.start()
		n.unprepare(claim)
		n.wantNothingLeft("0:mig", "0:1g.10gb@6")
	})
}

// noComputeInstances lists no MIG device, as NVML does after `nvidia-smi mig -cgi`.
type noComputeInstances struct{ Hardware }

func (h noComputeInstances) ReadMIG(ctx context.Context, uuid string) (gpu.MIG, error) {
	mig, err := h.Hardware.ReadMIG(ctx, uuid)
	mig.Instances = nil
	return mig, err
}

// afterRead calls a function after each read of a GPU's MIG state.
type afterRead struct {
	Hardware

	then func(uuid string)
}

func (h *afterRead) ReadMIG(ctx context.Context, uuid string) (gpu.MIG, error) {
	defer h.then(uuid)
	return h.Hardware.ReadMIG(ctx, uuid)
}

// A read of any other GPU would wait for it if it were slow.
func TestOnlyTheClaimsGPUsAreRead(t *testing.T) {
	n := newNode(t, twoH100s)
	n.prepare(claimFor("other", gpu1MIG1g))
	read := sets.New[string]()
	n.conditions.Hardware = &afterRead{n.hardware, func(uuid string) { read.Insert(uuid) }}
	n.observe()
	claim := claimFor("a", mig1g, mig3g)
	n.prepare(claim)
	n.unprepare(claim)
	if want := n.Snapshot().Machine.GPUs[0].UUID; !read.Equal(sets.New(want)) {
		t.Errorf("read %v, want only %s", sets.List(read), want)
	}
}

func TestBusyGPUKeepsItsMode(t *testing.T) {
	n := newNode(t, twoH100s+"gpus: [{index: 1, busy: true}]\n")
	claim := claimFor("a", mig1g, "gpu-1-mig-1g10gb-19-0")
	n.wantRefusal(claim, "change the MIG mode")
	n.wantLayout()
	n.unprepare(claim)
	n.wantNothingLeft()
}

func TestInstanceInUseIsRemovedLaterAndNotReused(t *testing.T) {
	n := newNode(t, twoH100s)
	first, second := claimFor("first", mig1g), claimFor("second", mig1g)
	n.prepare(first)
	n.changeMachine(twoH100s + "gpus: [{index: 0, busy: true}]\n")
	n.unprepare(first)
	n.wantEvent("MIGCleanupDelayed")
	n.wantRefusal(second, "could not be destroyed")
	if len(n.Snapshot().Busy) == 0 || !n.offers("gpu-0") {
		t.Error("the instance must delay a handover, and must not look fixed")
	}
	n.unprepare(second)
	n.changeMachine(twoH100s)
	n.wantNothingLeft()
}

// The driver was killed between NVML's two calls, or someone else has removed the compute instance.
func TestInstanceWithoutItsComputeInstanceIsDestroyed(t *testing.T) {
	n := newNode(t, twoH100s)
	claim := claimFor("a", mig1g)
	n.prepare(claim)
	n.conditions.Hardware = noComputeInstances{n.hardware}
	n.observe()
	n.unprepare(claim)
	n.wantNothingLeft()
}

func TestPodsEndWithoutTheDriver(t *testing.T) {
	n := newNode(t, twoH100s)
	claim := claimFor("a", mig1g)
	n.prepare(claim)
	n.conditions.Hardware = nil
	n.observe()
	n.wantRefusal(claim, "not available")
	n.unprepare(claim)
	n.wantLayout("0:mig", "0:1g.10gb@6")
	n.start()
	n.wantNothingLeft()
}

func TestLostGPUDoesNotDelayAHandover(t *testing.T) {
	n := newNode(t, twoH100s)
	claim := claimFor("a", mig1g)
	n.prepare(claim)
	n.changeMachine(twoH100s + "gpus: [{index: 0, lost: true}]\n")
	n.unprepare(claim)
	if busy := n.Snapshot().Busy; len(busy) > 0 {
		t.Errorf("busy with %v", busy)
	}
	n.changeMachine(twoH100s)
	n.wantNothingLeft()
}
