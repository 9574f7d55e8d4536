package node

import (
	"reflect"
	"testing"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
)

func admitted() bool { return false }

func TestAKubeletThatAdmitsNothingDoesNotHoldOrdersForEver(t *testing.T) {
	staged, now, wanted := stagedSettings{}, time.Now(), settings{next: v1alpha1.ModeDRA}
	for _, step := range []struct {
		after time.Duration
		held  bool
	}{{0, true}, {withdrawalDelay, true}, {withdrawalDelay + admissionTimeout, false}} {
		staged.update(wanted, step.after == 0, func() bool { return true }, now.Add(step.after))
		if held := staged.applied.next == ""; held != step.held {
			t.Errorf("after %v: %+v", step.after, staged)
		}
	}
}

func TestOnlyWithdrawalsFromAnOfferingNodeWait(t *testing.T) {
	gpus := func(specs ...v1alpha1.GPUSpec) settings { return settings{spec: v1alpha1.GPUNodeSpec{GPUs: specs}} }
	cordoned := gpus(v1alpha1.GPUSpec{UUID: "GPU-a", Cordoned: true})
	for name, tc := range map[string]struct {
		from, to    settings
		notOffering bool
		wantReason  string
	}{
		"a cordon":               {to: cordoned, wantReason: "Reconfiguring"},
		"a release":              {to: settings{spec: v1alpha1.GPUNodeSpec{ReleaseDriver: true}}, wantReason: "Reconfiguring"},
		"a config":               {to: settings{config: config.Default()}, wantReason: "Reconfiguring"},
		"the plugin's drain":     {to: settings{next: v1alpha1.ModeDRA}, wantReason: "Draining"},
		"the driver's drain":     {to: settings{next: v1alpha1.ModeDevicePlugin}},
		"an uncordon":            {from: cordoned},
		"a clear":                {from: cordoned, to: gpus(v1alpha1.GPUSpec{UUID: "gpu-A", Cordoned: true, Clear: "1"})},
		"a node that takes none": {to: cordoned, notOffering: true},
	} {
		t.Run(name, func(t *testing.T) {
			staged, now := stagedSettings{applied: tc.from}, time.Now()
			staged.update(tc.to, !tc.notOffering, admitted, now)
			if tc.wantReason != "" {
				// The notice itself ends the offer.
				staged.update(tc.to, false, admitted, now.Add(withdrawalDelay/2))
				if staged.pending == nil || staged.pending.Reason != tc.wantReason || !reflect.DeepEqual(staged.applied, tc.from) {
					t.Errorf("during the notice: %+v", staged)
				}
				staged.update(tc.to, false, admitted, now.Add(withdrawalDelay))
			}
			if staged.pending != nil || !reflect.DeepEqual(staged.applied, tc.to) {
				t.Errorf("in the end: %+v", staged)
			}
		})
	}
}
