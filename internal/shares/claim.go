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

const (
	requestName     = "gpu"
	maxAlternatives = resourceapi.FirstAvailableDeviceRequestMaxSize
)

var errNoSharedGPUs = errors.New("no node offers GPUs for sharing, so the size of a fraction is not known: " +
	"shares need a node whose mode is dra")

// sharedGPUs describes the cluster's GPUs that can be shared.
type sharedGPUs struct {
	// sizes has their amounts of memory, and shareCounts their numbers of equal shares, each in ascending order.
	// The numbers differ after a change of the setting, until the older claims have ended.
	sizes, shareCounts []int64
}

func (g sharedGPUs) areDivided() bool { return len(g.shareCounts) > 0 && slices.Max(g.shareCounts) > 1 }

// claimFor returns the claim that gives a share to these pods.
func claimFor(share workload.Share, pods []*corev1.Pod, gpus sharedGPUs) (resourceapi.DeviceClaim, error) {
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
	switch {
	case isFraction(share) && len(gpus.sizes) == 0:
		return resourceapi.DeviceClaim{}, errNoSharedGPUs
	case isFraction(share):
		request.Exactly, request.FirstAvailable = nil, bySize(share, exactly, groupSizes(gpus.sizes, maxAlternatives))
	case share.Millionths == workload.WholeGPU && gpus.areDivided():
		request.Exactly, request.FirstAvailable = nil, allOfDividedGPUs(share, exactly, gpus)
	}
	return resourceapi.DeviceClaim{Requests: []resourceapi.DeviceRequest{request}, Constraints: constraints(share)}, nil
}

// isFraction reports whether the bytes of a share depend on its GPU.
func isFraction(share workload.Share) bool {
	return share.MemoryBytes == 0 && share.Millionths < workload.WholeGPU
}

// bySize has an alternative for each size of GPU, the smallest first. Amounts are rounded down, so that N shares of
// 1/N fit together.
func bySize(share workload.Share, base resourceapi.ExactDeviceRequest, groups []sizeRange) []resourceapi.DeviceSubRequest {
	var alternatives []resourceapi.DeviceSubRequest
	for _, sizes := range groups {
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

// allOfDividedGPUs names all of a GPU's memory and equal shares, since a request that names no amount gets only one share.
func allOfDividedGPUs(share workload.Share, base resourceapi.ExactDeviceRequest, gpus sharedGPUs) []resourceapi.DeviceSubRequest {
	counts := gpus.shareCounts[:min(len(gpus.shareCounts), maxAlternatives)]
	groups := groupSizes(gpus.sizes, maxAlternatives/len(counts))
	var alternatives []resourceapi.DeviceSubRequest
	for _, count := range counts {
		hasCount := fmt.Sprintf(
			`%[2]q in device.capacity[%[1]q] && device.capacity[%[1]q].%[2]s.compareTo(quantity("%[3]d")) == 0`,
			schema.DriverName, schema.CapacityShares, count)
		for _, alternative := range bySize(share, base, groups) {
			alternative.Name += fmt.Sprintf("-in-%d-shares", count)
			alternative.Selectors = append(alternative.Selectors, selector(hasCount))
			alternative.Capacity.Requests[schema.CapacityShares] = *resource.NewQuantity(count, resource.DecimalSI)
			alternatives = append(alternatives, alternative)
		}
	}
	return alternatives
}

type sizeRange struct{ least, most int64 }

// groupSizes joins the sizes that are nearest to each other, until there are at most that many groups.
func groupSizes(sizes []int64, most int) []sizeRange {
	groups := make([]sizeRange, len(sizes))
	for i, size := range sizes {
		groups[i] = sizeRange{size, size}
	}
	spread := func(i int) float64 { return float64(groups[i+1].most) / float64(groups[i].least) }
	for len(groups) > most {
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
