package prepare

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/google/renameio/v2"
	oci "github.com/opencontainers/runtime-spec/specs-go"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	clocktesting "k8s.io/utils/clock/testing"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

const (
	nodeName = "node"
	twoH100s = "model: H100-80GB\ncount: 2\n"

	mig1g = "gpu-0-mig-1g10gb-19-6"
	mig2g = "gpu-0-mig-2g20gb-14-4"
	mig3g = "gpu-0-mig-3g40gb-9-0"
)

// testNode is a simulated machine with a ledger, and stands in for the kubelet.
type testNode struct {
	*Ledger

	t          *testing.T
	dir        string
	hardware   *nvml.Client
	conditions Conditions
	events     *record.FakeRecorder
	clock      *clocktesting.FakeClock
	// api has the claims by name. Reading it fails with apiErr.
	api    map[string]*resourceapi.ResourceClaim
	apiErr error
	// running has the names of the claims whose pods have processes.
	running map[string]bool
	// withMPS turns MPS on at the next start.
	withMPS bool
}

func newNode(t *testing.T, machine string) *testNode {
	t.Helper()
	n := nodeIn(t, t.TempDir())
	n.writeMachine(machine + "bootID: boot-1\n")
	n.start()
	return n
}

func nodeIn(t *testing.T, dir string) *testNode {
	t.Helper()
	n := &testNode{
		t: t, dir: dir,
		conditions: Conditions{Inventory: catalog.Inventory{OnDemand: true}, MPSHost: mps.Host{Root: filepath.Join(dir, "run")}},
		events:     record.NewFakeRecorder(1000),
		clock:      clocktesting.NewFakeClock(time.Now()),
		api:        map[string]*resourceapi.ResourceClaim{},
		running:    map[string]bool{},
	}
	t.Cleanup(n.stop)
	return n
}

func (n *testNode) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *testNode) path(name ...string) string {
	return filepath.Join(append([]string{n.dir}, name...)...)
}

func (n *testNode) writeMachine(machine string) {
	n.must(renameio.WriteFile(n.path("machine.yaml"), []byte(machine), 0o600))
}

// changeMachine edits the hardware under a running driver.
func (n *testNode) changeMachine(machine string) {
	n.writeMachine(machine + "bootID: boot-1\n")
	n.observe()
}

// start does what a new process of the driver does.
func (n *testNode) start(inUse ...Ref) {
	n.t.Helper()
	n.stop()
	backend, err := sim.New(sim.Options{File: n.path("machine.yaml"), StateDir: n.dir, NodeName: nodeName})
	n.must(err)
	n.hardware = nvml.New(backend)
	bootID, err := n.hardware.BootID()
	n.must(err)
	n.Ledger, err = Open(n.t.Context(), Options{
		Dir: n.path("state"), CDIRoot: n.path("cdi"), Pool: nodeName, BootID: bootID,
		SharedDir: n.dir, MPS: n.withMPS,
		InUse:    func(claim types.NamespacedName, _ []types.UID) bool { return n.running[claim.Name] },
		GetClaim: n.getClaim, Events: n.events,
		Node: &corev1.ObjectReference{Kind: "Node", Name: nodeName}, Clock: n.clock,
	}, inUse)
	n.must(err)
	n.conditions.Hardware = n.hardware
	n.observe()
}

func (n *testNode) stop() {
	if n.Ledger != nil {
		n.must(n.Close())
		n.must(n.hardware.Close())
		n.Ledger = nil
	}
}

// reboot loses the MIG instances and the CDI specs, as a real one does.
func (n *testNode) reboot() {
	n.t.Helper()
	n.stop()
	machine, err := os.ReadFile(n.path("machine.yaml"))
	n.must(err)
	n.writeMachine(strings.Replace(string(machine), "bootID: boot-", "bootID: boot-1", 1))
	n.must(os.RemoveAll(n.path("cdi")))
	n.start()
}

func (n *testNode) observe() {
	n.t.Helper()
	machine, err := n.hardware.Discover(n.t.Context())
	n.must(err)
	n.conditions.Inventory.Machine = machine
	n.observeAndWait()
}

// observeAndWait waits for the work that Observe starts in the background.
func (n *testNode) observeAndWait() {
	n.Observe(n.t.Context(), n.conditions)
	n.calls.running.Wait()
}

func (n *testNode) getClaim(_ context.Context, _, name string) (*resourceapi.ResourceClaim, error) {
	if claim, ok := n.api[name]; ok || n.apiErr != nil {
		return claim, n.apiErr
	}
	return nil, apierrors.NewNotFound(resourceapi.Resource("resourceclaims"), name)
}

// claimFor returns a claim that is allocated the given devices. "gpu-0=30Gi" is
// a share, with ",50%" of compute or ",2" equal shares, and "gpu-0!" has admin access.
func claimFor(name string, devices ...string) *resourceapi.ResourceClaim {
	claim := &resourceapi.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name, UID: types.UID("uid-" + name)},
	}
	claim.Status.Allocation = &resourceapi.AllocationResult{}
	for i, device := range devices {
		r := resourceapi.DeviceRequestAllocationResult{
			Request: fmt.Sprint("request", i), Driver: schema.DriverName, Pool: nodeName,
		}
		device, admin := strings.CutSuffix(device, "!")
		device, amount, shared := strings.Cut(device, "=")
		r.Device, r.AdminAccess = device, &admin
		if shared {
			r.ShareID = new(types.UID(fmt.Sprint(name, i)))
			amount, other, hasOther := strings.Cut(amount, ",")
			r.ConsumedCapacity = map[resourceapi.QualifiedName]resource.Quantity{
				schema.CapacityMemory: resource.MustParse(amount),
			}
			if percent, isCompute := strings.CutSuffix(other, "%"); isCompute {
				r.ConsumedCapacity[schema.CapacityCompute] = resource.MustParse(percent)
			} else if hasOther {
				r.ConsumedCapacity[schema.CapacityShares] = resource.MustParse(other)
			}
		}
		claim.Status.Allocation.Devices.Results = append(claim.Status.Allocation.Devices.Results, r)
	}
	return claim
}

// container is what a runtime makes of a prepared claim.
type container struct {
	Devices, Env []string
}

func (n *testNode) prepare(claim *resourceapi.ResourceClaim) container {
	n.t.Helper()
	n.api[claim.Name] = claim
	devices, err := n.Prepare(n.t.Context(), claim)
	n.must(err)
	var names []string
	for _, device := range devices {
		names = append(names, device.CDIDeviceIDs...)
	}
	cache, err := cdi.NewCache(cdi.WithSpecDirs(n.path("cdi")), cdi.WithAutoRefresh(false))
	n.must(err)
	spec := &oci.Spec{}
	_, err = cache.InjectDevices(spec, names...)
	n.must(err)
	got := container{Env: spec.Process.Env}
	for _, device := range spec.Linux.Devices {
		got.Devices = append(got.Devices, device.Path)
	}
	return got
}

func (n *testNode) wantRefusal(claim *resourceapi.ResourceClaim, want string) {
	n.t.Helper()
	if _, err := n.Prepare(n.t.Context(), claim); err == nil || !strings.Contains(err.Error(), want) {
		n.t.Fatalf("preparing %s: got error %v, want %q", claim.Name, err, want)
	}
	n.wantEvent("PrepareFailed")
}

func (n *testNode) wantEvent(reason string) {
	n.t.Helper()
	for len(n.events.Events) > 0 {
		if strings.Fields(<-n.events.Events)[1] == reason {
			return
		}
	}
	n.t.Fatalf("no %s Event", reason)
}

func (n *testNode) unprepare(claims ...*resourceapi.ResourceClaim) {
	n.t.Helper()
	for _, claim := range claims {
		n.must(n.Unprepare(n.t.Context(), refOf(claim)))
	}
}

// layout reads the hardware: "0:mig" for a GPU in MIG mode, and "0:3g.40gb@4"
// for an instance, with its UUID.
func (n *testNode) layout() map[string]string {
	n.t.Helper()
	machine, err := n.hardware.Discover(n.t.Context())
	n.must(err)
	layout := map[string]string{}
	for _, g := range machine.GPUs {
		if g.MIG.Enabled {
			layout[fmt.Sprint(g.Index, ":mig")] = ""
		}
		for _, instance := range g.MIG.Instances {
			layout[fmt.Sprintf("%d:%s@%d", g.Index, instance.Profile, instance.Placement.Start)] = instance.UUID
		}
	}
	return layout
}

func (n *testNode) wantLayout(want ...string) {
	n.t.Helper()
	var got []string
	for key := range n.layout() {
		got = append(got, key)
	}
	if diff := cmp.Diff(want, got, cmpopts.SortSlices(strings.Compare), cmpopts.EquateEmpty()); diff != "" {
		n.t.Fatalf("MIG layout (-want +got):\n%s", diff)
	}
}

// files lists the checkpoints, markers and specs.
func (n *testNode) files() (files []string) {
	n.t.Helper()
	for _, dir := range []string{"state/claims", "state/mig", "cdi"} {
		n.must(fs.WalkDir(os.DirFS(n.dir), dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() && !strings.HasSuffix(path, ".damaged") {
				files = append(files, path)
			}
			return err
		}))
	}
	return files
}

// wantNothingLeft checks that the node is as new, with the given MIG layout.
func (n *testNode) wantNothingLeft(layout ...string) {
	n.t.Helper()
	n.wantLayout(layout...)
	if files, snapshot := n.files(), n.Snapshot(); len(files)+len(snapshot.Claims)+len(snapshot.Busy) > 0 {
		n.t.Fatalf("left over: files %v, %d claims, busy with %v", files, len(snapshot.Claims), snapshot.Busy)
	}
}

func (n *testNode) offers(name string) bool {
	return slices.ContainsFunc(n.Snapshot().Inventory.Devices(), func(d catalog.Device) bool { return d.Name == name })
}
