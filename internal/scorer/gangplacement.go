package scorer

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/victims"
)

// simulatedNode is a node to which a preempting gang's pods are added, to see whom they would evict.
type simulatedNode struct {
	preemption *gangPreemption
	info       fwk.NodeInfo
	free       resources
	// evicted has the victims of the pods added so far.
	evicted sets.Set[*disruptionUnit]
}

func (g *gangPreemption) simulate(info fwk.NodeInfo) *simulatedNode {
	return &simulatedNode{g, info, freeOn(info), g.victimsOn(info, freeOn(info))}
}

// costOf returns the cost of the further victims of one more pod.
func (n *simulatedNode) costOf(requests resources) victims.Cost {
	free := maps.Clone(n.free)
	free.subtract(requests)
	var sum victims.Cost
	for unit := range n.preemption.victimsOn(n.info, free).Difference(n.evicted) {
		sum = sum.Add(unit.cost)
	}
	return sum
}

func (n *simulatedNode) add(requests resources) {
	n.free.subtract(requests)
	n.evicted = n.evicted.Union(n.preemption.victimsOn(n.info, maps.Clone(n.free)))
}

// arrangement is the result of giving each waiting pod in turn the node with the cheapest victims.
type arrangement struct {
	unplaced int
	cost     victims.Cost
	// candidates has the nodes that the cycle's pod can take without displacing the gang's
	// other pod sets, and the cost of its victims on each.
	candidates map[fwk.NodeInfo]victims.Cost
}

func (a arrangement) compare(other arrangement) int {
	return cmp.Or(cmp.Compare(a.unplaced, other.unplaced), a.cost.Compare(other.cost))
}

// arrange tries the cycle's pod after and before each other pod set, and returns the cheapest
// result. A large pod needs first choice of the nodes, and so does a small one that few nodes
// suit. Of equal results the latest turn wins, because it leaves the pod the most candidates.
func (c *cycle) arrange(ctx context.Context, job *placement.Job, hosts []*placement.Host) arrangement {
	last := len(job.Waiting) - 1
	best := c.arrangeAt(ctx, job, hosts, last)
	for turn := last - 1; turn >= 0 && best.compare(arrangement{}) > 0 && ctx.Err() == nil; turn-- {
		if a := c.arrangeAt(ctx, job, hosts, turn); a.compare(best) < 0 {
			best = a
		}
	}
	return best
}

// arrangeAt places the set of the cycle's pod after turn others.
func (c *cycle) arrangeAt(ctx context.Context, job *placement.Job, hosts []*placement.Host, turn int) arrangement {
	nodes := make([]*simulatedNode, len(hosts))
	for i, host := range hosts {
		nodes[i] = c.preemption.simulate(c.node(host.Name).info)
	}
	a := arrangement{unplaced: job.Size(), candidates: map[fwk.NodeInfo]victims.Cost{}}
	job.Arrange(ctx, hosts, turn, func(set *placement.PodSet, room []int) []int {
		requests, isOwnSet := c.preemption.requestsOf(set.Pod), set == &job.Waiting[0]
		open := nodesWithRoom(job, hosts, room)
		costs, taken := make([]victims.Cost, len(nodes)), make([]int, len(nodes))
		for _, i := range open {
			costs[i] = nodes[i].costOf(requests)
			if isOwnSet {
				a.candidates[nodes[i].info] = costs[i]
			}
		}
		for left := set.Count; left > 0 && len(open) > 0; left-- {
			best := slices.MinFunc(open, func(i, j int) int { return costs[i].Compare(costs[j]) })
			nodes[best].add(requests)
			a.cost, a.unplaced = a.cost.Add(costs[best]), a.unplaced-1
			taken[best]++
			if taken[best] < room[best] {
				costs[best] = nodes[best].costOf(requests)
			} else {
				open = slices.DeleteFunc(open, func(i int) bool { return i == best })
			}
		}
		if isOwnSet && turn < len(job.Waiting)-1 {
			// The sets that follow count on the nodes that this one did not take.
			for i, node := range nodes {
				if taken[i] == 0 {
					delete(a.candidates, node.info)
				}
			}
		}
		return taken
	})
	return a
}

// nodesWithRoom returns indexes of hosts. Those that are feasible for the cycle's pod come
// last: of equal nodes the first is taken, and other sets should leave them to that pod.
func nodesWithRoom(job *placement.Job, hosts []*placement.Host, room []int) []int {
	var infeasible, feasible []int
	for i, host := range hosts {
		switch {
		case room[i] == 0:
		case job.Feasible(host):
			feasible = append(feasible, i)
		default:
			infeasible = append(infeasible, i)
		}
	}
	return append(infeasible, feasible...)
}

// arrangeByDomain arranges a job in each domain that gpupack.io/within allows. Without
// that annotation, the cluster is one domain.
func (c *cycle) arrangeByDomain(ctx context.Context, job placement.Job, feasible FeasibleFunc) map[string]arrangement {
	arrangements := map[string]arrangement{}
	c.simulateJob(ctx, job, feasible, func(ctx context.Context, job *placement.Job, hosts []*placement.Host) {
		domains := map[string][]*placement.Host{}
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

// keepCheapestDomains compares the victims of the whole job, since its first pod decides the domain.
func (c *cycle) keepCheapestDomains(ctx context.Context, feasible FeasibleFunc) {
	arrangements := c.arrangeByDomain(ctx, *c.within.unplaced, feasible)
	of := func(value string) arrangement { return arrangements[value] }
	c.within.values = sets.New(keepLeast(c.within.values.UnsortedList(), of, arrangement.compare)...)
}

// withCheapestVictims keeps the feasible nodes on which the pod's victims cost least.
// Upstream places a gang once, in an order of its own, so each pod must leave the others
// the nodes that they need.
func (c *cycle) withCheapestVictims(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	costs := map[fwk.NodeInfo]victims.Cost{}
	if c.gang != nil && len(c.gang.Waiting) > 1 {
		for _, a := range c.arrangeByDomain(ctx, *c.gang, sets.New(nodes...).Has) {
			maps.Copy(costs, a.candidates)
		}
	}
	if len(costs) == 0 {
		requests := c.preemption.requestsOf(c.pod)
		for _, node := range nodes {
			costs[node] = c.preemption.simulate(node).costOf(requests)
		}
	}
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node fwk.NodeInfo) bool {
		_, isCandidate := costs[node]
		return !isCandidate
	})
	return keepLeast(nodes, func(node fwk.NodeInfo) victims.Cost { return costs[node] }, victims.Cost.Compare)
}
