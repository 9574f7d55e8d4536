package why

import (
	"context"
	"maps"
	"runtime"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// mostNamed is how many nodes, values or the like a sentence names.
const mostNamed = 5

// survey is a waiting pod, tried on every node.
type survey struct {
	*evidence
	demand *cluster.Demand
	rules  []rule
	// requests has what the pod needs beside GPUs.
	requests map[corev1.ResourceName]int64
	nodes    []*candidate
	// counted is set if all that holds or offers what the pod needs could be read.
	counted bool
	// devicesKnown is set if the nodes' devices could be read, though their holders perhaps not.
	devicesKnown bool
	// feasible has the nodes on which the pod fits beside the known pods. unsuitable
	// counts those that its selectors and tolerations allow, but where it does not.
	feasible   []*candidate
	unsuitable int
	// causes is empty if some node is feasible.
	causes []Cause
	// needsValue names, by node, a chart value with which the pod would fit there.
	needsValue map[string]string
}

// candidate is what one node makes of the pod.
type candidate struct {
	*snapshot.Node
	// selected is set if the pod's rules allow the node.
	selected bool
	// barrier is a taint that the pod does not tolerate, or nil.
	barrier *corev1.Taint
	// plan and supplies are for the node as it is, and the mended ones for the
	// node with all GPUs well.
	plan, mendedPlan         cluster.Plan
	supplies, mendedSupplies []cluster.Supply
	// left has, of each request, what the node's pods leave.
	left map[corev1.ResourceName]int64
	// lacks names the requests of which that is too little.
	lacks []corev1.ResourceName
}

// survey tries the pod on every node. An overview does so once for all pods of a shape.
func (e *evidence) survey(ctx context.Context) *survey {
	run := func() *survey {
		s := newSurvey(ctx, e)
		s.causes = s.findCauses(ctx)
		if len(s.causes) > 0 && s.devicesKnown {
			s.causes = s.withChartValues(ctx, s.causes)
		}
		return s
	}
	if e.overview == nil {
		return run()
	}
	s := *cached(e.overview.surveys, e.shape(), run)
	s.evidence = e
	return &s
}

// fitsInPlaceOf reports whether the pod would fit if one of the others left.
func (e *evidence) fitsInPlaceOf(ctx context.Context, others []*corev1.Pod) bool {
	if e.gaps.Has(snapshot.Nodes) {
		return sameRequests(e.pod, others[0])
	}
	s := e.survey(ctx)
	if s.isRefusedFor(Volume) && !strings.Contains(s.refusal(), string(corev1.ReadWriteOncePod)) {
		return false
	}
	return slices.ContainsFunc(others, func(other *corev1.Pod) bool {
		i := slices.IndexFunc(s.nodes, func(n *candidate) bool { return n.Name == other.Spec.NodeName })
		if i < 0 || s.nodes[i].barrier != nil || !s.counted && !sameRequests(s.pod, other) {
			return false
		}
		n := s.nodes[i]
		return !slices.ContainsFunc(s.rules, func(r rule) bool { return !r.allows(n.Object) && (r.avoids == nil || !r.avoids(other)) }) &&
			n.Without(where(n.Pods, func(pod *corev1.Pod) bool { return pod.UID == other.UID })...).Plan(ctx, s.demand, cluster.Strategy{}).Verdict == cluster.Fits
	})
}

func newSurvey(ctx context.Context, e *evidence) *survey {
	s := &survey{
		evidence: e, demand: e.cluster.Demand(ctx, e.pod), rules: e.rules(), needsValue: map[string]string{},
		requests: map[corev1.ResourceName]int64{corev1.ResourcePods: 1}, nodes: make([]*candidate, len(e.cluster.Nodes)),
	}
	for name, amount := range requestsOf(e.pod) {
		if !amount.IsZero() && !strings.HasPrefix(string(name), schema.ResourcePrefix) && e.cluster.ClassOfResource(name) == nil {
			s.requests[name] = value(name, amount)
		}
	}
	usesDRA := len(e.pod.Spec.ResourceClaims) > 0 || slices.ContainsFunc(e.cluster.Nodes, func(n *snapshot.Node) bool {
		return n.Mode == v1alpha1.ModeDRA || n.Object.Labels[schema.LabelMode] == string(v1alpha1.ModeDRA)
	})
	s.devicesKnown = !usesDRA || !e.cluster.Gaps.Has(snapshot.Slices, snapshot.Claims, snapshot.Classes)
	s.counted = s.devicesKnown && !e.gaps.Has(snapshot.Pods) && (!usesDRA || !e.gaps.Has(snapshot.Claims))
	// Evaluating selectors on every device is most of the work.
	workqueue.ParallelizeUntil(context.WithoutCancel(ctx), runtime.GOMAXPROCS(0), len(s.nodes), func(i int) { s.nodes[i] = s.try(ctx, e.cluster.Nodes[i]) })
	s.feasible = where(s.nodes, func(n *candidate) bool { return n.isOpen() && n.hasRoom() })
	s.unsuitable = len(where(s.nodes, func(n *candidate) bool { return n.selected && n.barrier == nil })) - len(s.feasible)
	return s
}

func (s *survey) try(ctx context.Context, n *snapshot.Node) *candidate {
	c := &candidate{Node: n, barrier: cluster.Barrier(n.Object, s.pod.Spec.Tolerations), left: map[corev1.ResourceName]int64{}}
	c.selected = !slices.ContainsFunc(s.rules, func(r rule) bool { return !r.allows(n.Object) })
	c.plan, c.supplies = n.View.Plan(ctx, s.demand, cluster.Strategy{}), n.View.Supplies(ctx, n.Object, s.demand)
	c.mendedPlan, c.mendedSupplies = c.plan, c.supplies
	if mended := n.Mended(); mended != n {
		c.mendedPlan, c.mendedSupplies = mended.View.Plan(ctx, s.demand, cluster.Strategy{}), mended.View.Supplies(ctx, mended.Object, s.demand)
	}
	for _, name := range slices.Sorted(maps.Keys(s.requests)) {
		if c.left[name] = leftOn(n, name); c.left[name] < s.requests[name] {
			c.lacks = append(c.lacks, name)
		}
	}
	return c
}

// offers reports whether the node has every kind of device that the pod asks for.
func (c *candidate) offers() bool {
	return !slices.ContainsFunc(c.mendedSupplies, func(s cluster.Supply) bool { return s.Matching == 0 })
}

// isOpen reports whether only a lack of room can keep the pod off the node.
func (c *candidate) isOpen() bool { return c.selected && c.offers() && c.barrier == nil }

func (c *candidate) hasRoom() bool { return c.plan.Verdict == cluster.Fits && len(c.lacks) == 0 }

func (c *candidate) isCrowded() bool { return c.plan.Placed() && len(c.lacks) > 0 }

func (c *candidate) isUnlinked() bool { return c.plan.Verdict == cluster.Unlinked }

// isTooSick reports whether the node would have the GPUs if all were well.
func (c *candidate) isTooSick() bool {
	if c.plan.Placed() {
		return false
	}
	// Without device taints, sick GPUs are left out of the slices, so only their
	// number is known. That goes for all GPUs while the driver is down.
	published, hidden := c.Published(), 0
	for i := range c.GPUs {
		g := &c.GPUs[i]
		if out := g.Fault != nil || c.Problem != ""; out && len(g.Holders) == 0 && (g.Index >= len(published) || published[g.Index].UUID == "") {
			hidden++
		}
	}
	return c.mendedPlan.Placed() || c.Mode == v1alpha1.ModeDRA && hidden > 0 && c.plan.UsesDRA && !slices.ContainsFunc(c.supplies, func(s cluster.Supply) bool {
		return s.Free+hidden < s.Needed || s.Matching == 0 && len(published) > 0
	})
}

func (s *survey) obstacle(c *candidate) string {
	switch {
	case s.needsValue[c.Name] != "":
		return "that need the chart value " + s.needsValue[c.Name]
	case !c.selected:
		return "ruled out by its selectors or affinity"
	case c.barrier != nil && c.offers():
		return describeBarrier(c.barrier)
	case c.isTooSick():
		return "with GPUs out of service"
	case !c.offers() && len(c.Published()) > 0 && !hasClaims(s.evidence):
		return "whose GPUs are served only to claims"
	case !c.offers():
		return "without such GPUs"
	case c.isUnlinked():
		return "with the GPUs, but not NVLinked"
	case c.isCrowded():
		return "with too little " + resourceNoun(c.lacks[0])
	case !c.hasRoom():
		return "with too few free GPUs"
	case s.isRefused():
		return "that only the scheduler rules out"
	}
	return "with room"
}

// groups sorts the nodes by obstacle, those that the pod may use first.
func (s *survey) groups() []NodeGroup {
	var groups []NodeGroup
	for _, open := range []bool{true, false} {
		for _, n := range where(s.nodes, func(n *candidate) bool { return n.isOpen() == open }) {
			obstacle := s.obstacle(n)
			i := slices.IndexFunc(groups, func(g NodeGroup) bool { return g.Obstacle == obstacle })
			if i < 0 {
				i, groups = len(groups), append(groups, NodeGroup{Obstacle: obstacle})
			}
			groups[i].Nodes = append(groups[i].Nodes, n.Name)
		}
	}
	return groups
}

func namesOf(nodes []*candidate) string {
	names := make([]string, len(nodes))
	for i, n := range nodes {
		names[i] = n.Name
	}
	return screen.Some(names, 3)
}
