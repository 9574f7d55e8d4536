package scorer

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// extendedResourcesGate is the feature gate with which DRA serves a pod's limits.
const extendedResourcesGate = "DRAExtendedResource"

// extendedResources are those of a pod's limits that a DeviceClass can serve.
type extendedResources []corev1.ResourceName

func extendedResourcesOf(pod *corev1.Pod, classes fwk.DeviceClassResolver) extendedResources {
	var found extendedResources
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			for name, amount := range containers[i].Resources.Requests {
				if !amount.IsZero() && classes.GetDeviceClass(name) != nil {
					found = append(found, name)
				}
			}
		}
	}
	return found
}

// needDRAOn reports whether the node's device plugins lack any of the resources.
func (r extendedResources) needDRAOn(node fwk.NodeInfo) bool {
	return slices.ContainsFunc(r, func(name corev1.ResourceName) bool { return !hasAllocatable(node, name) })
}

func hasAllocatable(node fwk.NodeInfo, name corev1.ResourceName) bool {
	return node.GetAllocatable().GetScalarResources()[name] != 0
}

// removeFrom returns a copy of the pod that does not request the resources.
func (r extendedResources) removeFrom(pod *corev1.Pod) *corev1.Pod {
	pod = pod.DeepCopy()
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, name := range r {
			delete(container.Resources.Requests, name)
		}
	}
	return pod
}

// lacksExtendedResources reports whether the node's kubelet would ignore the claim
// that is made for a pod's limits, and start the pod without the devices.
func lacksExtendedResources(node *corev1.Node) bool {
	return clusterstate.KubeletPredatesDRALimits(node) &&
		!slices.Contains(node.Status.DeclaredFeatures, extendedResourcesGate)
}

// keepsStaleClaim reports whether the node's kubelet would wait forever for the pod's claim.
//
// When a binding fails, the claim that was made for the pod's limits is deleted, but the
// API server lets nobody clear its name from the pod's status. The name is overwritten only
// if the pod is bound to a node that serves one of those limits through DRA.
func keepsStaleClaim(pod *corev1.Pod, node fwk.NodeInfo) bool {
	status := pod.Status.ExtendedResourceClaimStatus
	servedByDRA := func(m corev1.ContainerExtendedResourceRequest) bool {
		return !hasAllocatable(node, corev1.ResourceName(m.ResourceName))
	}
	return status != nil && !slices.ContainsFunc(status.RequestMappings, servedByDRA)
}
