package clusterstate

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/schema"
)

// Allocation is what one claim, or one pod's limit, holds of one device.
type Allocation struct {
	Device *Device
	Amount
	Namespace string
	// Claim is empty for a device from a device plugin.
	Claim string
	// Pods has one pod for a limit. A claim can have several, or none.
	Pods []PodRef
	// Retained is set for a claim that stays allocated without its pods, because
	// something else, such as a PodGroup, has reserved it.
	Retained bool
	// Predicted is set while the node's agent has not said which device the pod got.
	Predicted bool
}

// Amount is how much of a device is held. The zero value is all of it.
type Amount struct {
	// Replicas counts the replicas of a time-sliced device, or the units of a counted resource.
	Replicas int
	// Capacities has what a share consumes of a shareable device.
	Capacities []Capacity
}

// PodRef names a pod in an allocation's namespace.
type PodRef struct {
	Name string
	// UID is empty while the agent knows the pod only from the kubelet.
	UID types.UID
}

// HasPod reports whether the pod is one of the allocation's.
func (a *Allocation) HasPod(pod *corev1.Pod) bool {
	return a.Namespace == pod.Namespace && slices.ContainsFunc(a.Pods, func(ref PodRef) bool { return ref.is(pod) })
}

func (r PodRef) is(pod *corev1.Pod) bool {
	return r.Name == pod.Name && (r.UID == "" || r.UID == pod.UID)
}

func podRefs(pod *corev1.Pod) []PodRef { return []PodRef{{pod.Name, pod.UID}} }

// SharedMemory is the memory of a share, or 0 for an allocation that has all of its device's.
func (a *Allocation) SharedMemory() int64 {
	if memory, _ := CapacityValue(a.Capacities, schema.CapacityMemory); memory < a.Device.MemoryBytes {
		return memory
	}
	return 0
}

// EqualShares is how many the allocation has of a device that is divided into those.
func (a *Allocation) EqualShares() int {
	if a.Device.EqualShares == 0 {
		return 0
	}
	shares, _ := CapacityValue(a.Capacities, schema.CapacityShares)
	return int(shares)
}

// IsShare reports whether a claim's allocation leaves room for other claims on its device.
func (a *Allocation) IsShare() bool { return a.SharedMemory() > 0 || a.EqualShares() > 0 }

// fraction is the part of its device that the allocation has. A share of several
// capacities counts as its largest part of any.
func (a *Allocation) fraction() float64 {
	if a.Replicas > 0 {
		return float64(a.Replicas) / float64(a.Device.Replicas)
	}
	if len(a.Capacities) == 0 {
		return 1
	}
	largest := 0.0
	for _, c := range a.Capacities {
		largest = max(largest, a.fractionOf(c))
	}
	return largest
}

func (a *Allocation) fractionOf(c Capacity) float64 {
	return float64(c.Value) / float64(max(a.Device.capacity(c.Name), c.Value, 1))
}

// HeldShare returns the part of a GPU that a device's allocations hold together. That is less than the sum of
// their [Node.Share]s where some have more of its memory, and others more of its compute.
func (n *Node) HeldShare(d *Device) float64 {
	var others, fullest float64
	held := map[resourceapi.QualifiedName]float64{}
	for i := range n.Allocations {
		switch a := &n.Allocations[i]; {
		case !a.Device.IsSameAs(d):
		case a.Replicas > 0 || len(a.Capacities) == 0:
			others += n.Share(a)
		default:
			for _, c := range a.Capacities {
				held[c.Name] += n.DeviceShare(a.Device) * a.fractionOf(c)
				fullest = max(fullest, held[c.Name])
			}
		}
	}
	return others + fullest
}

// capacity returns the size of a consumable capacity, also of a device that only a GPUNode describes.
func (d *Device) capacity(name resourceapi.QualifiedName) int64 {
	switch i := slices.IndexFunc(d.capacities, func(c consumable) bool { return c.Name == name }); {
	case i >= 0:
		return d.capacities[i].Value
	case name == schema.CapacityCompute:
		return schema.WholeCompute
	case name == schema.CapacityShares:
		return int64(d.EqualShares)
	}
	return d.MemoryBytes
}

// amountOf reads what a claim was allocated of a device. A share that NVIDIA's driver
// allocated can be a little larger than the capacity that we publish, so it is cut to that.
func amountOf(d *Device, result *resourceapi.DeviceRequestAllocationResult) Amount {
	var amount Amount
	if result.ShareID == nil {
		return amount
	}
	for _, c := range d.capacities {
		if consumed, named := result.ConsumedCapacity[c.Name]; named {
			amount.Capacities = append(amount.Capacities, Capacity{c.Name, min(clampedValue(consumed), c.Value)})
		}
	}
	return amount
}
