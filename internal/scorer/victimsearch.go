package scorer

import (
	"cmp"
	"context"
	"iter"
	"math/bits"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// The cheapest victims are a covering problem, so the search on a node is bounded. It tries further
// sets of GPUs until it has made maxPlansPerNode plans, and other victims on one set until it has
// made maxPlansPerSet there. It looks at the sets of at most maxSearchedGPUs.
const (
	maxPlansPerNode = 1024
	maxPlansPerSet  = 96
	maxSearchedGPUs = 16
)

// victimSearch finds the cheapest victims on one node, by the model.
//
// Upstream spares pods one by one in a fixed order. That keeps a pod which is alone in the way on one
// GPU, and then evicts many from another. This search asks which GPUs to clear, and only then whom to spare.
type victimSearch struct {
	*nodeVictims
	arrivals []arrival
	// running leaves out the potential victims that cost nothing, which always go.
	running []*potentialVictim

	best  []*potentialVictim
	price price
	found bool
	// plans counts those made so far. No victims are tried again once it has reached planLimit.
	plans, planLimit int
}

// victimChoice is the result of a victimSearch.
type victimChoice struct {
	// evicted includes the victims that cost nothing.
	evicted []*potentialVictim
	price   price
	// found is false if by the model the pods do not fit whoever goes.
	found bool
	plans int
}

// victimQuery asks for the victims of some pods together.
type victimQuery struct {
	pods []arrival
	// paid has the PodGroups that are evicted elsewhere, and so cost nothing more.
	paid sets.Set[*disruptionUnit]
	// toBeat, if set, is the price that the caller has elsewhere. Unless some victims cost less, the
	// choice has that price and none of them.
	toBeat *price
}

func (n *nodeVictims) cheapest(ctx context.Context, query victimQuery) victimChoice {
	s := &victimSearch{nodeVictims: n, arrivals: slices.Concat(n.nominees, query.pods)}
	if query.toBeat != nil {
		s.price, s.found = *query.toBeat, true
	}
	var free []*potentialVictim
	for _, v := range n.potential {
		if v.price == (price{}) || v.isGroup && query.paid.Has(v.disruptionUnit) {
			free = append(free, v)
		} else {
			s.running = append(s.running, v)
		}
	}
	if ctx.Err() == nil {
		s.run(ctx)
	}
	return victimChoice{evicted: append(free, s.best...), price: s.price, found: s.found, plans: s.plans}
}

func (s *victimSearch) run(ctx context.Context) {
	// Most nodes that a gang is offered need no victims, and nearly all of a single pod's do.
	if !s.found && s.try(ctx, nil) == placement.Fits {
		s.found = true
		return
	}
	emptied := s.with(nil)
	admitted, reason := admit(ctx, emptied, s.arrivals)
	if reason != placement.Fits {
		s.found = false
		return
	}
	need := needOf(emptied, admitted)
	for onSet := range s.victimsOfSets(need) {
		// No later set of whole GPUs costs less.
		isDearer := need.whole && !s.isCheaper(priceOfAll(onSet))
		if isDearer || s.plans >= maxPlansPerNode || ctx.Err() != nil {
			break
		}
		s.planLimit = s.plans + maxPlansPerSet
		switch s.try(ctx, onSet) {
		case placement.Fits:
			s.branch(ctx, nil, onSet)
		case placement.InsufficientResources:
			s.branch(ctx, nil, append(except(s.running, onSet), onSet...))
		default:
		}
	}
	// Devices whose GPU is not known belong to no set.
	if !s.found || need.unplaced {
		s.planLimit = s.plans + maxPlansPerSet
		s.branch(ctx, nil, s.running)
	}
}

func (s *victimSearch) try(ctx context.Context, evicted []*potentialVictim) placement.Reason {
	s.plans += len(s.arrivals)
	_, reason := admit(ctx, s.with(except(s.running, evicted)), s.arrivals)
	return reason
}

// branch spares or evicts each of the undecided, given that the pods fit if all of those go too.
// Its first result is that of sparing whom it can, in order.
func (s *victimSearch) branch(ctx context.Context, evicted, undecided []*potentialVictim) {
	price := priceOfAll(evicted)
	switch {
	case !s.isCheaper(price):
	case len(undecided) == 0:
		s.best, s.price, s.found = evicted, price, true
	default:
		canSpare := s.try(ctx, slices.Concat(evicted, undecided[1:])) == placement.Fits
		if canSpare {
			s.branch(ctx, evicted, undecided[1:])
		}
		if !canSpare || s.plans < s.planLimit {
			s.branch(ctx, append(slices.Clip(evicted), undecided[0]), undecided[1:])
		}
	}
}

func except[T comparable](all, some []T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(v T) bool { return slices.Contains(some, v) })
}

// gpuNeed is what the arriving pods take of a node's GPUs.
type gpuNeed struct {
	// usable has the GPUs that could have room for any of them.
	usable allocator.Set
	// whole is set if they take so many GPUs entirely. Otherwise they use at most so many.
	whole bool
	count int
	// unplaced is set if they take devices that are only counted.
	unplaced bool
}

func needOf(emptied, admitted *clusterstate.Node) gpuNeed {
	need := gpuNeed{whole: true}
	var taken allocator.Set
	for _, a := range admitted.Allocations[len(emptied.Allocations):] {
		need.count += max(a.Replicas, 1)
		if gpu := a.Device.GPU; gpu == clusterstate.NoGPU || emptied.Share(&a) < 1 {
			need.whole, need.unplaced = false, need.unplaced || gpu == clusterstate.NoGPU
		} else {
			taken |= allocator.SetOf(gpu)
		}
	}
	need.whole = need.whole && taken.Len() == need.count
	for i := range emptied.GPUs {
		if !need.whole || taken.Has(i) || emptied.FreeGPUs().Has(i) {
			need.usable |= allocator.SetOf(i)
		}
	}
	return need
}

// victimsOfSets yields the potential victims on each set of GPUs that might be enough to clear, the cheapest first.
func (s *victimSearch) victimsOfSets(need gpuNeed) iter.Seq[[]*potentialVictim] {
	var busy allocator.Set
	for _, v := range s.running {
		busy |= v.gpus & need.usable
	}
	gpus := slices.SortedStableFunc(busy.All(), func(a, b int) int {
		return s.priceOn(allocator.SetOf(a)).compare(s.priceOn(allocator.SetOf(b)))
	})
	gpus = gpus[:min(len(gpus), maxSearchedGPUs)]
	// A set may need more GPUs than are lacking, as when the free ones are not linked.
	least := 0
	if need.whole {
		least = need.count - (need.usable &^ busy).Len()
	}

	type pricedSet struct {
		gpus  allocator.Set
		price price
	}
	var candidates []pricedSet
	for mask := range uint(1) << len(gpus) {
		if size := bits.OnesCount(mask); size < least || size > need.count {
			continue
		}
		var set allocator.Set
		for i := range allocator.Set(mask).All() {
			set |= allocator.SetOf(gpus[i])
		}
		// Whole GPUs take all of their pods.
		if price := s.priceOn(set); !need.whole || s.isCheaper(price) {
			candidates = append(candidates, pricedSet{set, price})
		}
	}
	slices.SortStableFunc(candidates, func(a, b pricedSet) int {
		return cmp.Or(a.price.compare(b.price), cmp.Compare(a.gpus.Len(), b.gpus.Len()))
	})
	return func(yield func([]*potentialVictim) bool) {
		var last []*potentialVictim
		for i, set := range candidates {
			onSet := slices.DeleteFunc(
				slices.Clone(s.running),
				func(v *potentialVictim) bool { return v.gpus&set.gpus == 0 },
			)
			// A pod of several GPUs makes many sets the same.
			if (i == 0 || !slices.Equal(onSet, last)) && !yield(onSet) {
				return
			}
			last = onSet
		}
	}
}

func (s *victimSearch) priceOn(gpus allocator.Set) price {
	var sum price
	for _, v := range s.running {
		if v.gpus&gpus != 0 {
			sum = sum.add(v.price)
		}
	}
	return sum
}

func (s *victimSearch) isCheaper(price price) bool { return !s.found || price.compare(s.price) < 0 }
