package allocator

import (
	"slices"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// MIGCost ranks a placement for a new MIG instance, on a GPU that has the given
// profiles and whose instances occupy the used placements. It reports false if
// the placement overlaps a used one.
//
// The cost counts the placements that become impossible, where one of a larger
// profile outweighs all those of smaller ones. Costs of different GPUs compare,
// so taking the cheapest also fills partitioned GPUs before whole ones.
func MIGCost(profiles []gpu.MIGProfile, used []gpu.Placement, placement gpu.Placement) (int64, bool) {
	if slices.ContainsFunc(used, placement.Overlaps) {
		return 0, false
	}
	const bitsPerSlice, maxSlices = 6, 8
	var cost int64
	for i := range profiles {
		weight := int64(1) << (bitsPerSlice * min(max(profiles[i].ComputeSlices, 0), maxSlices))
		for _, p := range profiles[i].Placements {
			if p.Overlaps(placement) && !slices.ContainsFunc(used, p.Overlaps) {
				cost += weight
			}
		}
	}
	return cost, true
}
