package scorer

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

// paperNode is a node on which a gang's waiting pods are tried.
type paperNode struct {
	preemption *gangPreemption
	info       fwk.NodeInfo
	free       resources
	// evicted has the victims that do not fit back as it is.
	evicted sets.Set[*disruptionUnit]
}

func (g *gangPreemption) onPaper(info fwk.NodeInfo) *paperNode {
	return &paperNode{g, info, freeOn(info), g.evicted(info, freeOn(info))}
}

// harmOf says what one more pod would evict.
func (n *paperNode) harmOf(request resources) harm {
	free := maps.Clone(n.free)
	free.subtract(request)
	var sum harm
	for unit := range n.preemption.evicted(n.info, free).Difference(n.evicted) {
		sum = sum.plus(unit.harm)
	}
	return sum
}

func (n *paperNode) add(request resources) {
	n.free.subtract(request)
	n.evicted = n.evicted.Union(n.preemption.evicted(n.info, maps.Clone(n.free)))
}

// arrangement is what comes of giving each waiting pod in turn the node on which it
// evicts least.
type arrangement struct {
	unplaced int
	harm     harm
	// next has the nodes that the pod being placed can take at no cost to the other
	// kinds, and what it would evict there.
	next map[fwk.NodeInfo]harm
}

func (a arrangement) compare(other arrangement) int {
	return cmp.Or(cmp.Compare(a.unplaced, other.unplaced), a.harm.compare(other.harm))
}

// arrange tries the next pod after and before each other kind of pod: a large pod needs
// first choice of the nodes, and so does a small one that few nodes suit. Of equals the
// latest turn wins, as the last leaves the pod the most nodes to choose from.
func (c *cycle) arrange(ctx context.Context, job *cluster.Job, hosts []*cluster.Host) arrangement {
	turn := len(job.Waiting) - 1
	best := c.arrangeAt(ctx, job, hosts, turn)
	for turn--; turn >= 0 && best.compare(arrangement{}) > 0 && ctx.Err() == nil; turn-- {
		if a := c.arrangeAt(ctx, job, hosts, turn); a.compare(best) < 0 {
			best = a
		}
	}
	return best
}

func (c *cycle) arrangeAt(ctx context.Context, job *cluster.Job, hosts []*cluster.Host, turn int) arrangement {
	nodes := make([]*paperNode, len(hosts))
	for i, host := range hosts {
		nodes[i] = c.preemption.onPaper(c.view.byName[host.Object.Name].info)
	}
	a := arrangement{unplaced: job.Size(), next: map[fwk.NodeInfo]harm{}}
	job.Arrange(ctx, hosts, turn, func(kind *cluster.Members, room []int) []int {
		request := resourcesOf(c.preemption.upstream.PodRequests(kind.Pod), 1)
		var open []int
		harms, taken := make([]harm, len(nodes)), make([]int, len(nodes))
		for i, node := range nodes {
			if room[i] == 0 {
				continue
			}
			open, harms[i] = append(open, i), node.harmOf(request)
			if kind == &job.Waiting[0] {
				a.next[node.info] = harms[i]
			}
		}
		// Of equal nodes the first is taken, and those that the next pod can use are best left to it.
		usable := func(i int) bool { return job.Admits(hosts[i]) }
		open = slices.Concat(slices.DeleteFunc(slices.Clone(open), usable), slices.DeleteFunc(open, func(i int) bool { return !usable(i) }))
		for left := kind.Count; left > 0 && len(open) > 0; left-- {
			best := slices.MinFunc(open, func(i, j int) int { return harms[i].compare(harms[j]) })
			nodes[best].add(request)
			a.harm, a.unplaced = a.harm.plus(harms[best]), a.unplaced-1
			if taken[best]++; taken[best] < room[best] {
				harms[best] = nodes[best].harmOf(request)
			} else {
				open = slices.DeleteFunc(open, func(i int) bool { return i == best })
			}
		}
		if kind == &job.Waiting[0] && turn < len(job.Waiting)-1 {
			// The kinds that follow count on the other nodes.
			for i, node := range nodes {
				if taken[i] == 0 {
					delete(a.next, node.info)
				}
			}
		}
		return taken
	})
	return a
}

// arrangeByDomain arranges a job in each domain that gpupack.io/within allows. With no
// such need, the cluster is one domain.
func (c *cycle) arrangeByDomain(ctx context.Context, job cluster.Job, admits func(fwk.NodeInfo) bool) map[string]arrangement {
	arrangements := map[string]arrangement{}
	c.tryJob(ctx, job, admits, func(ctx context.Context, job *cluster.Job, hosts []*cluster.Host) {
		domains := map[string][]*cluster.Host{}
		for _, host := range hosts {
			if value, allowed := c.within.domainOf(host.Object); allowed {
				domains[value] = append(domains[value], host)
			}
		}
		for value, hosts := range domains {
			arrangements[value] = c.arrange(ctx, job, hosts)
		}
	})
	return arrangements
}

// keepLeastHarmfulDomains weighs the whole job, since its first pod settles the domain.
func (c *cycle) keepLeastHarmfulDomains(ctx context.Context, admits func(fwk.NodeInfo) bool) {
	arrangements := c.arrangeByDomain(ctx, *c.within.unsettled, admits)
	of := func(value string) arrangement { return arrangements[value] }
	c.within.values = sets.New(keepLeast(c.within.values.UnsortedList(), of, arrangement.compare)...)
}

// leastHarmful keeps those of some feasible nodes on which the pod would evict least.
// Upstream places a gang once, in an order of its own, so each pod must leave the
// others their nodes.
func (c *cycle) leastHarmful(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	harms := map[fwk.NodeInfo]harm{}
	if c.gang != nil && len(c.gang.Waiting) > 1 {
		for _, a := range c.arrangeByDomain(ctx, *c.gang, sets.New(nodes...).Has) {
			maps.Copy(harms, a.next)
		}
	}
	if len(harms) == 0 {
		for _, node := range nodes {
			harms[node] = c.preemption.onPaper(node).harmOf(c.request)
		}
	}
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node fwk.NodeInfo) bool {
		_, left := harms[node]
		return !left
	})
	return keepLeast(nodes, func(node fwk.NodeInfo) harm { return harms[node] }, harm.compare)
}
