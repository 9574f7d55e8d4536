package catalog

import (
	"cmp"
	"fmt"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/dynamic-resource-allocation/deviceattribute"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

type attributes map[resourceapi.QualifiedName]resourceapi.DeviceAttribute

func (a attributes) setString(name resourceapi.QualifiedName, value string) {
	// One value that is too long would invalidate the whole slice.
	value = value[:min(len(value), resourceapi.DeviceAttributeMaxValueLength)]
	a[name] = resourceapi.DeviceAttribute{StringValue: &value}
}

func (a attributes) setKnownString(name resourceapi.QualifiedName, value string) {
	if value != "" {
		a.setString(name, value)
	}
}

func (a attributes) setInt(name resourceapi.QualifiedName, value int) {
	a[name] = resourceapi.DeviceAttribute{IntValue: new(int64(value))}
}

func (a attributes) setVersion(name resourceapi.QualifiedName, v gpu.Version) {
	a[name] = resourceapi.DeviceAttribute{VersionValue: new(fmt.Sprintf("%d.%d.0", v.Major, v.Minor))}
}

// attributesOf describes a device. A selector that reads a missing attribute
// fails the pod's whole scheduling attempt. So an attribute is left out only if
// NVIDIA's driver leaves it out too, or if its absence must fail a matchAttribute.
func attributesOf(d *Device, driver gpu.Driver, nvlinkGroup int, enforcement v1alpha1.Enforcement) attributes {
	g := d.GPU
	a := attributes{}
	a.setString(schema.AttributeProductName, g.Product)
	a.setString(schema.AttributeBrand, g.Brand)
	a.setString(schema.AttributeArchitecture, g.Architecture)
	a.setVersion(schema.AttributeComputeCapability, g.ComputeCapability)
	a.setVersion(schema.AttributeCUDADriverVersion, driver.CUDA)
	a[schema.AttributeDriverVersion] = resourceapi.DeviceAttribute{VersionValue: new(semantic(driver.Version))}
	a.setKnownString(schema.AttributeAddressingMode, g.AddressingMode)
	a.setInt(schema.AttributeIndex, g.Index)
	a.setInt(schema.AttributeLegacyIndex, g.Index)

	a.setKnownString(deviceattribute.StandardDeviceAttributePCIBusID, g.PCI.Address)
	a.setKnownString(deviceattribute.StandardDeviceAttributePCIeRoot, g.PCI.Root)
	if g.NUMANode != gpu.NoNUMANode {
		a.setInt(deviceattribute.StandardDeviceAttributeNUMANode, g.NUMANode)
	}

	if d.Kind == WholeGPU {
		a.setString(schema.AttributeType, schema.TypeGPU)
		a.setString(schema.AttributeUUID, g.UUID)
		a.setInt(schema.AttributeNVLinkGroup, nvlinkGroup)
		a.setString(schema.AttributeEnforcement, string(cmp.Or(enforcement, v1alpha1.EnforcementNone)))
		a.setKnownString(schema.AttributeClique, g.Clique)
		return a
	}
	a.setString(schema.AttributeType, schema.TypeMIG)
	// Empty for an on-demand device, so that a selector on one fixed instance's
	// UUID passes over it.
	a.setString(schema.AttributeUUID, d.MIG.UUID)
	a.setString(schema.AttributeParentUUID, g.UUID)
	a.setString(schema.AttributeProfile, d.MIG.Profile)
	a.setInt(schema.AttributePlacementStart, d.MIG.Placement.Start)
	a.setInt(schema.AttributePlacementSize, d.MIG.Placement.Size)
	return a
}

// semantic turns a driver version such as "550.107.02" into "550.107.2".
func semantic(driverVersion string) string {
	v, err := version.ParseGeneric(driverVersion)
	if err != nil {
		return "0.0.0"
	}
	return fmt.Sprintf("%d.%d.%d", v.Major(), v.Minor(), v.Patch())
}
