package scorer

import (
	"context"
	"iter"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/placement"
)

var _ Ranker = (*cycle)(nil)

// BestFirst sorts the nodes only if the first is infeasible, since most pods take that one.
func (c *cycle) BestFirst(ctx context.Context, feasible FeasibleFunc) iter.Seq[fwk.NodeInfo] {
	return func(yield func(fwk.NodeInfo) bool) {
		// Victims and a claim's firstAvailable order outrank packing.
		if c.preemption != nil || c.request.HasAlternatives() {
			return
		}
		nodes := c.nodesNearJob(ctx, feasible)
		fitting := make([]*nodeState, 0, len(nodes))
		for _, n := range nodes {
			if n.Plan.Reason == placement.Fits {
				fitting = append(fitting, n)
			}
		}
		if len(fitting) == 0 || !yield(slices.MinFunc(fitting, compareNodes).info) {
			return
		}
		slices.SortFunc(fitting, compareNodes)
		for _, n := range fitting[1:] {
			if !yield(n.info) {
				return
			}
		}
	}
}

// TiedWith agrees with NormalizeScore, which leaves ties only for a pod without GPUs.
func (c *cycle) TiedWith(info fwk.NodeInfo) sets.Set[string] {
	best := c.node(info.Node().Name)
	names := sets.New(best.name)
	if c.usesGPUs {
		return names
	}
	for _, n := range c.nodes() {
		if n.Plan.Reason == placement.Fits && n.Plan.Compare(&best.Plan) == 0 {
			names.Insert(n.name)
		}
	}
	return names
}

// NeedsAllNodes is true for a GPU pod, since a sample mostly misses the few nodes that are partly filled.
func (c *cycle) NeedsAllNodes() bool { return c.usesGPUs }

// BeforePreferences keeps the nodes on which a preempting gang's victims cost least.
func (c *cycle) BeforePreferences(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	if c.preemption == nil {
		return nodes
	}
	return c.withCheapestVictims(ctx, nodes)
}

// BeforePacking keeps the nodes closest to the pod's job, and of those the least penalized.
func (c *cycle) BeforePacking(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	if c.together != nil {
		near := sets.New[fwk.NodeInfo]()
		for _, n := range c.nodesNearJob(ctx, sets.New(nodes...).Has) {
			near.Insert(n.info)
		}
		if slices.ContainsFunc(nodes, near.Has) {
			nodes = slices.DeleteFunc(slices.Clone(nodes), func(node fwk.NodeInfo) bool { return !near.Has(node) })
		}
	}
	penaltiesOf := func(node fwk.NodeInfo) *penalties { return &c.node(node.Node().Name).penalties }
	return keepLeast(nodes, penaltiesOf, (*penalties).compare)
}
