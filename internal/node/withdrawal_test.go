package node

import (
	"reflect"
	"testing"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
)

func admitted() bool { return false }

func TestAKubeletThatAdmitsNothingDoesNotDelaySettingsForEver(t *testing.T) {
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
		"a cordon": {to: cordoned, wantReason: "Reconfiguring"},
		"a release": {
			to: settings{spec: v1alpha1.GPUNodeSpec{ReleaseDriver: true}}, wantReason: "Reconfiguring",
		},
		"a config":           {to: settings{config: config.Default()}, wantReason: "Reconfiguring"},
		"the plugin's drain": {to: settings{next: v1alpha1.ModeDRA}, wantReason: "Draining"},
		"the driver's drain": {to: settings{next: v1alpha1.ModeDevicePlugin}},
		"an uncordon":        {from: cordoned},
		"a clear": {
			from: cordoned, to: gpus(v1alpha1.GPUSpec{UUID: "gpu-A", Cordoned: true, Clear: "1"}),
		},
		"a node that takes none": {to: cordoned, notOffering: true},
	} {
		t.Run(name, func(t *testing.T) {
			staged, now := stagedSettings{applied: tc.from}, time.Now()
			staged.update(tc.to, !tc.notOffering, admitted, now)
			if tc.wantReason != "" {
				// The GPUNode is not ready during the delay, so the node is no longer offering.
				staged.update(tc.to, false, admitted, now.Add(withdrawalDelay/2))
				if staged.pending == nil || staged.pending.Reason != tc.wantReason ||
					!reflect.DeepEqual(staged.applied, tc.from) {
					t.Errorf("during the delay: %+v", staged)
				}
				staged.update(tc.to, false, admitted, now.Add(withdrawalDelay))
			}
			if staged.pending != nil || !reflect.DeepEqual(staged.applied, tc.to) {
				t.Errorf("in the end: %+v", staged)
			}
		})
	}
}

func TestAPIServerHearsOfACordonBeforeTheKubelet(t *testing.T) {
	a := newServingAgent(t)
	<-a.agent.wakeups // Requesting the leader lock left one.
	uuid := a.service.state.Machine.GPUs[0].UUID
	wantCordoned := func(when, reason string, want bool) {
		t.Helper()
		a.want(when, Serving, reason)
		inService, inAPI := a.service.state.Faults.OfGPU(uuid) != nil, a.cluster.published.Status.GPUs[0].Fault != nil
		if inService != want || inAPI != want {
			t.Fatalf("%s: cordoned in the service: %t, and in the GPUNode: %t, want %t", when, inService, inAPI, want)
		}
	}

	a.cluster.gpuNode.Spec.GPUs = []v1alpha1.GPUSpec{{UUID: uuid, Cordoned: true}}
	a.reconcileAfter(0)
	a.reconcileAfter(withdrawalDelay - instant)
	wantCordoned("in the delay", v1alpha1.ReasonReconfiguring, false)
	if len(a.agent.wakeups) != 0 {
		t.Error("the agent was woken in the delay")
	}

	a.cluster.unadmitted = true
	a.reconcileAfter(instant)
	wantCordoned("while a pod awaits admission", v1alpha1.ReasonReconfiguring, false)
	if len(a.agent.wakeups) != 1 {
		t.Error("the agent was not woken at the end of the delay")
	}

	a.cluster.unadmitted = false
	a.reconcileAfter(0)
	wantCordoned("afterwards", v1alpha1.ReasonServing, true)
}

func TestShutdownIsAnnouncedForTheWithdrawalDelay(t *testing.T) {
	a := newServingAgent(t)
	done := make(chan struct{})
	go func() {
		defer close(done)
		a.agent.announceShutdown(t.Context())
	}()
	a.awaitTimers(1)
	if !a.cluster.stopping {
		t.Error("the agent waits without having published that it is stopping")
	}
	a.clock.Step(withdrawalDelay - instant)
	if !a.clock.HasWaiters() {
		t.Error("the agent stopped before the delay was over")
	}
	a.clock.Step(instant)
	<-done
}
