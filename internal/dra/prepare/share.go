package prepare

import (
	"strings"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// HoldsWhole reports whether the grant has an undivided GPU to itself. While shares
// are on, such a grant has a ShareID too, and all of the memory.
func (g *Grant) HoldsWhole(parent *gpu.GPU) bool {
	return g.Kind == catalog.WholeGPU && !g.Admin &&
		(g.ShareID == "" || g.Whole || g.EqualShares == 0 && g.MemoryBytes >= catalog.ShareableBytes(parent))
}

// IsShare reports whether the grant holds a part of an undivided GPU.
func (g *Grant) IsShare(parent *gpu.GPU) bool {
	return g.Kind == catalog.WholeGPU && !g.Admin && !g.HoldsWhole(parent)
}

// readShare takes the grant's amounts from its allocation.
func (g *Grant) readShare(allocated *resourceapi.ResourceClaim, r result, parent *gpu.GPU, mode catalog.ShareMode) {
	if memory, named := consumed(r, schema.CapacityMemory); named {
		g.MemoryBytes = memory
	}
	compute, _ := consumed(r, schema.CapacityCompute)
	shares, _ := consumed(r, schema.CapacityShares)
	g.ComputePercent = int(compute)
	switch {
	case g.MemoryBytes > 0 && takesDefaultMemory(allocated, r) && (shares == 0 || !mode.DividesEqually()):
		g.Whole = true
	case mode.DividesEqually() && (shares > 0 || g.MemoryBytes < catalog.ShareableBytes(parent)):
		// NVIDIA's driver counts no shares in its unlimited mode.
		g.EqualShares = int(max(shares, 1))
	case g.MemoryBytes == 0:
		g.EqualShares = int(shares)
	}
}

// takesDefaultMemory reports whether the request of a result names no amount of memory.
func takesDefaultMemory(allocated *resourceapi.ResourceClaim, r result) bool {
	name, alternative, _ := strings.Cut(r.Request, "/")
	for _, request := range allocated.Spec.Devices.Requests {
		if request.Name != name {
			continue
		}
		if request.Exactly != nil {
			return !namesMemory(request.Exactly.Capacity)
		}
		for _, subrequest := range request.FirstAvailable {
			if subrequest.Name == alternative {
				return !namesMemory(subrequest.Capacity)
			}
		}
	}
	return false
}

func namesMemory(capacity *resourceapi.CapacityRequirements) bool {
	if capacity == nil {
		return false
	}
	_, plain := capacity.Requests[schema.CapacityMemory]
	_, qualified := capacity.Requests[schema.DriverName+"/"+schema.CapacityMemory]
	return plain || qualified
}

func consumed(r result, name resourceapi.QualifiedName) (amount int64, named bool) {
	// No GPU has this much, so a capped amount is still refused, and sums cannot overflow.
	const limit = 1 << 50
	quantity, named := r.ConsumedCapacity[name]
	if quantity.CmpInt64(limit) > 0 {
		return limit, named
	}
	return max(quantity.Value(), 0), named
}

// ClosedGPUs returns the GPUs on which a new claim could be allocated beside one that it must not
// share with, because the share mode has changed. See [catalog.Inventory].
func (s *Snapshot) ClosedGPUs() map[string]int {
	closed := map[string]int{}
	for _, claim := range s.Claims {
		for i := range claim.Grants {
			grant := &claim.Grants[i]
			parent, present := findGPU(s.Machine, grant.GPU)
			conflicts := grant.IsShare(&parent) && grant.MemoryBytes == 0
			if s.Inventory.Mode.DividesEqually() {
				conflicts = grant.HoldsWhole(&parent)
			}
			if present && conflicts {
				closed[grant.GPU] += grant.EqualShares
			}
		}
	}
	return closed
}
