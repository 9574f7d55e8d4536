package allocator

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// linkScore ranks sets of GPUs of one size, and higher is better. It is the sum
// over all pairs in the set. Its bit fields are wide enough for 64 GPUs, so each
// field only breaks the ties of those above it.
type linkScore int64

const (
	// The lowest field has the tie-breakers: all that is not a pair's fastest path.
	sameNUMANode linkScore = 1
	sparePCIe    linkScore = 2
	viaNVSwitch  linkScore = 16

	perPCIeLevel linkScore = 1 << 16
	perNVLink    linkScore = 1 << 30
	// allNVLinked is given once, to a set whose GPUs all reach each other over NVLink.
	allNVLinked linkScore = 1 << 50

	maxNVLinks = 255
)

// speed returns the score without its tie-breakers.
func (q linkScore) speed() linkScore { return q &^ (perPCIeLevel - 1) }

// maxGPUsForFours is the largest machine for which all sets of four are listed, as their number grows fast.
const maxGPUsForFours = 12

// recentBits is the logarithm of how many searches a Wiring remembers.
const recentBits = 11

// Wiring chooses among the GPUs of one machine by how they are linked. It is
// safe for concurrent use. A nil Wiring knows no links, and takes the GPUs of
// lowest index.
type Wiring struct {
	size    int
	pairs   []linkScore // a matrix of size by size
	nvlinks []Set       // each GPU's NVLink peers
	// equivalent holds, for each GPU, those of lower index that have the same links to all others.
	equivalent []Set
	// bestPairs and bestFours list the sets of two and four GPUs, best first.
	bestPairs, bestFours []rankedSet

	// ideal caches, by size, the speed of the machine's best set plus one. Zero means not yet known.
	ideal []atomic.Int64
	// recent caches the results of Best. It is large enough for many nodes to share.
	recent [1 << recentBits]atomic.Pointer[searchResult]
}

type rankedSet struct {
	set   Set
	score linkScore
}

type searchResult struct {
	free Set
	size int
	best rankedSet
}

// NewWiring reads the links and NUMA nodes of a machine's GPUs.
func NewWiring(m *gpu.Machine) *Wiring {
	n := min(len(m.GPUs), gpu.MaxGPUs)
	w := &Wiring{
		size:       n,
		pairs:      make([]linkScore, n*n),
		nvlinks:    make([]Set, n),
		equivalent: make([]Set, n),
		ideal:      make([]atomic.Int64, n+1),
	}
	for a := range n {
		for b := range a {
			q := pairScore(m, a, b)
			w.pairs[a*n+b], w.pairs[b*n+a] = q, q
			if q >= perNVLink {
				w.nvlinks[a] |= SetOf(b)
				w.nvlinks[b] |= SetOf(a)
			}
		}
	}
	for a := range n {
		for b := range a {
			if w.wiredAlike(a, b) {
				w.equivalent[a] |= SetOf(b)
			}
		}
	}
	w.bestPairs = w.ranking(2)
	if n <= maxGPUsForFours {
		w.bestFours = w.ranking(4)
	}
	return w
}

func pairScore(m *gpu.Machine, a, b int) linkScore {
	var q linkScore
	if numa := m.GPUs[a].NUMANode; numa != gpu.NoNUMANode && numa == m.GPUs[b].NUMANode {
		q = sameNUMANode
	}
	link := m.Topology.Between(a, b)
	level := linkScore(min(max(link.PCIe, gpu.PCIeUnknown), gpu.PCIeSameBoard))
	if link.NVLinks <= 0 {
		return q + level*perPCIeLevel
	}
	if link.NVSwitch {
		q += viaNVSwitch
	}
	return q + level*sparePCIe + linkScore(min(link.NVLinks, maxNVLinks))*perNVLink
}

func (w *Wiring) wiredAlike(a, b int) bool {
	for other := range w.size {
		if other != a && other != b && w.pairs[a*w.size+other] != w.pairs[b*w.size+other] {
			return false
		}
	}
	return true
}

// ranking lists every set of a size, best first.
func (w *Wiring) ranking(size int) []rankedSet {
	var sets []rankedSet
	var grow func(s Set, from int)
	grow = func(s Set, from int) {
		if s.Len() == size {
			sets = append(sets, rankedSet{s, w.score(s)})
			return
		}
		for i := from; i < w.size; i++ {
			grow(s|SetOf(i), i+1)
		}
	}
	grow(0, 0)
	slices.SortStableFunc(sets, func(a, b rankedSet) int { return cmp.Compare(b.score, a.score) })
	return slices.Clip(sets)
}

// known returns the GPUs whose links the wiring has.
func (w *Wiring) known() Set {
	if w == nil {
		return 0
	}
	return firstGPUs(w.size)
}

// scoreTo sums the links from one GPU to a set.
func (w *Wiring) scoreTo(index int, s Set) linkScore {
	var q linkScore
	row := w.pairs[index*w.size:]
	for ; s != 0; s &= s - 1 {
		q += row[s.first()]
	}
	return q
}

// pairSum sums the links inside a set.
func (w *Wiring) pairSum(s Set) linkScore {
	var q linkScore
	for ; s != 0; s &= s - 1 {
		q += w.scoreTo(s.first(), s)
	}
	return q
}

func (w *Wiring) score(s Set) linkScore { return w.withBonus(s, w.pairSum(s)) }

func (w *Wiring) withBonus(s Set, sum linkScore) linkScore {
	if sum >= perNVLink && w.NVLinked(s) {
		return sum + allNVLinked
	}
	return sum
}

// NVLinked reports whether every GPU of a set can reach every other over
// NVLink without leaving the set. That is true of any single GPU.
func (w *Wiring) NVLinked(s Set) bool {
	if s.Len() < 2 {
		return true
	}
	if s&^w.known() != 0 {
		return false
	}
	reached := s.lowest(1)
	for visited := Set(0); visited != reached && reached != s; {
		next := (reached &^ visited).first()
		visited |= SetOf(next)
		reached |= w.nvlinks[next] & s
	}
	return reached == s
}

// NVLinkGroups numbers the GPUs, by index, so that GPUs with one number are all
// NVLinked to each other. An unlinked GPU has a number of its own. A group's
// number is the index of its first GPU.
func (w *Wiring) NVLinkGroups() []int {
	groups := make([]int, w.known().Len())
	for rest := w.known(); rest != 0; {
		first := rest.first()
		for candidates := rest; candidates != 0; {
			member := candidates.first()
			groups[member] = first
			rest &^= SetOf(member)
			candidates &= w.nvlinks[member]
		}
	}
	return groups
}

// linkRatio compares the links of a set with those of the best set of its size
// on the machine. It is 1 if the set is as good, else from 0 to below 1.
// Only each pair's fastest path counts, so GPUs behind one NVSwitch are equal.
func (w *Wiring) linkRatio(s Set) float64 {
	s &= w.known()
	if s.Len() < 2 {
		return 1
	}
	size := s.Len()
	ideal := linkScore(w.ideal[size].Load()) - 1
	if ideal < 0 {
		ideal = w.search(w.known(), 0, size).score.speed()
		w.ideal[size].Store(int64(ideal) + 1)
	}
	got := w.score(s).speed()
	if got >= ideal {
		return 1
	}
	const nearlyIdeal = 0.99
	return min(float64(got%allNVLinked)/float64(ideal%allNVLinked), nearlyIdeal)
}

// Best returns the best-linked set of a size among the free GPUs, or all of
// them if there are too few. It ranks sets by whether all their GPUs are
// NVLinked, then by NVLink count, then by the PCIe level of pairs that have no
// NVLink. Among equals it takes the one that leaves the best pairs and fours for
// later, and then the one that is nearest on the PCIe tree and by NUMA node.
//
// The result is exact for up to 16 free GPUs. Beyond that, large sets are
// grown greedily.
func (w *Wiring) Best(free Set, size int) Set {
	known := free & w.known()
	if size <= 0 || known.Len() <= size {
		return known.lowest(size) | (free &^ known).lowest(size-known.Len())
	}
	return w.cachedSearch(known, size).set
}

// cachedSearch remembers recent searches, since the scheduler asks the same of
// a node for pod after pod.
func (w *Wiring) cachedSearch(free Set, size int) rankedSet {
	const goldenRatio = 0x9e3779b97f4a7c15
	hash := (free*gpu.MaxGPUs + SetOf(size) + free>>32) * goldenRatio >> (64 - recentBits)
	slot := &w.recent[hash]
	if a := slot.Load(); a != nil && a.free == free && a.size == size {
		return a.best
	}
	best := w.search(free, 0, size)
	slot.Store(&searchResult{free, size, best})
	return best
}
