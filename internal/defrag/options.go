package defrag

import (
	"cmp"
	"container/heap"
	"iter"
	"slices"
)

// option is a way to place one pod.
type option struct {
	site *site
	// node is the site's, without the displaced replacements. Those give way to a pod of the target.
	node      *nodeState
	displaced []*demand
	clearance
	// next is the node with the pod on it.
	next *nodeState
	// later has the site's costlier clearances.
	later []clearance
}

// optionsFor yields the ways to place a pod with at most so many victims, the best first.
func (s *search) optionsFor(d *demand, moves int) iter.Seq[*option] {
	return func(yield func(*option) bool) {
		if d.victim != nil {
			for _, site := range s.freePlaces(d) {
				if !yield(&option{site: site, next: s.with(site.state, d)}) {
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

// yieldClearances tries a clearance on the model only when it is the cheapest that is left.
func (s *search) yieldClearances(d *demand, moves int, yield func(*option) bool) {
	hopeless := map[*site]bool{}
	for options := s.firstOptions(d); options.Len() > 0 && !s.isSpent(); {
		s.steps -= 4
		o := options.next()
		if len(o.victims) > moves {
			s.wantedMore = true
			return
		}
		if hopeless[o.site] || !s.mayEvict(o.victims) || s.isFutile(d, &o) {
			continue
		}
		if o.next = s.enter(d, &o, o.victims); o.next != nil {
			if !yield(&o) {
				return
			}
		} else if victims := s.enlarge(d, &o); victims != nil {
			s.skipped, o.clearance, o.later = true, s.newClearance(victims), nil
			options.add(o)
		} else {
			// That more pods leave can only help, unless the pod wants to be near some.
			hopeless[o.site] = len(affinityTerms(d.pod)) == 0
		}
	}
}

func (s *search) firstOptions(d *demand) *optionHeap {
	options := &optionHeap{prefer: s.prefer}
	for _, site := range s.sites[s.firstSiteFor(d):] {
		if !s.allows(site, d) {
			continue
		}
		o := option{site: site, node: site.state}
		if d.victim == nil {
			o.node, o.displaced = s.withoutReplacements(site)
		} else if s.planOn(o.node, d) != nil {
			continue // It is among the free places.
		}
		found := s.clearancesOn(site, o.node, d)
		s.skipped = s.skipped || found.partial
		if len(found.list) > 0 {
			o.clearance, o.later = found.list[0], found.list[1:]
			options.list = append(options.list, o)
		}
	}
	heap.Init(options)
	return options
}

// enter returns an option's node once some victims have left and the pod has come, or nil if it may not.
func (s *search) enter(d *demand, o *option, victims []*resident) *nodeState {
	next := s.after(o.site, o.node, victims, d)
	if next == nil {
		return nil
	}
	before := o.site.state
	o.site.state = next
	defer func() { o.site.state = before }()
	if !s.peerFilterOf(d).allows(next.Object) {
		return nil
	}
	return next
}

// enlarge adds to an option's victims, which have turned out not to be enough, or returns nil. It
// starts from all pods that may leave, and spares the costliest first.
func (s *search) enlarge(d *demand, o *option) []*resident {
	victims := s.candidatesOn(o.site, o.node)
	if len(victims) == len(o.victims) || s.enter(d, o, victims) == nil {
		return nil
	}
	for _, r := range slices.Backward(slices.Clone(victims)) {
		fewer := slices.DeleteFunc(slices.Clone(victims), func(other *resident) bool { return other == r })
		if !slices.Contains(o.victims, r) && s.enter(d, o, fewer) != nil {
			victims = fewer
		}
	}
	return victims
}

func (s *search) mayEvict(victims []*resident) bool {
	if s.evictsNone {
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

// optionHeap has each site's cheapest option that is yet to be tried.
type optionHeap struct {
	list   []option
	prefer func(a, b *site) int
}

func (h *optionHeap) Len() int      { return len(h.list) }
func (h *optionHeap) Swap(i, j int) { h.list[i], h.list[j] = h.list[j], h.list[i] }

// Push is told of an option that has been appended.
func (*optionHeap) Push(any) {}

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

func (h *optionHeap) add(o option) {
	h.list = append(h.list, o)
	heap.Push(h, nil)
}

// next takes the cheapest option out, and puts its site's next one in.
func (h *optionHeap) next() option {
	o := h.list[0]
	if len(o.later) == 0 {
		heap.Pop(h)
	} else {
		h.list[0].clearance, h.list[0].later = o.later[0], o.later[1:]
		heap.Fix(h, 0)
	}
	return o
}
