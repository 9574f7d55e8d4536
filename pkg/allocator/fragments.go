package allocator

import (
	"math"
	"slices"
)

// A fragment is what is free on a partly used GPU. Its value depends on the whole cluster: a
// fragment of 35% is worth little if there are more such fragments than shares that fit them.
//
// So fragmentCosts packs the expected shares onto all GPUs at once, in fractions. Each GPU takes
// each possible sequence of shares with a probability that grows exponentially with how full it
// ends up, times a factor for each share in the sequence. The factors are scaled until no share
// is placed more often than it is expected to arrive. This is Sinkhorn's method on the bin-packing
// linear program, and the logarithm of a fragment's total weight is its price in that program.

const (
	// levels is the resolution: free space is counted in hundredths of a GPU.
	levels = 100
	// temperature is the difference in levels at which one way to fill a GPU
	// becomes e times as likely as another.
	temperature = 2
	// overbooking is the expected demand, as a multiple of the cluster's free GPU.
	overbooking    = 1.1
	sinkhornRounds = 100
	// minStep is the least part of a factor's correction that one round applies.
	// Full corrections would make the factors of small shares oscillate.
	minStep = 0.4
)

// levelTable has a value for each amount of free space.
type levelTable [levels + 1]float64

func level(share int) int { return min(max(share, 0), Whole) * levels / Whole }

// sizeClass stands for all the shapes that take the same part of a GPU.
type sizeClass struct {
	// sizes is in levels and indexed by GPU type. It is 0 where the class cannot run.
	sizes   []int
	largest int
	// expected is how many shares of the class should arrive, and placed how many this round has packed.
	expected, placed float64
	// factor scales how often the class is packed. It is at most 1, which with maxShapes keeps the weights finite.
	factor float64
}

// fragmentCosts returns, for each GPU type, how much less a fragment is worth than
// the same amount of an unused GPU, in thousandths.
func fragmentCosts(types []*typeCapacity, shapes []*shape, free int) []levelTable {
	classes := sizeClasses(types, shapes, free)
	packings := make([]packing, len(types))
	for i, t := range types {
		packings[i] = newPacking(i, t, classes)
	}
	for range sinkhornRounds {
		for i := range packings {
			packings[i].sinkhornStep(classes)
		}
		for _, c := range classes {
			if c.placed > 0 {
				step := max(float64(c.largest)/levels, minStep)
				c.factor = min(c.factor*math.Pow(c.expected/c.placed, step), 1)
			}
			c.placed = 0
		}
	}
	costs := make([]levelTable, len(types))
	for i := range packings {
		price := func(l int) float64 { return math.Log(packings[i].weights[l]) * temperature * Whole / levels }
		for l := range costs[i] {
			costs[i][l] = price(levels)*float64(l)/levels - price(l)
		}
	}
	return costs
}

func sizeClasses(types []*typeCapacity, shapes []*shape, free int) []*sizeClass {
	var classes []*sizeClass
	bySizes := map[[maxGPUTypes]int]*sizeClass{}
	demand := 0.0
	for _, s := range shapes {
		var sizes [maxGPUTypes]int
		for i, t := range types {
			if s.request.gpuCount() > 0 && t.gpuType.canRun(&s.request) {
				sizes[i] = max(level(s.request.shareOn(t.gpuType.memory)), 1)
			}
		}
		largest := slices.Max(sizes[:])
		if largest == 0 {
			continue
		}
		if bySizes[sizes] == nil {
			// Factors tend to converge near this value, so starting there saves rounds.
			start := 0.1 * math.Exp(-0.7*float64(largest)/temperature)
			bySizes[sizes] = &sizeClass{sizes: sizes[:], largest: largest, factor: start}
			classes = append(classes, bySizes[sizes])
		}
		count := s.weight * float64(s.request.gpuCount())
		bySizes[sizes].expected += count
		demand += count * float64(largest) * Whole / levels
	}
	for _, c := range classes {
		c.expected *= overbooking * float64(free+smoothing) / demand
	}
	return classes
}

// packing is the fractional packing of the GPUs of one type.
type packing struct {
	typeIndex int
	// sizes has the distinct sizes of the classes on this type, in ascending order.
	sizes []int
	// gain has, by size, how much more likely a sequence becomes for filling that much more of the GPU.
	gain levelTable
	// gpus counts the GPUs by their free space.
	gpus levelTable
	// weights has, by free space, the total weight of all the sequences that fit into it.
	weights levelTable
}

func newPacking(typeIndex int, capacity *typeCapacity, classes []*sizeClass) packing {
	p := packing{typeIndex: typeIndex}
	// One imaginary GPU gives prices even to a type that has nothing free.
	p.gpus[levels] = 1
	for i := range capacity.nodes {
		node := &capacity.nodes[i]
		p.gpus[levels] += float64(node.wholeGPUs)
		for _, fragment := range node.fragments[:node.fragmentCount] {
			p.gpus[level(int(fragment))]++
		}
	}
	for _, c := range classes {
		if size := c.sizes[typeIndex]; size > 0 && p.gain[size] == 0 {
			p.sizes = append(p.sizes, size)
			p.gain[size] = math.Exp(float64(size) / temperature)
		}
	}
	slices.Sort(p.sizes)
	return p
}

// sinkhornStep fills the GPUs at the current factors, and adds to each class how much of it was placed.
func (p *packing) sinkhornStep(classes []*sizeClass) {
	// odds and use are indexed by a share's size, and reach by the free space that a sequence passes through.
	var odds, reach, use levelTable
	for _, c := range classes {
		size := c.sizes[p.typeIndex]
		odds[size] += c.factor * p.gain[size]
	}
	for free := range p.weights {
		weight := 1.0 // The empty sequence always fits.
		for _, size := range p.sizes {
			if size > free {
				break
			}
			weight += odds[size] * p.weights[free-size]
		}
		p.weights[free] = weight
	}
	for free := levels; free > 0; free-- {
		reach[free] += p.gpus[free] / p.weights[free]
		for _, size := range p.sizes {
			if size > free {
				break
			}
			reach[free-size] += reach[free] * odds[size]
			use[size] += reach[free] * p.weights[free-size]
		}
	}
	for _, c := range classes {
		size := c.sizes[p.typeIndex]
		c.placed += use[size] * c.factor * p.gain[size]
	}
}
