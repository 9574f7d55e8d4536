package allocator

import "github.com/gpupack/gpupack/pkg/gpu"

// kind is what a request can tell GPUs apart by.
type kind struct {
	model  string
	memory int64
}

func (g *GPU) kind() kind { return kind{g.Model, g.MemoryBytes} }

// takes reports whether a request can run on the kind at all.
func (k kind) takes(r *Request) bool { return r.allows(k.model) && r.shareOn(k.memory) <= Whole }

func (n *Node) healthy() Set {
	var s Set
	for i := range n.gpus() {
		if !n.GPUs[i].Unhealthy {
			s |= 1 << i
		}
	}
	return s
}

// firstKind returns those of some GPUs that are like the first.
func (n *Node) firstKind(among Set) (kind, Set) {
	k := n.GPUs[among.first()].kind()
	var s Set
	for i := range among.All() {
		if n.GPUs[i].kind() == k {
			s |= 1 << i
		}
	}
	return k, s
}

// room is what is free on a node's GPUs of one kind. A node with several kinds
// counts its CPU and memory for each.
type room struct {
	cpu, memory float64
	// idle sums the free shares, and whole counts the untouched GPUs.
	idle, whole int
	// gaps holds the free shares of the partly used GPUs.
	gaps     [gpu.MaxGPUs]int16
	gapCount int
}

// roomAfter returns the room on some GPUs once a request has those taken.
func (n *Node) roomAfter(gpus Set, r *Request, taken Set) room {
	m := room{cpu: float64(max(n.CPU-r.CPU, 0)), memory: float64(max(n.Memory-r.Memory, 0))}
	for i := range gpus.All() {
		free := n.GPUs[i].Free
		if taken.Has(i) {
			free -= r.shareOn(n.GPUs[i].MemoryBytes)
		}
		switch {
		case free >= Whole:
			m.whole++
			m.idle += Whole
		case free > 0:
			m.gaps[m.gapCount] = int16(free)
			m.gapCount++
			m.idle += free
		}
	}
	return m
}

// space is the part of a room that holds shares of one size.
type space struct {
	// gpus counts those with room for a share, and free sums what they have.
	gpus, free int
	// copies is how many shares they hold, and inGaps how many of those are on
	// partly used GPUs.
	copies, inGaps int
}

func (m *room) spaceFor(share int) space {
	s := space{gpus: m.whole, free: m.whole * Whole}
	for _, gap := range m.gaps[:m.gapCount] {
		if int(gap) >= share {
			s.gpus++
			s.free += int(gap)
			s.inGaps += int(gap) / share
		}
	}
	s.copies = m.whole*(Whole/share) + s.inGaps
	return s
}
