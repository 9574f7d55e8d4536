package allocator

import "slices"

// Request is what a pod needs of a node.
type Request struct {
	// CPU is in millicores and Memory in bytes.
	CPU, Memory int64
	// GPUs has the number of GPUs of each container that runs at one time, in
	// the order in which they are allocated. No GPU is given twice.
	GPUs []int
	// Share is how much of each of those GPUs is needed. ShareBytes says the
	// same as an amount of memory. With neither, the GPUs are whole.
	Share      int
	ShareBytes int64
	// MIG is set if Share stands for a MIG device, so that only other MIG
	// devices can use the rest of the GPU.
	MIG bool
	// Models lists the models that will do. Empty allows any.
	Models []string
	Slots  []Slots
	// Exclude rules out GPUs of the one node that the request is tried on,
	// such as those that a claim's selectors do not match.
	Exclude Set
}

func (r *Request) gpuCount() int {
	total := 0
	for _, n := range r.GPUs {
		total += max(n, 0)
	}
	return total
}

func (r *Request) wantsShare() bool {
	return r.ShareBytes > 0 || r.Share > 0 && r.Share < Whole
}

// shareOn is what the request takes of a GPU of the given size. It is more
// than Whole if the GPU is too small.
func (r *Request) shareOn(memoryBytes int64) int {
	switch {
	case r.ShareBytes > memoryBytes:
		return Whole + 1
	case r.ShareBytes > 0:
		return ShareOf(r.ShareBytes, memoryBytes)
	case r.Share > 0:
		return r.Share
	}
	return Whole
}

func (r *Request) allows(model string) bool {
	return len(r.Models) == 0 || slices.Contains(r.Models, model)
}
