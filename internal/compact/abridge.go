package compact

import (
	"bytes"
	"maps"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/intern"
)

// Expander turns a Slice into one for Kubernetes' allocator. [Slice.Expand] is the one that leaves out nothing.
type Expander func(*Slice) *resourceapi.ResourceSlice

// Abridging returns an Expander that leaves the attributes that are not read out of packed slices.
// Devices that then look alike share their maps, which saves most of the time and memory.
func Abridging(isRead func(attribute *Property) bool) Expander {
	return func(s *Slice) *resourceapi.ResourceSlice {
		if !isPacked(s.Stored) {
			return s.Stored
		}
		sharer := mapSharer{isShared: make([]bool, len(s.Properties))}
		for i, p := range s.Properties {
			sharer.isShared[i] = p.Attribute != nil && isRead(p) || p.Capacity != nil && !p.hasRequestPolicy()
		}
		expanded := s.withoutTable()
		for i := range s.Devices {
			api, shared := &expanded.Spec.Devices[i], sharer.mapsOf(&s.Devices[i])
			api.Attributes, api.Capacity = shared.Attributes, shared.Capacity
			for p := range s.Devices[i].Properties() {
				switch {
				case p.Consumes != nil:
					p.AddTo(api)
				case p.hasRequestPolicy():
					api.Capacity = maps.Clone(api.Capacity)
					p.AddTo(api)
				}
			}
		}
		return expanded
	}
}

// hasRequestPolicy is true of a capacity that cannot be shared, as AddTo explains.
func (p *Property) hasRequestPolicy() bool {
	return p.Capacity != nil && p.Capacity.RequestPolicy != nil
}

// sharedMaps has a device with the maps for each list of encoded properties. Nothing refers to
// those devices for long, so the table is emptied by each garbage collection.
var sharedMaps intern.Table[resourceapi.Device]

// mapSharer finds the shared maps for the devices of one slice.
type mapSharer struct {
	// isShared is indexed like the slice's properties.
	isShared []bool
	// Neighbours are often alike, so the last device's maps are tried first.
	key, lastKey []byte
	last         *resourceapi.Device
}

func (m *mapSharer) mapsOf(d *Device) *resourceapi.Device {
	m.key = m.key[:0]
	for _, position := range d.Positions {
		if m.isShared[position] {
			m.key = append(m.key, d.Slice.Properties[position].Encoded...)
		}
	}
	if m.last != nil && bytes.Equal(m.key, m.lastKey) {
		return m.last
	}
	m.last = sharedMaps.Get(m.key, func(string) *resourceapi.Device {
		shared := &resourceapi.Device{}
		for _, position := range d.Positions {
			if m.isShared[position] {
				d.Slice.Properties[position].AddTo(shared)
			}
		}
		return shared
	})
	m.key, m.lastKey = m.lastKey, m.key
	return m.last
}
