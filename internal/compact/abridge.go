package compact

import (
	"maps"

	resourceapi "k8s.io/api/resource/v1"
)

// Expander turns a Slice into one for Kubernetes' allocator. [Slice.Expand] is the one that leaves out nothing.
type Expander func(*Slice) *resourceapi.ResourceSlice

// Abridging returns an Expander that leaves the attributes that are not read out of packed slices.
// Devices that then look alike share their maps, which saves most of the time and memory.
// It is not safe for concurrent use.
func Abridging(isRead func(attribute *Property) bool) Expander {
	return (&abridger{isRead: isRead, shared: map[string]*resourceapi.Device{}}).expand
}

type abridger struct {
	isRead func(attribute *Property) bool
	// shared has a device with the maps for each list of encoded properties.
	shared map[string]*resourceapi.Device
	key    []byte
}

func (a *abridger) expand(s *Slice) *resourceapi.ResourceSlice {
	if !isPacked(s.Stored) {
		return s.Stored
	}
	isShared := make([]bool, len(s.Properties))
	for i, p := range s.Properties {
		// A request policy cannot be shared, as AddTo explains.
		isShared[i] = p.Attribute != nil && a.isRead(p) || p.Capacity != nil && p.Capacity.RequestPolicy == nil
	}
	expanded := s.withoutTable()
	for i := range s.Devices {
		api, like := &expanded.Spec.Devices[i], a.sharedFor(&s.Devices[i], isShared)
		api.Attributes, api.Capacity = like.Attributes, like.Capacity
		for p := range s.Devices[i].Properties() {
			switch {
			case p.Consumes != nil:
				p.AddTo(api)
			case p.Capacity != nil && p.Capacity.RequestPolicy != nil:
				api.Capacity = maps.Clone(api.Capacity)
				p.AddTo(api)
			}
		}
	}
	return expanded
}

func (a *abridger) sharedFor(d *Device, isShared []bool) *resourceapi.Device {
	a.key = a.key[:0]
	for _, position := range d.Positions {
		if isShared[position] {
			a.key = append(a.key, d.Slice.Properties[position].Encoded...)
		}
	}
	shared := a.shared[string(a.key)]
	if shared == nil {
		shared = &resourceapi.Device{}
		for _, position := range d.Positions {
			if isShared[position] {
				d.Slice.Properties[position].AddTo(shared)
			}
		}
		a.shared[string(a.key)] = shared
	}
	return shared
}
