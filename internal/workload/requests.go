package workload

import (
	"cmp"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpupack/gpupack/internal/schema"
)

// Requests is what a pod takes of a node's allocatable resources.
type Requests struct {
	MilliCPU, Memory int64
	// Extended has the extended resources, such as nvidia.com/gpu, sorted by name. It leaves out the limits of
	// a share, which a claim serves: see [CheckShares].
	Extended []Limit
	// Other has the rest, such as ephemeral storage and huge pages, sorted by name.
	Other []Quantity
}

// Quantity is an amount of a resource, in the unit of [Value].
type Quantity struct {
	Name  corev1.ResourceName
	Value int64
}

// Limit is what a pod's containers ask of one extended resource.
type Limit struct {
	Name corev1.ResourceName
	// Containers is in the order in which the kubelet allocates their devices.
	Containers []ContainerLimit
	// Total is how many devices the pod holds for as long as it lives.
	Total int
}

// ContainerLimit is one container's part of a Limit.
type ContainerLimit struct {
	Count int
	// IsInit is set for an init container that is not a sidecar. The containers
	// after it reuse its devices.
	IsInit bool
}

// RequestsOf sums up a pod's containers as the scheduler and the kubelet do.
func RequestsOf(pod *corev1.Pod) Requests {
	r := Requests{Extended: extendedLimits(pod)}
	for name, quantity := range resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{}) {
		switch value := Value(name, quantity); {
		case name == corev1.ResourceCPU:
			r.MilliCPU = value
		case name == corev1.ResourceMemory:
			r.Memory = value
		case strings.HasPrefix(string(name), resourceapi.ResourceDeviceClassPrefix):
			// A DeviceClass's implicit resource may be requested below its limit, or without one.
			requestsOf := func(c *corev1.Container) corev1.ResourceList { return c.Resources.Requests }
			r.Extended = extendedResources(pod, requestsOf)
		case value > 0 && !isExtended(name):
			r.Other = append(r.Other, Quantity{name, value})
		}
	}
	slices.SortFunc(r.Other, func(a, b Quantity) int { return cmp.Compare(a.Name, b.Name) })
	return r
}

// Of returns how much the pod takes of a resource. Every pod takes 1 of "pods".
func (r *Requests) Of(name corev1.ResourceName) int64 {
	switch name {
	case corev1.ResourceCPU:
		return r.MilliCPU
	case corev1.ResourceMemory:
		return r.Memory
	case corev1.ResourcePods:
		return 1
	default:
		if i := slices.IndexFunc(r.Extended, func(l Limit) bool { return l.Name == name }); i >= 0 {
			return int64(r.Extended[i].Total)
		}
		if i := slices.IndexFunc(r.Other, func(q Quantity) bool { return q.Name == name }); i >= 0 {
			return r.Other[i].Value
		}
		return 0
	}
}

// extendedLimits reads limits, since the API server requires an extended resource's
// request to equal its limit.
func extendedLimits(pod *corev1.Pod) []Limit {
	return extendedResources(pod, func(c *corev1.Container) corev1.ResourceList { return c.Resources.Limits })
}

func extendedResources(pod *corev1.Pod, amountsOf func(*corev1.Container) corev1.ResourceList) []Limit {
	var limits []Limit
	add := func(container *corev1.Container, isInit bool) {
		for name, quantity := range amountsOf(container) {
			count := Count(quantity)
			if count == 0 || !isExtended(name) || IsShareLimit(name) {
				continue
			}
			i := slices.IndexFunc(limits, func(l Limit) bool { return l.Name == name })
			if i < 0 {
				i, limits = len(limits), append(limits, Limit{Name: name})
			}
			l := &limits[i]
			l.Total = max(l.Total, l.LongRunning()+count)
			l.Containers = append(l.Containers, ContainerLimit{count, isInit})
		}
	}
	for i := range pod.Spec.InitContainers {
		policy := pod.Spec.InitContainers[i].RestartPolicy
		add(&pod.Spec.InitContainers[i], policy == nil || *policy != corev1.ContainerRestartPolicyAlways)
	}
	for i := range pod.Spec.Containers {
		add(&pod.Spec.Containers[i], false)
	}
	slices.SortFunc(limits, func(a, b Limit) int { return cmp.Compare(a.Name, b.Name) })
	return limits
}

// LongRunning counts the devices of sidecars and regular containers.
func (l *Limit) LongRunning() int {
	sum := 0
	for _, container := range l.Containers {
		if !container.IsInit {
			sum += container.Count
		}
	}
	return sum
}

// LongRunningGPUCount counts the NVIDIA devices in the limits of a pod's sidecars and
// regular containers. Only those does the kubelet report.
func LongRunningGPUCount(pod *corev1.Pod) int {
	sum := 0
	for _, l := range extendedLimits(pod) {
		if IsNVIDIAResource(l.Name) {
			sum += l.LongRunning()
		}
	}
	return sum
}

// AsksForDevices reports whether a pod has a limit of NVIDIA's or any claim, or asks for a share.
func AsksForDevices(pod *corev1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || CheckShares(pod) != nil ||
		slices.ContainsFunc(extendedLimits(pod), func(l Limit) bool { return IsNVIDIAResource(l.Name) })
}

// IsNVIDIAResource reports whether a resource is in the domain nvidia.com.
func IsNVIDIAResource(name corev1.ResourceName) bool {
	return strings.HasPrefix(string(name), schema.ResourcePrefix)
}

func isExtended(name corev1.ResourceName) bool { return strings.Contains(string(name), "/") }

// Count reads a number of devices, bounded so that sums cannot overflow.
func Count(quantity resource.Quantity) int {
	if quantity.CmpInt64(math.MaxInt32) > 0 {
		return math.MaxInt32
	}
	return int(max(quantity.Value(), 0))
}

// Value reads a quantity in the scheduler's units: millicores for CPU, a count for an
// extended resource, and otherwise bytes or whole units.
func Value(name corev1.ResourceName, quantity resource.Quantity) int64 {
	switch {
	case name == corev1.ResourceCPU:
		return quantity.MilliValue()
	case isExtended(name):
		return int64(Count(quantity))
	}
	return quantity.Value()
}
