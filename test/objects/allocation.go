package objects

import (
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/gpupack/gpupack/internal/schema"
)

// Allocate gives a claim a device of the pod's node, or an amount of its memory,
// and reserves the claim for the pod.
func Allocate(claim *resourceapi.ResourceClaim, pod *corev1.Pod, device, memory string) {
	AllocateEach(claim, pod, []string{device}, memory)
}

// AllocateEach is [Allocate] for a request of several devices.
func AllocateEach(claim *resourceapi.ResourceClaim, pod *corev1.Pod, devices []string, memory string) {
	claim.Status.Allocation = &resourceapi.AllocationResult{}
	results := &claim.Status.Allocation.Devices.Results
	for _, device := range devices {
		*results = append(*results, allocationResult(claim, pod, device, memory))
	}
	claim.Status.ReservedFor = append(claim.Status.ReservedFor,
		resourceapi.ResourceClaimConsumerReference{Resource: "pods", Name: pod.Name, UID: pod.UID})
}

func allocationResult(
	claim *resourceapi.ResourceClaim, pod *corev1.Pod, device, memory string,
) resourceapi.DeviceRequestAllocationResult {
	result := resourceapi.DeviceRequestAllocationResult{
		Request: claim.Spec.Devices.Requests[0].Name,
		Driver:  schema.DriverName, Pool: pod.Spec.NodeName, Device: device,
	}
	if memory != "" {
		result.ShareID = new(uuid.NewUUID())
		result.ConsumedCapacity = map[resourceapi.QualifiedName]resource.Quantity{
			schema.CapacityMemory: resource.MustParse(memory),
		}
	}
	return result
}
