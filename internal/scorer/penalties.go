package scorer

import (
	"cmp"
	"slices"

	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// penalties is what counts against a node for a GPU pod before the cost of its plan does.
// It is compared part by part, and lower is better.
type penalties [penaltyCount]int8

// The parts of penalties, the most important first.
const (
	// noPlan: no GPUs were found for the pod, though the filters may pass the node.
	noPlan = iota
	// takesHeldRoom: only its priority lets the pod onto the node.
	takesHeldRoom
	// failedToStart: a pod of the same workload has lately failed to start on the node.
	failedToStart
	// repeatsDevice: a container would get several time-sliced replicas of one device.
	repeatsDevice
	// usedOutside: a process outside Kubernetes is using a GPU that the pod would get. The cost counts how many.
	usedOutside
	// besideReplica: the pod would share a GPU with another pod of its ReplicaSet or StatefulSet.
	besideReplica
	// linkShortfall is part of the cost too. Here it keeps noSecondNode from costing a pod its NVLinks.
	linkShortfall
	// noSecondNode: all of the owner's pods would stay on one node, or this one would open an idle node.
	noSecondNode

	penaltyCount
)

func (p *penalties) set(part int, applies bool) {
	if applies {
		p[part] = 1
	}
}

func (p penalties) compare(other penalties) int { return slices.Compare(p[:], other[:]) }

// penaltiesOfPlan has those that follow from the plan alone.
func penaltiesOfPlan(plan *placement.Plan) penalties {
	var p penalties
	p.set(noPlan, !plan.HasGPUs())
	p.set(repeatsDevice, plan.RepeatsDevice)
	p.set(usedOutside, plan.Cost.LastResorts() > 0)
	p.set(besideReplica, plan.BesideReplica)
	return p
}

func (c *cycle) penaltiesOf(n *nodeState) penalties {
	if !c.usesGPUs {
		return penalties{}
	}
	p := penaltiesOfPlan(c.planOf(n))
	p.set(takesHeldRoom, c.holds.outranked.Has(n.name))
	p.set(failedToStart, c.failedNodes.Has(n.name))
	if c.onlyNodeOfReplicas != nil {
		p[linkShortfall] = int8(c.planOf(n).Cost.LinkShortfall())
		p.set(noSecondNode, n == c.onlyNodeOfReplicas || len(n.Allocations) == 0)
	}
	return p
}

// addsPenalties reports whether some node may have more penalties than its plan has.
func (c *cycle) addsPenalties() bool {
	return len(c.failedNodes) > 0 || c.onlyNodeOfReplicas != nil || c.usesGPUs && len(c.holds.outranked) > 0
}

func (c *cycle) findOnlyNodeOfReplicas() *nodeState {
	// Spread takes the emptiest node in any case.
	if nodes := c.planner.nodes.ofOwner[c.replicaOwner]; len(nodes) == 1 && c.strategy.Policy != allocator.Spread {
		return nodes.UnsortedList()[0]
	}
	return nil
}

// compareNodes orders nodes as BeforePacking and NormalizeScore together do, the best first.
func (c *cycle) compareNodes(a, b *nodeState) int {
	if pa, pb := c.penaltiesOf(a), c.penaltiesOf(b); pa != pb {
		return pa.compare(pb)
	}
	return cmp.Or(c.planOf(a).Compare(c.planOf(b)), cmp.Compare(a.index, b.index))
}

// keepLeast returns the items whose key is the least, in their order.
func keepLeast[T, K any](items []T, key func(T) K, compare func(a, b K) int) []T {
	var (
		kept  []T
		least K
	)
	for _, item := range items {
		k := key(item)
		if len(kept) == 0 || compare(k, least) < 0 {
			kept, least = kept[:0], k
		}
		if compare(k, least) == 0 {
			kept = append(kept, item)
		}
	}
	return kept
}
