package shares

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/deviceattribute"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

const requestName = "gpu"

var errNoSharedGPUs = errors.New("no node offers GPUs for sharing, so the size of a fraction is not known: " +
	"shares need a node whose mode is dra")

// claimFor returns the claim that gives a share to these pods. gpuSizes has the memory of the cluster's shared
// GPUs, in ascending order.
func claimFor(share workload.Share, pods []*corev1.Pod, gpuSizes []int64) (resourceapi.DeviceClaim, error) {
	selected, err := findSelection(share.Selection, pods)
	if err != nil {
		return resourceapi.DeviceClaim{}, err
	}
	// Only a share in bytes has a limit that a quota can count. Any other counts as a GPU.
	exactly := resourceapi.ExactDeviceRequest{
		DeviceClassName: schema.ClassGPU, AllocationMode: resourceapi.DeviceAllocationModeExactCount, Count: share.Count,
		Selectors: selected.selectors(), Capacity: capacity(share.MemoryBytes, share.ComputePercent),
	}
	if share.MemoryBytes > 0 {
		exactly.DeviceClassName = schema.ClassShare
	}
	request := resourceapi.DeviceRequest{Name: requestName, Exactly: &exactly}
	if isFraction(share) {
		if len(gpuSizes) == 0 {
			return resourceapi.DeviceClaim{}, errNoSharedGPUs
		}
		request = resourceapi.DeviceRequest{Name: requestName, FirstAvailable: bySize(share, exactly, gpuSizes)}
	}
	return resourceapi.DeviceClaim{Requests: []resourceapi.DeviceRequest{request}, Constraints: constraints(share)}, nil
}

// isFraction reports whether the bytes of a share depend on its GPU.
func isFraction(share workload.Share) bool {
	return share.MemoryBytes == 0 && share.Millionths < workload.WholeGPU
}

// bySize has an alternative for each size of GPU, the smallest first. Amounts are rounded down, so that N shares of
// 1/N fit together.
func bySize(share workload.Share, base resourceapi.ExactDeviceRequest, gpuSizes []int64) []resourceapi.DeviceSubRequest {
	var alternatives []resourceapi.DeviceSubRequest
	for _, sizes := range groupSizes(gpuSizes) {
		steps := sizes.least / schema.ShareStep
		memory := fmt.Sprintf("device.capacity[%q].%s", schema.DriverName, schema.CapacityMemory)
		inRange := fmt.Sprintf(`!%[1]s.isLessThan(quantity("%[2]s")) && !%[1]s.isGreaterThan(quantity("%[3]s"))`,
			memory, binary(sizes.least), binary(sizes.most))
		alternatives = append(alternatives, resourceapi.DeviceSubRequest{
			Name: fmt.Sprintf("of-%d-to-%d", sizes.least, sizes.most), DeviceClassName: base.DeviceClassName,
			AllocationMode: base.AllocationMode, Count: base.Count,
			Selectors: append(slices.Clone(base.Selectors), selector(inRange)),
			Capacity:  capacity(max(steps*share.Millionths/workload.WholeGPU, 1)*schema.ShareStep, share.ComputePercent),
		})
	}
	return alternatives
}

type sizeRange struct{ least, most int64 }

// groupSizes joins the sizes that are nearest to each other, until a request can list them all.
func groupSizes(sizes []int64) []sizeRange {
	groups := make([]sizeRange, len(sizes))
	for i, size := range sizes {
		groups[i] = sizeRange{size, size}
	}
	spread := func(i int) float64 { return float64(groups[i+1].most) / float64(groups[i].least) }
	for len(groups) > resourceapi.FirstAvailableDeviceRequestMaxSize {
		nearest := 0
		for i := range len(groups) - 1 {
			if spread(i) < spread(nearest) {
				nearest = i
			}
		}
		groups[nearest].most = groups[nearest+1].most
		groups = slices.Delete(groups, nearest+1, nearest+2)
	}
	return groups
}

func capacity(memoryBytes, computePercent int64) *resourceapi.CapacityRequirements {
	requests := map[resourceapi.QualifiedName]resource.Quantity{}
	if memoryBytes > 0 {
		requests[schema.CapacityMemory] = *binary(memoryBytes)
	}
	if computePercent > 0 {
		requests[schema.CapacityCompute] = *resource.NewQuantity(computePercent, resource.DecimalSI)
	}
	if len(requests) == 0 {
		return nil
	}
	return &resourceapi.CapacityRequirements{Requests: requests}
}

func binary(bytes int64) *resource.Quantity { return resource.NewQuantity(bytes, resource.BinarySI) }

func constraints(share workload.Share) []resourceapi.DeviceConstraint {
	var all []resourceapi.DeviceConstraint
	if share.Count > 1 && share.Millionths != workload.WholeGPU {
		// The API allows two shares of one GPU to serve a request for two devices.
		uuid := resourceapi.FullyQualifiedName(schema.DriverName + "/" + schema.AttributeUUID)
		all = append(all, resourceapi.DeviceConstraint{DistinctAttribute: &uuid})
	}
	if share.OneNUMANode {
		numaNode := resourceapi.FullyQualifiedName(deviceattribute.StandardDeviceAttributeNUMANode)
		all = append(all, resourceapi.DeviceConstraint{MatchAttribute: &numaNode})
	}
	return all
}
