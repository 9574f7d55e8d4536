package clusterstate

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// ClaimedDevice is what a pod's claim gets of one of the Pool's devices.
type ClaimedDevice struct {
	Device *Device
	Amount
}

// With returns the node with one more pod. Its limits get the devices that the kubelet would
// give them, and its claims are named after it. Nothing checks that the pod fits.
func (n *Node) With(pod *corev1.Pod, requests *workload.Requests, claimed []ClaimedDevice) *Node {
	with := n.clone()
	with.Pods = append(with.Pods, pod)
	with.charge(requests, 1)
	for _, c := range claimed {
		with.allocate(Allocation{
			Device: c.Device, Amount: c.Amount, Namespace: pod.Namespace, Claim: pod.Name, Pods: podRefs(pod),
		})
	}
	for _, l := range with.appendLimits(nil, pod, requests) {
		with.allocateMissing(&l, 0, l.Total)
	}
	with.updateFree()
	return with
}

// Without returns the node once some of its pods have left. A claim is freed when its last pod goes.
func (n *Node) Without(leaving ...*corev1.Pod) *Node {
	without := n.clone()
	without.Pods, without.Allocations, without.usage = nil, nil, newUsage(n.set, n.GPUs)
	for _, pod := range n.Pods {
		if slices.ContainsFunc(leaving, func(other *corev1.Pod) bool { return isSamePod(pod, other) }) {
			requests := workload.RequestsOf(pod)
			without.charge(&requests, -1)
		} else {
			without.Pods = append(without.Pods, pod)
		}
	}
	var released, stillHeld allocator.Set
	for _, a := range n.Allocations {
		hadPods := len(a.Pods) > 0
		for _, pod := range leaving {
			if a.HasPod(pod) {
				a.Pods = slices.DeleteFunc(slices.Clone(a.Pods), func(ref PodRef) bool { return ref.is(pod) })
			}
		}
		if hadPods && len(a.Pods) == 0 && !a.Retained {
			released |= allocator.SetOf(a.Device.GPU)
			continue
		}
		stillHeld |= allocator.SetOf(a.Device.GPU)
		without.allocate(a)
	}
	without.updateFree()

	// The device plugin offers a GPU again when the last pod that got it under an earlier config has gone.
	var returning allocator.Set
	for i := range (released &^ stillHeld).All() {
		if n.GPUs[i].IsHeldUnderOldConfig() {
			returning |= allocator.SetOf(i)
		}
	}
	if returning != 0 && n.Problem() == "" {
		return without.withoutFaults(returning)
	}
	return without
}

func isSamePod(a, b *corev1.Pod) bool {
	return a.Name == b.Name && a.Namespace == b.Namespace && a.UID == b.UID
}

// AssumeHealthy returns the node as it would be if its agent served, and some of its GPUs had
// no fault, cordon or taint. Whoever holds them still does, and hidden GPUs stay hidden.
func (n *Node) AssumeHealthy(gpus allocator.Set) *Node {
	for i := range n.GPUs {
		// Such a GPU is healthy already. It returns only when its pod ends.
		if n.GPUs[i].IsHeldUnderOldConfig() {
			gpus &^= allocator.SetOf(i)
		}
	}
	return n.withoutFaults(gpus)
}

// IsHeldUnderOldConfig reports whether the GPU is offered again only once its pods have ended.
func (g *GPU) IsHeldUnderOldConfig() bool {
	fault := g.FirstFault()
	return fault != nil && fault.Reason == v1alpha1.FaultHeldUnderOldConfig
}

func (n *Node) withoutFaults(gpus allocator.Set) *Node {
	inventory := &Inventory{Status: n.Status, Pool: n.Pool, Unread: n.Unread}
	object := n.Object
	if n.Reported {
		inventory.Status = n.Status.assumeHealthy(gpus)
		object = inventory.Status.withHealthyAllocatable(object)
	} else if n.Counted {
		object = withCapacityAllocatable(object)
	}
	if n.Mode == v1alpha1.ModeDRA {
		inventory.Pool = n.healthyPool(gpus)
	}
	return n.moveTo(newLayout(object, inventory))
}

// WithSlices returns the node as it would be if it published other ResourceSlices. Allocations
// stay with the devices that are still there.
func (n *Node) WithSlices(nodeSlices []*resourceapi.ResourceSlice) *Node {
	return n.moveTo(newLayout(n.Object, &Inventory{Status: n.Status, Pool: NewPool(n.Name, nodeSlices), Unread: n.Unread}))
}

// moveTo carries the pods and their allocations over to another layout of the same node.
func (n *Node) moveTo(l *layout) *Node {
	moved := n.clone()
	moved.layout, moved.Allocations, moved.usage = l, nil, newUsage(l.set, l.GPUs)
	for _, a := range n.Allocations {
		switch d := a.Device; {
		case d.GPU == NoGPU:
			r := l.Resource(d.Resource)
			if r == nil || r.Counted == nil {
				continue
			}
			a.Device = r.Counted
		case d.GPU >= len(l.GPUs):
			continue
		default:
			a.Device = cmp.Or(findSame(l.GPUs[d.GPU].Devices, d), d)
		}
		moved.allocate(a)
	}
	moved.updateFree()
	return moved
}

func (s *AgentStatus) assumeHealthy(gpus allocator.Set) *AgentStatus {
	object := s.Object.DeepCopy()
	object.Status.Conditions = nil
	for i := range object.Status.GPUs {
		for _, device := range schema.Devices(&object.Status.GPUs[i]) {
			fault := device.Fault
			if fault != nil && (fault.Reason == v1alpha1.FaultDriverUnavailable || gpus.Has(i)) {
				device.Fault = nil
			}
		}
	}
	healthy := newAgentStatus(object)
	healthy.links = s.links
	return healthy
}

// withHealthyAllocatable returns a copy of a Node whose kubelet has heard of the status's healthy devices.
func (s *AgentStatus) withHealthyAllocatable(node *corev1.Node) *corev1.Node {
	changed := withOwnAllocatable(node)
	for name, count := range s.healthy {
		changed.Status.Allocatable[name] = *resource.NewQuantity(int64(count), resource.DecimalSI)
	}
	return changed
}

// withCapacityAllocatable returns a copy of a Node whose device plugin calls all of its devices healthy.
func withCapacityAllocatable(node *corev1.Node) *corev1.Node {
	changed := withOwnAllocatable(node)
	for name, count := range node.Status.Capacity {
		if isGPUResource(name) {
			changed.Status.Allocatable[name] = count
		}
	}
	return changed
}

// withOwnAllocatable returns a shallow copy of a Node whose allocatable resources can be changed.
func withOwnAllocatable(node *corev1.Node) *corev1.Node {
	changed := *node
	changed.Status.Allocatable = corev1.ResourceList{}
	maps.Copy(changed.Status.Allocatable, node.Status.Allocatable)
	return &changed
}

// withDevices returns a copy of a slice in which each device has been changed.
func withDevices(slice *resourceapi.ResourceSlice, change func(*resourceapi.Device)) *resourceapi.ResourceSlice {
	changed := *slice
	changed.Spec.Devices = slices.Clone(slice.Spec.Devices)
	for i := range changed.Spec.Devices {
		change(&changed.Spec.Devices[i])
	}
	return &changed
}
