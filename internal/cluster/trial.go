package cluster

import (
	"cmp"
	"context"
	"slices"
)

// trial places a job's waiting pods on paper, the largest first. For pods that
// are alike, that finds room whenever there is any.
type trial struct {
	job   *Job
	size  int
	kinds []memberKind
}

type memberKind struct {
	*Members
	rules nodeRules
	// next is set for the kind of the pod that is being placed.
	next bool
}

func newTrial(j *Job) *trial {
	t := &trial{job: j, size: j.Size()}
	for i := range j.Waiting {
		t.kinds = append(t.kinds, memberKind{&j.Waiting[i], newNodeRules(j.Waiting[i].Pod), i == 0})
	}
	slices.SortStableFunc(t.kinds, func(a, b memberKind) int {
		x, y := a.Demand, b.Demand
		return cmp.Or(cmp.Compare(y.deviceCount(), x.deviceCount()), cmp.Compare(y.shareBytes(), x.shareBytes()),
			cmp.Compare(y.cpu, x.cpu), cmp.Compare(y.memory, x.memory))
	})
	return t
}

// holdsAll spares Admits the domains that are too small in any case.
func (t *trial) holdsAll(ctx context.Context, hosts []*Host) bool {
	held, _ := t.run(ctx, hosts, nil)
	if held == t.size && t.job.Admits != nil {
		held, _ = t.run(ctx, hosts, t.job.Admits)
	}
	return held == t.size
}

func (t *trial) holdsNext(ctx context.Context, hosts []*Host) bool {
	next := t.job.Waiting[0]
	next.Count = 1
	return newTrial(&Job{Waiting: []Members{next}, Admits: t.job.Admits}).holdsAll(ctx, hosts)
}

// run returns how many pods found room, and where those like the next one did.
func (t *trial) run(ctx context.Context, hosts []*Host, admits func(*Host) bool) (held int, ofNext []*Host) {
	if len(t.kinds) == 1 {
		return t.inOrder(ctx, hosts, admits)
	}
	// Unlike pods try the fullest nodes first, and failing that the emptiest.
	hosts = slices.SortedFunc(slices.Values(hosts), func(a, b *Host) int {
		return cmp.Or(cmp.Compare(a.Node.free.FreeShare(), b.Node.free.FreeShare()), cmp.Compare(a.Object.Name, b.Object.Name))
	})
	if held, ofNext = t.inOrder(ctx, hosts, admits); held < t.size && len(hosts) > 1 {
		slices.Reverse(hosts)
		if more, others := t.inOrder(ctx, hosts, admits); more > held {
			return more, others
		}
	}
	return held, ofNext
}

func (t *trial) inOrder(ctx context.Context, hosts []*Host, admits func(*Host) bool) (held int, ofNext []*Host) {
	// left has what earlier kinds have left of a node.
	left := map[*Host]*Node{}
	for i := range t.kinds {
		kind, wanted := &t.kinds[i], t.kinds[i].Count
		for _, host := range hosts {
			if wanted == 0 || ctx.Err() != nil {
				break
			}
			node := cmp.Or(left[host], host.Node)
			count := kind.roomOn(ctx, host, node, wanted)
			if count == 0 || kind.next && admits != nil && !admits(host) {
				continue
			}
			if i < len(t.kinds)-1 {
				left[host], _ = node.fill(ctx, kind.Demand, count)
			}
			if kind.next {
				ofNext = append(ofNext, host)
			}
			held, wanted = held+count, wanted-count
		}
	}
	return held, ofNext
}

func (k *memberKind) roomOn(ctx context.Context, host *Host, node *Node, limit int) int {
	if !k.rules.allow(host.Object) {
		return 0
	}
	if k.rules.alone {
		limit = 1
	}
	return node.room(ctx, k.Demand, limit)
}

func (d *Demand) deviceCount() int {
	count := 0
	for i := range d.limits {
		count += d.limits[i].total
	}
	for i := range d.claims {
		for _, request := range d.claims[i].requests {
			count += request[0].count()
		}
	}
	return count
}

// shareBytes is the memory of the largest share, or exclusive if it has none.
func (d *Demand) shareBytes() int64 {
	var largest int64
	for i := range d.claims {
		for _, request := range d.claims[i].requests {
			largest = max(largest, request[0].memoryBytes)
		}
	}
	return cmp.Or(largest, exclusive)
}
