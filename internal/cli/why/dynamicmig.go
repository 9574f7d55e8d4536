package why

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/schema"
)

const (
	labelMIGCapable = "nvidia.com/mig.capable"
	// migMemorySlices is how many parts the GPUs of migArchitectures divide their memory into.
	migMemorySlices = 8
)

// migArchitectures has those whose MIG mode the driver can switch. Ampere needs a reset for that.
var migArchitectures = []string{"Hopper", "Blackwell"}

// migProfiles has the profiles that all their data centre GPUs have. The API
// lists no profiles while dynamic MIG is off.
var migProfiles = []struct {
	computeSlices, memorySlices int
	starts                      []int
}{
	{1, 1, []int{0, 1, 2, 3, 4, 5, 6}}, {1, 2, []int{0, 2, 4, 6}}, {2, 2, []int{0, 2, 4}},
	{3, 4, []int{0, 4}}, {4, 4, []int{0}}, {7, 8, []int{0}},
}

// offerDynamicMIG adds to the slices the MIG devices that whole GPUs could be divided into.
func offerDynamicMIG(objects *snapshot.Objects) bool {
	return changeSlices(objects, func(node *corev1.Node, slice *resourceapi.ResourceSlice) bool {
		var added []resourceapi.Device
		for _, device := range pointers(slice.Spec.Devices) {
			if node.Labels[labelMIGCapable] == "false" || !isDivisible(device) {
				continue
			}
			set := resourceapi.CounterSet{Name: device.Name + "-counter-set", Counters: memorySlices(0, migMemorySlices)}
			slice.Spec.SharedCounters = append(slices.Clip(slice.Spec.SharedCounters), set)
			device.ConsumesCounters = []resourceapi.DeviceCounterConsumption{{CounterSet: set.Name, Counters: set.Counters}}
			added = append(added, migDevicesOf(device, set.Name)...)
		}
		slice.Spec.Devices = append(slice.Spec.Devices, added...)
		return len(added) > 0
	})
}

// isDivisible is true of a whole GPU that has MIG, and is not offered in parts yet.
func isDivisible(device *resourceapi.Device) bool {
	parsed, _ := schema.ParseSliceDevice(device)
	architecture := ptr.Deref(device.Attributes[schema.AttributeArchitecture].StringValue, "")
	product := ptr.Deref(device.Attributes[schema.AttributeProductName].StringValue, "")
	return parsed.Profile == "" && parsed.MemoryBytes > 0 && len(device.ConsumesCounters) == 0 &&
		slices.Contains(migArchitectures, architecture) && !strings.Contains(product, "RTX")
}

func migDevicesOf(whole *resourceapi.Device, counterSet string) []resourceapi.Device {
	parsed, _ := schema.ParseSliceDevice(whole)
	var devices []resourceapi.Device
	for _, profile := range migProfiles {
		// NVIDIA names a profile by its part of the GPU's memory, which is first rounded up to a whole GiB.
		fraction := float64(profile.memorySlices) / migMemorySlices
		name := fmt.Sprintf("%dg.%.0fgb", profile.computeSlices,
			math.Round(fraction*math.Ceil(float64(parsed.MemoryBytes)/(1<<30))))
		memory := resource.NewQuantity(int64(fraction*float64(parsed.MemoryBytes)), resource.BinarySI)
		for _, start := range profile.starts {
			attributes := maps.Clone(whole.Attributes)
			delete(attributes, schema.AttributeNVLinkGroup)
			delete(attributes, schema.AttributeClique)
			maps.Copy(attributes, map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{
				schema.AttributeType:           {StringValue: new(schema.TypeMIG)},
				schema.AttributeUUID:           {StringValue: new("")},
				schema.AttributeParentUUID:     {StringValue: &parsed.GPU},
				schema.AttributeProfile:        {StringValue: &name},
				schema.AttributePlacementStart: {IntValue: new(int64(start))},
				schema.AttributePlacementSize:  {IntValue: new(int64(profile.memorySlices))},
			})
			devices = append(devices, resourceapi.Device{
				Name:       fmt.Sprintf("%s-mig-%d-%d-%d", whole.Name, profile.computeSlices, profile.memorySlices, start),
				Attributes: attributes,
				Capacity:   map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{schema.CapacityMemory: {Value: *memory}},
				Taints:     whole.Taints,
				ConsumesCounters: []resourceapi.DeviceCounterConsumption{
					{CounterSet: counterSet, Counters: memorySlices(start, profile.memorySlices)},
				},
			})
		}
	}
	return devices
}

func memorySlices(start, count int) map[string]resourceapi.Counter {
	counters := map[string]resourceapi.Counter{}
	for i := range count {
		counters[fmt.Sprint("memory-slice-", start+i)] = resourceapi.Counter{Value: *resource.NewQuantity(1, resource.DecimalSI)}
	}
	return counters
}
