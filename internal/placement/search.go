package placement

import (
	"cmp"
	"slices"
)

// maxSearchWork bounds the candidates that one search looks at, to a few milliseconds' worth.
// Kubernetes' own search has no such bound, and decides where this one gives up.
const maxSearchWork = 1 << 17

// maxProblemSize bounds the devices that a problem's alternatives select in all, and so the memory
// that it takes. Nothing limits how many claims a pod has.
const maxProblemSize = 1 << 15

// search decides whether any choice of devices serves all steps, and adds one to the plan.
//
// Kubernetes' allocator tries every order of the devices before it says no, which takes seconds
// for eight requests. This search takes the largest requests first, leaves a branch as soon as the
// rest cannot fit by count or by size, and tries only one of the choices that mirror each other.
func (p *planner) search(steps []step) Reason {
	if first := withinProblemSize(steps); len(first) < len(steps) {
		return p.refute(first)
	}
	s := newSearch(p.newProblem(steps))
	if s.chooseAlternatives(0) {
		return p.placeSolution(steps, s)
	}
	if s.work > maxSearchWork {
		return NoPlacementFound
	}
	if slices.ContainsFunc(steps, mayUseOtherDevices) {
		return p.refute(steps)
	}
	return ClaimsUnsatisfiable
}

// refute tries to prove that some of a pod's steps do not fit together. It leaves out those that
// other devices could serve, as a failure proves nothing about them.
func (p *planner) refute(steps []step) Reason {
	s := newSearch(p.newProblem(slices.DeleteFunc(slices.Clone(steps), mayUseOtherDevices)))
	if s.chooseAlternatives(0) || s.work > maxSearchWork {
		return NoPlacementFound
	}
	return ClaimsUnsatisfiable
}

// withinProblemSize returns as many of the first steps as one problem may have.
func withinProblemSize(steps []step) []step {
	size := 0
	for i, s := range steps {
		for j := range s {
			size += len(s[j].WholeGPUs) + len(s[j].MIGDevices)
		}
		if size > maxProblemSize {
			return steps[:i]
		}
	}
	return steps
}

func mayUseOtherDevices(s step) bool {
	return slices.ContainsFunc(s, func(o option) bool { return o.mayUseOtherDevices() })
}

// placeSolution adds the devices that a search has found to the plan, in the order of the requests.
func (p *planner) placeSolution(steps []step, s *search) Reason {
	sawAllChoices := !slices.ContainsFunc(steps, mayUseOtherDevices)
	for request, chosen := range s.chosen {
		alternative := slices.Index(s.alternatives[request], chosen)
		o := &steps[request][alternative]
		if alternative > 0 && p.avoid != 0 {
			return NoPlacementFound // A better alternative may be possible on the GPUs that are avoided.
		}
		if alternative > 0 && sawAllChoices {
			p.addPin(pin{claim: o.claim, request: o.name, isFirstPossible: true})
		}
		for _, i := range s.picks[request] {
			if !p.placeDevice(o, chosen.candidates[i].device) {
				return NoPlacementFound
			}
		}
	}
	return Fits
}

// search is the state of a depth-first search. It first chooses all alternatives, and then the devices.
type search struct {
	*problem
	bounds *bounds
	// gpus and devices are found when first needed, as the bounds refuse most pods before that.
	gpus, devices twins
	// chosen has each request's alternative or, while that is open, a demand as loose as all of them.
	chosen []*demand
	// picks has the positions of each request's devices among its candidates, in rising order.
	picks [][]int
	// work counts the candidates looked at.
	work int
}

func newSearch(p *problem) *search {
	s := &search{problem: p, bounds: newBounds(p), picks: make([][]int, len(p.alternatives))}
	for _, alternatives := range p.alternatives {
		s.chosen = append(s.chosen, loosest(alternatives))
	}
	return s
}

// chooseAlternatives gives each request, from this one on, the first of its alternatives that leaves a solution.
func (s *search) chooseAlternatives(request int) bool {
	if request == len(s.chosen) {
		return s.placeRequests()
	}
	alternatives, open := s.alternatives[request], s.chosen[request]
	if len(alternatives) == 1 {
		return s.chooseAlternatives(request + 1)
	}
	// Equal requests could swap alternatives, so the later one need not try a better one.
	first := 0
	for earlier := range request {
		if slices.Equal(s.alternatives[earlier], alternatives) {
			first = slices.Index(alternatives, s.chosen[earlier])
		}
	}
	for _, s.chosen[request] = range alternatives[first:] {
		if s.mayFit(s.hardestFirst(), 0, 0) && s.chooseAlternatives(request+1) {
			return true
		}
	}
	s.chosen[request] = open
	return false
}

// hardestFirst orders the requests: those that one matchAttribute constraint ties together, then
// the large, then those with few candidates. Equal ones are neighbours.
func (s *search) hardestFirst() []int {
	order := make([]int, len(s.chosen))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(i, j int) int {
		a, b := s.chosen[i], s.chosen[j]
		return cmp.Or(cmp.Compare(b.group(), a.group()), cmp.Compare(b.leastBytes, a.leastBytes),
			cmp.Compare(len(a.candidates), len(b.candidates)), cmp.Compare(a.id, b.id))
	})
	return order
}

func (s *search) placeRequests() bool {
	order := s.hardestFirst()
	// A group that fails by itself would otherwise fail again for each placement of those before it.
	for start, end := 0, 0; start < len(order); start = end {
		group := s.chosen[order[start]].group()
		for end < len(order) && s.chosen[order[end]].group() == group {
			end++
		}
		if start > 0 && !s.place(order[start:end], 0, 0) {
			return false
		}
	}
	return s.place(order, 0, 0)
}

// place picks devices for some requests, of which the first has some already and takes the rest
// from its candidates at position from or later. It leaves the cells as they were.
func (s *search) place(order []int, picked, from int) bool {
	if len(order) == 0 {
		return true
	}
	request := order[0]
	d := s.chosen[request]
	if picked == d.count {
		// Equal requests could swap devices, so the later one need not try earlier ones.
		from = 0
		if len(order) > 1 && s.chosen[order[1]] == d {
			from = s.picks[request][0]
		}
		return s.place(order[1:], 0, from)
	}
	s.picks[request] = s.picks[request][:picked]
	if !s.mayFit(order, picked, from) {
		return false
	}
	for i := from; i < len(d.candidates) && s.work <= maxSearchWork; i++ {
		c := &d.candidates[i]
		if !s.fits(d, c) || s.mirrorsEarlier(d, i, s.picks[request][:picked]) {
			continue
		}
		s.picks[request] = append(s.picks[request][:picked], i)
		s.take(d, c)
		found := s.place(order, picked+1, i+1)
		s.giveBack(d, c)
		if found {
			return true
		}
	}
	return false
}

// mirrorsEarlier reports whether all that could follow from the candidate at a position has a
// mirror image that starts with an earlier one: on a twin of its GPU, or a twin of its device.
func (s *search) mirrorsEarlier(d *demand, position int, picks []int) bool {
	if s.gpus == nil {
		s.gpus = findTwins(s.problem, func(c *candidate) int { return c.device.GPU })
		s.devices = findTwins(s.problem, func(c *candidate) int { return c.holders })
	}
	// A request cannot have a device twice, so the image must avoid those that it has.
	c, firstUnpicked := &d.candidates[position], 0
	if len(picks) > 0 {
		firstUnpicked = d.candidates[picks[len(picks)-1]].device.GPU + 1
	}
	for gpu := firstUnpicked; gpu < c.device.GPU; gpu++ {
		if s.gpus.same(gpu, c.device.GPU, s.cells) {
			return true
		}
	}
	for i := position - 1; i >= 0 && d.candidates[i].device.GPU == c.device.GPU; i-- {
		if !slices.Contains(picks, i) && s.devices.same(d.candidates[i].holders, c.holders, s.cells) {
			return true
		}
	}
	return false
}

// mayFit is false if the bounds rule out what [search.place] is asked, or the search has done all its work.
func (s *search) mayFit(order []int, picked, from int) bool {
	if s.work > maxSearchWork {
		return false
	}
	s.bounds.reset()
	for i := 0; i < len(order); {
		d := s.chosen[order[i]]
		n := need{demand: d, requests: 1, each: d.count}
		switch {
		case i == 0:
			n.each, n.from = d.count-picked, from
		case d == s.chosen[order[0]] && picked > 0:
			n.from = s.picks[order[0]][0]
		case d == s.chosen[order[0]]:
			n.from = from
		}
		for i++; i < len(order) && s.chosen[order[i]] == d && n.each == d.count; i++ {
			n.requests++
		}
		s.work += len(d.candidates) - n.from + n.requests*n.each
		if !s.bounds.add(n) {
			return false
		}
	}
	return true
}
