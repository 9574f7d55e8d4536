package defragmenter

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/internal/mover"
	"github.com/gpupack/gpupack/internal/placement"
)

// The reasons of the Events on a pod that others move for.
const (
	eventMakingRoom    = "MakingRoom"
	eventWouldMakeRoom = "WouldMakeRoom"
	eventRoomMade      = "RoomMade"
	eventRoomNotMade   = "FailedMakingRoom"
)

const (
	// leastBackOff keeps a plan that fails before any eviction from holding nodes again and again.
	leastBackOff = 10 * time.Second
	// planTimeout keeps a costly CEL selector from stalling the controller.
	planTimeout = 30 * time.Second
	// mostMovesNamed keeps an Event's message short.
	mostMovesNamed = 8
)

// roomMaker moves pods for those that have waited, one plan at a time.
type roomMaker struct {
	*Controller
	resolver *placement.Resolver
	turns    *turns
}

func newRoomMaker(c *Controller) *roomMaker {
	return &roomMaker{c, c.scheduler.NewResolver(), newTurns()}
}

// sync carries out one plan, if there is any.
func (m *roomMaker) sync(ctx context.Context) (planned time.Duration) {
	start := m.clock.Now()
	policy := defrag.Policy{
		Namespaces: m.opts.Namespaces, MinRunTime: m.opts.MinRunTime, CoolDown: m.opts.CoolDown, OnlySmaller: true,
		MaxMoves: m.opts.MovesPerHour - movesInLastHour(m.listers.allNodes(), start),
	}
	waiting := m.turns.due(m.longestWaiting(m.opts.After), start)
	if len(waiting) == 0 || policy.MaxMoves <= 0 {
		return m.clock.Since(start)
	}
	var plan *defrag.Plan
	planner := m.read(m.resolver, policy)
	m.turns.take(waiting, func() bool { return m.clock.Since(start) > planTime }, func(pod *corev1.Pod) bool {
		plan = planFor(ctx, planner, pod)
		return plan != nil
	})
	planned = m.clock.Since(start)
	switch {
	case plan == nil:
	case m.opts.DryRun:
		m.report(ctx, plan)
	default:
		m.carryOut(ctx, plan, policy)
	}
	return planned
}

// movesInLastHour includes those of kubectl gpu, so that the scheduler adds nothing to a busy hour.
func movesInLastHour(nodes []*corev1.Node, now time.Time) int {
	count := 0
	for _, node := range nodes {
		for _, move := range hold.MovesTo(node) {
			if now.Sub(move.Time.Time) < time.Hour {
				count++
			}
		}
	}
	return count
}

// planFor returns nil if moves cannot start the pod, are not needed, or are under way.
func planFor(ctx context.Context, planner *defrag.Planner, pod *corev1.Pod) *defrag.Plan {
	ctx, cancel := context.WithTimeout(ctx, planTimeout)
	defer cancel()
	target, err := planner.TargetOf(pod)
	var plan *defrag.Plan
	if err == nil {
		plan, err = planner.MakeRoom(ctx, target)
	}
	if err != nil {
		klog.FromContext(ctx).V(4).Info("No plan", "pod", klog.KObj(pod), "reason", err)
		return nil
	}
	if len(plan.Moves) == 0 || planner.IsMakingRoomFor(target.Workload()) {
		return nil
	}
	return plan
}

func (m *roomMaker) report(ctx context.Context, plan *defrag.Plan) {
	m.events.Eventf(plan.Target.Pods[0], corev1.EventTypeNormal, eventWouldMakeRoom,
		"Dry run: %s would start if %s", plan.Target.Workload(), describeMoves(plan))
	for i := range plan.Moves {
		m.evictor.Evict(ctx, mover.Request(plan, &plan.Moves[i]))
	}
	m.metrics.plans.WithLabelValues(resultDryRun).Inc()
	m.backOff(plan)
}

func (m *roomMaker) carryOut(ctx context.Context, plan *defrag.Plan, policy defrag.Policy) {
	pod, workload := plan.Target.Pods[0], plan.Target.Workload()
	logger := klog.FromContext(ctx).WithValues("workload", workload.String())
	logger.Info("Making room", "moves", describeMoves(plan))
	m.events.Eventf(pod, corev1.EventTypeNormal, eventMakingRoom, "%s can start once %s", workload, describeMoves(plan))
	err := (&mover.Mover{
		Holds: m.holds, Evictor: m.evictor, Timeout: m.opts.Timeout, Clock: m.clock,
		Read: func(context.Context) (*defrag.Planner, error) { return m.read(m.resolver, policy), nil },
	}).Run(ctx, plan)
	switch {
	case ctx.Err() != nil:
	case err != nil:
		logger.Error(err, "Cannot make room")
		m.events.Eventf(pod, corev1.EventTypeWarning, eventRoomNotMade, "Gave up making room for %s: %v", workload, err)
		m.metrics.plans.WithLabelValues(resultFailed).Inc()
		m.backOff(plan)
	default:
		m.events.Eventf(pod, corev1.EventTypeNormal, eventRoomMade, "%s has its room, and all moved pods have theirs", workload)
		m.metrics.plans.WithLabelValues(resultStarted).Inc()
	}
}

func (m *roomMaker) backOff(plan *defrag.Plan) {
	m.turns.notBefore[plan.Target.Workload()] = m.clock.Now().Add(max(m.opts.CoolDown, leastBackOff))
}

// describeMoves names only the pods of the target's namespace, since its tenant reads the Event.
func describeMoves(plan *defrag.Plan) string {
	var named []string
	for _, move := range plan.Moves {
		if move.Pod.Namespace == plan.Target.Workload().Namespace && len(named) < mostMovesNamed {
			named = append(named, fmt.Sprintf("%s from %s to %s", move.Pod.Name, move.Pod.Spec.NodeName, move.To))
		}
	}
	summary := fmt.Sprintf("%d pod(s) moved", len(plan.Moves))
	if len(named) == 0 {
		return summary
	}
	if others := len(plan.Moves) - len(named); others > 0 {
		named = slices.Concat(named, []string{fmt.Sprint(others, " more")})
	}
	return summary + ": " + strings.Join(named, ", ")
}
