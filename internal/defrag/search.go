package defrag

import (
	"math"
	"slices"
	"time"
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
	// evictsNone is set if the victims draw on no allowance.
	evictsNone bool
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
		if s.try(d, o, pending[1:], moves, done) {
			return true
		}
		if s.isSpent() || d.victim != nil && !s.thorough {
			return false
		}
	}
	if !hasOption && !s.isSpent() && s.homeless == nil {
		s.homeless = d.victim
	}
	return false
}

func (s *search) try(d *demand, o *option, rest []*demand, moves int, done func() bool) bool {
	before := o.site.state
	o.site.state, s.placed = o.next, append(s.placed, placed{d, o.site})
	defer func() { o.site.state, s.placed = before, s.placed[:len(s.placed)-1] }()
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

func (s *search) allows(site *site, d *demand) bool {
	s.steps -= 2
	return !site.closed && (d.victim == nil || !site.isUnwanted) &&
		(s.mayHost == nil || s.mayHost(site, d)) && d.rules.allows(site.base.Object)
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
