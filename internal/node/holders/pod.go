// Package holders follows which pods hold the node's GPUs.
//
// The kubelet forgets a force-deleted pod while its containers still run, and
// can give one device to two pods. So a pod holds its GPUs here from the moment
// the kubelet records them until the node has no process of it left.
//
// The kubelet is not polled with PodResources List. That call makes it forget
// an allocation in flight, of any vendor's device, and hand the device out again.
package holders

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Pod is a pod and the GPUs that the kubelet gave it. It is a stored format.
type Pod struct {
	// UID is the kubelet's. For a static pod it is not the API object's.
	UID types.UID `json:"uid"`
	// Namespace, Name and ObjectUID are empty until the API server has told of
	// the pod.
	Namespace string    `json:"namespace,omitempty"`
	Name      string    `json:"name,omitempty"`
	ObjectUID types.UID `json:"objectUID,omitempty"`
	// Devices holds what it has from a GPU device plugin, ours or NVIDIA's.
	Devices []Device `json:"devices,omitempty"`
	// Claims names the claims through which it has devices of the GPU DRA driver.
	Claims []string `json:"claims,omitempty"`

	// Allocated is set while the kubelet's checkpoint still has the pod's Devices.
	Allocated bool `json:"-"`
	// Active is set while the API server has the pod, and not as finished.
	Active bool `json:"-"`
}

// Device is a device ID of an extended resource, given to one container.
type Device struct {
	Container string              `json:"container"`
	Resource  corev1.ResourceName `json:"resource"`
	ID        string              `json:"id"`
}

func (p Pod) String() string {
	if p.Name == "" {
		return "pod " + string(p.UID)
	}
	return "pod " + p.Namespace + "/" + p.Name
}

func comparePods(a, b Pod) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID))
}

// sortedDevices sorts in place and drops duplicates: the checkpoint lists a device once for each of its NUMA nodes.
func sortedDevices(devices []Device) []Device {
	slices.SortFunc(devices, func(a, b Device) int {
		return cmp.Or(cmp.Compare(a.Container, b.Container),
			cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.ID, b.ID))
	})
	return slices.Compact(devices)
}

// activePods indexes the pods that have not finished by the kubelet's UID.
func activePods(pods []corev1.Pod) map[types.UID]*corev1.Pod {
	active := make(map[types.UID]*corev1.Pod, len(pods))
	for i := range pods {
		if pod := &pods[i]; pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
			// A mirror pod's annotation holds the UID of its static pod.
			active[cmp.Or(types.UID(pod.Annotations[corev1.MirrorPodAnnotationKey]), pod.UID)] = pod
		}
	}
	return active
}
