package clusterstate

import (
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// AgentStatus is what a node's agent has published in its GPUNode.
type AgentStatus struct {
	// Object is the GPUNode without its links, which Topology has, and with no metadata but its name.
	Object *v1alpha1.GPUNode
	*links
	// Allocations has what the agent sees held on the node, whatever the API now says.
	Allocations []Allocation

	set     deviceSet
	service service
	// healthy counts what the device plugin offers of each resource, and is 0 if all of it has a fault.
	healthy map[corev1.ResourceName]int
	// usedOutside has the GPUs that a process outside Kubernetes is using.
	usedOutside allocator.Set
}

// NewAgentStatus checks and reads a GPUNode.
func NewAgentStatus(gpuNode *v1alpha1.GPUNode) (*AgentStatus, error) {
	machine, err := schema.Machine(&gpuNode.Status)
	if err != nil {
		return nil, err
	}
	s := newAgentStatus(gpuNode)
	s.links = linksOf(machine)
	return s, nil
}

// newAgentStatus reads all but the links.
func newAgentStatus(gpuNode *v1alpha1.GPUNode) *AgentStatus {
	object := &v1alpha1.GPUNode{Spec: gpuNode.Spec, Status: gpuNode.Status}
	object.Name, object.Status.GPUs = gpuNode.Name, slices.Clone(object.Status.GPUs)
	s := &AgentStatus{
		Object: object, links: unknownLinks, service: newService(&object.Status), healthy: map[corev1.ResourceName]int{},
	}
	s.set.gpus = make([]GPU, len(object.Status.GPUs))
	for i := range object.Status.GPUs {
		object.Status.GPUs[i].Links = nil
		s.addGPU(i, &object.Status.GPUs[i])
	}
	for _, d := range s.set.devices {
		if d.Resource != "" {
			s.healthy[d.Resource] += s.set.gpus[d.GPU].healthyReplicas(d)
		}
	}
	return s
}

func (s *AgentStatus) addGPU(index int, status *v1alpha1.GPUStatus) {
	g := &s.set.gpus[index]
	*g = GPU{
		Index: index, UUID: status.UUID, Model: ModelName(status.Product),
		Fault: status.Fault, Hidden: status.Hidden, memorySlices: int(max(status.MemorySlices, 0)),
	}
	if status.UsedOutsideKubernetes {
		s.usedOutside |= allocator.SetOf(index)
	}
	if status.Memory != nil {
		g.MemoryBytes = clampedValue(*status.Memory)
	}
	// Shares are parts of the capacity that the DRA driver publishes.
	usable := g.MemoryBytes
	if status.ReservedMemory != nil {
		usable = max(usable-clampedValue(*status.ReservedMemory), 0)
	}
	whole := &Device{GPU: index, MemoryBytes: schema.InShareSteps(usable), EqualShares: int(s.Object.Status.EqualShares)}
	s.addDevice(whole, &status.DeviceStatus)
	for i := range status.MIGDevices {
		mig := &status.MIGDevices[i]
		placement := gpu.Placement{Start: int(mig.Start), Size: int(mig.Size)}
		s.addDevice(&Device{GPU: index, Profile: mig.Profile, Placement: placement}, &mig.DeviceStatus)
	}
	g.reported = g.Devices
}

func (s *AgentStatus) addDevice(d *Device, status *v1alpha1.DeviceStatus) {
	d.UUID, d.Fault = status.UUID, status.Fault
	d.Resource, d.Replicas = corev1.ResourceName(status.Resource), int(status.Replicas)
	s.set.add(d)

	first := len(s.Allocations)
	for _, h := range status.Holders {
		pod := PodRef{h.Name, h.UID}
		// A claim's share is listed once for each of its pods, and a claim can have several shares.
		i := slices.IndexFunc(s.Allocations[first:], func(a Allocation) bool {
			return h.Claim != "" && a.Claim == h.Claim && a.Namespace == h.Namespace && !slices.Contains(a.Pods, pod)
		})
		if i >= 0 {
			s.Allocations[first+i].Pods = append(s.Allocations[first+i].Pods, pod)
			continue
		}
		a := Allocation{Device: d, Namespace: h.Namespace, Claim: h.Claim, Pods: []PodRef{pod}}
		if d.Replicas > 1 {
			a.Replicas = int(max(h.Replicas, 0))
		}
		if h.Memory != nil {
			a.Capacities = []Capacity{
				{schema.CapacityMemory, clampedValue(*h.Memory)},
				{schema.CapacityCompute, int64(max(h.ComputePercent, 0))},
				{schema.CapacityShares, int64(max(h.EqualShares, 0))},
			}
		}
		s.Allocations = append(s.Allocations, a)
	}
}

// healthyReplicas is how many times a device plugin offers one of the GPU's devices as healthy.
func (g *GPU) healthyReplicas(d *Device) int {
	if g.Fault != nil || d.Fault != nil {
		return 0
	}
	return d.Replicas
}

// Equal reports whether two statuses say the same.
func (s *AgentStatus) Equal(other *AgentStatus) bool {
	return s.OffersAlike(other) && reflect.DeepEqual(s.Object, other.Object)
}

// OffersAlike reports whether two statuses offer the same devices with the same links and
// in the same order of preference, whoever holds them.
func (s *AgentStatus) OffersAlike(other *AgentStatus) bool {
	sameOffer := func(a, b *Device) bool {
		return a.IsSameAs(b) && a.UUID == b.UUID && a.Resource == b.Resource && a.Replicas == b.Replicas &&
			(a.Fault == nil) == (b.Fault == nil)
	}
	// MIG devices that no device plugin offers come and go with their claims.
	isTransient := func(d *Device) bool { return d.IsMIG() && d.Resource == "" }
	lasting := func(s *AgentStatus) []*Device { return slices.DeleteFunc(slices.Clone(s.set.devices), isTransient) }
	return other != nil && s.service == other.service && s.usedOutside == other.usedOutside &&
		slices.EqualFunc(s.Topology, other.Topology, slices.Equal) && slices.EqualFunc(lasting(s), lasting(other), sameOffer)
}

// WholeGPUsByPod returns the undivided GPUs that the device plugin has given to each pod.
func (s *AgentStatus) WholeGPUsByPod() map[types.UID]allocator.Set {
	byPod := map[types.UID]allocator.Set{}
	for i := range s.Allocations {
		if a := &s.Allocations[i]; a.Device.isOfferedWhole() {
			byPod[a.Pods[0].UID] |= allocator.SetOf(a.Device.GPU)
		}
	}
	return byPod
}

func (d *Device) isOfferedWhole() bool {
	return d.Resource != "" && d.GPU != NoGPU && !d.IsMIG() && d.Replicas == 1
}

// EvenlyLinked reports whether NVLinks join every two of the node's GPUs.
func (s *AgentStatus) EvenlyLinked() bool {
	for a := range s.set.gpus {
		for b := range a {
			if !s.Wiring.NVLinked(allocator.SetOf(a, b)) {
				return false
			}
		}
	}
	return true
}

// MayHaveNVLinked reports whether, for all that the GPUNode tells, an NVLinked set of that
// size could be free. It disregards claims, since their end is an event of its own.
func (s *AgentStatus) MayHaveNVLinked(size int) bool {
	var unheld allocator.Set
	for i := range s.set.gpus {
		if s.set.gpus[i].Fault == nil {
			unheld |= allocator.SetOf(i)
		}
	}
	for _, held := range s.WholeGPUsByPod() {
		unheld &^= held
	}
	return unheld.Len() >= size && s.Wiring.NVLinked(s.Wiring.Best(unheld, size))
}
