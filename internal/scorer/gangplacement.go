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

// maxOfferStep is the number of pods up to which a node is asked for each number. It is doubled from there.
const maxOfferStep = 8

// simulatedNode is a node to which a preempting job's pods are added, to see whom they would evict.
type simulatedNode struct {
	job  *jobVictims
	name string
	pods []arrival
	// evicted has the victims of those pods.
	evicted []*potentialVictim
}

func (j *jobVictims) simulate(ctx context.Context, node string) *simulatedNode {
	n := &simulatedNode{job: j, name: node, pods: slices.Clip(j.placed[node])}
	if len(n.pods) > 0 {
		n.evicted = j.choose(ctx, node, n.pods).evicted
	}
	return n
}

// offer is the cost of the further victims of some more pods on a node.
type offer struct {
	cost victims.Cost
	// pods is 0 if by the model not even one fits.
	pods int
}

func (o offer) compare(other offer) int {
	if o.pods == 0 || other.pods == 0 {
		return cmp.Compare(other.pods, o.pods)
	}
	return o.cost.CompareEach(o.pods, other.cost, other.pods)
}

// bestOffer finds the number of like pods, up to a limit, at which each costs least. One large
// victim may make room for several.
func (n *simulatedNode) bestOffer(ctx context.Context, pod arrival, limit int) offer {
	var best offer
	for count := 1; best.pods == 0 || best.cost != (victims.Cost{}); {
		choice := n.job.choose(ctx, n.name, slices.Concat(n.pods, slices.Repeat([]arrival{pod}, count)))
		if !choice.found {
			break
		}
		further := slices.DeleteFunc(except(choice.evicted, n.evicted), func(v *potentialVictim) bool {
			return v.isGroup && n.job.evicted.Has(v.disruptionUnit)
		})
		if o := (offer{priceOfAll(further).Cost, count}); o.compare(best) < 0 {
			best = o
		} else if !sparesLargerVictim(n.job.on(ctx, n.name), choice) {
			break
		}
		switch {
		case count >= limit || ctx.Err() != nil:
			return best
		case count < maxOfferStep:
			count++
		default:
			count = min(2*count, limit)
		}
	}
	return best
}

// sparesLargerVictim reports whether more pods might be cheaper each, by evicting a victim that is too large for these.
func sparesLargerVictim(node *nodeVictims, choice victimChoice) bool {
	var largest float64
	for _, v := range choice.evicted {
		largest = max(largest, v.share)
	}
	return slices.ContainsFunc(node.potential, func(v *potentialVictim) bool {
		return v.share > largest && v.CompareRank(choice.price.Cost) <= 0
	})
}

func (n *simulatedNode) add(ctx context.Context, pod arrival, count int) {
	n.pods = slices.Concat(n.pods, slices.Repeat([]arrival{pod}, count))
	n.evicted = n.job.choose(ctx, n.name, n.pods).evicted
}

// arrangement is the result of giving each waiting pod in turn the node with the cheapest victims.
type arrangement struct {
	unplaced int
	cost     victims.Cost
	// candidates has the nodes that the cycle's pod can take without displacing the gang's
	// other pod sets, and the offer of each.
	candidates map[string]offer
}

func (a arrangement) compare(other arrangement) int {
	return cmp.Or(cmp.Compare(a.unplaced, other.unplaced), a.cost.Compare(other.cost))
}

// arrange tries the cycle's pod after and before each other pod set, and returns the cheapest
// result. A large pod needs first choice of the nodes, and so does a small one that few nodes
// suit. Of equal results the latest turn wins, because it leaves the pod the most candidates.
func (j *jobVictims) arrange(ctx context.Context, job *placement.Job, hosts []*placement.Host) arrangement {
	last := len(job.Waiting) - 1
	best := j.arrangeAt(ctx, job, hosts, last)
	for turn := last - 1; turn >= 0 && best.compare(arrangement{}) > 0 && ctx.Err() == nil; turn-- {
		if a := j.arrangeAt(ctx, job, hosts, turn); a.compare(best) < 0 {
			best = a
		}
	}
	return best
}

// arrangeAt places the set of the cycle's pod after turn others.
func (j *jobVictims) arrangeAt(ctx context.Context, job *placement.Job, hosts []*placement.Host, turn int) arrangement {
	nodes := make([]*simulatedNode, len(hosts))
	for i, host := range hosts {
		nodes[i] = j.simulate(ctx, host.Name)
	}
	a := arrangement{unplaced: job.Size(), candidates: map[string]offer{}}
	job.Arrange(ctx, hosts, turn, func(set *placement.PodSet, room []int) []int {
		pod, open := arrival{set.Pod, set.Request}, nodesWithRoom(job, hosts, room)
		isOwnSet := set == &job.Waiting[0]
		if isOwnSet {
			for _, i := range open {
				a.candidates[nodes[i].name] = nodes[i].bestOffer(ctx, pod, min(room[i], set.Count))
			}
		}
		taken := a.takeBestOffers(ctx, nodes, open, room, pod, set.Count)
		if isOwnSet && turn < len(job.Waiting)-1 {
			// The sets that follow count on the nodes that this one did not take.
			for i, node := range nodes {
				if taken[i] == 0 {
					delete(a.candidates, node.name)
				}
			}
		}
		return taken
	})
	return a
}

// takeBestOffers adds like pods to the open nodes, and returns how many each has got.
func (a *arrangement) takeBestOffers(
	ctx context.Context, nodes []*simulatedNode, open, room []int, pod arrival, count int,
) []int {
	offers, taken := make([]offer, len(nodes)), make([]int, len(nodes))
	for _, i := range open {
		offers[i] = nodes[i].bestOffer(ctx, pod, min(room[i], count))
	}
	for count > 0 && len(open) > 0 {
		i := slices.MinFunc(open, func(i, j int) int { return offers[i].compare(offers[j]) })
		if offers[i].pods == 0 {
			break
		}
		// An offer for more pods than are left has only to be made again.
		if o := offers[i]; o.pods <= count {
			nodes[i].add(ctx, pod, o.pods)
			a.cost, a.unplaced = a.cost.Add(o.cost), a.unplaced-o.pods
			taken[i], count = taken[i]+o.pods, count-o.pods
		}
		offers[i] = offer{}
		if limit := min(room[i]-taken[i], count); limit > 0 {
			offers[i] = nodes[i].bestOffer(ctx, pod, limit)
		}
	}
	return taken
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
// that annotation, the cluster is one domain. The hosts have none of the potential victims.
func (c *cycle) arrangeByDomain(
	ctx context.Context, victims *jobVictims, job placement.Job,
	hosts []*placement.Host, feasible func(*placement.Host) bool,
) map[string]arrangement {
	arrangements := map[string]arrangement{}
	simulateJob(ctx, job, feasible, func(ctx context.Context, job *placement.Job) {
		domains := map[string][]*placement.Host{}
		for _, host := range hosts {
			if value, allowed := c.within.domainOf(host.Object); allowed {
				domains[value] = append(domains[value], host)
			}
		}
		for value, hosts := range domains {
			arrangements[value] = victims.arrange(ctx, job, hosts)
		}
	})
	return arrangements
}

// keepCheapest compares the victims of the whole job, since its first pod decides the domain.
func (r *domainRequirement) keepCheapest(arrangements map[string]arrangement) {
	of := func(value string) arrangement { return arrangements[value] }
	r.values = sets.New(keepLeast(r.values.UnsortedList(), of, arrangement.compare)...)
}

// withCheapestVictims keeps the feasible nodes on which the pod's victims cost least.
// Upstream places a gang once, in an order of its own, so each pod must leave the others
// the nodes that they need.
func (c *cycle) withCheapestVictims(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	offers, like := map[string]offer{}, 1
	if c.gang != nil && len(c.gang.Waiting) > 0 {
		like = c.gang.Waiting[0].Count
	}
	if c.gang != nil && len(c.gang.Waiting) > 1 {
		feasible := c.feasibleHost(sets.New(nodes...).Has)
		for _, a := range c.arrangeByDomain(ctx, c.preemption.jobVictims, *c.gang, c.hosts(), feasible) {
			maps.Copy(offers, a.candidates)
		}
	}
	if len(offers) == 0 {
		ctx, cancel := context.WithTimeout(ctx, planTimeout)
		defer cancel()
		for _, node := range nodes {
			name := node.Node().Name
			offers[name] = c.preemption.simulate(ctx, name).bestOffer(ctx, arrival{c.pod, c.request}, like)
		}
	}
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node fwk.NodeInfo) bool {
		_, isCandidate := offers[node.Node().Name]
		return !isCandidate
	})
	return keepLeast(nodes, func(node fwk.NodeInfo) offer { return offers[node.Node().Name] }, offer.compare)
}
