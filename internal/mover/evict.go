package mover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/hold"
)

// evict records the move first, so that a crash cannot lift the replacement's cool-down.
func (r *run) evict(ctx context.Context, move *defrag.Move) error {
	pod, now := move.Pod, r.clock.Now()
	record := hold.Move{
		Time: metav1.NewTime(now), Workload: hold.WorkloadOf(pod), Pod: pod.Name, From: pod.Spec.NodeName,
		Reason: r.holds.template.Reason, For: r.holds.template.For,
	}
	if err := r.Holds.RecordMove(ctx, move.To, record); err != nil {
		return fmt.Errorf("recording the move: %w", err)
	}
	outcome := r.Evictor.Evict(ctx, Request(r.left.Plan, move))
	// After an error the pod may have been evicted all the same.
	if outcome.Result != evict.Evicted && outcome.Result != evict.Failed {
		isOwn := func(m hold.Move) bool {
			return m.Workload == record.Workload && m.Pod == pod.Name && m.Time.Unix() == now.Unix()
		}
		if err := r.Holds.ForgetMoves(ctx, move.To, isOwn); err != nil {
			return errors.Join(refusal(move, outcome), err)
		}
	}
	switch outcome.Result {
	case evict.Gone:
		r.left.dropMove(pod.UID)
		return nil
	case evict.Evicted:
		move.Evicted = true
		grace := time.Duration(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0)) * time.Second
		if deadline := now.Add(grace + r.Timeout); deadline.After(r.deadline) {
			r.deadline = deadline
		}
		r.report(Step{Kind: Evicted, Move: new(*move)})
		return nil
	default:
		return refusal(move, outcome)
	}
}

// Request returns what the evictor is asked for one of a plan's moves.
func Request(plan *defrag.Plan, move *defrag.Move) evict.Request {
	purpose := "to empty the node " + plan.Empties
	if plan.Target != nil {
		purpose = "to make room for " + plan.Target.Workload().String()
	}
	return evict.Request{Pod: move.Pod, Reason: string(reasonOf(plan)), Message: "it moves to " + move.To + ", " + purpose}
}

func refusal(move *defrag.Move, outcome evict.Outcome) error {
	if outcome.Result == evict.Evicted || outcome.Result == evict.Gone {
		return nil
	}
	return fmt.Errorf("the pod %s/%s cannot be evicted: %s",
		move.Pod.Namespace, move.Pod.Name, cmp.Or(outcome.Detail, string(outcome.Result)))
}
