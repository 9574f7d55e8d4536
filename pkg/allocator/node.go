package allocator

import (
	"slices"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// Whole is one GPU in the unit of shares, which is thousandths.
const Whole = 1000

// ShareOf converts an amount of a GPU's memory to a share. It is monotonic, so
// an amount that fits into a GPU's free memory also fits into its free share.
func ShareOf(bytes, total int64) int {
	switch {
	case bytes <= 0:
		return 0
	case bytes >= total:
		return Whole
	}
	return max(int(bytes*Whole/total), 1)
}

// Node is what is free on one node.
type Node struct {
	// CPU is in millicores and Memory in bytes.
	CPU, Memory int64
	// GPUs is indexed by GPU index. Any past gpu.MaxGPUs are not used.
	GPUs []GPU
	// Wiring is nil if the links between the GPUs are unknown.
	Wiring *Wiring
	// LastResort has the GPUs that are taken only when the others will not do.
	LastResort Set
	// Slots holds the devices that are only counted. A GPU that is divided
	// into them has nothing free in GPUs.
	Slots []Slots
}

// GPU is the state of one GPU.
type GPU struct {
	Model string
	// Free is the share that is not allocated, from 0 to Whole.
	Free int
	// MemoryBytes is the GPU's size. Only Request.ShareBytes needs it.
	MemoryBytes int64
	// Unhealthy is set for a GPU that takes no new work.
	Unhealthy bool
}

// Slots is a number of interchangeable devices, such as fixed MIG instances or
// time-sliced replicas.
type Slots struct {
	// Name is the resource, such as "nvidia.com/mig-1g.10gb".
	Name  string
	Count int
	// Share is the part of a GPU that one slot stands for. Requests leave it out.
	Share int
}

func (n *Node) gpus() []GPU { return n.GPUs[:min(len(n.GPUs), gpu.MaxGPUs)] }

// FreeShare sums the free shares of the node's healthy GPUs and of its slots.
func (n *Node) FreeShare() int {
	free := 0
	for i := range n.gpus() {
		if g := &n.GPUs[i]; !g.Unhealthy {
			free += max(g.Free, 0)
		}
	}
	for _, s := range n.Slots {
		free += max(s.Count, 0) * s.Share
	}
	return free
}

// eligible returns the GPUs that could each serve the request.
func (n *Node) eligible(r *Request) Set {
	var s Set
	for i := range n.gpus() {
		if g := &n.GPUs[i]; !g.Unhealthy && g.Free >= r.shareOn(g.MemoryBytes) && r.allows(g.Model) {
			s |= 1 << i
		}
	}
	return s &^ r.Exclude
}

func (n *Node) slots(name string) *Slots {
	for i := range n.Slots {
		if n.Slots[i].Name == name {
			return &n.Slots[i]
		}
	}
	return nil
}

// Clone returns a node that can be changed without changing this one.
func (n *Node) Clone() *Node {
	clone := *n
	clone.GPUs, clone.Slots = slices.Clone(n.GPUs), slices.Clone(n.Slots)
	return &clone
}

// Take subtracts a request that was placed on the given GPUs.
func (n *Node) Take(r *Request, gpus Set) { n.add(r, gpus, -1) }

// Release undoes Take.
func (n *Node) Release(r *Request, gpus Set) { n.add(r, gpus, 1) }

func (n *Node) add(r *Request, gpus Set, sign int) {
	n.CPU += int64(sign) * r.CPU
	n.Memory += int64(sign) * r.Memory
	for i := range (gpus & firstGPUs(len(n.GPUs))).All() {
		n.GPUs[i].Free += sign * r.shareOn(n.GPUs[i].MemoryBytes)
	}
	for _, want := range r.Slots {
		if s := n.slots(want.Name); s != nil {
			s.Count += sign * want.Count
		}
	}
}
