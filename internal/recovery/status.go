package recovery

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

func nodeCondition(node *corev1.Node, kind corev1.NodeConditionType) corev1.NodeCondition {
	i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind })
	if i >= 0 {
		return node.Status.Conditions[i]
	}
	return corev1.NodeCondition{}
}

func podCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	if i >= 0 {
		return pod.Status.Conditions[i]
	}
	return corev1.PodCondition{}
}

// boundAt returns when a pod was bound, to the second, or its creation time if no scheduler bound it.
func boundAt(pod *corev1.Pod) time.Time {
	if scheduled := podCondition(pod, corev1.PodScheduled); scheduled.Status == corev1.ConditionTrue {
		return scheduled.LastTransitionTime.Time
	}
	return pod.CreationTimestamp.Time
}

// hasStarted reports whether the pod has a sandbox or a running container. The kubelet creates the
// sandbox only once all of the pod's claims are prepared.
func hasStarted(pod *corev1.Pod) bool {
	return podCondition(pod, corev1.PodReadyToStartContainers).Status == corev1.ConditionTrue ||
		anyContainer(pod, func(state *corev1.ContainerState) bool { return state.Running != nil })
}

func anyContainer(pod *corev1.Pod, match func(*corev1.ContainerState) bool) bool {
	for _, statuses := range [][]corev1.ContainerStatus{
		pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses,
	} {
		for i := range statuses {
			if match(&statuses[i].State) {
				return true
			}
		}
	}
	return false
}
