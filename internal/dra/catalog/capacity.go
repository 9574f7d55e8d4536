package catalog

import (
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

type capacities map[resourceapi.QualifiedName]resourceapi.DeviceCapacity

// ShareableBytes is what the memory shares of a GPU add up to.
func ShareableBytes(g *gpu.GPU) int64 { return schema.InShareSteps(g.UsableBytes()) }

// exclusiveCapacity describes a device that one claim has at a time. The amounts are only there to select on.
func exclusiveCapacity(d *Device) capacities {
	capacity := capacities{schema.CapacityMemory: {Value: *resource.NewQuantity(d.MemoryBytes(), resource.BinarySI)}}
	if d.Kind == WholeGPU {
		return capacity
	}
	parts := d.MIG.Resources
	for name, amount := range map[resourceapi.QualifiedName]int{
		"multiprocessors": parts.Multiprocessors,
		"copyEngines":     parts.CopyEngines,
		"decoders":        parts.Decoders,
		"encoders":        parts.Encoders,
		"jpegEngines":     parts.JPEGEngines,
		"ofaEngines":      parts.OFAEngines,
	} {
		capacity[name] = resourceapi.DeviceCapacity{Value: *resource.NewQuantity(int64(amount), resource.DecimalSI)}
	}
	return capacity
}

// sharedCapacity describes a GPU that several claims can share. A claim takes the default of
// each capacity that it does not name, so the defaults decide what a plain claim gets.
func (inv Inventory) sharedCapacity(g *gpu.GPU) capacities {
	memory := ShareableBytes(g)
	shares, defaultShares, defaultMemory := int64(1), int64(0), memory
	if taken, closed := inv.Closed[g.UUID]; closed {
		// One of the two defaults is more than the earlier claims have left.
		shares, defaultShares = max(int64(taken), 1), 1
	} else if inv.Mode.DividesEqually() {
		shares, defaultShares, defaultMemory = int64(inv.Mode), 1, 0
	}
	return capacities{
		schema.CapacityMemory:  consumable(memory, defaultMemory, schema.ShareStep, resource.BinarySI),
		schema.CapacityShares:  consumable(shares, defaultShares, 1, resource.DecimalSI),
		schema.CapacityCompute: consumable(schema.WholeCompute, 0, 1, resource.DecimalSI),
	}
}

func consumable(value, byDefault, step int64, format resource.Format) resourceapi.DeviceCapacity {
	return resourceapi.DeviceCapacity{
		Value: *resource.NewQuantity(value, format),
		RequestPolicy: &resourceapi.CapacityRequestPolicy{
			Default: resource.NewQuantity(byDefault, format),
			ValidRange: &resourceapi.CapacityRequestPolicyRange{
				// Schedulers check capacity for admin access too, so only a
				// request for none lets a monitor reach a GPU that is full.
				Min:  resource.NewQuantity(0, format),
				Step: resource.NewQuantity(step, format),
			},
		},
	}
}
