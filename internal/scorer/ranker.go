package scorer

import (
	"context"
	"iter"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

var _ Ranker = (*cycle)(nil)

// BestFirst sorts the nodes only if the first is refused, since most pods take that one.
func (c *cycle) BestFirst(ctx context.Context, feasible FeasibleFunc) iter.Seq[fwk.NodeInfo] {
	return func(yield func(fwk.NodeInfo) bool) {
		// Victims and a claim's firstAvailable order outrank packing.
		if c.preemption != nil || c.demand.HasAlternatives() {
			return
		}
		nodes := c.nearJob(ctx, feasible)
		fitting := make([]*entry, 0, len(nodes))
		for _, e := range nodes {
			if e.plan.Verdict == cluster.Fits {
				fitting = append(fitting, e)
			}
		}
		if len(fitting) == 0 || !yield(slices.MinFunc(fitting, compareEntries).info) {
			return
		}
		slices.SortFunc(fitting, compareEntries)
		for _, e := range fitting[1:] {
			if !yield(e.info) {
				return
			}
		}
	}
}

// TiedWith agrees with NormalizeScore, which leaves ties only for a pod without GPUs.
func (c *cycle) TiedWith(info fwk.NodeInfo) sets.Set[string] {
	best := c.view.byName[info.Node().Name]
	names := sets.New(best.name)
	if c.usesGPUs {
		return names
	}
	for _, e := range c.view.entries {
		if e.plan.Verdict == cluster.Fits && e.plan.Compare(&best.plan) == 0 {
			names.Insert(e.name)
		}
	}
	return names
}

// NeedsAllNodes is true for a GPU pod, since a sample mostly misses the few nodes that are partly filled.
func (c *cycle) NeedsAllNodes() bool { return c.usesGPUs }

// BeforePreferences keeps the nodes on which a preempting gang evicts least.
func (c *cycle) BeforePreferences(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	if c.preemption == nil {
		return nodes
	}
	return c.leastHarmful(ctx, nodes)
}

// BeforePacking keeps the nodes closest to the pod's job, and of those the least penalized.
func (c *cycle) BeforePacking(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	if c.together != nil {
		near := sets.New[fwk.NodeInfo]()
		for _, e := range c.nearJob(ctx, sets.New(nodes...).Has) {
			near.Insert(e.info)
		}
		if slices.ContainsFunc(nodes, near.Has) {
			nodes = slices.DeleteFunc(slices.Clone(nodes), func(node fwk.NodeInfo) bool { return !near.Has(node) })
		}
	}
	return c.leastHandicapped(nodes)
}
