package victims

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
)

// Finding the fewest victims is a covering problem, so the work is bounded. Trying one set of
// victims on the model takes about as long as stepsPerPlan steps of the search.
const (
	maxSteps     = 2_000_000
	stepsPerPlan = 500
)

// Search looks for pods whose eviction would make room for one that waits.
//
// It never chooses a pod of higher priority or of the same workload, one that is tied to its
// node or has opted out of eviction, or more pods than a PodDisruptionBudget allows.
type Search struct {
	Resolver *placement.Resolver
	Pod      *corev1.Pod
	Request  *placement.Request
	Budgets  []*policyv1.PodDisruptionBudget
	// Now decides whether an opt-out that has a duration still holds.
	Now time.Time
}

// Candidate is a node on which the pod fits once the victims have left, by Kubernetes' allocator too.
type Candidate struct {
	Node    *clusterstate.Node
	Victims []*corev1.Pod
	// Fewest is set if no smaller number of victims would do on any node.
	Fewest bool
}

// victim is a pod that may be evicted.
type victim struct {
	pod    *corev1.Pod
	cost   Cost
	budget *budget
	// frees is indexed like its node's deficits, and is the most that the pod's leaving could free.
	frees []int64
}

// nodeSearch is the search on one node.
type nodeSearch struct {
	*clusterstate.Node
	// potential has the cheapest victims first.
	potential []*victim
	// deficits has how many whole GPUs must be freed at least, and then each other resource that
	// is short. mostFreed has the most of each that one victim frees.
	deficits, mostFreed []int64
	// atLeast is a number of victims below which none will do.
	atLeast int
}

type run struct {
	*Search
	budgets   budgets
	stepsLeft int
}

// Run returns the fewest victims on any of the nodes, and of as many the cheapest that it finds.
// It returns nil if there are none. The pod must not fit any of the nodes as they are.
func (s *Search) Run(ctx context.Context, nodes []*clusterstate.Node) *Candidate {
	r := &run{Search: s, budgets: parseBudgets(s.Budgets), stepsLeft: maxSteps}
	var searches []*nodeSearch
	for _, n := range nodes {
		if ns := r.newNodeSearch(ctx, n); ns.atLeast <= len(ns.potential) {
			searches = append(searches, ns)
		}
	}
	slices.SortStableFunc(searches, func(a, b *nodeSearch) int {
		return cmp.Or(
			cmp.Compare(a.atLeast, b.atLeast),
			a.potential[0].cost.Compare(b.potential[0].cost),
			cmp.Compare(a.deficits[0], b.deficits[0]),
		)
	})
	// A node that would not do without all of its potential victims is left out, but checking that is costly.
	possible := map[*nodeSearch]bool{}
	isPossible := func(ns *nodeSearch) bool {
		if _, known := possible[ns]; !known {
			possible[ns] = r.fitsWithout(ctx, ns, ns.potential)
		}
		return possible[ns]
	}

	// The quick answer stands if the exact search runs out of steps.
	var quick *Candidate
	most := 0
	for _, ns := range searches {
		most = max(most, len(ns.potential))
		if quick == nil && isPossible(ns) {
			quick = r.reprieve(ctx, ns)
		}
	}
	if quick != nil {
		most = len(quick.Victims)
	}
	r.stepsLeft = maxSteps
	for size := 1; size <= most; size++ {
		for _, ns := range searches {
			if ns.atLeast > size || size > len(ns.potential) || !isPossible(ns) {
				continue
			}
			if chosen := r.choose(ctx, ns, nil, ns.potential, size); chosen != nil {
				return newCandidate(ns, chosen, true)
			}
			if r.stepsLeft > 0 && ctx.Err() == nil {
				continue
			}
			if quick != nil {
				quick.Fewest = size == most
			}
			return quick
		}
	}
	return quick
}

func newCandidate(ns *nodeSearch, victims []*victim, fewest bool) *Candidate {
	return &Candidate{Node: ns.Node, Victims: podsOf(victims), Fewest: fewest}
}

func podsOf(victims []*victim) []*corev1.Pod {
	pods := make([]*corev1.Pod, len(victims))
	for i, v := range victims {
		pods[i] = v.pod
	}
	return pods
}

func (r *run) mayEvict(pod *corev1.Pod) bool {
	return schedulinghelpers.PodPriority(pod) <= schedulinghelpers.PodPriority(r.Pod) &&
		!workload.Same(pod, r.Pod) && !workload.IsTiedToNode(pod) && evict.OptOut(pod, r.Now) == ""
}

func (r *run) newNodeSearch(ctx context.Context, n *clusterstate.Node) *nodeSearch {
	ns := &nodeSearch{Node: n, deficits: []int64{0}}
	// A shortage is that of one alternative, and another may take fewer victims.
	if s := r.Request.Plan(ctx, n, placement.Strategy{}).Shortage; s != nil && s.Whole && !r.Request.HasAlternatives() {
		ns.deficits[0] = int64(s.Needed - s.Free)
	}
	short := r.Request.Insufficient(n)
	for _, name := range short {
		ns.deficits = append(ns.deficits, r.Request.Resources().Of(name)-n.Left(name))
	}
	for _, pod := range n.Pods {
		budget, allowed := r.budgets.of(pod)
		if !allowed || !r.mayEvict(pod) {
			continue
		}
		// A pod that holds only a little of a GPU can still free all of it.
		v := &victim{pod: pod, cost: CostOf(pod, schedulinghelpers.PodPriority(pod)), budget: budget}
		v.frees = []int64{int64(n.DeviceCount(pod))}
		requests := workload.RequestsOf(pod)
		for _, name := range short {
			v.frees = append(v.frees, requests.Of(name))
		}
		if slices.Max(v.frees) > 0 {
			ns.potential = append(ns.potential, v)
		}
	}
	slices.SortStableFunc(ns.potential, func(a, b *victim) int {
		return cmp.Or(a.cost.Compare(b.cost), slices.Compare(a.frees, b.frees))
	})
	ns.setBounds()
	return ns
}

// setBounds finds how many of the largest victims each deficit alone takes.
func (ns *nodeSearch) setBounds() {
	ns.atLeast, ns.mostFreed = 1, make([]int64, len(ns.deficits))
	for i, deficit := range ns.deficits {
		freed := make([]int64, len(ns.potential))
		for j, v := range ns.potential {
			freed[j], ns.mostFreed[i] = v.frees[i], max(ns.mostFreed[i], v.frees[i])
		}
		slices.Sort(freed)
		count := 0
		for ; deficit > 0 && count < len(freed); count++ {
			deficit -= freed[len(freed)-1-count]
		}
		if deficit > 0 {
			count++
		}
		ns.atLeast = max(ns.atLeast, count)
	}
}

// reprieve returns a set of victims from which none can be spared, or nil if that breaks a budget.
func (r *run) reprieve(ctx context.Context, ns *nodeSearch) *Candidate {
	// Pods under a budget are spared first, then those of higher priority, and then the small,
	// since a few large victims can stand in for many small ones.
	order := slices.Clone(ns.potential)
	slices.SortStableFunc(order, func(a, b *victim) int {
		unprotected := func(v *victim) int {
			if v.budget == nil {
				return 1
			}
			return 0
		}
		return cmp.Or(cmp.Compare(unprotected(a), unprotected(b)), cmp.Compare(b.cost.priority, a.cost.priority))
	})
	leaving := order
	victims := Reprieve(order, func(v *victim) bool {
		fewer := slices.DeleteFunc(slices.Clone(leaving), func(other *victim) bool { return other == v })
		fits := r.fitsWithout(ctx, ns, fewer)
		if fits {
			leaving = fewer
		}
		return fits
	})
	if len(victims) == 0 || !withinBudgets(victims) {
		return nil
	}
	return newCandidate(ns, victims, true)
}

// choose completes a set of victims with that many more of the rest, or returns nil.
func (r *run) choose(ctx context.Context, ns *nodeSearch, chosen, rest []*victim, more int) []*victim {
	r.stepsLeft--
	if r.stepsLeft <= 0 || !ns.couldCover(chosen, more) || !withinBudgets(chosen) {
		return nil
	}
	if more == 0 {
		if r.fitsWithout(ctx, ns, chosen) {
			return chosen
		}
		return nil
	}
	for i := 0; i+more <= len(rest); i++ {
		if found := r.choose(ctx, ns, append(chosen, rest[i]), rest[i+1:], more-1); found != nil {
			return found
		}
	}
	return nil
}

// couldCover reports whether some victims, and that many more of the largest, could make up all deficits.
func (ns *nodeSearch) couldCover(chosen []*victim, more int) bool {
	for i, deficit := range ns.deficits {
		for _, v := range chosen {
			deficit -= v.frees[i]
		}
		if deficit > int64(more)*ns.mostFreed[i] {
			return false
		}
	}
	return true
}

func (r *run) fitsWithout(ctx context.Context, ns *nodeSearch, victims []*victim) bool {
	if !ns.couldCover(victims, 0) {
		return false
	}
	r.stepsLeft -= stepsPerPlan
	fits, _ := r.Resolver.Feasible(ctx, r.Pod, r.Request, ns.Without(podsOf(victims)...)) // False on an error.
	return fits
}
