package scorer

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	fwk "k8s.io/kube-scheduler/framework"
)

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
