package placement

import (
	"math"
	"slices"
)

// need is some equal requests, each of which still lacks as many devices. They may take the
// demand's candidates from a position on.
type need struct {
	*demand
	requests, each, from int
}

// bounds finds needs that cannot all be met, without trying their combinations. It may miss
// that, but is never wrong. It sees most when it gets the largest need first, as a device
// has room for few of the large ones however many small ones follow.
type bounds struct {
	*problem
	// matching gives each request its devices, and its values of distinctAttribute constraints.
	matching matching
	// sizes has, by the cell of a consumable capacity, the amounts that the needs might take, the smallest first.
	sizes [][]int64
	// spare has, by kind, what the counters that the needs can reach have beyond the least that they take.
	spare   []int64
	reached []bool

	// These only save allocations.
	fitting    []*candidate
	least, sum []int64
}

func newBounds(p *problem) *bounds {
	cells := len(p.cells)
	return &bounds{
		problem: p, matching: newMatching(cells), sizes: make([][]int64, cells), reached: make([]bool, cells),
		spare: make([]int64, p.kinds), least: make([]int64, p.kinds), sum: make([]int64, p.kinds),
	}
}

func (b *bounds) reset() {
	b.matching.reset()
	for cell := range b.sizes {
		b.sizes[cell] = b.sizes[cell][:0]
	}
	clear(b.spare)
	clear(b.reached)
}

// add reports false if a need cannot be met together with those added before.
func (b *bounds) add(n need) bool {
	b.fitting = b.fitting[:0]
	for i := n.from; i < len(n.candidates); i++ {
		if c := &n.candidates[i]; b.fits(n.demand, c) {
			b.fitting = append(b.fitting, c)
		}
	}
	return len(b.fitting) >= n.each && b.addAmounts(n) && b.addDevices(n) && b.addDistinctValues(n)
}

// addAmounts sets the least that the needs take of each kind of counter against all that they can reach.
func (b *bounds) addAmounts(n need) bool {
	for kind := range b.least {
		b.least[kind] = math.MaxInt64
	}
	for _, c := range b.fitting {
		clear(b.sum)
		for _, charge := range c.certainCharges() {
			b.sum[charge.kind] += charge.value
		}
		for kind, sum := range b.sum {
			b.least[kind] = min(b.least[kind], sum)
		}
	}
	for _, c := range b.fitting {
		for _, charge := range c.certainCharges() {
			if b.least[charge.kind] > 0 && !b.reached[charge.cell] {
				b.reached[charge.cell] = true
				b.spare[charge.kind] += b.cells[charge.cell]
			}
		}
	}
	for kind, least := range b.least {
		b.spare[kind] -= least * int64(n.requests*n.each)
	}
	return !slices.ContainsFunc(b.spare, func(spare int64) bool { return spare < 0 })
}

// certainCharges is what a candidate takes whether or not the pod has more of the device.
func (c *candidate) certainCharges() []charge {
	if c.device.Shareable {
		return c.own
	}
	return c.shared
}

// addDevices matches the needs with devices. A shareable one has room for as many as its smallest needs would fill.
func (b *bounds) addDevices(n need) bool {
	b.matching.addNeed(n.requests)
	for _, c := range b.fitting {
		room := 1
		if c.device.Shareable {
			room = math.MaxInt
		}
		for _, own := range c.own {
			room = min(room, b.addSizes(own, n.requests))
		}
		b.matching.allow(c.holders, room)
	}
	return b.matching.assign(n.requests * n.each)
}

// addSizes notes that some requests might take a charge. It returns how many of all that were noted fit the counter.
func (b *bounds) addSizes(c charge, requests int) int {
	sizes := b.sizes[c.cell]
	at, _ := slices.BinarySearch(sizes, c.value)
	for range requests {
		sizes = slices.Insert(sizes, at, c.value)
	}
	b.sizes[c.cell] = sizes
	left := b.cells[c.cell]
	for count, size := range sizes {
		if size > left {
			return count
		}
		left -= size
	}
	return len(sizes)
}

func (b *bounds) addDistinctValues(n need) bool {
	for i, constraint := range n.constraints {
		if !constraint.isDistinct {
			continue
		}
		b.matching.addNeed(1)
		for _, c := range b.fitting {
			b.matching.allow(c.values[i], 1)
		}
		if !b.matching.assign(n.requests * n.each) {
			return false
		}
	}
	return true
}
