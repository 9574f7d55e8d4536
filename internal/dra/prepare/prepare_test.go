package prepare

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	resourceapi "k8s.io/api/resource/v1"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestShareIsToldItsMemory(t *testing.T) {
	n := newNode(t, "model: big\ncount: 2\nmodels: [{name: big, product: Big, memoryMiB: 92160}]\n"+
		"gpus: [{index: 1, minor: 7}]\n")
	claim := claimFor("a", "gpu-7=30Gi")
	got := n.prepare(claim)
	want := []string{
		"NVIDIA_VISIBLE_DEVICES=void",
		"GPUPACK_MEMORY_BYTES=32212254720", "GPUPACK_MEMORY_FRACTION=0.322222",
		"GPUPACK_MEMORY_BYTES_7=32212254720", "GPUPACK_MEMORY_FRACTION_7=0.322222",
	}
	if diff := cmp.Diff(want, got.Env); diff != "" {
		t.Errorf("environment (-want +got):\n%s", diff)
	}
	if !slices.Contains(got.Devices, "/dev/nvidia7") || slices.Contains(got.Devices, "/dev/nvidia0") {
		t.Errorf("devices are %v, want only GPU 7", got.Devices)
	}
	if diff := cmp.Diff(got, n.prepare(claim)); diff != "" {
		t.Errorf("a repeat differs (-first +second):\n%s", diff)
	}
	n.unprepare(claim, claim)
	n.wantNothingLeft()
}

func TestLastGuard(t *testing.T) {
	const machine = "model: H100-80GB\ncount: 2\ngpus: [{index: 1, mig: [1c.3g.40gb@4, 1c.3g.40gb@4]}]\n"
	const fixed0, fixed1 = "gpu-1-mig-1c3g40gb-9-4-ci0", "gpu-1-mig-1c3g40gb-9-4-ci1"
	const media0, media1 = "gpu-0-mig-1g10gb-me-20-0", "gpu-0-mig-1g10gb-me-20-1"
	tests := map[string]struct {
		first, second string
		// want is part of the refusal, or empty if there is none.
		want string
	}{
		"a second exclusive user":            {"gpu-0", "gpu-0", "exclusive"},
		"a share of an exclusive GPU":        {"gpu-0", "gpu-0=1Mi", "exclusive"},
		"all of a shared GPU":                {"gpu-0=1Mi", "gpu-0", "exclusive"},
		"shares that fill the GPU":           {"gpu-0=81000Mi", "gpu-0=559Mi", ""},
		"shares 1Mi past capacity":           {"gpu-0=81000Mi", "gpu-0=560Mi", "560Mi is more than the 559Mi"},
		"two shares of one claim":            {fixed0, "gpu-0=40Gi gpu-0=40Gi", "a share of 40Gi"},
		"a share past 64 bits":               {fixed0, "gpu-0=1e30", "more than"},
		"a share beside all usable memory":   {"gpu-0=81079Mi", "gpu-0=1Mi", "exclusive"},
		"compute that fills the GPU":         {"gpu-0=1Gi,70%", "gpu-0=1Gi,30%", ""},
		"compute past capacity":              {"gpu-0=1Gi,70%", "gpu-0=1Gi,31%", "more than the 30%"},
		"a share of nothing":                 {"gpu-0=1Mi", "gpu-0=0", "capacity.requests.memory"},
		"a MIG slice of a shared GPU":        {"gpu-0=1Gi", mig1g, "overlaps gpu-0"},
		"a share of a sliced GPU":            {mig1g, "gpu-0=1Gi", "overlaps " + mig1g},
		"one slice twice":                    {mig1g, mig1g, "exclusive"},
		"overlapping slices":                 {mig1g, "gpu-0-mig-3g40gb-9-4", "overlaps " + mig1g},
		"a second media engine":              {media0, media1, "create MIG profile 20"},
		"one fixed device twice":             {fixed0, fixed0, "exclusive"},
		"two parts of one GPU instance":      {fixed0, fixed1, ""},
		"admin access to a held GPU":         {"gpu-0", "gpu-0!", ""},
		"admin access to a full GPU":         {"gpu-0=81559Mi", "gpu-0=0!", ""},
		"a user after admin access":          {"gpu-0!", "gpu-0", ""},
		"admin access to another's slice":    {mig1g, mig1g + "!", ""},
		"admin access to a GPU in MIG mode":  {mig1g, "gpu-0!", ""},
		"admin access makes no MIG instance": {mig1g, mig2g + "!", "does not exist"},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, machine)
			first, second := claimFor("first", test.first), claimFor("second", strings.Fields(test.second)...)
			n.prepare(first)
			n.start()
			layout, busy := n.layout(), n.Snapshot().Busy
			if test.want == "" {
				n.prepare(second)
			} else {
				n.wantRefusal(second, test.want)
				if diff := cmp.Diff(busy, n.Snapshot().Busy); diff != "" {
					t.Errorf("the refused claim holds something (-before +after):\n%s", diff)
				}
			}
			if diff := cmp.Diff(layout, n.layout()); diff != "" {
				t.Errorf("the second claim changed the hardware (-before +after):\n%s", diff)
			}
			n.unprepare(first, second)
			n.wantNothingLeft("1:mig", "1:1c.3g.40gb@4")
		})
	}
}

func TestChangeOfShareModeKeepsClaimsApart(t *testing.T) {
	n := newNode(t, twoH100s)
	gpus := n.Snapshot().Machine.GPUs
	wantClosed := func(want map[string]int) {
		t.Helper()
		if diff := cmp.Diff(want, new(n.Snapshot()).ClosedGPUs()); diff != "" {
			t.Errorf("closed GPUs (-want +got):\n%s", diff)
		}
	}
	whole := claimFor("whole", "gpu-0=81079Mi")
	n.prepare(whole)
	wantClosed(map[string]int{})

	n.conditions.Inventory.Mode = 4
	n.observe()
	wantClosed(map[string]int{gpus[0].UUID: 0})
	n.wantRefusal(claimFor("intruder", "gpu-0=0,1"), "exclusive")
	n.unprepare(whole)
	for _, claim := range []*resourceapi.ResourceClaim{claimFor("a", "gpu-1=0,1"), claimFor("b", "gpu-1=0,2")} {
		n.prepare(claim)
	}
	wantClosed(map[string]int{})

	n.conditions.Inventory.Mode = catalog.MemoryShares
	n.observe()
	wantClosed(map[string]int{gpus[1].UUID: 3})
	n.wantRefusal(claimFor("intruder", "gpu-1=81079Mi"), "exclusive")
}

func TestRefusalEndsWithItsCause(t *testing.T) {
	n := newNode(t, twoH100s)
	first, second := claimFor("first", mig1g), claimFor("second", "gpu-0")
	n.prepare(first)
	n.wantRefusal(second, "overlaps")
	n.unprepare(first)
	n.prepare(second)
	n.wantLayout()
}

func TestOnlyOfferedDevicesArePrepared(t *testing.T) {
	n := newNode(t, twoH100s)
	n.conditions.Inventory.Hidden, n.conditions.Inventory.OnDemand = 1<<1, false
	n.observe()
	for _, device := range []string{"gpu-1", "gpu-2", mig1g, "../gpu-0"} {
		n.wantRefusal(claimFor("a", device), "does not offer")
	}
	elsewhere := claimFor("a", "gpu-0")
	elsewhere.Status.Allocation.Devices.Results[0].Pool = "other"
	n.wantRefusal(elsewhere, "does not offer")

	mixed := claimFor("b", "nic-0", "gpu-0")
	mixed.Status.Allocation.Devices.Results[0].Driver = "net.example.com"
	if got := n.prepare(mixed); !slices.Contains(got.Devices, "/dev/nvidia0") {
		t.Errorf("beside another driver's device, got %v", got.Devices)
	}
}

func TestUnhealthyDeviceIsRefusedUnlessTolerated(t *testing.T) {
	n := newNode(t, twoH100s)
	gpus := n.Snapshot().Machine.GPUs
	n.conditions.Faults = health.Faults{
		gpus[0].UUID: {{
			Reason: v1alpha1.FaultXID, XID: 94, Message: "XID 94", Placement: gpu.Placement{Start: 6, Size: 1},
		}},
		gpus[1].UUID: {{Reason: v1alpha1.FaultXID, XID: 79, Message: "XID 79"}},
	}
	n.observe()
	n.wantRefusal(claimFor("slice", mig1g), "XID 94")
	n.prepare(claimFor("neighbour", mig2g))
	n.prepare(claimFor("admin", "gpu-1!"))

	claim := claimFor("whole", "gpu-1")
	n.wantRefusal(claim, "XID 79")
	claim.Status.Allocation.Devices.Results[0].Tolerations = []resourceapi.DeviceToleration{
		{Key: schema.TaintXID, Value: "79"},
	}
	n.prepare(claim)
}

func TestStandbyKeepsOldClaimsAndRefusesNew(t *testing.T) {
	n := newNode(t, twoH100s)
	old, late := claimFor("old", mig1g), claimFor("late", "gpu-1")
	n.prepare(old)
	n.conditions.Standby = true
	n.reboot()
	n.prepare(old)
	n.wantRefusal(late, "no longer serves")
	if diff := cmp.Diff([]string{"claim team/old"}, n.Snapshot().Busy); diff != "" {
		t.Errorf("busy (-want +got):\n%s", diff)
	}
	n.unprepare(old, late)
	n.wantNothingLeft()
}

func TestClaimAllocatedAgainGivesUpItsOldDevices(t *testing.T) {
	n := newNode(t, twoH100s)
	n.prepare(claimFor("a", mig1g))
	if got := n.prepare(claimFor("a", "gpu-1")); !slices.Contains(got.Devices, "/dev/nvidia1") {
		t.Errorf("got %v, want GPU 1", got.Devices)
	}
	n.wantLayout()
}

func TestSpecsFollowTheDriver(t *testing.T) {
	n := newNode(t, twoH100s+"driverVersion: 570.1.1\n")
	claim := claimFor("a", "gpu-0")
	n.prepare(claim)
	driverOfSpec := func() string {
		spec, err := n.cdi.dir.Read(specName(claim.UID))
		n.must(err)
		return spec.Annotations[annotationDriver]
	}
	n.changeMachine(twoH100s + "driverVersion: 580.2.2\n")
	if got := driverOfSpec(); got != "580.2.2" {
		t.Errorf("after an upgrade the spec is for driver %q", got)
	}
	n.must(os.WriteFile(n.cdi.dir.Path(specName(claim.UID)), []byte("{"), 0o600))
	n.start()
	if got := driverOfSpec(); got != "580.2.2" {
		t.Errorf("after damage the spec is for driver %q", got)
	}
}

type withoutDriverFiles struct{ Hardware }

func (withoutDriverFiles) CommonEdits(context.Context) (specs.ContainerEdits, error) {
	return specs.ContainerEdits{}, fs.ErrNotExist
}

func TestNothingIsOfferedWithoutTheDriversFiles(t *testing.T) {
	n := newNode(t, twoH100s+"driverVersion: 570.1.1\n")
	n.conditions.Hardware = withoutDriverFiles{n.hardware}
	n.changeMachine(twoH100s + "driverVersion: 580.2.2\n")
	if err := n.Snapshot().SpecsErr; !errors.Is(err, fs.ErrNotExist) || n.offers("gpu-0") {
		t.Errorf("got error %v, want the missing file and no offer", err)
	}
	n.conditions.Hardware = n.hardware
	n.observe()
	if err := n.Snapshot().SpecsErr; err != nil || !n.offers("gpu-0") {
		t.Errorf("got error %v, want an offer once the files are there", err)
	}
}

func TestNextInstanceWaitsForTheLast(t *testing.T) {
	n := newNode(t, twoH100s)
	if _, err := Open(t.Context(), n.opts, nil); err == nil || !strings.Contains(err.Error(), "earlier instance") {
		t.Fatalf("a second Open: got %v, want a refusal", err)
	}
	old := n.Ledger
	n.start()
	if _, err := old.Prepare(t.Context(), claimFor("a", "gpu-0")); err == nil {
		t.Error("a closed ledger prepared a claim")
	}
	n.wantNothingLeft()
}
