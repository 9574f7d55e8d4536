package health

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/gpu"
)

var (
	start       = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	left, right = gpu.Placement{Start: 0, Size: 4}, gpu.Placement{Start: 4, Size: 4}
)

func newObservation() *Observation {
	mig := gpu.MIG{
		Enabled: true, Instances: []gpu.MIGInstance{
			{GPUInstanceID: 1, Placement: left}, {GPUInstanceID: 2, Placement: right},
		},
	}
	return &Observation{
		Machine: &gpu.Machine{GPUs: []gpu.GPU{
			{Index: 0, UUID: "GPU-a", Product: "H100", PCI: gpu.PCI{Address: "0000:00:00.0"}, MIG: mig},
			{Index: 1, UUID: "GPU-b", Product: "H100", PCI: gpu.PCI{Address: "0000:01:00.0"}},
		}},
		BootID: "boot-1", Overrides: &config.Default().Health, ResetMark: func(string) uint64 { return 7 }, Now: start,
	}
}

// A step changes the world, which otherwise stays as the steps before left it.
type step struct {
	change func(*Observation)
	want   string
}

func xid(number int) func(*Observation) {
	return func(o *Observation) {
		o.Events = append(o.Events, gpu.Event{
			Kind: gpu.EventXID, UUID: "GPU-a", XID: number, GPUInstanceID: gpu.WholeGPU,
		})
	}
}

func vitals(v gpu.Vitals) func(*Observation) {
	return func(o *Observation) { o.Machine.GPUs[0].Vitals = v }
}

func lost(is bool) func(*Observation) {
	return func(o *Observation) { o.Machine.GPUs[0].Lost = is }
}

func operator(spec v1alpha1.GPUSpec) func(*Observation) {
	return func(o *Observation) { o.Specs = []v1alpha1.GPUSpec{spec} }
}

func reset(o *Observation) {
	o.Events = append(o.Events, gpu.Event{Kind: gpu.EventReset, UUID: "GPU-a"})
}
func reboot(o *Observation)  { o.BootID += "+" }
func nothing(*Observation)   {}
func dropGPU(o *Observation) { o.Machine.GPUs = o.Machine.GPUs[:1] }

func TestEvaluate(t *testing.T) {
	cleared := operator(v1alpha1.GPUSpec{UUID: "GPU-a", Clear: "1"})
	runSteps(t, map[string][]step{
		"application faults cost nothing": {
			{xid(13), ""}, {xid(31), ""}, {xid(43), ""}, {xid(45), ""}, {xid(68), ""}, {xid(109), ""},
		},
		"an unknown XID is a fault": {{xid(999), "a:XID"}},
		"an XID needs a reset": {
			{xid(79), "a:XID"}, {lost(true), "a:XID a:Lost"}, {lost(false), "a:XID"}, {reset, ""},
		},
		"or a reboot": {{xid(79), "a:XID"}, {reboot, ""}},
		"a reset before an XID is no cure": {
			{func(o *Observation) { reset(o); xid(79)(o) }, "a:XID"},
		},
		"the driver's word is evidence": {
			{xid(119), "a:XID"},
			{vitals(gpu.Vitals{Recovery: gpu.RecoveryNone}), "a:XID"},
			{vitals(gpu.Vitals{Recovery: gpu.RecoveryReset}), "a:XID a:RecoveryAction"},
			{vitals(gpu.Vitals{Recovery: gpu.RecoveryNone}), ""},
		},
		"so is a fallen count": {
			{xid(48), "a:XID"}, {vitals(gpu.Vitals{UncorrectableECC: 1}), "a:XID a:UncorrectableECC"}, {
				vitals(gpu.Vitals{}), "",
			},
		},
		"a failed reading is no cure": {
			{vitals(gpu.Vitals{UncorrectableECC: 1, RowRemapFailed: true}), "a:RowRemapFailed a:UncorrectableECC"},
			{vitals(gpu.Vitals{ECCUnread: true, RowRemapUnread: true}), "a:RowRemapFailed a:UncorrectableECC"},
			{reboot, "a:RowRemapFailed"}, {cleared, ""},
		},
		"a failed remap outlives a reboot": {
			{vitals(gpu.Vitals{RowRemapFailed: true}), "a:RowRemapFailed"},
			{reboot, "a:RowRemapFailed"}, {cleared, "a:RowRemapFailed"},
		},
		"a late fabric does not recur": slices.Repeat([]step{
			{vitals(gpu.Vitals{FabricPending: true}), "a:FabricNotReady"}, {vitals(gpu.Vitals{}), ""},
		}, 4),
		"the third time stays": {
			{xid(79), "a:XID"}, {reset, ""}, {lost(true), "a:Lost"}, {lost(false), ""},
			{xid(79), "a:Recurring a:XID"}, {reboot, "a:Recurring"}, {cleared, ""}, {xid(79), "a:XID"},
		},
		"unless the first was long ago": {
			{xid(79), "a:XID"}, {reset, ""}, {xid(79), "a:XID"}, {reset, ""},
			{func(o *Observation) { o.Now = o.Now.Add(25 * time.Hour); xid(79)(o) }, "a:XID"},
		},
		"a hung driver is no GPU's fault": slices.Repeat([]step{
			{func(o *Observation) { o.Machine.GPUs[0].Lost, o.Machine.GPUs[1].Lost = true, true }, "a:Lost b:Lost"},
			{func(o *Observation) { o.Machine.GPUs[0].Lost, o.Machine.GPUs[1].Lost = false, false }, ""},
		}, 4),
		"a token clears once": {{xid(79), "a:XID"}, {cleared, ""}, {xid(79), "a:XID"}, {nothing, "a:XID"}},
		"a cleared count is no fault until it grows": {
			{vitals(gpu.Vitals{UncorrectableECC: 2}), "a:UncorrectableECC"}, {cleared, ""},
			{vitals(gpu.Vitals{UncorrectableECC: 3}), "a:UncorrectableECC"},
		},
		"cordon": {
			{operator(v1alpha1.GPUSpec{UUID: "gpu-B", Cordoned: true}), "b:Cordoned"},
			{reboot, "b:Cordoned"}, {operator(v1alpha1.GPUSpec{}), ""},
		},
		"gone since the last boot": {
			{nothing, ""}, {func(o *Observation) { reboot(o); dropGPU(o) }, "b:Missing"},
			{operator(v1alpha1.GPUSpec{UUID: "GPU-b", Clear: "sold"}), ""},
		},
		"a replaced GPU is not missed": {
			{nothing, ""}, {func(o *Observation) { o.Machine.GPUs[1].UUID = "GPU-c" }, ""},
		},
		"lost before it could be asked": {
			{nothing, ""}, {func(o *Observation) { o.Machine.GPUs[1] = gpu.GPU{Index: 1, Lost: true} }, "b:Lost"},
		},
		"overrides": {
			{xid(79), "a:XID"},
			{func(o *Observation) {
				o.Overrides = &config.Health{Ignore: config.XIDSet{"all"}, Fault: config.XIDSet{"13"}}
			}, ""},
			{vitals(gpu.Vitals{UncorrectableECC: 1}), ""},
			{xid(13), "a:XID"},
		},
	})
}

func runSteps(t *testing.T, cases map[string][]step) {
	t.Helper()
	for name, steps := range cases {
		t.Run(name, func(t *testing.T) {
			dir, o := t.TempDir(), newObservation()
			for i, step := range steps {
				o.Events = nil
				step.change(o)
				// A new tracker for each step shows that all it needs is stored.
				evaluation, err := NewTracker(dir).Evaluate(o)
				if got := describe(evaluation.Faults); err != nil || got != step.want {
					t.Fatalf("step %d: got %q and %v, want %q", i, got, err, step.want)
				}
			}
		})
	}
}

func describe(faults Faults) string {
	var words []string
	for _, name := range []string{"a", "b", "c"} {
		for _, fault := range faults["GPU-"+name] {
			words = append(words, fmt.Sprintf("%s:%s", name, fault.Reason))
		}
	}
	return strings.Join(words, " ")
}

func TestXIDOfAnInstanceSparesItsNeighbour(t *testing.T) {
	o := newObservation()
	o.Events = []gpu.Event{{Kind: gpu.EventXID, UUID: "GPU-a", XID: 95, GPUInstanceID: 2}}
	evaluation, err := NewTracker(t.TempDir()).Evaluate(o)
	if err != nil {
		t.Fatal(err)
	}
	f := evaluation.Faults
	if f.OfSlices("GPU-a", left) != nil || f.OfSlices("GPU-a", right) == nil ||
		f.OfSlices("GPU-a", gpu.Placement{Start: 6, Size: 1}) == nil || f.OfGPU("GPU-a") == nil {
		t.Errorf("faults = %+v, want one that touches the right half only", f)
	}
}

func TestUnknownGPUsInTheSpec(t *testing.T) {
	dir, o := t.TempDir(), newObservation()
	clearB := operator(v1alpha1.GPUSpec{UUID: "GPU-b", Clear: "sold"})
	for i, step := range []step{
		{operator(v1alpha1.GPUSpec{UUID: "gpu-B", Cordoned: true}), ""},
		{dropGPU, ""}, {clearB, ""}, {nothing, ""},
		{operator(v1alpha1.GPUSpec{UUID: "GPU-typo", Clear: "1"}), "GPU-typo"},
		{clearB, "GPU-b"},
	} {
		step.change(o)
		if evaluation, err := NewTracker(dir).Evaluate(o); err != nil ||
			strings.Join(evaluation.Unknown, " ") != step.want {
			t.Fatalf("step %d: got %q and %v, want %q", i, evaluation.Unknown, err, step.want)
		}
	}
}

func TestFaultsHoldWhenTheFileDoesNot(t *testing.T) {
	dir, o := filepath.Join(t.TempDir(), "not-yet"), newObservation()
	tracker := NewTracker(dir)
	evaluate := func(tracker *Tracker, wantErr error) {
		t.Helper()
		if evaluation, err := tracker.Evaluate(o); !errors.Is(err, wantErr) || describe(evaluation.Faults) != "a:XID" {
			t.Fatalf("got %q and %v, want the XID and %v", describe(evaluation.Faults), err, wantErr)
		}
		o.Events = nil
	}
	xid(79)(o)
	evaluate(tracker, os.ErrNotExist)
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	evaluate(tracker, nil)
	if err := os.WriteFile(tracker.file.Path, []byte("{"), 0o600); err != nil {
		t.Fatal(err)
	}
	evaluate(tracker, record.ErrDamaged)
	evaluate(NewTracker(dir), nil)
}

func TestReleasedRecordOpensWhole(t *testing.T) {
	fixture, err := os.ReadFile("testdata/health-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	file := NewTracker(t.TempDir()).file
	if err := os.WriteFile(file.Path, fixture, 0o600); err != nil {
		t.Fatal(err)
	}
	stored, err := file.Load()
	if err := errors.Join(err, file.Save(stored)); err != nil {
		t.Fatal(err)
	}
	again, err := os.ReadFile(file.Path)
	if diff := cmp.Diff(string(fixture), string(again)); err != nil || diff != "" {
		t.Errorf("loaded and saved: %v (-fixture +got):\n%s", err, diff)
	}
}
