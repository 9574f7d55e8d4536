package scorer

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"
	fwk "k8s.io/kube-scheduler/framework"
)

// extendedResourcesGate is the feature gate with which DRA serves a pod's limits.
const extendedResourcesGate = "DRAExtendedResource"

// reasonOldKubelet follows a count in the pod's FailedScheduling Event.
const reasonOldKubelet = "node(s) would serve the pod's limits through DRA, but their kubelet is older than 1.36 and lacks " +
	extendedResourcesGate

// extendedResourcesSince is the first release whose kubelet has DRAExtendedResource by default.
var extendedResourcesSince = version.MajorMinor(1, 36)

// kubeletUpgradeEvent wakes a pod that was refused for reasonOldKubelet. A version
// makes no event by itself, but a new kubelet also declares new features.
var kubeletUpgradeEvent = fwk.ClusterEventWithHint{
	Event: fwk.ClusterEvent{Resource: fwk.Node, ActionType: fwk.Update},
	QueueingHintFn: queueIf(func(_ *corev1.Pod, old, node *corev1.Node) bool {
		return old != nil && node != nil && lacksExtendedResources(old) && !lacksExtendedResources(node)
	}),
}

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

// needDRAOn reports whether any is not offered by the node's device plugins.
func (r extendedResources) needDRAOn(node fwk.NodeInfo) bool {
	return slices.ContainsFunc(r, func(name corev1.ResourceName) bool { return node.GetAllocatable().GetScalarResources()[name] == 0 })
}

// removeFrom returns a copy of the pod that does not request them.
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
	kubelet, err := version.ParseGeneric(node.Status.NodeInfo.KubeletVersion)
	return err == nil && kubelet.LessThan(extendedResourcesSince) &&
		!slices.Contains(node.Status.DeclaredFeatures, extendedResourcesGate)
}
