package cluster

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// The labels of GPU Feature Discovery that describe a node with no GPUNode.
const (
	labelProduct  = "nvidia.com/gpu.product"
	labelReplicas = "nvidia.com/gpu.replicas"
)

// Node is what is free on one node.
type Node struct {
	free allocator.Node
	// offers has the resources that a device plugin offers here.
	offers []offer
	// otherResources has those of other vendors, which DRA then does not serve.
	otherResources []corev1.ResourceName
	// devices is nil on a node that has no DRA devices of any driver.
	devices   *Devices
	withdrawn withdrawals
	pods      []*corev1.Pod
	inUse     bool
	// slotUse is nil unless a report says which devices make up the slots.
	slotUse func() *slotUse
	// podsLeft is how many more pods the kubelet would take.
	podsLeft int
	// lastRoom is the latest answer of room.
	lastRoom atomic.Pointer[room]
}

type offer struct {
	name corev1.ResourceName
	// gpus is empty for a resource that is only counted.
	gpus allocator.Set
	// left is how many of them Kubernetes would still hand out. A GPU that fails
	// in use counts twice there: it is requested, and no longer allocatable.
	left int
}

// NewNode works out what a node's pods leave free. The report and the devices
// may be nil.
//
// The pods decide how many of a device plugin's GPUs are free, and the report
// says which. What it does not mention yet is predicted. Without a report that
// matches the node, GPUs are only counted. What the report has withdrawn is not
// free, even while Kubernetes still offers it.
func NewNode(node *corev1.Node, pods []*corev1.Pod, report *Report, devices *Devices) *Node {
	n := &Node{
		devices: devices, withdrawn: newWithdrawals(node, report, devices),
		pods: pods, podsLeft: allocatable(node, corev1.ResourcePods) - len(pods),
	}
	n.free.CPU, n.free.Memory = node.Status.Allocatable.Cpu().MilliValue(), node.Status.Allocatable.Memory().Value()
	for _, pod := range pods {
		cpu, memory := cpuAndMemory(pod)
		n.free.CPU, n.free.Memory = n.free.CPU-cpu, n.free.Memory-memory
	}

	offered := func(name corev1.ResourceName) int { return report.offered(node, name) }
	var matching *Report
	switch {
	case devices.hasGPUs() && allocatable(node, schema.ResourceGPU) == 0:
		n.free.GPUs, n.free.Wiring = devices.freeGPUs(), devices.pool.wiring(report)
		n.inUse = len(devices.allocations) > 0
	case report.describes(node):
		matching = report
		n.offerReported(report)
	default:
		n.offerUnreported(node, offered(schema.ResourceGPU))
	}
	n.offerCounted(node, matching, offered)
	if len(n.offers) > 0 {
		n.subtract(pods, matching)
	}
	if matching != nil && len(matching.slotDevices) > 0 {
		n.slotUse = sync.OnceValue(func() *slotUse { return newSlotUse(matching, pods) })
	}
	return n
}

// HasGPUs reports whether the node offers GPUs in any form, free or not.
func (n *Node) HasGPUs() bool { return len(n.free.GPUs) > 0 || len(n.free.Slots) > 0 }

// Free returns the node as the allocator sees it. It is read-only.
func (n *Node) Free() *allocator.Node { return &n.free }

func (n *Node) offered(name corev1.ResourceName) *offer {
	for i := range n.offers {
		if n.offers[i].name == name {
			return &n.offers[i]
		}
	}
	return nil
}

func (n *Node) servesSlots(name corev1.ResourceName) bool {
	offer := n.offered(name)
	return offer != nil && offer.gpus == 0
}

func (n *Node) offerReported(report *Report) {
	n.free.Wiring = report.wiring
	n.free.GPUs = make([]allocator.GPU, len(report.gpus))
	for name, gpus := range report.whole {
		n.offers = append(n.offers, offer{name, gpus, report.healthy[name]})
		for i := range gpus.All() {
			n.free.GPUs[i] = allocator.GPU{Model: report.gpus[i].model, Free: allocator.Whole, Unhealthy: report.gpus[i].sick}
		}
	}
}

func (n *Node) offerUnreported(node *corev1.Node, count int) {
	if count == 0 || count > gpu.MaxGPUs || labelledShare(node, schema.ResourceGPU) < allocator.Whole {
		return
	}
	var gpus allocator.Set
	for i := range count {
		gpus |= allocator.SetOf(i)
		n.free.GPUs = append(n.free.GPUs, allocator.GPU{Model: node.Labels[labelProduct], Free: allocator.Whole})
	}
	n.offers = append(n.offers, offer{schema.ResourceGPU, gpus, count})
}

// offerCounted adds NVIDIA's resources that are not offered as whole GPUs.
func (n *Node) offerCounted(node *corev1.Node, report *Report, offered func(corev1.ResourceName) int) {
	for _, name := range slices.Sorted(maps.Keys(node.Status.Allocatable)) {
		count := offered(name)
		if count == 0 || n.offered(name) != nil {
			continue
		}
		if !isNVIDIAResource(name) {
			n.otherResources = append(n.otherResources, name)
			continue
		}
		share := labelledShare(node, name)
		if report != nil {
			share = report.slotShares[name]
		}
		n.offers = append(n.offers, offer{name: name})
		n.free.Slots = append(n.free.Slots, allocator.Slots{Name: string(name), Count: count, Share: share})
	}
}

// labelledShare is the part of a GPU that one unit of a resource is, as far as
// its name and the node's labels tell.
func labelledShare(node *corev1.Node, name corev1.ResourceName) int {
	if profile, ok := strings.CutPrefix(string(name), schema.ResourceMIGPrefix); ok {
		return migShare(profile, unknownSlices)
	}
	if !strings.HasPrefix(string(name), string(schema.ResourceGPU)) {
		return 0
	}
	share := allocator.Whole
	if _, profile, ok := strings.Cut(node.Labels[labelProduct], "-MIG-"); ok {
		share = migShare(profile, unknownSlices)
	}
	replicas, _ := strconv.Atoi(node.Labels[labelReplicas]) // Zero when absent.
	return replicaShare(share, replicas)
}

// replicaShare divides a device's share among its replicas. Each counts for at
// least the smallest share, or a node with very many would always look full.
func replicaShare(device, replicas int) int {
	return max(device/max(replicas, 1), min(device, 1))
}

// subtract takes what the pods hold from the offers.
func (n *Node) subtract(pods []*corev1.Pod, report *Report) {
	type holding struct {
		limit limit
		gpus  allocator.Set
		known allocator.Set
	}
	var holdings []holding
	for _, pod := range inAdmissionOrder(pods) {
		for _, l := range podLimits(pod, func(name corev1.ResourceName) bool { return n.offered(name) != nil }) {
			n.inUse = true
			h := holding{limit: l, gpus: n.offered(l.name).gpus}
			if h.gpus == 0 {
				n.free.Take(&allocator.Request{Slots: []allocator.Slots{{Name: string(l.name), Count: l.total}}}, 0)
				continue
			}
			n.offered(l.name).left -= l.total
			if report != nil {
				h.known = n.free.Wiring.Best(report.heldBy(pod)&h.gpus&n.untaken(), l.total)
				n.take(h.known)
			}
			holdings = append(holdings, h)
		}
	}
	for _, h := range holdings {
		if free := h.gpus & n.usable(); h.known == 0 {
			n.take(h.limit.predict(n.free.Wiring, free))
		} else {
			// The kubelet does not report what only an init container had.
			n.take(extend(n.free.Wiring, free, h.known, h.limit.total))
		}
	}
}

// available counts the free GPUs of an offer that a pod could get.
func (n *Node) available(o *offer) int { return min((o.gpus & n.usable()).Len(), max(o.left, 0)) }

func (n *Node) take(gpus allocator.Set) {
	for i := range gpus.All() {
		n.free.GPUs[i].Free = 0
	}
}

func (n *Node) untaken() allocator.Set {
	return n.gpusWhere(func(g *allocator.GPU) bool { return g.Free == allocator.Whole })
}

func (n *Node) usable() allocator.Set {
	return n.gpusWhere(func(g *allocator.GPU) bool { return g.Free == allocator.Whole && !g.Unhealthy })
}

func (n *Node) gpusWhere(keep func(*allocator.GPU) bool) allocator.Set {
	var gpus allocator.Set
	for i := range n.free.GPUs {
		if keep(&n.free.GPUs[i]) {
			gpus |= allocator.SetOf(i)
		}
	}
	return gpus
}

// inAdmissionOrder sorts pods as the kubelet meets them: by when they were
// bound, and those that arrive together by age. Times are in whole seconds, so
// the caller's order settles the rest.
func inAdmissionOrder(pods []*corev1.Pod) []*corev1.Pod {
	return slices.SortedStableFunc(slices.Values(pods), func(a, b *corev1.Pod) int {
		return cmp.Or(cmp.Compare(boundAt(a), boundAt(b)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
}

func boundAt(pod *corev1.Pod) int64 {
	for i := range pod.Status.Conditions {
		if c := &pod.Status.Conditions[i]; c.Type == corev1.PodScheduled && c.Status == corev1.ConditionTrue {
			return c.LastTransitionTime.Unix()
		}
	}
	return math.MaxInt64
}

func cpuAndMemory(pod *corev1.Pod) (cpu, memory int64) {
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	return requests.Cpu().MilliValue(), requests.Memory().Value()
}

func isNVIDIAResource(name corev1.ResourceName) bool {
	return strings.HasPrefix(string(name), schema.ResourcePrefix)
}
