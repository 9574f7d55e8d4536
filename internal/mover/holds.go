package mover

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/hold"
)

const (
	// leaseDuration is how long the holds outlive a mover that is killed.
	leaseDuration  = time.Minute
	releaseTimeout = 15 * time.Second
)

// holds keeps the holds on a plan's nodes in step with what is left of it.
type holds struct {
	client hold.Client
	// template has the fields that are the same on all nodes.
	template hold.Hold
	// written has the last hold of each node that may have one. It is nil until they have been acquired.
	written map[string]*hold.Hold
}

func newHolds(client hold.Client, id string, plan *defrag.Plan, now time.Time) *holds {
	template := hold.Hold{
		ID: id, Reason: reasonOf(plan), Priority: math.MinInt32,
		AcquireTime: metav1.NewTime(now), DurationSeconds: int32(leaseDuration / time.Second),
	}
	if plan.Target != nil {
		template.For, template.Priority = plan.Target.Workload(), plan.Target.Priority
	}
	for _, move := range plan.Moves {
		template.Priority = max(template.Priority, schedulinghelpers.PodPriority(move.Pod))
	}
	return &holds{client: client, template: template}
}

func reasonOf(plan *defrag.Plan) hold.Reason {
	if plan.Target == nil {
		return hold.Compact
	}
	return hold.MakeRoom
}

// isOrdered reports whether pods must come to a node in the plan's order. A replacement that came
// before the target could take the very GPUs that were freed.
func isOrdered(plan *defrag.Plan, node string) bool {
	hasStart := slices.ContainsFunc(plan.Starts, func(s defrag.Start) bool { return s.Node == node })
	return slices.ContainsFunc(plan.Moves, func(m defrag.Move) bool { return m.To == node && (m.OrderMatters || hasStart) })
}

// wanted returns the hold of each node that what is left of a plan needs.
func (h *holds) wanted(cluster *defrag.Cluster, plan *defrag.Plan) map[string]*hold.Hold {
	places := defrag.Places(cluster, plan)
	if plan.Empties != "" {
		places[plan.Empties] = nil
	}
	wanted := map[string]*hold.Hold{}
	for node := range places {
		wanted[node] = new(h.template)
		wanted[node].Places, wanted[node].Ordered = places[node], isOrdered(plan, node)
	}
	return wanted
}

// sync acquires the holds when it is first called, and later renews, changes and releases them.
// It fails only if a hold cannot be had. A write that has failed is left for the next call.
func (h *holds) sync(ctx context.Context, cluster *defrag.Cluster, plan *defrag.Plan, now time.Time) (inStep bool, err error) {
	wanted := h.wanted(cluster, plan)
	if h.written == nil {
		return false, h.acquire(ctx, cluster, wanted, now)
	}
	inStep = true
	for node, old := range h.written {
		var err error
		switch next := wanted[node]; {
		case next == nil:
			if err = h.client.Release(ctx, node, h.template.ID); err == nil {
				delete(h.written, node)
			}
		case !next.KeepsSameRoom(old) || old.IsDueForRenewal(now):
			next.RenewTime = metav1.NewTime(now)
			if err = h.client.Renew(ctx, node, *next); err == nil {
				h.written[node] = next
			}
		}
		if errors.Is(err, hold.ErrLost) || apierrors.IsNotFound(err) {
			delete(h.written, node)
			return false, err
		}
		inStep = inStep && err == nil
	}
	return inStep, nil
}

func (h *holds) acquire(ctx context.Context, cluster *defrag.Cluster, wanted map[string]*hold.Hold, now time.Time) error {
	h.written = map[string]*hold.Hold{}
	if h.template.Reason == hold.MakeRoom && cluster.IsMakingRoomFor(h.template.For) {
		return fmt.Errorf("room is being made for %s already", h.template.For)
	}
	for _, node := range slices.Sorted(maps.Keys(wanted)) {
		// It counts as written even after an error, which may have come after the write.
		h.written[node], wanted[node].RenewTime = wanted[node], metav1.NewTime(now)
		if err := h.client.Acquire(ctx, node, *wanted[node]); err != nil {
			return fmt.Errorf("holding room: %w", err)
		}
	}
	return nil
}

// areAccepted reports whether each node has its hold, and the scheduler honours it.
func (h *holds) areAccepted(cluster *defrag.Cluster) bool {
	accepted := 0
	for _, n := range cluster.Nodes {
		if h.written[n.Name] != nil && h.isAcceptedOn(n.Object) {
			accepted++
		}
	}
	return accepted == len(h.written)
}

func (h *holds) isAcceptedOn(node *corev1.Node) bool {
	current := hold.Of(node)
	return current != nil && current.ID == h.template.ID && current.Accepted
}

func (h *holds) releaseAll(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	var errs []error
	for node := range h.written {
		errs = append(errs, h.client.Release(ctx, node, h.template.ID))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("releasing the holds, which the scheduler ends after %s in any case: %w", leaseDuration, err)
	}
	return nil
}
