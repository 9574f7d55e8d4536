package defrag

import (
	"cmp"
	"container/heap"
	"iter"
	"math"
	"slices"
	"time"

	"github.com/gpupack/gpupack/internal/placement"
)

// unlimited is a number of moves that no plan reaches.
const unlimited = math.MaxInt32

// search places pods on paper, and goes back on a choice that leads nowhere.
//
// A pod takes a node as it is, or after a clearance of it. The victims then need places in turn.
type search struct {
	*world
	// mayLeave says which pods can be cleared away, and costOf at what cost.
	mayLeave func(*resident) bool
	costOf   func(*resident) cost
	// mayHost, if set, limits the sites beyond the scheduler's filters. prefer, if set, orders those
	// that are otherwise as good.
	mayHost func(*site, *demand) bool
	prefer  func(a, b *site) int
	// vanish is set if the victims need no places, as when they are waited for.
	vanish bool
	// thorough is set to try every place for a replacement, also those that others must leave. It
	// otherwise gets only the best of the free ones.
	thorough bool

	// placed has the choices so far. A pod's last one counts.
	placed []placed
	// wantedMore is set if the limit on moves ruled out a choice, and skipped if anything else did
	// that might have led to a plan.
	wantedMore, skipped bool
	// homeless is the first victim that found no place, and refused the first that an allowance kept.
	homeless *resident
	refused  *StayingPod
	// hasRoom remembers whether a victim fits another node as it is at first.
	hasRoom map[*resident]bool
}

type placed struct {
	*demand
	site *site
}

// option is a way to place one pod.
type option struct {
	site *site
	// node is the site's, without the displaced replacements. Those give way to a pod of the target.
	node      *nodeState
	displaced []*demand
	clearance
	// later has the site's costlier clearances.
	later []clearance
}

// newSearch returns one that moves pods, on sites whose moves so far are forgotten.
func (w *world) newSearch() *search {
	for _, s := range w.sites {
		s.state = newNodeState(s.base)
	}
	return &search{
		world: w, costOf: costOfMoving, hasRoom: map[*resident]bool{},
		mayLeave: func(r *resident) bool { return w.ownReason(r) == "" },
	}
}

func costOfMoving(r *resident) cost {
	return cost{
		moves: 1, priority: int64(r.priority) - math.MinInt32 + 1,
		gpuTime: int64(r.runTime/time.Second) * int64(r.size.share), share: r.size.share,
	}
}

func (s *search) isSpent() bool { return s.steps <= 0 || s.ctx.Err() != nil }

// place finds nodes for the pending pods with at most so many more moves, and then asks done.
// Whatever that says, it leaves the sites as it found them.
func (s *search) place(pending []*demand, moves int, done func() bool) bool {
	if len(pending) == 0 {
		return done()
	}
	d, hasOption := pending[0], false
	for o := range s.optionsFor(d, moves) {
		hasOption = true
		if s.try(d, &o, pending[1:], moves, done) {
			return true
		}
		if s.isSpent() || d.victim != nil && !s.thorough {
			return false
		}
	}
	if !hasOption && s.homeless == nil {
		s.homeless = d.victim
	}
	return false
}

func (s *search) try(d *demand, o *option, rest []*demand, moves int, done func() bool) bool {
	next := s.enter(d, o, moves)
	if next == nil {
		return false
	}
	before := o.site.state
	o.site.state, s.placed = next, append(s.placed, placed{d, o.site})
	defer func() { o.site.state, s.placed = before, s.placed[:len(s.placed)-1] }()
	if (d.victim == nil || len(o.victims) > 0) && !s.peerFilterOf(d).allows(next.Object) {
		return false
	}
	if s.vanish {
		return s.place(rest, moves, done)
	}
	draw(o.victims, 1)
	defer draw(o.victims, -1)
	pending := slices.Concat(rest, o.displaced)
	for _, r := range o.victims {
		pending = append(pending, r.replacement())
	}
	slices.SortStableFunc(pending, compareDemands)
	return s.place(pending, moves-len(o.victims), done)
}

// enter returns the option's node with the pod on it, or nil. It may add to the option's victims.
func (s *search) enter(d *demand, o *option, moves int) *nodeState {
	if !s.mayEvict(o.victims) || s.isFutile(d, o) {
		return nil
	}
	if next := s.after(o.site, o.node, o.victims, d); next != nil {
		return next
	}
	larger, found := s.enlarge(o.site, o.node, d, o.victims)
	if !found {
		return nil
	}
	s.skipped, o.clearance = true, larger
	if len(o.victims) > moves {
		s.wantedMore = true
		return nil
	}
	if !s.mayEvict(o.victims) {
		return nil
	}
	return s.after(o.site, o.node, o.victims, d)
}

func (s *search) mayEvict(victims []*resident) bool {
	if s.vanish {
		return true
	}
	r, reason := overdraws(victims)
	if r != nil && s.refused == nil {
		s.refused = &StayingPod{r.pod, reason}
	}
	return r == nil
}

// isFutile spares the quick search the options whose victims plainly have nowhere to go.
func (s *search) isFutile(d *demand, o *option) bool {
	if s.thorough || s.vanish || len(o.victims) == 0 {
		return false
	}
	var stuck *resident
	needed, left := s.shareOn(o.site, d), o.node.freeShare
	for _, r := range o.victims {
		if s.fitsElsewhere(r) {
			left += r.size.share
		} else {
			stuck = r
		}
	}
	// Parts of GPUs are rounded.
	if stuck == nil || needed <= left+len(o.node.Allocations) {
		return false
	}
	s.homeless = cmp.Or(s.homeless, stuck)
	return true
}

func (s *search) fitsElsewhere(r *resident) bool {
	fits, known := s.hasRoom[r]
	if !known {
		fits = slices.ContainsFunc(s.sites, func(other *site) bool {
			return other != r.site && s.fitsAsItIs(other, r.replacement())
		})
		s.hasRoom[r] = fits
	}
	return fits
}

func (s *search) fitsAsItIs(site *site, d *demand) bool {
	return mayHaveRoom(site, d) && s.planOn(site.state, d) != nil && s.allows(site, d)
}

// mayHaveRoom is a quick test for a replacement, which most nodes of a busy cluster fail.
func mayHaveRoom(site *site, d *demand) bool {
	return !site.closed && (d.victim.size.share == 0 || site.state.freeShare > 0 || site.state.Counted)
}

func (s *search) allows(site *site, d *demand) bool {
	s.steps -= 2
	return !site.closed && (s.mayHost == nil || s.mayHost(site, d)) && d.rules.allows(site.base.Object)
}

// compareDemands puts the target's pods first, in their order, and then the largest replacements.
func compareDemands(a, b *demand) int {
	switch {
	case a.victim != nil && b.victim != nil:
		return b.victim.size.compare(a.victim.size)
	case a.victim == nil && b.victim == nil:
		return 0
	case a.victim == nil:
		return -1
	}
	return 1
}

// optionsFor yields the ways to place a pod, the best first.
func (s *search) optionsFor(d *demand, moves int) iter.Seq[option] {
	return func(yield func(option) bool) {
		if d.victim != nil {
			for _, site := range s.freePlaces(d) {
				if !yield(option{site: site, node: site.state}) {
					return
				}
			}
			if !s.thorough {
				return
			}
			if moves == 0 {
				s.wantedMore = true
				return
			}
		}
		s.yieldClearances(d, moves, yield)
	}
}

func (s *search) yieldClearances(d *demand, moves int, yield func(option) bool) {
	options := &optionHeap{prefer: s.prefer}
	for _, site := range s.sites[s.firstSiteFor(d):] {
		if !s.allows(site, d) {
			continue
		}
		o := option{site: site, node: site.state}
		if d.victim == nil {
			o.node, o.displaced = s.withoutReplacements(site)
		}
		found := s.clearancesOn(site, o.node, d)
		s.skipped = s.skipped || found.partial
		// A replacement has been offered the nodes that it fits as they are.
		if len(found.list) > 0 && (d.victim == nil || s.planOn(o.node, d) == nil) {
			o.clearance, o.later = found.list[0], found.list[1:]
			options.list = append(options.list, o)
		}
	}
	for heap.Init(options); options.Len() > 0; {
		s.steps -= 4
		first := &options.list[0]
		if len(first.victims) > moves {
			s.wantedMore = true
			return
		}
		if !yield(*first) {
			return
		}
		if len(first.later) == 0 {
			heap.Pop(options)
		} else {
			first.clearance, first.later = first.later[0], first.later[1:]
			heap.Fix(options, 0)
		}
	}
}

// firstSiteFor keeps a thorough search from trying like pods of a gang in each order.
func (s *search) firstSiteFor(d *demand) int {
	if !s.thorough || d.victim != nil || len(s.placed) == 0 {
		return 0
	}
	if last := s.placed[len(s.placed)-1]; last.isLike(d) {
		return last.site.index
	}
	return 0
}

func (s *search) withoutReplacements(site *site) (*nodeState, []*demand) {
	n := site.state
	first := slices.IndexFunc(n.arrivals, func(d *demand) bool { return d.victim != nil })
	if first < 0 {
		return n, nil
	}
	if n.withoutReplacements == nil {
		n.withoutReplacements = s.rebuild(site, n.leaving, n.arrivals[:first:first])
	}
	return n.withoutReplacements, n.arrivals[first:]
}

// maxComparedPlaces is how many of the fullest nodes the quick search plans a replacement on.
const maxComparedPlaces = 8

// freePlaces returns nodes that a replacement fits as they are, the best first.
func (s *search) freePlaces(d *demand) []*site {
	var sites []*site
	for _, site := range s.sites {
		if mayHaveRoom(site, d) {
			sites = append(sites, site)
		}
	}
	s.steps -= len(s.sites)/4 + 2*len(sites)
	only := s.onlySiteOfReplicas(d)
	byPreference := func(a, b *site) int {
		switch {
		case a == only || b == only:
			return compareBools(a == only, b == only)
		case s.prefer != nil:
			return s.prefer(a, b)
		}
		return 0
	}
	slices.SortFunc(sites, func(a, b *site) int {
		return cmp.Or(byPreference(a, b), a.state.freeShare-b.state.freeShare, a.index-b.index)
	})
	filter, plans := s.peerFilterOf(d), map[*site]*placement.Plan{}
	places := sites[:0]
	for _, site := range sites {
		if len(places) == maxComparedPlaces && !s.thorough {
			break
		}
		if plan := s.planOn(site.state, d); plan != nil && s.allows(site, d) && filter.allows(site.base.Object) {
			places, plans[site] = append(places, site), plan
		}
	}
	slices.SortStableFunc(places, func(a, b *site) int {
		pa, pb := plans[a], plans[b]
		return cmp.Or(compareBools(pa.BesideReplica, pb.BesideReplica), byPreference(a, b), pa.Compare(pb))
	})
	return places
}

// onlySiteOfReplicas returns the node that has all other pods of a replica's owner, or nil. The
// scheduler keeps a service on a second node where it can, and so does a move.
func (s *search) onlySiteOfReplicas(d *demand) *site {
	if d.owner == "" {
		return nil
	}
	sites := slices.Clip(s.replicaSites()[d.owner])
	for _, p := range s.placed {
		sites = append(sites, p.site)
	}
	var only *site
	for _, site := range sites {
		if site == only || !site.state.hasReplica(d.owner) {
			continue
		}
		if only != nil {
			return nil
		}
		only = site
	}
	return only
}

// compareBools puts false first.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

// optionHeap has each site's cheapest option that is yet to be tried.
type optionHeap struct {
	list   []option
	prefer func(a, b *site) int
}

func (h *optionHeap) Len() int      { return len(h.list) }
func (h *optionHeap) Swap(i, j int) { h.list[i], h.list[j] = h.list[j], h.list[i] }
func (*optionHeap) Push(any)        {}

func (h *optionHeap) Pop() any {
	h.list = h.list[:len(h.list)-1]
	return nil
}

func (h *optionHeap) Less(i, j int) bool {
	a, b := &h.list[i], &h.list[j]
	order := a.cost.compare(b.cost)
	if order == 0 && h.prefer != nil {
		order = h.prefer(a.site, b.site)
	}
	return cmp.Or(order, a.node.freeShare-b.node.freeShare, a.site.index-b.site.index) < 0
}
