package compact

import (
	"maps"

	resourceapi "k8s.io/api/resource/v1"
)

// Abridger expands slices for an allocator that is known to read only some attributes. Devices that
// then look alike share their maps, so a whole cluster takes little memory. It is not safe for concurrent use.
type Abridger struct {
	isRead func(attribute *Property) bool
	// shared has a device with the maps for each list of encoded properties.
	shared map[string]*resourceapi.Device
	key    []byte
}

// NewAbridger returns one that leaves out the attributes that are not read.
func NewAbridger(isRead func(attribute *Property) bool) *Abridger {
	return &Abridger{isRead: isRead, shared: map[string]*resourceapi.Device{}}
}

// Expand is like [Slice.Expand]. It returns a slice that is not packed as it is.
func (a *Abridger) Expand(s *Slice) *resourceapi.ResourceSlice {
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

func (a *Abridger) sharedFor(d *Device, isShared []bool) *resourceapi.Device {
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
