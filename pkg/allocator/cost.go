package allocator

import "cmp"

// Cost ranks placements under one policy and forecast. Lower is better, and the
// zero value is the lowest. A field means the same whatever was requested, so a
// whole GPU on one node compares with a replica or a MIG device on another.
type Cost struct {
	// Compare reads the fields in this order. A policy leaves at zero those that
	// it does not use.

	// placed keeps the zero value lowest, since some of the fields below can be negative.
	placed bool
	// lastResorts counts the GPUs used that are a last resort.
	lastResorts int16
	// linkShortfall is in percent.
	linkShortfall int8
	// scarcity is the level of the GPUs' model, which Scarcity.Charge sets.
	scarcity int8
	// waste is Lookahead's estimate of the GPU that the placement makes unusable.
	waste int64
	// load is Spread's measure of a node: what it has free, negated.
	load int32
	// leftOver is the share that stays free on the devices used. Spread negates it.
	leftOver int32
	// freeShare is what the node had free before the placement.
	freeShare int32
	// noNVLink puts a machine that never had NVLink behind an equal one that has.
	noNVLink bool
	// strandsGPU is set if the node keeps a free GPU, but not the CPU or memory
	// that this pod needs per GPU.
	strandsGPU bool
	// cpuLeft is in steps of cpuStep.
	cpuLeft int32
}

// cpuStep, in millicores, makes nodes with nearly the same free CPU tie.
const cpuStep = 250

// Compare returns -1 if c is the lower cost, 1 if other is, and 0 if they are equal.
func (c Cost) Compare(other Cost) int {
	// cmp.Or would evaluate every field, and this runs for each node of each pod.
	switch {
	case c.placed != other.placed:
		return compareBools(c.placed, other.placed)
	case c.lastResorts != other.lastResorts:
		return cmp.Compare(c.lastResorts, other.lastResorts)
	case c.linkShortfall != other.linkShortfall:
		return cmp.Compare(c.linkShortfall, other.linkShortfall)
	case c.scarcity != other.scarcity:
		return cmp.Compare(c.scarcity, other.scarcity)
	case c.waste != other.waste:
		return cmp.Compare(c.waste, other.waste)
	case c.load != other.load:
		return cmp.Compare(c.load, other.load)
	case c.leftOver != other.leftOver:
		return cmp.Compare(c.leftOver, other.leftOver)
	case c.freeShare != other.freeShare:
		return cmp.Compare(c.freeShare, other.freeShare)
	case c.noNVLink != other.noNVLink:
		return compareBools(c.noNVLink, other.noNVLink)
	case c.strandsGPU != other.strandsGPU:
		return compareBools(c.strandsGPU, other.strandsGPU)
	}
	return cmp.Compare(c.cpuLeft, other.cpuLeft)
}

// compareBools orders false before true.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

// Add returns the cost of two placements for one pod on one node. What each does
// to its devices is summed. What describes the node counts once, so that a pod
// costs no more for being placed in several requests.
func (c Cost) Add(other Cost) Cost {
	return Cost{
		placed:        c.placed || other.placed,
		lastResorts:   c.lastResorts + other.lastResorts,
		linkShortfall: max(c.linkShortfall, other.linkShortfall),
		scarcity:      max(c.scarcity, other.scarcity),
		waste:         c.waste + other.waste,
		load:          min(c.load, other.load),
		leftOver:      c.leftOver + other.leftOver,
		freeShare:     max(c.freeShare, other.freeShare),
		noNVLink:      c.noNVLink || other.noNVLink,
		strandsGPU:    c.strandsGPU || other.strandsGPU,
		cpuLeft:       max(c.cpuLeft, other.cpuLeft),
	}
}

// LinkShortfall says by how many percent a placement's GPUs are less well linked
// than the best that their machine has.
func (c Cost) LinkShortfall() int { return int(c.linkShortfall) }

// LastResorts counts a placement's GPUs that are a [LastResort].
func (c Cost) LastResorts() int { return int(c.lastResorts) }

// bounded fits an amount into a field of Cost, with room for sums.
func bounded[T int | int64](amount T) int32 { return int32(min(max(amount, 0), 1<<23)) }

func bestFitCost(n *Node, r *Request, gpus Set, slotsLeft int) Cost {
	free, taken := n.FreeShare(), 0
	for i := range gpus.All() {
		taken += r.shareOn(n.GPUs[i].MemoryBytes)
	}
	count := int64(max(gpus.Len(), 1))
	roomForMore := taken > 0 && int64(free-taken) >= int64(taken)/count
	return Cost{
		leftOver:   bounded(n.leftOn(r, gpus) + slotsLeft),
		freeShare:  bounded(free),
		strandsGPU: roomForMore && (n.CPU-r.CPU < r.CPU/count || n.Memory-r.Memory < r.Memory/count),
		cpuLeft:    bounded((n.CPU - r.CPU) / cpuStep),
	}
}

func spreadCost(n *Node, r *Request, gpus Set, slotsLeft int) Cost {
	if gpus == 0 && len(r.Slots) == 0 {
		return Cost{load: -bounded(n.CPU), freeShare: bounded(n.FreeShare())}
	}
	return Cost{load: -bounded(n.FreeShare()), leftOver: -bounded(n.leftOn(r, gpus) + slotsLeft)}
}

// lookaheadCost ranks by waste, and leaves ties to best fit.
func lookaheadCost(n *Node, r *Request, gpus Set, slotsLeft int, f *Forecast) Cost {
	const stepsPerThousandth, maxWaste = 16, 1 << 25
	cost := bestFitCost(n, r, gpus, slotsLeft)
	cost.waste = int64(min(max(f.addedWaste(n, r, gpus)*stepsPerThousandth, -maxWaste), maxWaste))
	if !r.MIG {
		// The waste has already priced what a share leaves of its GPU.
		cost.leftOver = bounded(slotsLeft)
	}
	return cost
}
