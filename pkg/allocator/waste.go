package allocator

import "math"

// Lookahead estimates a node's waste: how much of its free GPU, in thousandths,
// the pods to come will be unable to use. These are the weights of its terms.
// A term that is about a shape is summed over the mix's shapes, by frequency.
const (
	// fragmentWeight is for what will stay free on partly used GPUs after shares have filled them.
	fragmentWeight = 3
	// strandedWeight is for the GPU that pods of a shape could fill if the node
	// had the CPU and memory for them. It counts double for shares.
	strandedWeight = 0.3
	// unusableWeight is added if the node lacks the CPU or memory for even one such pod.
	unusableWeight = 0.3
	// strandedFragmentWeight is added for what is stranded on partly used GPUs,
	// since nothing but shares can fill those.
	strandedFragmentWeight = 3
	// wrongTypeWeight is for free GPUs of a type that the shape cannot use. It sends
	// pods that can run anywhere to the types that are least in demand.
	wrongTypeWeight = 0.6
	// reserveWeight is subtracted for each pod of several GPUs that the node could still run.
	reserveWeight = 0.1
	// cpuOnlyWeight keeps pods that need no GPU away from nodes that have free ones.
	cpuOnlyWeight = 0.2
)

// chooseShared returns the GPU on which a share adds the least waste. Ties go to tightest, best fit's choice.
func (f *Forecast) chooseShared(n *Node, r *Request, eligible, tightest Set) Set {
	if !r.wantsShare() || r.MIG || tightest.Len() != 1 {
		return tightest
	}
	added := func(i int) float64 {
		g := &n.GPUs[i]
		fragments := &f.costsOf(g.gpuType()).fragments
		return fragments[level(g.Free-r.shareOn(g.MemoryBytes))] - fragments[level(g.Free)]
	}
	best, least := tightest, added(tightest.first())
	for i := range (eligible &^ tightest).All() {
		if waste := added(i); waste < least {
			best, least = SetOf(i), waste
		}
	}
	return best
}

// addedWaste is the change in a node's waste if a request takes the given GPUs. Slots and MIG devices
// are not in the mix, so they count by what they take from the pods that are: CPU, memory and unused GPUs.
func (f *Forecast) addedWaste(n *Node, r *Request, taken Set) float64 {
	added, cpuOnly := 0.0, taken == 0 && len(r.Slots) == 0
	if r.MIG {
		// The first MIG device takes all of a GPU from those pods, and later ones take nothing more.
		for i := range taken.All() {
			if n.GPUs[i].Free < Whole {
				taken &^= SetOf(i)
			}
		}
		added = fragmentWeight * float64(n.leftOn(r, taken))
		r = &Request{CPU: r.CPU, Memory: r.Memory}
	}
	for rest := n.healthy(); rest != 0; {
		t, gpus := n.firstType(rest)
		rest &^= gpus
		before, after := n.capacityAfter(gpus, &Request{}, 0), n.capacityAfter(gpus, r, taken)
		costs := f.costsOf(t)
		added += costs.waste(&after) - costs.waste(&before)
		if cpuOnly {
			added += cpuOnlyWeight * float64(after.freeShare)
		}
	}
	return added
}

func (t *typeCosts) waste(node *nodeCapacity) float64 {
	if node.freeShare == 0 {
		return 0
	}
	waste := t.wrongType * float64(node.freeShare)
	for _, fragment := range node.fragments[:node.fragmentCount] {
		waste += fragmentWeight * t.fragments[level(int(fragment))]
	}
	var usable shareCapacity
	for i := range t.shapes {
		s := &t.shapes[i]
		if i == 0 || s.share != t.shapes[i-1].share {
			usable = node.forShare(s.share)
		}
		if usable.gpus == 0 {
			break // The remaining shapes have shares at least as large.
		}
		if usable.gpus >= s.count {
			waste += s.waste(node, &usable)
		}
	}
	return waste
}

// waste fills a node with pods of one shape, and weighs the GPU that is left for lack of CPU or memory.
func (s *shapeCosts) waste(node *nodeCapacity, usable *shareCapacity) float64 {
	podsByGPU, sharePerPod := float64(usable.shares), float64(s.count*s.share)
	if s.count > 1 {
		podsByGPU = float64(usable.shares / s.count)
	}
	pods := podsByGPU
	if pods*s.cpu > node.cpu {
		pods = math.Floor(node.cpu / s.cpu)
	}
	if pods*s.memory > node.memory {
		pods = math.Floor(node.memory / s.memory)
	}
	if pods == podsByGPU {
		return -s.reserve * pods * sharePerPod
	}
	waste := (s.stranded*(podsByGPU-pods) - s.reserve*pods) * sharePerPod
	if unfilled := usable.inFragments - int(pods)*s.count; unfilled > 0 {
		waste += s.strandedFragment * float64(unfilled*s.share)
	}
	if pods == 0 {
		waste += s.unusable * float64(usable.freeShare)
	}
	return waste
}
