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

// retrialInterval is how long a process that failed its trial leaves the other in peace.
const retrialInterval = 30 * time.Second

// takeTurn reports whether this process has the seat for the next pass.
func (a *agent) takeTurn(ctx context.Context) (bool, error) {
	_, canSurge := a.service.(Suspender)
	switch {
	case a.seat.Held() && a.seat.Asked():
		return false, a.makeWay(ctx)
	case a.seat.Held():
		return true, nil
	case a.seat.IsSpare():
		if a.seat.Asked() {
			return false, nil
		}
	case canSurge && a.clock.Now().After(a.nextTrial):
		if err := a.seat.Ask(); err != nil {
			return false, err
		}
		a.wake()
	case a.seat.HasSpare():
		return false, nil
	}
	taken, err := a.seat.Take()
	if taken {
		a.onTrial = a.seat.HasSpare()
		a.holders.SetReadOnly(false)
		a.delivery.hook = hookInstaller{} // The other process has installed its own.
		a.notices.warn(ctx, "InstructionsLost", a.instructions.load())
	}
	return taken, err
}

// sitOut is the pass of a process that does not have the seat.
func (a *agent) sitOut(ctx context.Context) {
	// The guard of a spare must go on seeing pods come and go.
	a.holders.Refresh(ctx)
	// A spare stays ready, or it would be deleted before its successor is.
	a.monitor.Set(a.monitor.Ready(), nil)
	if a.seat.IsSpare() {
		a.wake()
	}
}

// makeWay leaves the seat to the process that asked for it.
func (a *agent) makeWay(ctx context.Context) error {
	klog.FromContext(ctx).Info("Making way for another process of this agent")
	service, canSurge := a.service.(Suspender)
	if !canSurge || a.monitor.Ready().Status != metav1.ConditionTrue {
		return a.leaveSeat(ctx)
	}
	service.Suspend()
	a.stopWriting(ctx)
	return a.seat.LeaveAsSpare()
}

// failTrial gives the seat back. The pod is not ready, which stops the rollout.
func (a *agent) failTrial(ctx context.Context, problem *Problem) error {
	problem = &Problem{Reason: problem.Reason, Message: "leaving the node to the agent's previous pod: " + problem.Message}
	a.notices.warn(ctx, "RolloutBlocked", fmt.Errorf("%s: %s", problem.Reason, problem.Message))
	a.monitor.Set(readiness(problem, ""), nil)
	return a.leaveSeat(ctx)
}

func (a *agent) leaveSeat(ctx context.Context) error {
	a.service.Stop()
	a.notices.warn(ctx, "DriverNotReleased", a.inventory.letGo())
	a.inventory.forget()
	a.stopWriting(ctx)
	a.nextTrial, a.offering = a.clock.Now().Add(retrialInterval), false
	return a.seat.Leave()
}

func (a *agent) stopWriting(ctx context.Context) {
	a.notices.warn(ctx, "HealthRecordFailed", a.inventory.stopJudging())
	a.holders.SetReadOnly(true)
	if a.cluster != nil {
		// A write that is under way cannot undo a later one: it has a resource version.
		a.cluster.Publish(nil)
	}
}

// turn is one round of the agent's loop. It returns an error only if the process should end.
func (a *agent) turn(ctx context.Context) error {
	seated, err := a.takeTurn(ctx)
	if err != nil {
		return fmt.Errorf("take turns with the agent's other process: %w", err)
	}
	if seated {
		return a.pass(ctx)
	}
	a.sitOut(ctx)
	return nil
}
