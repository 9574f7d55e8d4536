package clusterstate

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// deviceSet is a node's GPUs and devices as one source describes them.
type deviceSet struct {
	gpus    []GPU
	devices []*Device
	// capacity has the size of each counter. The first ones, one for each device, limit its
	// holders. Consumable capacities and the counters that devices share follow them.
	capacity []int64
	// names has what the slices call each counter.
	names []string
}

// add must be called for all devices before addCounter is for any.
func (s *deviceSet) add(d *Device) {
	d.Replicas = max(d.Replicas, 1)
	holders := int64(d.Replicas)
	if d.Shareable {
		holders = maxValue
	}
	d.counter, s.devices = s.addCounter("", holders), append(s.devices, d)
	s.gpus[d.GPU].Devices = append(s.gpus[d.GPU].Devices, d)
}

func (s *deviceSet) addCounter(name string, capacity int64) int {
	s.names, s.capacity = append(s.names, name), append(s.capacity, capacity)
	return len(s.capacity) - 1
}

// Usage is what is left of each counter of a node's devices. Exclusive devices, replicas,
// memory shares, MIG placements and engine limits are all such counters.
type Usage struct {
	set *deviceSet
	// gpus is the node's, which may know more than the set does.
	gpus []GPU
	left []int64
}

func newUsage(set *deviceSet, gpus []GPU) *Usage {
	return &Usage{set: set, gpus: gpus, left: slices.Clone(set.capacity)}
}

// Clone returns a usage that can be changed without changing this one.
func (u *Usage) Clone() *Usage {
	return &Usage{set: u.set, gpus: u.gpus, left: slices.Clone(u.left)}
}

// InUse reports whether anyone holds any of the device.
func (u *Usage) InUse(d *Device) bool { return u.left[d.counter] < u.set.capacity[d.counter] }

// HasRoom reports whether the device's counters allow one more claim with these requests.
// It checks neither taints nor [Device.IsLargeEnough].
func (u *Usage) HasRoom(d *Device, requests []Capacity) bool {
	if !u.takesHolder(d) {
		return false
	}
	for i := range d.capacities {
		if c := &d.capacities[i]; c.consumedBy(requests) > u.left[c.counter] {
			return false
		}
	}
	return true
}

// takesHolder checks all counters but the consumable capacities.
func (u *Usage) takesHolder(d *Device) bool {
	if u.InUse(d) {
		return u.left[d.counter] > 0
	}
	return !slices.ContainsFunc(d.consumes, func(c counterAmount) bool { return c.value > u.left[c.counter] })
}

// CapacityLeft returns how much of a consumable capacity a further share of the device could get.
func (u *Usage) CapacityLeft(d *Device, name resourceapi.QualifiedName) int64 {
	for _, c := range d.capacities {
		if c.Name == name && u.takesHolder(d) {
			return max(u.left[c.counter], 0)
		}
	}
	return 0
}

// Allocate takes an amount of a device, even if that overdraws it.
func (u *Usage) Allocate(d *Device, amount Amount) {
	if !u.counts(d) {
		return
	}
	if !u.InUse(d) {
		for _, c := range d.consumes {
			u.left[c.counter] -= c.value
		}
	}
	switch {
	case amount.Replicas > 0:
		u.left[d.counter] -= int64(amount.Replicas)
	case len(amount.Capacities) > 0:
		u.left[d.counter]--
	default:
		u.left[d.counter] = min(u.left[d.counter], 0)
	}
	for _, c := range d.capacities {
		value, _ := CapacityValue(amount.Capacities, c.Name)
		u.left[c.counter] -= value
	}
}

// counts is false of a counted resource, and of a device that is held but no longer published.
func (u *Usage) counts(d *Device) bool {
	return d.counter < len(u.set.devices) && u.set.devices[d.counter] == d
}

// FreeShare returns the thousandths of a GPU that can still be allocated.
func (u *Usage) FreeShare(index int) int {
	g := &u.gpus[index]
	var buffer [8]*Device
	existing, divisible := buffer[:0], false
	for _, d := range g.Devices {
		switch inUse := u.InUse(d); {
		case !d.IsMIG() && inUse:
			return u.freeShareOfWhole(d)
		case d.IsMIG() && (inUse || !d.IsOnDemand()):
			existing = append(existing, d)
		default:
			divisible = true
		}
	}
	// What lies beside fixed MIG devices is free only if more can be made there.
	free, scale := 0.0, g.migScale(existing)
	if divisible {
		free = 1
	}
	for _, d := range existing {
		switch inUse := u.InUse(d); {
		case divisible && inUse:
			free -= g.nominalShare(d) * scale
		case !divisible && !inUse:
			free += g.nominalShare(d) * scale
		}
	}
	return thousandths(max(free, 0))
}

func (u *Usage) freeShareOfWhole(d *Device) int {
	if u.left[d.counter] <= 0 {
		return 0
	}
	free := allocator.Whole
	for _, c := range d.capacities {
		free = min(free, allocator.ShareOf(u.left[c.counter], c.Value))
	}
	return free
}
