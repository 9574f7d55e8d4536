package cluster

import (
	"context"
	"slices"
)

// room is how many pods of one demand a node was found to hold.
type room struct {
	demand *Demand
	count  int
	// full is set if no more would fit.
	full bool
}

// room counts the pods of a demand that the node holds, up to a limit. A job's
// pods ask one after the other, so the answer is kept.
func (n *Node) room(ctx context.Context, d *Demand, limit int) int {
	if last := n.lastRoom.Load(); last != nil && last.demand == d && (last.full || last.count >= limit) {
		return min(last.count, limit)
	}
	_, count := n.fill(ctx, d, limit)
	if ctx.Err() == nil {
		n.lastRoom.Store(&room{demand: d, count: count, full: count < limit})
	}
	return count
}

// fill adds up to limit pods of a demand. It returns what is left of the node,
// and how many it took.
func (n *Node) fill(ctx context.Context, d *Demand, limit int) (*Node, int) {
	count := 0
	for ; count < limit && n.podsLeft > 0; count++ {
		p := planner{demand: d, free: &n.free, devices: n.devices}
		if plan := p.planOn(ctx, n); plan.Verdict != Fits {
			break
		}
		free := p.free.Clone()
		free.Take(&p.last, p.lastGPUs)
		n = &Node{
			free: *free, offers: slices.Clone(n.offers), otherResources: n.otherResources,
			devices: p.devices, withdrawn: n.withdrawn, podsLeft: n.podsLeft - 1,
		}
		for i := range d.limits {
			if offer := n.offered(d.limits[i].name); offer != nil {
				offer.left -= d.limits[i].total
			}
		}
	}
	return n, count
}
