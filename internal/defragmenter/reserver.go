package defragmenter

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/internal/placement"
)

// The reasons of the Events on a pod that nodes are reserved for.
const (
	eventReserved           = "NodesReserved"
	eventReservationExpired = "ReservationExpired"
)

// reserveLease is long, since each renewal is a write to a Node and a reservation can last hours.
const reserveLease = hold.MaxDuration

// reserver keeps the nodes nearest to free for one large workload at a time.
type reserver struct {
	*Controller
	resolver *placement.Resolver
	turns    *turns
}

func newReserver(c *Controller) *reserver { return &reserver{c, c.scheduler.NewResolver(), newTurns()} }

// reservation is the holds of one ID.
type reservation struct {
	// Hold has no places.
	hold.Hold
	places map[string][]hold.Place
}

// sync takes the reservation from the Nodes, so a new leader carries it on.
func (r *reserver) sync(ctx context.Context) (planned time.Duration) {
	start := r.clock.Now()
	held := r.heldNodes()
	waiting := r.longestWaiting(r.opts.ReserveAfter)
	if len(held) == 0 && len(waiting) == 0 {
		return r.clock.Since(start)
	}
	planner := r.read(r.resolver, defrag.Policy{})
	current := r.carryOn(ctx, planner, held, waiting)
	if current != nil {
		// Only a higher priority takes over, or jobs would take turns at freeing nodes and none would start.
		waiting = slices.DeleteFunc(waiting, func(pod *corev1.Pod) bool { return !current.isOutrankedBy(pod) })
	}
	wanted := current
	r.turns.take(r.turns.due(waiting, start), func() bool { return r.clock.Since(start) > planTime }, func(pod *corev1.Pod) bool {
		if next := r.begin(ctx, planner, pod); next != nil {
			wanted = next
		}
		return wanted != current
	})
	planned = r.clock.Since(start)
	if err := r.apply(ctx, held, wanted); err != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot change a reservation")
	}
	return planned
}

// heldNodes returns the reserved nodes' holds.
func (r *reserver) heldNodes() map[string]*hold.Hold {
	held := map[string]*hold.Hold{}
	for _, node := range r.listers.allNodes() {
		if h := hold.Of(node); h != nil && h.Reason == hold.Reserve {
			held[node.Name] = h
		}
	}
	return held
}

func (v *reservation) isOutrankedBy(pod *corev1.Pod) bool {
	return pod.Spec.Priority != nil && *pod.Spec.Priority > v.Priority
}

// carryOn returns the standing reservation on the nodes that are nearest to free now, or nil if it is to end.
func (r *reserver) carryOn(
	ctx context.Context, planner *defrag.Planner, held map[string]*hold.Hold, waiting []*corev1.Pod,
) *reservation {
	var newest *hold.Hold
	for _, h := range held {
		if newest == nil || newest.AcquireTime.Before(&h.AcquireTime) {
			newest = h
		}
	}
	if newest == nil {
		return nil
	}
	i := slices.IndexFunc(waiting, func(pod *corev1.Pod) bool { return hold.WorkloadOf(pod) == newest.For })
	if i < 0 {
		return nil
	}
	if r.clock.Since(newest.AcquireTime.Time) >= r.opts.ReserveTimeout {
		r.events.Eventf(waiting[i], corev1.EventTypeWarning, eventReservationExpired,
			"The nodes kept for %s did not come free within %s, and are open again",
			newest.For, duration.HumanDuration(r.opts.ReserveTimeout))
		r.turns.notBefore[newest.For] = r.clock.Now().Add(r.opts.ReserveTimeout)
		return nil
	}
	v := &reservation{Hold: *newest, places: map[string][]hold.Place{}}
	v.Places, v.Accepted = nil, false
	if planner.IsMakingRoomFor(v.For) {
		// That plan counts on these nodes as they are.
		for node, h := range held {
			v.places[node] = h.Places
		}
		return v
	}
	if _, v.places = r.nearestToFree(ctx, planner, waiting[i]); len(v.places) == 0 {
		return nil
	}
	return v
}

// begin returns a new reservation, or nil if one would not help the pod.
func (r *reserver) begin(ctx context.Context, planner *defrag.Planner, pod *corev1.Pod) *reservation {
	target, places := r.nearestToFree(ctx, planner, pod)
	if len(places) == 0 || planner.IsMakingRoomFor(target.Workload()) {
		return nil
	}
	r.events.Eventf(pod, corev1.EventTypeNormal, eventReserved,
		"Keeping %d node(s) for %s until they come free, for at most %s",
		len(places), target.Workload(), duration.HumanDuration(r.opts.ReserveTimeout))
	return &reservation{places: places, Hold: hold.Hold{
		ID: string(uuid.NewUUID()), Reason: hold.Reserve, For: target.Workload(), Priority: target.Priority,
		AcquireTime: metav1.NewTime(r.clock.Now()), DurationSeconds: int32(reserveLease / time.Second),
	}}
}

func (r *reserver) nearestToFree(
	ctx context.Context, planner *defrag.Planner, pod *corev1.Pod,
) (*defrag.Target, map[string][]hold.Place) {
	ctx, cancel := context.WithTimeout(ctx, planTimeout)
	defer cancel()
	target, err := planner.TargetOf(pod)
	var starts []defrag.Start
	if err == nil {
		starts, err = planner.NearestToFree(ctx, target, r.opts.ReserveMaxGPUs)
	}
	if err != nil {
		klog.FromContext(ctx).V(4).Info("No nodes to reserve", "pod", klog.KObj(pod), "reason", err)
		return nil, nil
	}
	return target, defrag.Places(planner.Cluster, &defrag.Plan{Starts: starts})
}

// apply releases nodes before it holds others, so that the cap on their GPUs holds throughout. wanted may be nil.
func (r *reserver) apply(ctx context.Context, held map[string]*hold.Hold, wanted *reservation) error {
	var errs []error
	for node, h := range held {
		if wanted == nil || h.ID != wanted.ID || wanted.places[node] == nil {
			errs = append(errs, r.holds.Release(ctx, node, h.ID))
			delete(held, node)
		}
	}
	if err := errors.Join(errs...); err != nil || wanted == nil {
		return err
	}
	for node, places := range wanted.places {
		h := wanted.Hold
		h.Places, h.RenewTime = places, metav1.NewTime(r.clock.Now())
		switch old := held[node]; {
		case old == nil:
			errs = append(errs, r.holds.Acquire(ctx, node, h))
		case !old.KeepsSameRoom(&h) || old.IsDueForRenewal(r.clock.Now()):
			errs = append(errs, r.holds.Renew(ctx, node, h))
		}
	}
	return errors.Join(errs...)
}
