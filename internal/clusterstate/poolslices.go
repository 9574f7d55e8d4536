package clusterstate

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/schema"
)

// Slices returns the slices of all drivers, for Kubernetes' allocator.
func (p *Pool) Slices(expand compact.Expander) []*resourceapi.ResourceSlice {
	if p == nil {
		return nil
	}
	return expandAll(p.slices, expand)
}

func expandAll(all []*compact.Slice, expand compact.Expander) []*resourceapi.ResourceSlice {
	expanded := make([]*resourceapi.ResourceSlice, len(all))
	for i, slice := range all {
		expanded[i] = expand(slice)
	}
	return expanded
}

// OtherSlices returns the slices of all drivers but the GPU driver.
func (p *Pool) OtherSlices() []*resourceapi.ResourceSlice {
	if p == nil {
		return nil
	}
	var others []*resourceapi.ResourceSlice
	for _, slice := range p.slices {
		if slice.Stored.Spec.Driver != schema.DriverName {
			others = append(others, slice.Expand())
		}
	}
	return others
}

// SlicesInOrder is like Slices, but the GPU driver's pool has no GPUs or MIG devices but these, in this order.
//
// Allocators sort slices by name but keep the order within one. So the first slice gets all of
// the pool's devices, and the rest stay to complete the count.
func (p *Pool) SlicesInOrder(order []*Device, expand compact.Expander) []*resourceapi.ResourceSlice {
	ordered := p.Slices(expand)
	devices := make([]resourceapi.Device, 0, len(order))
	add := func(d *compact.Device) { devices = append(devices, d.In(ordered[slices.Index(p.slices, d.Slice)])) }
	for _, d := range order {
		add(d.API)
	}
	for _, other := range p.Others {
		if other.InCurrent {
			add(other.API)
		}
	}
	for i, slice := range p.slices {
		if len(slice.Devices) > 0 && slices.Contains(p.current, slice) {
			rewritten := *ordered[i]
			rewritten.Spec.Devices, devices = devices, nil
			ordered[i] = &rewritten
		}
	}
	return ordered
}

// CounterSets returns those of the newest generation of the GPU driver's pool.
func (p *Pool) CounterSets() []resourceapi.CounterSet {
	var sets []resourceapi.CounterSet
	for _, slice := range p.current {
		sets = append(sets, slice.Stored.Spec.SharedCounters...)
	}
	return sets
}
