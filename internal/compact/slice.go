package compact

import (
	"iter"
	"maps"
	"slices"
	"sync"
	"weak"

	"google.golang.org/protobuf/encoding/protowire"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/utils/ptr"
)

// Slice is a ResourceSlice whose devices can be queried without being expanded.
// It must not be changed, and is safe for concurrent use.
type Slice struct {
	// Stored is the object that was read. If that is packed, its devices lack their properties.
	Stored  *resourceapi.ResourceSlice
	Devices []Device
	// Properties has each one that any of the devices has.
	Properties []*Property

	mutex    sync.Mutex
	expanded weak.Pointer[resourceapi.ResourceSlice]
}

// Device is one device of a Slice.
type Device struct {
	Name   string
	Taints []resourceapi.DeviceTaint
	// AllowsMultipleAllocations is set if several claims can share the device.
	AllowsMultipleAllocations bool

	Slice *Slice
	// Positions says where the device's properties are among its slice's.
	Positions []uint32

	index int
}

// Read takes a packed slice or an ordinary one.
func Read(stored *resourceapi.ResourceSlice) *Slice {
	table := []byte(stored.Annotations[annotation])
	if !isPacked(stored) {
		table = tableOf(stored.Spec.Devices)
	}
	s := &Slice{Stored: stored, Devices: make([]Device, 0, len(stored.Spec.Devices))}
	// Only this package writes tables, so none is malformed.
	_ = visitFields(table, func(f field) error {
		if f.number != tableDevice {
			s.Properties = append(s.Properties, properties.Get(f.encoded, decodeProperty))
			return nil
		}
		index := len(s.Devices)
		api := &stored.Spec.Devices[index]
		s.Devices = append(s.Devices, Device{
			Name: api.Name, Taints: api.Taints, AllowsMultipleAllocations: ptr.Deref(api.AllowMultipleAllocations, false),
			Slice: s, Positions: decodePositions(f.content), index: index,
		})
		return nil
	})
	return s
}

func decodePositions(encoded []byte) []uint32 {
	positions := make([]uint32, 0, len(encoded))
	for len(encoded) > 0 {
		position, size := protowire.ConsumeVarint(encoded)
		positions, encoded = append(positions, uint32(position)), encoded[size:]
	}
	return positions
}

// ReadDevice takes one ordinary device of a driver.
func ReadDevice(driver string, device *resourceapi.Device) *Device {
	spec := resourceapi.ResourceSliceSpec{Driver: driver, Devices: []resourceapi.Device{*device}}
	return &Read(&resourceapi.ResourceSlice{Spec: spec}).Devices[0]
}

// Expand returns the slice as the API has it. The result is shared, and must not be changed.
// It is large, so it is kept only until the next garbage collection at which no caller holds it.
func (s *Slice) Expand() *resourceapi.ResourceSlice {
	if !isPacked(s.Stored) {
		return s.Stored
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if expanded := s.expanded.Value(); expanded != nil {
		return expanded
	}
	expanded := s.withoutTable()
	for i := range s.Devices {
		s.Devices[i].addProperties(&expanded.Spec.Devices[i])
	}
	s.expanded = weak.Make(expanded)
	return expanded
}

// withoutTable returns a copy of the stored slice to whose devices properties can be added.
func (s *Slice) withoutTable() *resourceapi.ResourceSlice {
	bare := *s.Stored
	bare.Annotations, bare.Spec.Devices = maps.Clone(bare.Annotations), slices.Clone(bare.Spec.Devices)
	delete(bare.Annotations, annotation)
	if len(bare.Annotations) == 0 {
		bare.Annotations = nil
	}
	return &bare
}

func (d *Device) addProperties(api *resourceapi.Device) {
	attributes := 0
	for p := range d.Properties() {
		if p.Attribute != nil {
			attributes++
		}
	}
	// A map that has to grow costs twice as much.
	if attributes > 0 {
		api.Attributes = make(map[resourceapi.QualifiedName]resourceapi.DeviceAttribute, attributes)
	}
	for p := range d.Properties() {
		p.AddTo(api)
	}
}

// Expand returns the device as the API has it. Its maps are shared, and must not be changed.
func (d *Device) Expand() resourceapi.Device { return d.In(d.Slice.Expand()) }

// In finds the device in what an [Expander] has made of its slice.
func (d *Device) In(expanded *resourceapi.ResourceSlice) resourceapi.Device {
	return expanded.Spec.Devices[d.index]
}

// Driver names the driver that publishes the device.
func (d *Device) Driver() string { return d.Slice.Stored.Spec.Driver }

// Properties yields the device's attributes, its capacities and the counters that it consumes.
func (d *Device) Properties() iter.Seq[*Property] {
	return func(yield func(*Property) bool) {
		for _, position := range d.Positions {
			if !yield(d.Slice.Properties[position]) {
				return
			}
		}
	}
}

// Attribute returns the attribute that is spelled exactly so, or an empty one and false.
func (d *Device) Attribute(name resourceapi.QualifiedName) (resourceapi.DeviceAttribute, bool) {
	for p := range d.Properties() {
		if p.Attribute != nil && p.Name == name {
			return *p.Attribute, true
		}
	}
	return resourceapi.DeviceAttribute{}, false
}

// StringAttribute returns "" for an attribute that is missing or of another type.
func (d *Device) StringAttribute(name resourceapi.QualifiedName) string {
	if attribute, _ := d.Attribute(name); attribute.StringValue != nil {
		return *attribute.StringValue
	}
	return ""
}

// IntAttribute returns 0 and false for an attribute that is missing or of another type.
func (d *Device) IntAttribute(name resourceapi.QualifiedName) (int64, bool) {
	if attribute, _ := d.Attribute(name); attribute.IntValue != nil {
		return *attribute.IntValue, true
	}
	return 0, false
}

// Capacity returns the capacity that is spelled exactly so, or an empty one and false.
func (d *Device) Capacity(name resourceapi.QualifiedName) (resourceapi.DeviceCapacity, bool) {
	for p := range d.Properties() {
		if p.Capacity != nil && p.Name == name {
			return *p.Capacity, true
		}
	}
	return resourceapi.DeviceCapacity{}, false
}

// ConsumesCounters reports whether the device takes from any counter set.
func (d *Device) ConsumesCounters() bool {
	for p := range d.Properties() {
		if p.Consumes != nil {
			return true
		}
	}
	return false
}
