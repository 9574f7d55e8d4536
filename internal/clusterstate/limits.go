package clusterstate

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// This file turns pods' limits into allocations. Where the GPUNode does not say which devices
// a pod has, it predicts what the kubelet and our device plugin will choose.

// podLimit is one pod's limit of a resource that the node's device plugin serves.
type podLimit struct {
	workload.Limit
	pod *corev1.Pod
}

func (n *Node) appendLimits(limits []podLimit, pod *corev1.Pod, requests *workload.Requests) []podLimit {
	for _, l := range requests.Extended {
		if n.Resource(l.Name) != nil {
			limits = append(limits, podLimit{l, pod})
		}
	}
	return limits
}

// allocateLimits gives each limit the devices that it does not have yet.
func (n *Node) allocateLimits(limits []podLimit) {
	// The kubelet admits pods as they are bound, and those that arrive together by age.
	// Times are in whole seconds, so the caller's order settles the rest.
	slices.SortStableFunc(limits, func(a, b podLimit) int {
		return cmp.Or(
			cmp.Compare(boundAt(a.pod), boundAt(b.pod)),
			a.pod.CreationTimestamp.Compare(b.pod.CreationTimestamp.Time),
		)
	})
	reported := n.Allocations
	for i := range limits {
		l := &limits[i]
		var gpus allocator.Set
		missing := l.Total
		for j := range reported {
			if a := &reported[j]; a.Claim == "" && a.HasPod(l.pod) && n.isUnderLimit(a, l.Name) {
				gpus, missing = gpus|allocator.SetOf(a.Device.GPU), missing-max(a.Replicas, 1)
			}
		}
		if missing > 0 {
			n.allocateMissing(l, gpus, missing)
		}
	}
}

// isUnderLimit also accepts a device that has changed its resource since the pod got it.
func (n *Node) isUnderLimit(a *Allocation, name corev1.ResourceName) bool {
	fault := a.Device.Fault
	return a.Device.Resource == name || a.Device.Resource == "" ||
		fault != nil && fault.Reason == v1alpha1.FaultHeldUnderOldConfig
}

func boundAt(pod *corev1.Pod) int64 {
	for i := range pod.Status.Conditions {
		if c := &pod.Status.Conditions[i]; c.Type == corev1.PodScheduled && c.Status == corev1.ConditionTrue {
			return c.LastTransitionTime.Unix()
		}
	}
	return math.MaxInt64
}

func (n *Node) allocateMissing(l *podLimit, held allocator.Set, missing int) {
	r := n.Resource(l.Name)
	a := Allocation{Namespace: l.pod.Namespace, Pods: podRefs(l.pod), Predicted: r.Counted == nil && !n.Counted}
	switch {
	case r.Counted != nil:
		a.Device, a.Replicas = r.Counted, min(missing, r.Total)
		n.allocate(a)
	case r.GPUs == 0:
		devices := n.PredictReplicas(l.Name, missing, n.GPUsOfReplicas(workload.ReplicaOwner(l.pod)))
		// The replicas of one device are listed together.
		for i, d := range devices {
			if i > 0 && d == devices[i-1] {
				a.Replicas++
			} else {
				a.Device, a.Replicas = d, min(d.Replicas-1, 1)
			}
			if i+1 == len(devices) || devices[i+1] != d {
				n.allocate(a)
			}
		}
	default:
		needsNVLink := workload.NeedsNVLink(l.pod)
		gpus := n.PredictGPUs(&l.Limit, needsNVLink)
		if held != 0 {
			// The kubelet does not report what only an init container had.
			gpus = n.Wiring().Extend(n.unheld(r, false), held, l.Total, n.LastResort(needsNVLink)) &^ held
		}
		// Where only counts are known, the pods beyond the healthy GPUs are on the unhealthy ones.
		if n.Counted {
			gpus |= n.Wiring().Best(n.unheld(r, true), missing-gpus.Len())
		}
		for i := range gpus.All() {
			a.Device = n.GPUs[i].Devices[0]
			n.allocate(a)
		}
	}
}

// PredictGPUs returns the whole GPUs that one more pod would get for a limit. They are too
// few if the node has too few.
func (n *Node) PredictGPUs(l *workload.Limit, needsNVLink bool) allocator.Set {
	free := n.unheld(n.Resource(l.Name), false)
	var held, reusable allocator.Set
	for _, container := range l.Containers {
		gpus := n.Wiring().Extend(free&^held, reusable, container.Count, n.LastResort(needsNVLink))
		held |= gpus
		if container.IsInit {
			reusable |= gpus
		} else {
			reusable &^= gpus
		}
	}
	return held
}

// maxListedReplicas bounds the free replicas of one device that a prediction considers. A
// device with more is far from running out, which is all that the prediction is for.
const maxListedReplicas = 64

// PredictReplicas returns the device of each replica, or each MIG device, that one more
// container would get. It keeps off some GPUs if it can. It returns nil for a counted resource.
func (n *Node) PredictReplicas(name corev1.ResourceName, count int, avoid allocator.Set) []*Device {
	preference := allocator.Preference{Size: min(count, maxListedReplicas), Avoid: avoid, LastResort: n.LastResort(false)}
	if n.Reported && n.Status.Object.Status.SharedPolicy == v1alpha1.SharedPacked {
		preference.Sharing = allocator.Packed
	}
	for i := range n.set.gpus {
		// The whole GPU is first, so a device's position is one more than its MIG instance's index.
		for position, d := range n.set.gpus[i].Devices {
			for replica := range min(n.freeReplicas(d, name), maxListedReplicas) {
				device := allocator.Device{GPU: i, Instance: allocator.WholeGPU + position, Replica: replica}
				preference.Available = append(preference.Available, device)
			}
		}
	}
	var devices []*Device
	for _, chosen := range n.Wiring().Prefer(preference) {
		devices = append(devices, n.set.gpus[chosen.GPU].Devices[chosen.Instance-allocator.WholeGPU])
	}
	return devices
}

// HasSingleReplicas reports whether the node's device plugin fails a container that asks for several replicas.
func (n *Node) HasSingleReplicas() bool { return n.Reported && n.Status.Object.Status.SingleReplica }

// AllowsOnlyOne reports whether a container that asks for several of a resource is certain to be failed.
func (n *Node) AllowsOnlyOne(name corev1.ResourceName) bool {
	if !n.HasSingleReplicas() {
		return false
	}
	replicated := false
	for _, d := range n.set.devices {
		if d.Resource == name && d.Replicas == 1 {
			return false
		}
		replicated = replicated || d.Resource == name
	}
	return replicated
}

// DevicesWithFreeReplicas counts the known devices of a resource that have a replica left.
func (n *Node) DevicesWithFreeReplicas(name corev1.ResourceName) int {
	count := 0
	for _, d := range n.set.devices {
		count += min(n.freeReplicas(d, name), 1)
	}
	return count
}

func (n *Node) freeReplicas(d *Device, name corev1.ResourceName) int {
	if d.Resource != name || n.set.gpus[d.GPU].healthyReplicas(d) == 0 {
		return 0
	}
	return int(max(n.usage.left[d.counter], 0))
}

// GPUsOfReplicas returns the GPUs of which a ReplicaSet's or StatefulSet's pods hold any part.
func (n *Node) GPUsOfReplicas(owner types.UID) allocator.Set {
	var gpus allocator.Set
	for _, pod := range n.Pods {
		if owner == "" || workload.ReplicaOwner(pod) != owner {
			continue
		}
		for i := range n.Allocations {
			if a := &n.Allocations[i]; a.HasPod(pod) {
				gpus |= allocator.SetOf(a.Device.GPU)
			}
		}
	}
	return gpus
}
