package scorer

import (
	"cmp"
	"slices"

	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// handicap is what counts against a node before packing does, from the most to the
// least important. Lower is better in each.
type handicap [6]int8

// The parts of a handicap.
const (
	// unplanned: no GPUs were found for the pod, though the filters may pass the node.
	unplanned = iota
	// rejecting: the node has lately not started a pod of the same workload.
	rejecting
	// repeating: a container would get several time-sliced replicas of one device.
	repeating
	// besideReplica: the pod would share a GPU with another replica.
	besideReplica
	// linkShortfall is in the cost too. Here it keeps a second node from costing a replica its links.
	linkShortfall
	// noSecondNode: the replicas would stay on one node, or open an idle one.
	noSecondNode
)

func (h *handicap) set(part int, applies bool) {
	if applies {
		h[part] = 1
	}
}

func (h *handicap) compare(other *handicap) int { return slices.Compare(h[:], other[:]) }

// setHandicaps weighs each node for the cycle's pod.
func (c *cycle) setHandicaps() {
	lone := c.loneReplicaNode()
	for _, e := range c.view.entries {
		e.handicap = handicap{}
		if !c.usesGPUs {
			continue
		}
		e.handicap.set(unplanned, !e.plan.Placed())
		e.handicap.set(rejecting, c.rejectedBy.Has(e.name))
		e.handicap.set(repeating, e.plan.Repeats)
		e.handicap.set(besideReplica, e.plan.BesideReplica)
		if lone != nil {
			e.handicap[linkShortfall] = int8(e.plan.Cost.LinkShortfall())
			e.handicap.set(noSecondNode, e == lone || !e.host.Node.InUse())
		}
	}
}

// loneReplicaNode returns the node that has all of the pod's fellow replicas, or nil.
func (c *cycle) loneReplicaNode() *entry {
	// Spread takes the emptiest node in any case.
	if c.replicaOwner == "" || c.strategy.Policy == allocator.Spread {
		return nil
	}
	var lone *entry
	for _, e := range c.view.entries {
		if !slices.Contains(e.replicaOwners, c.replicaOwner) {
			continue
		}
		if lone != nil {
			return nil
		}
		lone = e
	}
	return lone
}

func compareEntries(a, b *entry) int {
	if a.handicap != b.handicap {
		return a.handicap.compare(&b.handicap)
	}
	if order := a.plan.Compare(&b.plan); order != 0 {
		return order
	}
	return cmp.Compare(a.name, b.name)
}

func (c *cycle) leastHandicapped(nodes []fwk.NodeInfo) []fwk.NodeInfo {
	return keepLeast(nodes,
		func(node fwk.NodeInfo) *handicap { return &c.view.byName[node.Node().Name].handicap }, (*handicap).compare)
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
