package clusterstate

import (
	"cmp"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// GPU is one physical GPU.
type GPU struct {
	Index int
	UUID  string
	// Model is the product, spelled as in the node label nvidia.com/gpu.product.
	Model       string
	MemoryBytes int64
	// Fault is why the GPU as a whole is not handed out. Its MIG devices have their own.
	Fault *v1alpha1.Fault
	// Hidden is set if the node's config keeps the GPU from Kubernetes.
	Hidden bool
	// Devices has each way in which the GPU can be allocated: whole, or as MIG devices.
	Devices []*Device
	// MIGProfiles has the profiles and placements of the published MIG devices.
	MIGProfiles []gpu.MIGProfile

	// memorySlices is how many parts MIG cuts the memory into, or 0 if that is not known.
	memorySlices int
	// reported has the devices that the GPUNode lists, the whole GPU first.
	reported []*Device
}

// Whole describes the undivided GPU as a device, whether or not it can be allocated as one.
func (g *GPU) Whole() *Device {
	whole := Device{GPU: g.Index, Replicas: 1}
	if i := slices.IndexFunc(g.Devices, func(d *Device) bool { return !d.IsMIG() }); i >= 0 {
		whole = *g.Devices[i]
	}
	whole.UUID, whole.Fault = g.UUID, g.Fault
	return &whole
}

// shareableBytes is the memory of which shares are parts.
func (g *GPU) shareableBytes() int64 {
	if i := slices.IndexFunc(g.Devices, func(d *Device) bool { return d.Shareable && !d.IsMIG() }); i >= 0 {
		return g.Devices[i].MemoryBytes
	}
	return g.MemoryBytes
}

// NoGPU is the GPU of a device that stands for all units of a counted resource.
const NoGPU = -1

// Device is something that can be allocated: a whole GPU or a MIG device.
type Device struct {
	// GPU is the index of the physical GPU, or NoGPU.
	GPU int
	// UUID is empty for a MIG device that is made on demand.
	UUID string
	// Profile is empty for a whole GPU.
	Profile string
	// Placement is zero for a whole GPU, and for the MIG devices of NVIDIA's DRA driver.
	Placement   gpu.Placement
	MemoryBytes int64
	Fault       *v1alpha1.Fault

	// Resource is the name under which a device plugin offers the device, and Replicas how
	// many times it does. Replicas is at least 1.
	Resource corev1.ResourceName
	Replicas int

	// API is the device in its ResourceSlice, or nil if DRA does not publish it.
	API *compact.Device
	// Shareable is set if several claims can each consume some of its capacities.
	Shareable bool
	// EqualShares is how many claims that name no amount can share the device, if more than one.
	EqualShares int

	// counter is the position of the device in its deviceSet, and of the counter of its holders.
	counter int
	// capacities has the consumable capacities of a shareable device.
	capacities []consumable
	// consumes has the shared counters that the device takes while anyone holds it.
	consumes []counterAmount
}

type consumable struct {
	Capacity
	counter int
	policy  *resourceapi.CapacityRequestPolicy
}

type counterAmount struct {
	counter int
	value   int64
}

// Capacity is an amount of one of a device's capacities, such as its memory.
type Capacity struct {
	Name  resourceapi.QualifiedName
	Value int64
}

// Capacities converts the amounts of a claim's request, sorted by name.
func Capacities(amounts map[resourceapi.QualifiedName]resource.Quantity) []Capacity {
	var capacities []Capacity
	for name, amount := range amounts {
		capacities = append(capacities, Capacity{name, clampedValue(amount)})
	}
	slices.SortFunc(capacities, func(a, b Capacity) int { return cmp.Compare(a.Name, b.Name) })
	return capacities
}

// CapacityValue returns the named amount, or 0 and false.
func CapacityValue(capacities []Capacity, name resourceapi.QualifiedName) (int64, bool) {
	for _, c := range capacities {
		if c.Name == name {
			return c.Value, true
		}
	}
	return 0, false
}

// maxValue is beyond any device, and leaves room for sums.
const maxValue = math.MaxInt64 >> 12

func clampedValue(quantity resource.Quantity) int64 {
	if quantity.CmpInt64(maxValue) > 0 {
		return maxValue
	}
	return max(quantity.Value(), 0)
}

// IsMIG reports whether the device is a part of its GPU.
func (d *Device) IsMIG() bool { return d.Profile != "" }

// IsOnDemand reports whether the device is a MIG device that exists only while a claim holds it.
func (d *Device) IsOnDemand() bool { return d.IsMIG() && len(d.consumes) > 0 }

// Tolerated reports whether tolerations cover all taints that keep claims off the device.
func (d *Device) Tolerated(tolerations []resourceapi.DeviceToleration) bool {
	return d.untoleratedTaint(tolerations) == nil
}

func (d *Device) untoleratedTaint(tolerations []resourceapi.DeviceToleration) *resourceapi.DeviceTaint {
	for i := range d.API.Taints {
		taint := &d.API.Taints[i]
		blocks := taint.Effect == resourceapi.DeviceTaintEffectNoSchedule ||
			taint.Effect == resourceapi.DeviceTaintEffectNoExecute
		tolerates := func(t resourceapi.DeviceToleration) bool { return resourceclaim.ToleratesTaint(t, *taint) }
		if blocks && !slices.ContainsFunc(tolerations, tolerates) {
			return taint
		}
	}
	return nil
}

// IsLargeEnough reports whether a published device, while unused, could serve a request's capacities.
func (d *Device) IsLargeEnough(requests []Capacity) bool {
	for _, request := range requests {
		i := slices.IndexFunc(d.capacities, func(c consumable) bool { return c.Name == request.Name })
		if i >= 0 {
			if d.capacities[i].consumedBy(requests) > d.capacities[i].Value {
				return false
			}
		} else if capacity, has := d.API.Capacity(request.Name); !has || capacity.Value.CmpInt64(request.Value) < 0 {
			return false
		}
	}
	return true
}

// AmountFor returns what a claim with these requests would be allocated of the device.
func (d *Device) AmountFor(requests []Capacity) Amount {
	var amount Amount
	for i := range d.capacities {
		c := &d.capacities[i]
		amount.Capacities = append(amount.Capacities, Capacity{c.Name, c.consumedBy(requests)})
	}
	return amount
}

// ShareBytes is the memory by which a claim with these requests is packed: its largest part of any
// capacity, as a part of the memory. It is 0 if the claim takes the device whole.
func (d *Device) ShareBytes(requests []Capacity) int64 {
	var bytes int64
	for i := range d.capacities {
		c := &d.capacities[i]
		part := min(c.consumedBy(requests), c.Value)
		if c.Name != schema.CapacityMemory {
			part = int64(float64(part) / float64(max(c.Value, 1)) * float64(d.MemoryBytes))
		}
		bytes = max(bytes, part)
	}
	if bytes >= d.MemoryBytes {
		return 0
	}
	return bytes
}

// IsSharedByDefault reports whether a request that names no capacity leaves room for another.
func (d *Device) IsSharedByDefault() bool {
	takesAll := func(c consumable) bool { return c.consumedBy(nil) >= c.Value }
	return d.Shareable && !slices.ContainsFunc(d.capacities, takesAll)
}

// consumedBy applies the capacity's request policy as Kubernetes does. It returns more than
// the capacity if the policy refuses the request.
func (c *consumable) consumedBy(requests []Capacity) int64 {
	value, named := CapacityValue(requests, c.Name)
	policy := c.policy
	switch {
	case !named && policy != nil && policy.Default != nil:
		return policy.Default.Value()
	case !named:
		return c.Value
	case policy == nil:
		return value
	case policy.ValidRange != nil && policy.ValidRange.Min != nil:
		return roundUpToRange(value, policy.ValidRange)
	case len(policy.ValidValues) == 0:
		return value
	}
	for _, valid := range policy.ValidValues {
		if valid.CmpInt64(value) >= 0 {
			return valid.Value()
		}
	}
	return math.MaxInt64
}

func roundUpToRange(value int64, valid *resourceapi.CapacityRequestPolicyRange) int64 {
	least := clampedValue(*valid.Min)
	value = max(value, least)
	if valid.Step != nil {
		step := max(clampedValue(*valid.Step), 1)
		value = least + (value-least+step-1)/step*step
	}
	if valid.Max != nil && valid.Max.CmpInt64(value) < 0 {
		return math.MaxInt64
	}
	return value
}

// IsSameAs reports whether two devices are the same hardware, such as one that a slice
// publishes and one that the GPUNode lists.
func (d *Device) IsSameAs(other *Device) bool {
	if d.GPU != other.GPU || d.Profile != other.Profile || d.GPU == NoGPU && d.Resource != other.Resource {
		return false
	}
	if d.IsMIG() && d.UUID != "" && other.UUID != "" {
		return d.UUID == other.UUID
	}
	return d.Placement == other.Placement
}

// ModelName spells a product as the node label nvidia.com/gpu.product does.
func ModelName(product string) string { return strings.ReplaceAll(product, " ", "-") }
