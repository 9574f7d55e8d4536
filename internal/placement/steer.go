package placement

import (
	"cmp"
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// OrderedSlices returns the slices that a node can draw on, rewritten so that an allocator that
// takes the first fit follows the plan. For a pod that needs NVLink they hold no GPU but the plan's.
//
// It returns false if the plan allocates nothing, or the node's pool is incomplete.
func (r *Request) OrderedSlices(n *clusterstate.Node, plan *Plan) ([]*resourceapi.ResourceSlice, bool) {
	if !plan.Allocates() || !n.Pool.IsComplete() {
		return nil, false
	}
	expand := r.Expander()
	return slices.Concat(r.nonLocal.Slices(expand), n.Pool.SlicesInOrder(r.devicesBestFirst(n, plan), expand)), true
}

// devicesBestFirst puts the plan's devices first, and then the rest, the fullest GPU's first and
// a last resort's last. The rest are needed since only listed devices count against their GPU's counters.
func (r *Request) devicesBestFirst(n *clusterstate.Node, plan *Plan) []*clusterstate.Device {
	rank := func(d *clusterstate.Device) int {
		if i := positionOf(plan.claimed, d); i >= 0 {
			return i - len(plan.claimed)
		}
		if n.UsedOutside().Has(d.GPU) {
			return allocator.Whole + 1
		}
		return n.Free().GPUs[d.GPU].Free
	}
	order := slices.DeleteFunc(slices.Clone(n.Pool.Devices()), func(d *clusterstate.Device) bool {
		return r.nvlink && !plan.GPUs.Has(d.GPU)
	})
	slices.SortStableFunc(order, func(a, b *clusterstate.Device) int { return cmp.Compare(rank(a), rank(b)) })
	return order
}
