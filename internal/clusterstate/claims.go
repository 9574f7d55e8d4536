package clusterstate

import (
	"cmp"
	"iter"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

// Result is one device that a claim has been allocated.
type Result = resourceapi.DeviceRequestAllocationResult

// GPUResults yields what a claim has been allocated of the GPU driver's devices, with admin access too.
func GPUResults(claim *resourceapi.ResourceClaim) iter.Seq[*Result] {
	return func(yield func(*Result) bool) {
		if claim.Status.Allocation == nil {
			return
		}
		results := claim.Status.Allocation.Devices.Results
		for i := range results {
			if results[i].Driver == schema.DriverName && !yield(&results[i]) {
				return
			}
		}
	}
}

// Holds reports whether a result takes anything from other claims. Admin access does not.
func Holds(result *Result) bool { return !ptr.Deref(result.AdminAccess, false) }

// DeviceOf returns the device of a result, or nil if the pool does not publish it.
func (p *Pool) DeviceOf(result *Result) *Device {
	if p == nil || result.Pool != p.Node {
		return nil
	}
	return p.Device(result.Device)
}

func (n *Node) allocateClaims(claims []*resourceapi.ResourceClaim) {
	if !n.UsesPool() {
		return
	}
	for _, claim := range claims {
		a := Allocation{Namespace: claim.Namespace, Claim: claim.Name}
		a.Pods, a.Retained = n.consumersOf(claim)
		for result := range GPUResults(claim) {
			if d := n.Pool.DeviceOf(result); d != nil && Holds(result) {
				a.Device, a.Amount = d, amountOf(d, result)
				n.allocate(a)
			}
		}
	}
}

// consumersOf returns the pods that use a claim, and whether something else has reserved it.
func (n *Node) consumersOf(claim *resourceapi.ResourceClaim) (pods []PodRef, others bool) {
	for _, consumer := range claim.Status.ReservedFor {
		if consumer.APIGroup == "" && consumer.Resource == string(corev1.ResourcePods) {
			pods = append(pods, PodRef{consumer.Name, consumer.UID})
		} else {
			others = true
		}
	}
	if len(pods) > 0 {
		return pods, others
	}
	// A claim is reserved only when its pod is bound, and a PodGroup's never is for its pods.
	for _, pod := range n.Pods {
		if pod.Namespace == claim.Namespace &&
			(metav1.IsControlledBy(claim, pod) || slices.Contains(schema.AllClaimNames(pod), claim.Name)) {
			pods = append(pods, podRefs(pod)...)
		}
	}
	return pods, others
}

// allocateReported takes the GPUNode's word for what the pods and claims cannot tell.
func (n *Node) allocateReported() {
	if !n.Reported {
		return
	}
	fromClaims := n.Allocations
	for _, a := range n.Status.Allocations {
		switch {
		case a.Claim == "" && n.Unread.Pods:
			n.request(a.Device.Resource, int64(max(a.Replicas, 1)))
		case a.Claim == "":
			// The kubelet hands out a deleted pod's devices, though its processes may still be ending.
			if !slices.ContainsFunc(n.Pods, a.HasPod) {
				continue
			}
		case n.UsesPool() && !n.Unread.Claims && n.isPublished(&a, fromClaims):
			continue
		default:
			a.Device = cmp.Or(findSame(n.GPUs[a.Device.GPU].Devices, a.Device), a.Device)
		}
		n.allocate(a)
	}
}

// isPublished reports whether the slices have the device of a claim that the GPUNode lists. The
// claims are then ahead of the GPUNode.
func (n *Node) isPublished(reported *Allocation, fromClaims []Allocation) bool {
	d := reported.Device
	// A lost GPU can no longer list its MIG devices, so their holders are listed on the GPU itself.
	isOnSameGPU := func(a Allocation) bool {
		return a.Namespace == reported.Namespace && a.Claim == reported.Claim && a.Device.GPU == d.GPU
	}
	return findSame(n.GPUs[d.GPU].Devices, d) != nil || !d.IsMIG() && slices.ContainsFunc(fromClaims, isOnSameGPU)
}

func findSame(devices []*Device, d *Device) *Device {
	if i := slices.IndexFunc(devices, d.IsSameAs); i >= 0 {
		return devices[i]
	}
	return nil
}

// ClaimsUnserved reports whether our DRA driver has published GPUs for which it would now prepare no claim.
func (l *layout) ClaimsUnserved() bool {
	return l.Status != nil && l.Pool.IsOurs() && !l.Status.serves(l.Object, v1alpha1.ModeDRA)
}

// Overstated reports whether Kubernetes offers more on the node than its agent does.
func (l *layout) Overstated() bool {
	return l.ClaimsUnserved() || slices.ContainsFunc(l.Resources, func(r Resource) bool { return r.Overstated })
}

// IsWithdrawn reports whether an allocated device has a taint that its claim does not tolerate.
// Where the cluster has no device taints, such a device is left out of the slices, and a node
// whose GPUs are all unhealthy has none.
func (l *layout) IsWithdrawn(result *Result) bool {
	if l.Pool != nil && len(l.Pool.current) > 0 {
		return l.Pool.isWithdrawn(result)
	}
	s := l.Status
	return Holds(result) && s != nil && s.service.mode == v1alpha1.ModeDRA && !s.isNVIDIAServing() &&
		slices.ContainsFunc(s.set.gpus, func(g GPU) bool { return g.Fault != nil })
}

func (p *Pool) isWithdrawn(result *Result) bool {
	if !Holds(result) {
		return false
	}
	if d := p.Device(result.Device); d != nil {
		return !d.Tolerated(result.Tolerations)
	}
	return !slices.ContainsFunc(p.Others, func(d OtherDevice) bool { return d.InCurrent && d.API.Name == result.Device })
}

// Obstacle is why the DRA driver would refuse to prepare a device that has been allocated.
type Obstacle int

// The obstacles.
const (
	NoObstacle Obstacle = iota
	// Tainted is a taint that the allocation does not tolerate.
	Tainted
	// Overbooked means that the device does not fit beside the node's allocations.
	Overbooked
	// Unpublished means that no slice of the node lists the device.
	Unpublished
)

// CheckClaim returns the first device of an allocated claim that could not be prepared beside
// the node's own allocations. The claim must not be among those.
func (n *Node) CheckClaim(claim *resourceapi.ResourceClaim) (device string, obstacle Obstacle) {
	usage := n.usage.Clone()
	for result := range GPUResults(claim) {
		d := n.Pool.DeviceOf(result)
		if d == nil || !n.UsesPool() {
			return result.Device, Unpublished
		}
		amount := amountOf(d, result)
		switch {
		case !Holds(result):
			continue
		case !d.Tolerated(result.Tolerations):
			return result.Device, Tainted
		case !usage.HasRoom(d, amount.Capacities):
			return result.Device, Overbooked
		}
		usage.Allocate(d, amount)
	}
	return "", NoObstacle
}
