package replay

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// unplaced is the node of a pod that did not fit.
const unplaced = -1

// Placement is where a pod went.
type Placement struct {
	// Node is an index into the nodes, or negative if the pod did not fit.
	Node int
	GPUs allocator.Set
}

// scheduler binds pods to a trace's nodes under one policy.
type scheduler struct {
	strategy placement.Strategy
	mix      allocator.Mix
	demand   placement.ModelDemand
	// stock, if set, chooses in place of the strategy.
	stock *stockScheduler

	nodes  []*clusterstate.Node
	groups nodeGroups
	plans  planCache
	// unschedulable has the requests that fit nowhere until a pod leaves.
	unschedulable map[*request]bool
}

func newScheduler(trace *resolvedTrace, policy Policy, seed uint64) *scheduler {
	s := &scheduler{
		strategy:      placement.Strategy{Policy: allocator.Policy(policy)},
		nodes:         slices.Clone(trace.empty),
		plans:         newPlanCache(len(trace.nodes)),
		unschedulable: map[*request]bool{},
	}
	if policy == Stock {
		s.stock = newStockScheduler(trace.nodes, seed)
	}
	for i, n := range s.nodes {
		s.groups.add(i, n, trace.nodes[i].Model)
	}
	return s
}

// observe shows the policy a pod that has arrived.
func (s *scheduler) observe(r *request) {
	if s.strategy.Policy == allocator.BestFit {
		// The shape has the models, so no node selector need be matched.
		s.demand.Observe(&corev1.Pod{}, r.shape)
		s.strategy.Scarcity = s.demand.Scarcity(slices.Values(s.nodes))
	}
	if s.strategy.Policy != allocator.Lookahead {
		return
	}
	if stale := s.mix.Observe(r.shape); !stale {
		return
	}
	s.strategy.Forecast = s.mix.Forecast(func(yield func(*allocator.Node) bool) {
		for _, n := range s.nodes {
			if !yield(n.Free()) {
				return
			}
		}
	})
}

// fits reports whether a request fits any node.
func (s *scheduler) fits(ctx context.Context, r *request) bool {
	return slices.ContainsFunc(s.groups.list, func(g nodeGroup) bool {
		return g.mayFit(r) && r.resolved.Plan(ctx, g.node, s.strategy).Reason == placement.Fits
	})
}

// bestPlan returns the node with the best plan for a request, or unplaced. Of equals it takes the first.
func (s *scheduler) bestPlan(ctx context.Context, r *request) (int, *placement.Plan) {
	var best *placement.Plan
	bestNode, cached := unplaced, s.plans.of(r, s.strategy, len(s.groups.list))
	for i := range s.groups.list {
		g := &s.groups.list[i]
		if !g.mayFit(r) {
			continue
		}
		c := &cached[i]
		if c.node != g.node {
			c.node, c.plan = g.node, r.resolved.Plan(ctx, g.node, s.strategy)
		}
		if c.plan.Reason != placement.Fits {
			continue
		}
		if best == nil || cmp.Or(c.plan.Compare(best), g.first-bestNode) < 0 {
			bestNode, best = g.first, &c.plan
		}
	}
	return bestNode, best
}

// schedule binds a pod to the best node on which its request fits, if there is one.
func (s *scheduler) schedule(ctx context.Context, pod *corev1.Pod, r *request) Placement {
	if s.unschedulable[r] {
		return Placement{Node: unplaced}
	}
	if s.stock != nil {
		if node := s.stock.chooseNode(s.nodes, r); node != unplaced {
			gpus := firstFit(s.nodes[node].Free(), r)
			s.setNode(node, withGPUs(s.nodes[node], pod, r, gpus))
			return Placement{node, gpus}
		}
	} else if node, plan := s.bestPlan(ctx, r); node != unplaced {
		s.setNode(node, r.resolved.Assume(s.nodes[node], pod, plan))
		return Placement{node, plan.GPUs}
	}
	s.unschedulable[r] = true
	return Placement{Node: unplaced}
}

// bind puts a pod on a node that has room for it.
func (s *scheduler) bind(ctx context.Context, pod *corev1.Pod, r *request, node int) {
	plan := r.resolved.Plan(ctx, s.nodes[node], s.strategy)
	s.setNode(node, r.resolved.Assume(s.nodes[node], pod, &plan))
}

// keepForever drops the lists by which a node's pods could be removed, and leaves what they hold
// taken. Each new pod would copy those lists, which is slow once a node has thousands.
func (s *scheduler) keepForever(node int) {
	s.nodes[node].Pods, s.nodes[node].Allocations = nil, nil
}

// remove frees what a pod holds.
func (s *scheduler) remove(pod *corev1.Pod, node int) {
	clear(s.unschedulable)
	s.setNode(node, s.nodes[node].Without(pod))
}

func (s *scheduler) setNode(index int, n *clusterstate.Node) {
	model := s.groups.remove(index, s.nodes[index])
	s.groups.add(index, n, model)
	s.nodes[index] = n
}
