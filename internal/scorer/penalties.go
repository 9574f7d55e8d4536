package scorer

import (
	"cmp"
	"slices"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// penalties is what counts against a node for a GPU pod before the cost of its plan does.
// It is compared part by part, and lower is better.
type penalties [penaltyCount]int8

// The parts of penalties, the most important first.
const (
	// noPlan: no GPUs were found for the pod, though the filters may pass the node.
	noPlan = iota
	// failedToStart: a pod of the same workload has lately failed to start on the node.
	failedToStart
	// repeatsDevice: a container would get several time-sliced replicas of one device.
	repeatsDevice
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

func (p *penalties) compare(other *penalties) int { return slices.Compare(p[:], other[:]) }

// setPenalties must be called after the pod has been planned on all nodes.
func (c *cycle) setPenalties() {
	only := c.onlyNodeOfReplicas()
	for _, n := range c.nodes() {
		n.penalties = penalties{}
		if !c.usesGPUs {
			continue
		}
		n.penalties.set(noPlan, !n.Plan.HasGPUs())
		n.penalties.set(failedToStart, c.failedNodes.Has(n.name))
		n.penalties.set(repeatsDevice, n.Plan.RepeatsDevice)
		n.penalties.set(besideReplica, n.Plan.BesideReplica)
		if only != nil {
			n.penalties[linkShortfall] = int8(n.Plan.Cost.LinkShortfall())
			n.penalties.set(noSecondNode, n == only || len(n.Allocations) == 0)
		}
	}
}

// onlyNodeOfReplicas returns the node that has all other pods of the pod's owner, or nil.
func (c *cycle) onlyNodeOfReplicas() *nodeState {
	// Spread takes the emptiest node in any case.
	if c.replicaOwner == "" || c.strategy.Policy == allocator.Spread {
		return nil
	}
	var only *nodeState
	for _, n := range c.nodes() {
		if !slices.Contains(n.replicaOwners, c.replicaOwner) {
			continue
		}
		if only != nil {
			return nil
		}
		only = n
	}
	return only
}

// compareNodes orders nodes as BeforePacking and NormalizeScore together do, the best first.
func compareNodes(a, b *nodeState) int {
	if a.penalties != b.penalties {
		return a.penalties.compare(&b.penalties)
	}
	if order := a.Plan.Compare(&b.Plan); order != 0 {
		return order
	}
	return cmp.Compare(a.name, b.name)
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
