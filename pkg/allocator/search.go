package allocator

import "slices"

// maxSetsTried bounds the exhaustive search. It is 16 choose 8, so up to 16 free GPUs are searched exactly.
const maxSetsTried = 12870

// search returns the held GPUs and the count free ones that are best linked to them. There must be that many free.
func (w *Wiring) search(free, held Set, count int) rankedSet {
	s := setSearch{wiring: w, free: free, bestRank: choiceRank{-1}}
	if fewChoices(free.Len(), count) {
		s.tryAll(held, w.pairSum(held), free, count)
	} else {
		strongest := w.strongestLinks(free)
		for seed := range free.All() {
			s.growFrom(held|SetOf(seed), count-1, strongest)
		}
	}
	return s.best
}

func fewChoices(n, k int) bool {
	choices := 1
	for i := range min(k, n-k) {
		choices = choices * (n - i) / (i + 1)
		if choices > maxSetsTried {
			return false
		}
	}
	return true
}

type setSearch struct {
	wiring *Wiring
	free   Set

	best     rankedSet
	bestRank choiceRank
}

// choiceRank orders the sets that a search could choose. Higher is better, and the elements are:
//
//  1. the speed of the chosen set
//  2. the speed of the best pair that stays free
//  3. the speed of the best four that stay free
//  4. the speed of the best pair that stays free beside those four
//  5. the chosen set's full score, with its tie-breakers
//  6. the sum of all links among the GPUs that stay free
type choiceRank [6]linkScore

func (s *setSearch) tryAll(chosen Set, sum linkScore, candidates Set, count int) {
	if count == 0 {
		s.consider(chosen, sum)
		return
	}
	for ; candidates.Len() >= count; candidates &= candidates - 1 {
		next := candidates.first()
		if s.wiring.equivalent[next]&s.free&^chosen != 0 {
			continue // An equivalent GPU of lower index gave the same scores.
		}
		s.tryAll(chosen|SetOf(next), sum+s.wiring.scoreTo(next, chosen), candidates&(candidates-1), count-1)
	}
}

// strongestLinks returns each free GPU's best link to another.
func (w *Wiring) strongestLinks(free Set) []linkScore {
	strongest := make([]linkScore, w.size)
	for a := range free.All() {
		for b := range free.All() {
			strongest[a] = max(strongest[a], w.pairs[a*w.size+b])
		}
	}
	return strongest
}

// growFrom greedily adds the GPU that is best linked to those chosen. Except in the
// last step a GPU's strongest link counts too, since its peer can be added next.
func (s *setSearch) growFrom(chosen Set, count int, strongest []linkScore) {
	w := s.wiring
	toChosen := make([]linkScore, w.size)
	for i := range (s.free &^ chosen).All() {
		toChosen[i] = w.scoreTo(i, chosen)
	}
	for ; count > 0; count-- {
		next, best := 0, linkScore(-1)
		for i := range (s.free &^ chosen).All() {
			q := toChosen[i]
			if count > 1 {
				q += strongest[i]
			}
			if q > best {
				next, best = i, q
			}
		}
		chosen |= SetOf(next)
		for i, q := range w.pairs[next*w.size:][:w.size] {
			toChosen[i] += q
		}
	}
	s.consider(chosen, w.pairSum(chosen))
}

func (s *setSearch) consider(chosen Set, sum linkScore) {
	w := s.wiring
	q := w.withBonus(chosen, sum)
	if q.speed() < s.bestRank[0] {
		return
	}
	rest := s.free &^ chosen
	four := bestWithin(w.bestFours, rest)
	rank := choiceRank{
		q.speed(),
		bestWithin(w.bestPairs, rest).score.speed(),
		four.score.speed(),
		bestWithin(w.bestPairs, rest&^four.set).score.speed(),
		q,
	}
	const last = len(rank) - 1
	if slices.Compare(rank[:last], s.bestRank[:last]) < 0 {
		return
	}
	rank[last] = w.pairSum(rest) // This is the slowest element to compute, and seldom decides.
	if slices.Compare(rank[:], s.bestRank[:]) > 0 {
		s.best, s.bestRank = rankedSet{chosen, q}, rank
	}
}

func bestWithin(ranking []rankedSet, free Set) rankedSet {
	for _, r := range ranking {
		if r.set&^free == 0 {
			return r
		}
	}
	return rankedSet{}
}
