package node

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

// A rolling update with maxSurge runs two processes of the agent on a node:
//
//  1. The new process requests the leader lock.
//  2. The old one releases it and becomes the backup: it writes nothing, but keeps
//     answering the kubelet from its last snapshot.
//  3. The new one's first reconcile is a preflight. If that finds no problem, the process
//     registers and becomes ready, and the DaemonSet controller deletes the old pod.
//  4. If it finds a problem, or the process dies, the backup takes the lock back.
//
// If the node is to be handed over, the new process is not ready until that is done. The
// rollout then waits, so a change of the default mode drains only a few nodes at a time.

// preflightRetryInterval is how long a process that has stepped down waits before it requests the lock again.
const preflightRetryInterval = 30 * time.Second

// updateLeadership acquires or yields the leader lock, and reports whether this process leads in this round.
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

// reconcileAsFollower is the reconcile of a process that does not lead. It writes nothing.
func (a *agent) reconcileAsFollower(ctx context.Context) {
	// A backup still answers PreStartContainer, for which it must know which pods hold GPUs.
	a.holders.Refresh(ctx)
	// A backup stays ready, or the DaemonSet controller would delete it before the new pod is ready.
	a.monitor.Set(a.monitor.Ready(), nil)
	if a.leader.IsBackup() {
		a.leaveKubeletDuringHandover()
		a.wake()
	}
}

// leaveKubeletDuringHandover stops a backup's service once the leader has had the time to withdraw
// the node's devices. When the leader left, the kubelet would fall back on the backup's endpoints
// and options, and for five minutes would start no pod whose limit DRA serves.
func (a *agent) leaveKubeletDuringHandover() {
	switch {
	case a.ownership.Keeps():
		a.handoverSeenAt = time.Time{}
	case a.handoverSeenAt.IsZero():
		a.handoverSeenAt = a.clock.Now()
	case a.clock.Since(a.handoverSeenAt) >= withdrawalDelay:
		a.service.Stop()
	}
}

// yieldLeadership releases the lock to the process that requested it. This
// process stays as the backup if it is serving and its service can be suspended.
func (a *agent) yieldLeadership(ctx context.Context) error {
	klog.FromContext(ctx).Info("Yielding to a newer process of this agent")
	service, canSurge := a.service.(Suspender)
	if !canSurge || a.monitor.Ready().Status != metav1.ConditionTrue {
		return a.stepDown(ctx)
	}
	service.Suspend()
	a.handoverSeenAt = time.Time{}
	a.stopWriting(ctx)
	return a.leader.ReleaseAsBackup()
}

// failPreflight returns the lock to the backup. This pod stays unready, which stops the rollout.
func (a *agent) failPreflight(ctx context.Context, problem *Problem) error {
	problem = problemf(problem.Reason, "leaving the node to the agent's previous pod: %s", problem.Message)
	a.events.warn(ctx, "RolloutBlocked", fmt.Errorf("%s: %s", problem.Reason, problem.Message))
	a.monitor.Set(readiness(problem, ""), nil)
	return a.stepDown(ctx)
}

// stepDown stops serving altogether, and releases the lock.
func (a *agent) stepDown(ctx context.Context) error {
	a.service.Stop()
	a.events.warn(ctx, "DriverNotReleased", a.inventory.closeNVML())
	a.inventory.reset()
	a.stopWriting(ctx)
	a.nextPreflight, a.offering = a.clock.Now().Add(preflightRetryInterval), false
	return a.leader.Release()
}

// stopWriting leaves the node's records and its GPUNode to the next leader.
func (a *agent) stopWriting(ctx context.Context) {
	a.events.warn(ctx, "HealthRecordFailed", a.inventory.flushHealth())
	a.holders.SetReadOnly(true)
	a.sampler.Stop()
	if a.cluster != nil {
		// A write that is in flight cannot undo the next leader's, because it carries a resourceVersion.
		a.cluster.Publish(nil)
	}
}

// runOnce is one round of the agent's loop. It returns an error only if the process should end.
func (a *agent) runOnce(ctx context.Context) error {
	leading, err := a.updateLeadership(ctx)
	if err != nil {
		return fmt.Errorf("update the agent's leader lock: %w", err)
	}
	if leading {
		return a.reconcile(ctx)
	}
	a.reconcileAsFollower(ctx)
	return nil
}
