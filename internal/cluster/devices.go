package cluster

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Devices is one node's DRA devices and what is allocated of them.
type Devices struct {
	pool        *pool
	allocations []allocation
	// bytes is by device, and uses by GPU.
	bytes []int64
	uses  []gpuUse
}

type gpuUse struct {
	// whole is set when a claim has the undivided GPU, or a share of it.
	whole bool
	// instances has the placements of the MIG devices that are allocated.
	instances []gpu.Placement
	free      int
}

func newDevices(p *pool, allocations []allocation) *Devices {
	d := &Devices{pool: p, allocations: allocations, bytes: make([]int64, len(p.devices)), uses: make([]gpuUse, len(p.gpus))}
	for i := range d.uses {
		d.uses[i].free = allocator.Whole
	}
	for _, a := range allocations {
		d.allocate(a)
	}
	return d
}

func (d *Devices) allocate(a allocation) {
	device := &d.pool.devices[a.device]
	use := &d.uses[device.gpu]
	first := d.bytes[a.device] == 0
	d.bytes[a.device] += min(a.bytes, exclusive-d.bytes[a.device])
	switch {
	case !device.isMIG():
		use.whole, use.free = true, allocator.ShareOf(device.MemoryBytes-d.bytes[a.device], device.MemoryBytes)
	case first:
		// Clip, since a clone shares the array.
		use.instances = append(slices.Clip(use.instances), device.Placement)
		use.free = max(use.free-device.share, 0)
	}
}

func (d *Devices) clone() *Devices {
	return &Devices{pool: d.pool, bytes: slices.Clone(d.bytes), uses: slices.Clone(d.uses)}
}

func (d *Devices) hasGPUs() bool { return d != nil && len(d.pool.gpus) > 0 }

func (d *Devices) freeGPUs() []allocator.GPU {
	gpus := make([]allocator.GPU, len(d.uses))
	for i := range gpus {
		g := &d.pool.gpus[i]
		gpus[i] = allocator.GPU{Model: g.model, Free: d.uses[i].free, MemoryBytes: g.memoryBytes, Unhealthy: !g.usable}
	}
	return gpus
}

// hasRoom is false only for a device that Kubernetes would refuse the request.
func (d *Devices) hasRoom(index int, r *deviceRequest) bool {
	device, used := &d.pool.devices[index], d.bytes[index]
	switch {
	case used == exclusive, !device.isLargeEnough(r), !tolerates(r.tolerations, device.api.Taints):
		return false
	case used > 0:
		return !device.Shareable || device.takes(r) <= device.MemoryBytes-used
	case !device.isPartition():
		return true
	}
	use := &d.uses[device.gpu]
	if !device.isMIG() {
		return len(use.instances) == 0
	}
	return !use.whole && !slices.ContainsFunc(use.instances, device.Placement.Overlaps)
}

// IsWithdrawn reports whether an allocated device has a taint that its claim does not
// tolerate, or is left out of the slices, as it is where the cluster has no device taints.
func (d *Devices) IsWithdrawn(result *resourceapi.DeviceRequestAllocationResult) bool {
	if d == nil || ptr.Deref(result.AdminAccess, false) {
		return false
	}
	if index := d.pool.indexOf(result.Device); index >= 0 {
		return !tolerates(result.Tolerations, d.pool.devices[index].api.Taints)
	}
	isIt := func(other otherDevice) bool { return other.current && other.api.Name == result.Device }
	return len(d.pool.current) > 0 && !slices.ContainsFunc(d.pool.others, isIt)
}

func (d *device) isLargeEnough(r *deviceRequest) bool {
	for name, minimum := range r.minimums {
		if capacity, has := d.api.Capacity[name]; !has || minimum.Cmp(capacity.Value) > 0 {
			return false
		}
	}
	return r.memoryBytes <= d.MemoryBytes
}

// takes is the memory that a request consumes of the device, before rounding.
func (d *device) takes(r *deviceRequest) int64 {
	if !d.Shareable || d.MemoryBytes <= 0 {
		return exclusive
	}
	if r.memoryBytes > 0 {
		return r.memoryBytes
	}
	if policy := d.api.Capacity[schema.CapacityMemory].RequestPolicy; policy != nil && policy.Default != nil {
		return policy.Default.Value()
	}
	return d.MemoryBytes
}

func tolerates(tolerations []resourceapi.DeviceToleration, taints []resourceapi.DeviceTaint) bool {
	for _, taint := range taints {
		if taint.Effect != resourceapi.DeviceTaintEffectNoSchedule && taint.Effect != resourceapi.DeviceTaintEffectNoExecute {
			continue
		}
		if !slices.ContainsFunc(tolerations, func(t resourceapi.DeviceToleration) bool { return resourceclaim.ToleratesTaint(t, taint) }) {
			return false
		}
	}
	return true
}
