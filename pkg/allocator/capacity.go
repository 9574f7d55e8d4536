package allocator

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// maxGPUTypes bounds the work of a forecast.
const maxGPUTypes = 16

// gpuType is all that a request can tell GPUs apart by.
type gpuType struct {
	model  string
	memory int64
}

func (g *GPU) gpuType() gpuType { return gpuType{g.Model, g.MemoryBytes} }

// canRun reports whether an unused GPU of this type would do for a request.
func (t gpuType) canRun(r *Request) bool { return r.allows(t.model) && r.shareOn(t.memory) <= Whole }

func (n *Node) healthy() Set {
	var s Set
	for i := range n.gpus() {
		if !n.GPUs[i].Unhealthy {
			s |= 1 << i
		}
	}
	return s
}

// firstType returns the type of the first GPU in a set, and all of the set's GPUs of that type.
func (n *Node) firstType(among Set) (gpuType, Set) {
	t := n.GPUs[among.first()].gpuType()
	var s Set
	for i := range among.All() {
		if n.GPUs[i].gpuType() == t {
			s |= 1 << i
		}
	}
	return t, s
}

// nodeCapacity is what is free on a node's GPUs of one type. A node with several
// types counts all its CPU and memory for each.
type nodeCapacity struct {
	cpu, memory float64
	// freeShare sums what is free on all the GPUs, and wholeGPUs counts the unused ones.
	freeShare, wholeGPUs int
	// fragments has the free share of each partly used GPU. It is an array so that Place need not allocate.
	fragments     [gpu.MaxGPUs]int16
	fragmentCount int
}

// capacityAfter returns what would be free on some GPUs if a request were placed on those in taken.
func (n *Node) capacityAfter(gpus Set, r *Request, taken Set) nodeCapacity {
	c := nodeCapacity{cpu: float64(max(n.CPU-r.CPU, 0)), memory: float64(max(n.Memory-r.Memory, 0))}
	for i := range gpus.All() {
		free := n.GPUs[i].Free
		if taken.Has(i) {
			free -= r.shareOn(n.GPUs[i].MemoryBytes)
		}
		switch {
		case free >= Whole:
			c.wholeGPUs++
			c.freeShare += Whole
		case free > 0:
			c.fragments[c.fragmentCount] = int16(free)
			c.fragmentCount++
			c.freeShare += free
		}
	}
	return c
}

// shareCapacity is the part of a nodeCapacity that shares of one size can use.
type shareCapacity struct {
	// gpus counts the GPUs on which a share fits, and freeShare sums what is free on them.
	gpus, freeShare int
	// shares is how many fit in all, and inFragments how many of those fit on partly used GPUs.
	shares, inFragments int
}

func (c *nodeCapacity) forShare(share int) shareCapacity {
	s := shareCapacity{gpus: c.wholeGPUs, freeShare: c.wholeGPUs * Whole}
	for _, fragment := range c.fragments[:c.fragmentCount] {
		if int(fragment) >= share {
			s.gpus++
			s.freeShare += int(fragment)
			s.inFragments += int(fragment) / share
		}
	}
	s.shares = c.wholeGPUs*(Whole/share) + s.inFragments
	return s
}

// typeCapacity is what is free on the whole cluster's GPUs of one type.
type typeCapacity struct {
	gpuType   gpuType
	freeShare int
	nodes     []nodeCapacity
	// emptyNodeCPU maps a number of GPUs to the most CPU that is free on a node
	// with that many, none of them in use.
	emptyNodeCPU map[int]float64
}

// capacityByType returns the types of GPU that have the most free, in descending order.
func capacityByType(nodes iter.Seq[*Node]) []*typeCapacity {
	byType := map[gpuType]*typeCapacity{}
	for n := range nodes {
		for rest := n.healthy(); rest != 0; {
			t, gpus := n.firstType(rest)
			rest &^= gpus
			if byType[t] == nil {
				byType[t] = &typeCapacity{gpuType: t, emptyNodeCPU: map[int]float64{}}
			}
			total, node := byType[t], n.capacityAfter(gpus, &Request{}, 0)
			if node.freeShare > 0 {
				total.freeShare += node.freeShare
				total.nodes = append(total.nodes, node)
			}
			if node.wholeGPUs > 1 && node.wholeGPUs == gpus.Len() {
				total.emptyNodeCPU[node.wholeGPUs] = max(total.emptyNodeCPU[node.wholeGPUs], node.cpu)
			}
		}
	}
	types := slices.SortedFunc(maps.Values(byType), func(a, b *typeCapacity) int {
		return cmp.Or(
			cmp.Compare(b.freeShare, a.freeShare),
			cmp.Compare(a.gpuType.model, b.gpuType.model),
			cmp.Compare(a.gpuType.memory, b.gpuType.memory),
		)
	})
	return types[:min(len(types), maxGPUTypes)]
}

// usableBy sums the free share of the GPUs on which a request could start now.
func (c *typeCapacity) usableBy(r *Request) int {
	if !c.gpuType.canRun(r) {
		return 0
	}
	usable, share, count := 0, r.shareOn(c.gpuType.memory), r.gpuCount()
	for i := range c.nodes {
		node := &c.nodes[i]
		if node.cpu < float64(r.CPU) || node.memory < float64(r.Memory) {
			continue
		}
		if s := node.forShare(share); s.gpus >= count {
			usable += s.freeShare
		}
	}
	return usable
}
