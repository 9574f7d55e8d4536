package scorer

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

const reasonClaimWithdrawn = "the pod's claim is allocated a GPU that is withdrawn; it is allocated anew when its other pods have ended"

// hasClaimOnWithdrawnGPU reports whether the pod would join a claim on a GPU that takes
// no new pods. Kubernetes checks taints only when it allocates, so the replacements
// of such a claim's pods would keep it on a dead GPU for ever.
func (v *view) hasClaimOnWithdrawnGPU(pod *corev1.Pod) bool {
	return slices.ContainsFunc(cluster.AllocatedGPUs(pod, v.claims()), func(result *resourceapi.DeviceRequestAllocationResult) bool {
		return v.dra.inventory.Devices(result.Pool).IsWithdrawn(result)
	})
}

// reasonStaleClaim follows a count in the pod's FailedScheduling Event.
const reasonStaleClaim = "node(s) cannot start a pod whose binding to a DRA node has failed, unless it is recreated"

// keepsStaleClaim reports whether the node's kubelet would wait for ever. When a
// binding fails, the claim that was made for the pod's limits is deleted, but the
// API server lets nobody clear its name from the pod's status. Only a node that
// serves one of those limits through DRA gets it overwritten.
func keepsStaleClaim(pod *corev1.Pod, node fwk.NodeInfo) bool {
	status := pod.Status.ExtendedResourceClaimStatus
	return status != nil && !slices.ContainsFunc(status.RequestMappings, func(m corev1.ContainerExtendedResourceRequest) bool {
		return node.GetAllocatable().GetScalarResources()[corev1.ResourceName(m.ResourceName)] == 0
	})
}
