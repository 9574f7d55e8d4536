package schema

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// AgentRuns reports whether the container that wrote a GPUNode's status still
// runs, and is not being stopped. The pod is the one that agent names, or nil if
// there is none.
func AgentRuns(agent *v1alpha1.Agent, pod *corev1.Pod) bool {
	return pod != nil && pod.DeletionTimestamp == nil &&
		slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
			return status.ContainerID == agent.ContainerID && status.State.Running != nil
		})
}
