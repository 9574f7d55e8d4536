package cluster

import (
	"iter"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/schema"
)

// Obstacle is why the DRA driver would refuse a device that has been allocated.
type Obstacle int

// The obstacles.
const (
	NoObstacle Obstacle = iota
	// Tainted is a taint that the allocation does not tolerate.
	Tainted
	// Overbooked means that the device does not fit beside the booked claims.
	Overbooked
	// Unpublished means that no slice of the node lists the device.
	Unpublished
)

// Booking checks claims that are already allocated against one node's slices, and
// against the claims that have been booked there.
type Booking struct{ devices *Devices }

// NewBooking returns a booking of the node's slices with no claims.
func NewBooking(node string, nodeSlices []*resourceapi.ResourceSlice) *Booking {
	return &Booking{newDevices(newPool(node, slices.Clone(nodeSlices)), nil)}
}

// GPUResults yields what a claim has been allocated of the GPU driver's devices.
func GPUResults(claim *resourceapi.ResourceClaim) iter.Seq[*resourceapi.DeviceRequestAllocationResult] {
	return func(yield func(*resourceapi.DeviceRequestAllocationResult) bool) {
		if claim.Status.Allocation == nil {
			return
		}
		results := claim.Status.Allocation.Devices.Results
		for i := range results {
			if results[i].Driver == schema.DriverName && !yield(&results[i]) {
				return
			}
		}
	}
}

// IsNVIDIAs reports whether NVIDIA's driver published the devices.
func (b *Booking) IsNVIDIAs() bool { return b.devices.pool.isNVIDIAs() }

// Device returns what the slices say of an allocated device, if they list it.
func (b *Booking) Device(result *resourceapi.DeviceRequestAllocationResult) (schema.SliceDevice, bool) {
	if index := b.indexOf(result); index >= 0 {
		return b.devices.pool.devices[index].SliceDevice, true
	}
	return schema.SliceDevice{}, false
}

// Book takes the claim's devices. It must be called at most once for a claim.
func (b *Booking) Book(claim *resourceapi.ResourceClaim) {
	for result := range GPUResults(claim) {
		if index, bytes := b.indexOf(result), bytesTaken(result); index >= 0 && bytes > 0 {
			b.devices.allocate(allocation{index, bytes})
		}
	}
}

// Check returns the first device of a claim that has an obstacle.
func (b *Booking) Check(claim *resourceapi.ResourceClaim) (device string, obstacle Obstacle) {
	devices := b.devices.clone()
	for result := range GPUResults(claim) {
		index, bytes := b.indexOf(result), bytesTaken(result)
		if index < 0 {
			return result.Device, Unpublished
		}
		if bytes <= 0 {
			continue
		}
		request := &deviceRequest{memoryBytes: min(bytes, devices.pool.devices[index].MemoryBytes), tolerations: result.Tolerations}
		switch {
		case devices.IsWithdrawn(result):
			return result.Device, Tainted
		case !devices.hasRoom(index, request):
			return result.Device, Overbooked
		}
		devices.allocate(allocation{index, bytes})
	}
	return "", NoObstacle
}

func (b *Booking) indexOf(result *resourceapi.DeviceRequestAllocationResult) int {
	if result.Pool != b.devices.pool.node {
		return -1
	}
	return b.devices.pool.indexOf(result.Device)
}

// bytesTaken is zero for admin access, which is never in another claim's way.
func bytesTaken(result *resourceapi.DeviceRequestAllocationResult) int64 {
	share, counted := result.ConsumedCapacity[schema.CapacityMemory]
	switch {
	case ptr.Deref(result.AdminAccess, false):
		return 0
	case result.ShareID == nil || !counted:
		return exclusive
	}
	return share.Value()
}
