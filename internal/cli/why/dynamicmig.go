package why

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/compact"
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

// tryDynamicMIG adds to a node's devices those that its whole GPUs could be divided into.
func tryDynamicMIG(ctx context.Context, s *survey) func(*candidate) bool {
	if !asksForMIG(s) {
		return nil
	}
	return func(c *candidate) bool {
		if c.Mode != v1alpha1.ModeDRA {
			return false
		}
		// A GPU that is in MIG mode with no instances is not published until dynamic MIG is on.
		n, inMIGMode := c.Model, gpusWithFault(c.Model, v1alpha1.FaultNoMIGDevices)
		if inMIGMode != 0 {
			n = n.AssumeHealthy(inMIGMode)
		}
		isDivisible := func(d *clusterstate.Device) bool {
			return canSwitchMIGMode(n, d) ||
				inMIGMode.Has(d.GPU) && n.Status.Object.Status.GPUs[d.GPU].MemorySlices == migMemorySlices
		}
		if !hasNewDRA(n) || !slices.ContainsFunc(n.Pool.Devices(), isDivisible) {
			return false
		}
		var devices []resourceapi.Device
		var sets []resourceapi.CounterSet
		for _, d := range n.Pool.Devices() {
			device := d.API.Expand()
			if isDivisible(d) {
				set := resourceapi.CounterSet{Name: device.Name, Counters: memorySlices(0, migMemorySlices)}
				device.ConsumesCounters = []resourceapi.DeviceCounterConsumption{
					{CounterSet: set.Name, Counters: set.Counters},
				}
				sets, devices = append(sets, set), append(devices, migDevicesOf(d.API, n.GPUs[d.GPU].MemoryBytes, set.Name)...)
			}
			if !inMIGMode.Has(d.GPU) || canSwitchMIGMode(n, d) {
				devices = append(devices, device)
			}
		}
		return s.fits(ctx, n.WithSlices(republish(n, devices, sets)))
	}
}

func asksForMIG(s *survey) bool {
	return slices.ContainsFunc(s.cluster.ClaimsOf(s.pod), func(claim *resourceapi.ResourceClaim) bool {
		return slices.Contains(snapshot.ClassesOf(claim), schema.ClassMIG)
	})
}

// canSwitchMIGMode is true of a whole GPU that the driver could put in MIG mode, and does not yet offer in parts.
func canSwitchMIGMode(n *clusterstate.Node, d *clusterstate.Device) bool {
	architecture := d.API.StringAttribute(schema.AttributeArchitecture)
	// The RTX cards of these architectures have other profiles, and a GB10 reports no memory and has no MIG.
	return !d.IsMIG() && !d.API.ConsumesCounters() && slices.Contains(migArchitectures, architecture) &&
		d.MemoryBytes > 0 && !strings.Contains(n.GPUs[d.GPU].Model, "RTX") &&
		n.Object.Labels[labelMIGCapable] != "false"
}

func migDevicesOf(published *compact.Device, memoryBytes int64, counterSet string) []resourceapi.Device {
	whole := published.Expand()
	parsed, _ := schema.ParseSliceDevice(published)
	var devices []resourceapi.Device
	for _, profile := range migProfiles {
		// NVIDIA names a profile by its part of the GPU's memory, which is first rounded up to a whole GiB.
		fraction := float64(profile.memorySlices) / migMemorySlices
		name := fmt.Sprintf("%dg.%.0fgb", profile.computeSlices,
			math.Round(fraction*math.Ceil(float64(memoryBytes)/(1<<30))))
		memory := resource.NewQuantity(int64(fraction*float64(memoryBytes)), resource.BinarySI)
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
				Name: fmt.Sprintf("%s-mig-%d-%d-%d",
					whole.Name, profile.computeSlices, profile.memorySlices, start),
				Attributes: attributes,
				Capacity: map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{
					schema.CapacityMemory: {Value: *memory},
				},
				Taints: whole.Taints,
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
		counters[fmt.Sprint("memory-slice-", start+i)] = resourceapi.Counter{
			Value: *resource.NewQuantity(1, resource.DecimalSI),
		}
	}
	return counters
}
