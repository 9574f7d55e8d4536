package clusterstate

import (
	"slices"
	"strconv"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// healthyPool removes the taints of some GPUs' devices, and publishes those that are left out.
func (n *Node) healthyPool(gpus allocator.Set) *Pool {
	var published []*compact.Slice
	if n.Pool != nil {
		published = n.Pool.slices
	}
	all, first := make([]*resourceapi.ResourceSlice, len(published)), -1
	for i, slice := range published {
		all[i] = slice.Stored
		if !slices.Contains(n.Pool.current, slice) || len(slice.Stored.Spec.SharedCounters) > 0 {
			continue
		}
		if first < 0 {
			first = i
		}
		all[i] = withDevices(slice.Stored, func(api *resourceapi.Device) {
			d := n.Pool.Device(api.Name)
			api.Taints = slices.DeleteFunc(slices.Clone(api.Taints), func(taint resourceapi.DeviceTaint) bool {
				return d != nil && gpus.Has(d.GPU) || taint.Value == v1alpha1.FaultDriverUnavailable
			})
		})
	}
	missing := n.unpublishedDevices(gpus)
	switch {
	case len(missing) == 0:
	case first >= 0:
		extended := *compact.Unpack(all[first])
		extended.Spec.Devices = slices.Concat(extended.Spec.Devices, missing)
		all[first] = &extended
	default:
		all = append(all, &resourceapi.ResourceSlice{Spec: resourceapi.ResourceSliceSpec{
			Driver: schema.DriverName, NodeName: &n.Name, Devices: missing,
			Pool: resourceapi.ResourcePool{Name: n.Name, ResourceSliceCount: 1},
		}})
	}
	return NewPool(n.Name, all)
}

// unpublishedDevices describes, as far as the GPUNode can, the devices that the driver would
// publish for some GPUs if they were healthy.
func (n *Node) unpublishedDevices(gpus allocator.Set) []resourceapi.Device {
	var missing []resourceapi.Device
	for i := range n.GPUs {
		g := &n.GPUs[i]
		fault := g.FirstFault()
		if g.Hidden || g.UUID == "" || !gpus.Has(i) && fault != nil && fault.Reason != v1alpha1.FaultDriverUnavailable {
			continue
		}
		for position, d := range g.reported {
			exists := d.IsMIG() || len(g.reported) == 1
			if exists && (!n.UsesPool() || findSame(g.Devices, d) == nil) {
				missing = append(missing, n.describeUnpublished(d, position))
			}
		}
	}
	return missing
}

// describeUnpublished copies what the GPUNode does not tell from a published device of the same kind.
func (n *Node) describeUnpublished(d *Device, position int) resourceapi.Device {
	g := &n.GPUs[d.GPU]
	api := resourceapi.Device{
		Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{},
		Capacity:   map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{},
	}
	if !d.IsMIG() {
		memory := resource.NewQuantity(d.MemoryBytes, resource.BinarySI)
		api.Capacity[schema.CapacityMemory] = resourceapi.DeviceCapacity{Value: *memory}
	}
	for _, peer := range n.Pool.Devices() {
		if peer.Profile == d.Profile && n.Pool.set.gpus[peer.GPU].Model == g.Model {
			api = *new(peer.API.Expand()).DeepCopy()
			break
		}
	}
	api.Name, api.Taints, api.ConsumesCounters = "unpublished-"+strconv.Itoa(d.GPU)+"-"+strconv.Itoa(position), nil, nil
	// The peer's links say nothing of this GPU's.
	delete(api.Attributes, schema.AttributeNVLinkGroup)
	setText := func(name resourceapi.QualifiedName, value string) {
		api.Attributes[name] = resourceapi.DeviceAttribute{StringValue: &value}
	}
	setNumber := func(name resourceapi.QualifiedName, value int) {
		api.Attributes[name] = resourceapi.DeviceAttribute{IntValue: new(int64(value))}
	}
	setText(schema.AttributeType, schema.TypeGPU)
	setText(schema.AttributeUUID, d.UUID)
	setText(schema.AttributeProductName, n.Status.Object.Status.GPUs[d.GPU].Product)
	setNumber(schema.AttributeIndex, d.GPU)
	setNumber(schema.AttributeLegacyIndex, d.GPU)
	if d.IsMIG() {
		setText(schema.AttributeType, schema.TypeMIG)
		setText(schema.AttributeParentUUID, g.UUID)
		setText(schema.AttributeProfile, d.Profile)
		setNumber(schema.AttributePlacementStart, d.Placement.Start)
		setNumber(schema.AttributePlacementSize, d.Placement.Size)
	}
	return api
}
