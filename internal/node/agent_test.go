package node

import (
	"context"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestLoopPollsAndSpacesOutWakeups(t *testing.T) {
	a := newServingAgent(t)
	<-a.agent.wakeups // Requesting the leader lock left one.
	a.service.synced = make(chan struct{}, 10)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- a.agent.loop(ctx) }()
	defer func() {
		cancel()
		must(t, <-done)
	}()
	// The loop's one timer shows that it is waiting, and so that the count is final.
	wantSyncs := func(when string, want int) {
		t.Helper()
		a.awaitTimers(1)
		if got := len(a.service.synced); got != want {
			t.Fatalf("%s: %d reconciles, want %d", when, got, want)
		}
	}

	wantSyncs("at the start", 1)
	a.clock.Step(minReconcileGap)
	wantSyncs("after the gap", 1)
	a.clock.Step(pollInterval - minReconcileGap)
	wantSyncs("after the poll interval", 2)

	a.agent.wake()
	a.agent.wake()
	a.clock.Step(minReconcileGap - instant)
	wantSyncs("with wakeups in the gap", 2)
	a.clock.Step(instant)
	eventually(t, func() bool { return len(a.service.synced) == 3 })
}

func TestAgentStandsBackUntilNVIDIAsHasBeenGoneForTheGracePeriod(t *testing.T) {
	a := newServingAgent(t)
	registry := corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/var/lib/kubelet/device-plugins"}}
	a.cluster.pods = []corev1.Pod{{Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "nvidia-device-plugin"}},
		Volumes:    []corev1.Volume{{VolumeSource: registry}},
	}}}
	a.reconcileAfter(0)
	a.cluster.pods = nil

	a.reconcileAfter(conflictGracePeriod)
	a.want("in the grace period", Standby, v1alpha1.ReasonNVIDIAAgentServing)
	if !a.service.state.NameConflict {
		t.Error("the service may keep its sockets in the grace period")
	}
	a.reconcileAfter(instant)
	a.want("after it", Serving, v1alpha1.ReasonServing)
	if a.service.state.NameConflict {
		t.Error("the service may open no socket after the grace period")
	}
}

func TestFailedPreflightIsRetriedLater(t *testing.T) {
	old := newServingAgent(t)
	successor := old.beside(v1alpha1.ModeDevicePlugin)
	successor.service.report.Problem = &Problem{Reason: v1alpha1.ReasonNotRegistered}
	// Three rounds let a process request the lock, acquire it and give it back.
	wantLeader := func(when string, after time.Duration, want *testAgent) {
		t.Helper()
		old.clock.Step(after)
		for range 3 {
			successor.reconcileAfter(0)
			old.reconcileAfter(0)
		}
		if !want.agent.leader.Held() {
			t.Fatalf("%s: the wrong process leads", when)
		}
	}

	wantLeader("after the failed preflight", 0, old)
	if state := successor.service.state; state == nil || !state.Preflight {
		t.Fatalf("the successor's service got the state %+v, want a preflight", state)
	}
	successor.service.report.Problem = nil
	wantLeader("before the retry", preflightRetryInterval, old)
	wantLeader("after the retry", instant, successor)
}

func TestUnavailableDriverKeepsItsStartTime(t *testing.T) {
	a := newServingAgent(t)
	a.cluster.gpuNode.Spec.ReleaseDriver = true
	a.reconcileAfter(0)
	a.reconcileAfter(withdrawalDelay)
	released := a.clock.Now().Truncate(time.Second)

	a.reconcileAfter(time.Hour)
	fault := a.cluster.published.Status.GPUs[0].Fault
	if fault == nil || fault.Reason != v1alpha1.FaultDriverUnavailable || !fault.Since.Time.Equal(released) {
		t.Errorf("the fault is %+v, want DriverUnavailable since %v", fault, released)
	}
}
