package allocator

// rank is a Cost in parts, from the most to the least important. Lower is
// better in each.
type rank struct {
	// linkShortfall is in percent.
	linkShortfall int64
	major, minor  int64
	// noNVLink puts a machine that never had NVLink behind an equal one that has.
	noNVLink bool
	// starves is set if GPU stays idle without the CPU or memory that this pod
	// takes for each of its own.
	starves bool
	cpuLeft int64
}

const (
	majorBits, minorBits, cpuBits = 26, 17, 11

	maxMajor, maxMinor = 1<<majorBits - 1, 1<<minorBits - 1
	// cpuStep is in millicores.
	cpuStep = 250
)

func (r *rank) cost() Cost {
	cost := r.linkShortfall
	push := func(value int64, bits int) { cost = cost<<bits | min(max(value, 0), 1<<bits-1) }
	push(r.major, majorBits)
	push(r.minor, minorBits)
	push(oneIf(r.noNVLink), 1)
	push(oneIf(r.starves), 1)
	push(r.cpuLeft/cpuStep, cpuBits)
	return Cost(cost)
}

// LinkShortfall says by how many percent a placement's GPUs are less well linked
// than the best that their machine has.
func (c Cost) LinkShortfall() int { return int(c >> (majorBits + minorBits + 2 + cpuBits)) }

func oneIf(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

func bestFitRank(n *Node, r *Request, gpus Set, slotsLeft int) rank {
	idle, taken := n.Idle(), 0
	for i := range gpus.All() {
		taken += r.shareOn(n.GPUs[i].MemoryBytes)
	}
	count := int64(max(gpus.Len(), 1))
	roomForMore := taken > 0 && int64(idle-taken) >= int64(taken)/count
	return rank{
		major:   int64(n.leftOn(r, gpus) + slotsLeft),
		minor:   int64(idle),
		starves: roomForMore && (n.CPU-r.CPU < r.CPU/count || n.Memory-r.Memory < r.Memory/count),
		cpuLeft: n.CPU - r.CPU,
	}
}

func spreadRank(n *Node, r *Request, gpus Set, slotsLeft int) rank {
	if gpus == 0 && len(r.Slots) == 0 {
		return rank{major: maxMajor - n.CPU, minor: int64(n.Idle())}
	}
	return rank{major: int64(maxMajor - n.Idle()), minor: int64(maxMinor - n.leftOn(r, gpus) - slotsLeft)}
}

// lookaheadRank leaves ties to best fit.
func lookaheadRank(n *Node, r *Request, gpus Set, f *Forecast) rank {
	const stepsPerThousandth = 16
	ranked := bestFitRank(n, r, gpus, 0)
	ranked.major = maxMajor/2 + int64(min(max(f.cost(n, r, gpus)*stepsPerThousandth, -maxMajor), maxMajor))
	return ranked
}
