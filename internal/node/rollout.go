package node

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

// A rolling update with a surge goes like this:
//
//  1. The new process asks for the seat.
//  2. The old one leaves it, and is now the spare: it writes nothing, but goes on
//     answering the kubelet from its last snapshot.
//  3. The new one's first pass is a trial. If it finds no problem, it registers and
//     becomes ready, and the DaemonSet's controller deletes the old one.
//  4. If it finds one, or dies, the spare takes the seat back.

// preflightRetryInterval is how long a process that failed its trial leaves the other in peace.
const preflightRetryInterval = 30 * time.Second

// updateLeadership reports whether this process has the seat for the next pass.
func (a *agent) updateLeadership(ctx context.Context) (bool, error) {
	_, canSurge := a.service.(Suspender)
	switch {
	case a.leader.Held() && a.leader.Requested():
		return false, a.yieldLeadership(ctx)
	case a.leader.Held():
		return true, nil
	case a.leader.IsBackup():
		if a.leader.Requested() {
			return false, nil
		}
	case canSurge && a.clock.Now().After(a.nextPreflight):
		if err := a.leader.Request(); err != nil {
			return false, err
		}
		a.wake()
	case a.leader.HasBackup():
		return false, nil
	}
	taken, err := a.leader.TryAcquire()
	if taken {
		a.preflight = a.leader.HasBackup()
		a.holders.SetReadOnly(false)
		a.delivery.hook = hookInstaller{} // The other process has installed its own.
		a.events.warn(ctx, "InstructionsLost", a.instructions.load())
	}
	return taken, err
}

// reconcileAsFollower is the pass of a process that does not have the seat.
func (a *agent) reconcileAsFollower(ctx context.Context) {
	// The guard of a spare must go on seeing pods come and go.
	a.holders.Refresh(ctx)
	// A spare stays ready, or it would be deleted before its successor is.
	a.monitor.Set(a.monitor.Ready(), nil)
	if a.leader.IsBackup() {
		a.wake()
	}
}

// yieldLeadership leaves the seat to the process that asked for it.
func (a *agent) yieldLeadership(ctx context.Context) error {
	klog.FromContext(ctx).Info("Making way for another process of this agent")
	service, canSurge := a.service.(Suspender)
	if !canSurge || a.monitor.Ready().Status != metav1.ConditionTrue {
		return a.stepDown(ctx)
	}
	service.Suspend()
	a.stopWriting(ctx)
	return a.leader.ReleaseAsBackup()
}

// failPreflight gives the seat back. The pod is not ready, which stops the rollout.
func (a *agent) failPreflight(ctx context.Context, problem *Problem) error {
	problem = &Problem{Reason: problem.Reason, Message: "leaving the node to the agent's previous pod: " + problem.Message}
	a.events.warn(ctx, "RolloutBlocked", fmt.Errorf("%s: %s", problem.Reason, problem.Message))
	a.monitor.Set(readiness(problem, ""), nil)
	return a.stepDown(ctx)
}

func (a *agent) stepDown(ctx context.Context) error {
	a.service.Stop()
	a.events.warn(ctx, "DriverNotReleased", a.inventory.closeNVML())
	a.inventory.reset()
	a.stopWriting(ctx)
	a.nextPreflight, a.offering = a.clock.Now().Add(preflightRetryInterval), false
	return a.leader.Release()
}

func (a *agent) stopWriting(ctx context.Context) {
	a.events.warn(ctx, "HealthRecordFailed", a.inventory.flushHealth())
	a.holders.SetReadOnly(true)
	if a.cluster != nil {
		// A write that is under way cannot undo a later one: it has a resource version.
		a.cluster.Publish(nil)
	}
}

// runOnce is one round of the agent's loop. It returns an error only if the process should end.
func (a *agent) runOnce(ctx context.Context) error {
	leading, err := a.updateLeadership(ctx)
	if err != nil {
		return fmt.Errorf("take turns with the agent's other process: %w", err)
	}
	if leading {
		return a.reconcile(ctx)
	}
	a.reconcileAsFollower(ctx)
	return nil
}
