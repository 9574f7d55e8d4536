package why

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/cli/moves"
	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// advise adds to a lack of room the moves that make-room would make, or else why there are none.
// If the pod lacks more than room, moves would not start it, and only the pods in its way are named.
func (s *survey) advise(ctx context.Context, c *Cause, lacksOnlyRoom bool) {
	if s.movable == nil {
		movable, err := s.Client.ReadForMoves(ctx, s.cluster)
		if !s.succeeded(snapshot.Budgets, err) {
			return
		}
		s.addGaps(movable.Gaps)
		s.movable = movable
	}
	policy := defrag.Policy{Schedulers: []string{schema.SchedulerName}}
	if s.schedulerReadsAnnotations() {
		policy.Schedulers[0] = s.schedulerName()
	}
	planner, err := s.movable.Planner(policy, s.Now)
	if err != nil {
		return // The answer ends with what could not be read.
	}
	if !lacksOnlyRoom {
		s.findPodsInTheWay(ctx, c, planner, false)
		return
	}
	subject, plan, err := s.planRoom(ctx, planner)
	switch {
	case err != nil:
		s.findPodsInTheWay(ctx, c, planner, explainNoPlan(c, err))
		s.suggestReserving(ctx, c, planner)
	case len(plan.Moves) > 0:
		s.suggestMoves(c, subject, plan)
	}
}

// planRoom plans for all waiting pods of the workload that was asked about. If that would not start
// this pod's like, it plans for this one alone.
func (s *survey) planRoom(ctx context.Context, planner *defrag.Planner) (moves.Subject, *defrag.Plan, error) {
	own := newSubject(Pod, s.pod.Namespace, s.pod.Name, is(s.pod))
	if s.subject.Owns != nil {
		plan, err := moves.StartMost(ctx, planner, s.subject.Waiting(s.cluster.Pods))
		if err == nil && plan.Target.Workload() == s.workload() {
			return s.subject, plan, nil
		}
	}
	plan, err := moves.StartMost(ctx, planner, own.Waiting(s.cluster.Pods))
	return own, plan, err
}

func (s *survey) suggestMoves(c *Cause, subject moves.Subject, plan *defrag.Plan) {
	c.Moves = moves.Of(plan)
	var names []string
	for i := range c.Moves {
		m := &c.Moves[i]
		names = append(names, m.Name())
		c.detailf("%s can move %s, and would lose %s of run time.", m.Name(), m.Way(), m.Loss())
	}
	starts := "it starts on " + plan.Starts[0].Node
	if len(plan.Starts) > 1 {
		starts = screen.Count(len(plan.Starts), "pod") + " start"
	} else {
		c.Room = &Room{Node: plan.Starts[0].Node, Pods: slices.Sorted(slices.Values(names)), Fewest: plan.Fewest}
	}
	args := []string{"gpu", "make-room", subject.Object, "--yes"}
	if name := s.schedulerName(); name != schema.SchedulerName {
		args = append(args, "--scheduler-name", name)
	}
	c.Fixes = slices.Insert(c.Fixes, 0, repair.Fix{
		Action: fmt.Sprintf("Move %s, so that %s. Without --yes this only prints the plan",
			screen.Count(len(names), "pod"), starts),
		Command: s.command(args...),
	})
}

// explainNoPlan adds the planner's reason to a cause, and reports whether that names the pods in the way.
func explainNoPlan(c *Cause, err error) (namesPods bool) {
	noPlan, searched := errors.AsType[*defrag.NoPlanError](err)
	switch {
	case searched && noPlan.Cause == defrag.NeverFits: // The cause says more.
	case searched && noPlan.Cause == defrag.Undecided:
		c.detailf("No moves were found that are sure to start it.")
	default:
		c.detailf("Moving pods would not help: %v.", err)
	}
	return searched && (noPlan.Cause == defrag.PodsStay || noPlan.Cause == defrag.NoPlace)
}

// findPodsInTheWay finds the fewest pods whose leaving would let this one fit. It promises that only
// of pods that end for good, since a replacement could take the room back.
func (s *survey) findPodsInTheWay(ctx context.Context, c *Cause, planner *defrag.Planner, named bool) {
	if s.feasible != "" {
		return // It is the pod's group that lacks room.
	}
	usable := sets.New[string]()
	for _, n := range where(s.nodes, func(n *candidate) bool { return n.isUsable() && !n.closed }) {
		usable.Insert(n.Model.Name)
	}
	found := planner.InTheWay(ctx, s.pod, func(n *clusterstate.Node) bool { return usable.Has(n.Name) })
	if found == nil {
		return
	}
	c.Room = &Room{Node: found.Node, Pods: podNames(found.Pods), Fewest: found.Fewest}
	names := screen.Some(c.Room.Pods, 2*mostNamed)
	switch {
	case !slices.ContainsFunc(found.Pods, func(pod *corev1.Pod) bool { return metav1.GetControllerOf(pod) != nil }):
		c.detailf("It would fit on %s after the end of %s.", c.Room.Node, names)
	case !named:
		c.detailf("In its way on %s: %s. Evicting is no fix, since a replacement could take the room back.",
			c.Room.Node, names)
	}
}

// suggestReserving looks for a job that is starved: the room that comes free goes to later, smaller pods.
func (s *survey) suggestReserving(ctx context.Context, c *Cause, planner *defrag.Planner) {
	target, err := planner.TargetOf(s.pod)
	if err != nil || s.awaitedRoom() != nil {
		return
	}
	later := 0
	for _, n := range where(s.nodes, (*candidate).isUsable) {
		later += len(where(n.Model.Pods, func(pod *corev1.Pod) bool {
			return s.pod.CreationTimestamp.Before(&pod.CreationTimestamp) && n.Model.DeviceCount(pod) > 0 &&
				priorityOf(pod) <= target.Priority && !workload.Same(pod, s.pod)
		}))
	}
	if later == 0 {
		return
	}
	if _, err := planner.NearestToFree(ctx, target, math.MaxInt32); err != nil {
		return
	}
	c.detailf("In the %s that it has waited, GPUs that it could use have gone to %s.",
		s.since(s.pod.CreationTimestamp.Time), screen.Count(later, "later pod"))
	action := "Set the chart value scheduler.reserveAfter, so that a job that has waited that long keeps " +
		"the GPUs that come free"
	if _, err := planner.NearestToFree(ctx, target, defrag.DefaultReserveMaxGPUs); err != nil {
		action += fmt.Sprintf(". This one needs nodes with more than %d GPUs, so raise scheduler.reserveMaxGPUs too",
			defrag.DefaultReserveMaxGPUs)
	}
	c.fix(action, "")
}

// podNames returns NAMESPACE/NAME for each distinct pod, sorted.
func podNames(pods []*corev1.Pod) []string {
	names := make([]string, len(pods))
	for i, pod := range pods {
		names[i] = pod.Namespace + "/" + pod.Name
	}
	slices.Sort(names)
	return slices.Compact(names)
}
