package clusterstate

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Inventory is all that is known of a node's devices, apart from its Node object and its
// pods. Any field may be empty.
type Inventory struct {
	Status *AgentStatus
	Pool   *Pool
	// Claims has those that are allocated a device of the node, whatever its driver.
	Claims []*resourceapi.ResourceClaim
	Unread Unread
}

// Unread names the kinds of object that could not be listed. The GPUNode stands in for them.
type Unread struct {
	Nodes, Pods, Slices, Claims bool
}

// Node is one node's GPUs, and who holds them.
type Node struct {
	*layout
	// Pods has those that are bound to the node and have not ended.
	Pods        []*corev1.Pod
	Allocations []Allocation

	// requested has what the pods take of each resource but CPU and memory, which free has.
	requested map[corev1.ResourceName]int64
	usage     *Usage

	// The scheduler reads these of every node for every pod, so updateFree works them out once.

	free     allocator.Node
	podsLeft int64
	// available is indexed like Resources.
	available []int
}

// layout is the part of a Node that does not depend on what is allocated.
type layout struct {
	Name   string
	Object *corev1.Node
	// Status and Pool may be nil. They may also be left over from an agent that no longer serves the node.
	Status *AgentStatus
	Pool   *Pool
	Unread Unread

	// Mode is how the GPUs are handed out, or were last. It is empty for a node without GPUs.
	Mode v1alpha1.Mode
	// Counted is set if only the number of GPUs is known, as under NVIDIA's device plugin.
	// Their indexes then mean nothing.
	Counted bool
	// Reported is set if Status describes the GPUs, with their links.
	Reported bool
	// GPUs is by index. A GPU of which nothing is known has neither a UUID nor devices.
	GPUs []GPU
	// Resources has NVIDIA's extended resources that a device plugin has registered, sorted by name.
	Resources []Resource

	set *deviceSet
	// offered is set if the devices of set are handed out, or would be if they were healthy.
	offered bool
}

// NewNode works out who holds what on a node.
//
// On a DRA node the claims say so. On a device plugin's node the pods say how many devices
// are held, and the GPUNode says which. Those of a pod that it does not list yet are
// predicted. The object may be nil if Unread.Nodes is set.
func NewNode(object *corev1.Node, pods []*corev1.Pod, inventory *Inventory) *Node {
	inventory = cmp.Or(inventory, &Inventory{})
	if object == nil {
		object = inventory.Status.impliedNode()
	}
	n := &Node{layout: newLayout(object, inventory), Pods: pods}
	n.usage = newUsage(n.set, n.GPUs)
	n.free.CPU, n.free.Memory = n.allocatable(corev1.ResourceCPU), n.allocatable(corev1.ResourceMemory)
	var limits []podLimit
	for _, pod := range pods {
		requests := workload.RequestsOf(pod)
		n.charge(&requests, 1)
		limits = n.appendLimits(limits, pod, &requests)
	}
	n.allocateClaims(inventory.Claims)
	n.allocateReported()
	n.allocateLimits(limits)
	n.updateFree()
	return n
}

// FromStatus returns a node as its own agent sees it, given that agent's Ready condition.
func FromStatus(status v1alpha1.GPUNodeStatus, ready metav1.Condition) *Node {
	ready.Type = v1alpha1.ConditionReady
	status.Conditions = []metav1.Condition{ready}
	return NewNode(nil, nil, &Inventory{
		Status: newAgentStatus(&v1alpha1.GPUNode{Status: status}),
		Unread: Unread{Nodes: true, Pods: true, Slices: true, Claims: true},
	})
}

// impliedNode returns the Node that a kubelet which has heard the agent would report.
func (s *AgentStatus) impliedNode() *corev1.Node {
	node := &corev1.Node{}
	node.Name, node.Labels = s.Object.Name, map[string]string{schema.LabelMode: string(s.service.mode)}
	return s.withHealthyAllocatable(node)
}

func newLayout(object *corev1.Node, inventory *Inventory) *layout {
	status := inventory.Status
	l := &layout{Name: object.Name, Object: object, Status: status, Pool: inventory.Pool, Unread: inventory.Unread}
	switch {
	case l.Pool.HasGPUs() && allocatable(object, schema.ResourceGPU) == 0:
		l.usePool()
	case status.describesPlugin(object):
		l.useStatus()
		l.offered = true
	case status != nil && len(status.set.gpus) > 0 && !l.kubeletOffersGPUs():
		l.useStatus()
		l.offered = l.Mode == v1alpha1.ModeDRA && l.Unread.Slices
	default:
		l.useCounts()
	}
	l.addResources()
	if len(l.GPUs) == 0 && !l.Counted && status.problem() == "" {
		l.Mode = ""
	}
	return l
}

func (l *layout) useStatus() {
	l.Mode, l.Reported = cmp.Or(l.Status.service.mode, v1alpha1.ModeDevicePlugin), true
	l.set, l.GPUs = &l.Status.set, l.Status.set.gpus
}

// usePool takes the devices from the slices. A GPUNode about the same GPUs adds their
// faults and links, and the GPUs that are not published.
func (l *layout) usePool() {
	l.Mode, l.offered = v1alpha1.ModeDRA, true
	l.set, l.GPUs = &l.Pool.set, l.Pool.set.gpus
	if l.Status == nil || len(l.Status.set.gpus) < len(l.GPUs) {
		return
	}
	merged := slices.Clone(l.Status.set.gpus)
	for i := range merged {
		g := &merged[i]
		g.Devices = nil
		if i >= len(l.GPUs) || l.GPUs[i].UUID == "" {
			continue
		}
		published := &l.GPUs[i]
		if published.UUID != g.UUID {
			return
		}
		g.Devices, g.MIGProfiles = published.Devices, published.MIGProfiles
		if g.FirstFault() == nil {
			g.Fault = published.Fault
		}
	}
	l.GPUs, l.Reported = merged, true
}

func (l *layout) kubeletOffersGPUs() bool {
	for name := range l.Object.Status.Allocatable {
		_, listed := l.Status.healthy[name]
		if (listed || isGPUResource(name)) && l.Status.offered(l.Object, name) > 0 {
			return true
		}
	}
	return false
}

func (l *layout) allocatable(name corev1.ResourceName) int64 {
	return workload.Value(name, l.Object.Status.Allocatable[name])
}

// HasGPUs reports whether the node has GPUs, or an agent that expects some.
func (l *layout) HasGPUs() bool { return l.Mode != "" }

// OffersGPUs reports whether the node hands out GPUs in any form, free or not.
func (l *layout) OffersGPUs() bool {
	return l.offered && len(l.GPUs) > 0 ||
		slices.ContainsFunc(l.Resources, func(r Resource) bool { return r.Offered > 0 && r.Share > 0 })
}

// UsesPool reports whether the node's GPUs are those of its Pool.
func (l *layout) UsesPool() bool { return l.Pool != nil && l.set == &l.Pool.set }

// Wiring returns nil if the links between the GPUs are not known.
func (l *layout) Wiring() *allocator.Wiring {
	if !l.Reported {
		return nil
	}
	return l.Status.Wiring
}

// UsedOutside returns the GPUs that a process outside Kubernetes is using. They are handed out last.
func (l *layout) UsedOutside() allocator.Set {
	if !l.Reported {
		return 0
	}
	return l.Status.usedOutside
}

// LastResort returns what the allocator must know of those GPUs to choose for a pod.
func (l *layout) LastResort(needsNVLink bool) allocator.LastResort {
	return allocator.LastResort{GPUs: l.UsedOutside(), NeedsNVLink: needsNVLink}
}

// firstChoice returns those of some GPUs that would be handed out before the rest.
func (l *layout) firstChoice(gpus allocator.Set, count int) allocator.Set {
	return l.Wiring().Extend(gpus, 0, count, l.LastResort(false))
}

// Left returns how much of a resource no pod has requested, in the unit of [workload.Value].
// It is negative on an overcommitted node.
func (n *Node) Left(name corev1.ResourceName) int64 {
	switch name {
	case corev1.ResourceCPU:
		return n.free.CPU
	case corev1.ResourceMemory:
		return n.free.Memory
	case corev1.ResourcePods:
		return n.podsLeft
	default:
		if r := n.Resource(name); r != nil {
			return int64(r.Offered) - n.requested[name]
		}
		return n.allocatable(name) - n.requested[name]
	}
}

// Usage returns what is left of the devices' counters. It must be cloned to be changed.
func (n *Node) Usage() *Usage { return n.usage }

// Free returns the node in the allocator's terms. It must be cloned to be changed.
func (n *Node) Free() *allocator.Node { return &n.free }

// charge adds a pod's requests to the node, or with a sign of -1 takes them off.
func (n *Node) charge(requests *workload.Requests, sign int64) {
	n.free.CPU -= sign * requests.MilliCPU
	n.free.Memory -= sign * requests.Memory
	for i := range requests.Extended {
		n.request(requests.Extended[i].Name, sign*int64(requests.Extended[i].Total))
	}
	for _, other := range requests.Other {
		n.request(other.Name, sign*other.Value)
	}
}

func (n *Node) request(name corev1.ResourceName, value int64) {
	if n.requested == nil {
		n.requested = map[corev1.ResourceName]int64{}
	}
	n.requested[name] += value
}

func (n *Node) allocate(a Allocation) {
	n.Allocations = append(n.Allocations, a)
	n.usage.Allocate(a.Device, a.Amount)
}

// clone returns a node that can be changed until updateFree is called.
func (n *Node) clone() *Node {
	clone := *n
	clone.Pods, clone.Allocations = slices.Clip(n.Pods), slices.Clip(n.Allocations)
	clone.requested, clone.usage = maps.Clone(n.requested), n.usage.Clone()
	return &clone
}

// updateFree derives what is free from the pods and the allocations.
func (n *Node) updateFree() {
	n.free.GPUs, n.free.Slots, n.free.Wiring, n.free.LastResort = nil, nil, nil, n.UsedOutside()
	n.podsLeft, n.available = n.allocatable(corev1.ResourcePods)-int64(len(n.Pods)), make([]int, len(n.Resources))
	for i := range n.Resources {
		r := &n.Resources[i]
		left := int(n.Left(r.Name))
		n.available[i] = max(left, 0)
		if r.GPUs == 0 {
			n.free.Slots = append(n.free.Slots, allocator.Slots{Name: string(r.Name), Count: left, Share: r.Share})
		} else {
			n.available[i] = min(n.available[i], n.unheld(r, false).Len())
		}
	}
	if !n.offered {
		return
	}
	n.free.GPUs, n.free.Wiring = make([]allocator.GPU, len(n.set.gpus)), n.Wiring()
	for i := range n.free.GPUs {
		// On a DRA node this goes by the taints, not by the GPUNode, as Kubernetes' allocator does.
		g := &n.set.gpus[i]
		switch {
		case n.UsesPool():
			unhealthy := g.Fault != nil || len(g.Devices) == 0
			n.free.GPUs[i] = allocator.GPU{Model: g.Model, MemoryBytes: g.shareableBytes(), Unhealthy: unhealthy}
			n.free.GPUs[i].Free = n.usage.FreeShare(i)
		case g.Devices[0].isOfferedWhole():
			n.free.GPUs[i] = allocator.GPU{Model: g.Model, Unhealthy: g.Fault != nil}
			if !n.usage.InUse(g.Devices[0]) {
				n.free.GPUs[i].Free = allocator.Whole
			}
		}
	}
}
