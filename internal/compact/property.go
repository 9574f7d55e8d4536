package compact

import (
	"slices"

	"github.com/blang/semver/v4"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/intern"
)

// Property is one attribute or capacity of a device, or what it consumes of one counter set.
// All devices that have it share it, so it must not be changed.
type Property struct {
	// Name is that of an attribute or a capacity.
	Name resourceapi.QualifiedName
	// At most one of these three is set.
	Attribute *resourceapi.DeviceAttribute
	Capacity  *resourceapi.DeviceCapacity
	Consumes  *resourceapi.DeviceCounterConsumption
	// Malformed is set for an attribute on which every CEL selector fails, whether it reads it or not.
	Malformed bool
	// Encoded is the property in protobuf, as a field of a Device. Two are equal if this is.
	Encoded string

	// err is why Encoded could not be decoded.
	err error
}

var properties intern.Table[Property]

func decodeProperty(encoded string) *Property {
	var device resourceapi.Device
	p := &Property{Encoded: encoded, err: device.Unmarshal([]byte(encoded))}
	for name, attribute := range device.Attributes {
		p.Name, p.Attribute, p.Malformed = name, &attribute, isMalformed(&attribute)
	}
	for name, capacity := range device.Capacity {
		p.Name, p.Capacity = name, &capacity
	}
	if len(device.ConsumesCounters) > 0 {
		p.Consumes = &device.ConsumesCounters[0]
	}
	return p
}

// isMalformed is true of an attribute with a bad version, or whose type only a later Kubernetes knows.
func isMalformed(attribute *resourceapi.DeviceAttribute) bool {
	isBad := func(version string) bool {
		_, err := semver.Parse(version)
		return err != nil
	}
	return attribute.Size() == 0 || attribute.VersionValue != nil && isBad(*attribute.VersionValue) ||
		slices.ContainsFunc(attribute.VersionValues, isBad)
}

// AddTo gives a device the property.
func (p *Property) AddTo(device *resourceapi.Device) {
	switch {
	case p.Attribute != nil:
		if device.Attributes == nil {
			device.Attributes = map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{}
		}
		device.Attributes[p.Name] = *p.Attribute
	case p.Capacity != nil:
		if device.Capacity == nil {
			device.Capacity = map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{}
		}
		// A request policy points to Quantities, which change themselves when they are printed or compared.
		device.Capacity[p.Name] = *p.Capacity.DeepCopy()
	case p.Consumes != nil:
		device.ConsumesCounters = append(device.ConsumesCounters, *p.Consumes)
	}
}

// Text returns the value of an attribute that is one string and nothing else.
func (p *Property) Text() (string, bool) {
	a := p.Attribute
	if a == nil || a.StringValue == nil || a.Size() != (&resourceapi.DeviceAttribute{StringValue: a.StringValue}).Size() {
		return "", false
	}
	return *a.StringValue, true
}
