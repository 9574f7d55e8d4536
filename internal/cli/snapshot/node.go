package snapshot

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Node is one node's GPUs, and the objects that tell of them.
type Node struct {
	Name string `json:"name"`
	// Mode is empty for a node without GPUs.
	Mode v1alpha1.Mode `json:"mode,omitempty"`
	// Counted is set where it is known how many GPUs are in each state, but not
	// which, as under NVIDIA's device plugin.
	Counted bool `json:"counted,omitempty"`
	// Problem says why the node takes no new GPU pods.
	Problem string `json:"problem,omitempty"`
	// Left is absent if pods or nodes could not be read.
	Left *Room `json:"left,omitempty"`
	GPUs []GPU `json:"gpus"`
	// Pools has the MIG devices and replicas whose GPUs are not known.
	Pools []Pool `json:"pools,omitempty"`

	Object *corev1.Node `json:"-"`
	// GPUNode may be nil, and Machine is unless that describes the GPUs.
	GPUNode *v1alpha1.GPUNode `json:"-"`
	Machine *gpu.Machine      `json:"-"`
	Pods    []*corev1.Pod     `json:"-"`
	// View is the node as the scheduler sees it.
	View *cluster.Node `json:"-"`

	slices  []*resourceapi.ResourceSlice
	grants  []grant
	report  *cluster.Report
	devices *cluster.Devices
}

// Room is the CPU and memory that no pod has requested.
type Room struct {
	Millicores  int64 `json:"millicores"`
	MemoryBytes int64 `json:"memoryBytes"`
}

// grant is one device that a claim has been allocated.
type grant struct {
	claim  *resourceapi.ResourceClaim
	result *resourceapi.DeviceRequestAllocationResult
}

// HasGPUs reports whether the node has GPUs, or an agent that expects some.
func (n *Node) HasGPUs() bool { return n.Mode != "" }

// Wiring returns nil if the links are not known.
func (n *Node) Wiring() *allocator.Wiring {
	if n.Machine == nil {
		return nil
	}
	return allocator.NewWiring(n.Machine)
}

// Without returns the scheduler's view of the node once some pods have left,
// and with them the claims that no other pod uses.
func (n *Node) Without(leaving ...*corev1.Pod) *cluster.Node {
	stays := func(user resourceapi.ResourceClaimConsumerReference) bool {
		return !slices.ContainsFunc(leaving, func(pod *corev1.Pod) bool { return pod.UID == user.UID })
	}
	var results []*resourceapi.DeviceRequestAllocationResult
	for _, g := range n.grants {
		if users := g.claim.Status.ReservedFor; len(users) == 0 || slices.ContainsFunc(users, stays) {
			results = append(results, g.result)
		}
	}
	pods := slices.DeleteFunc(slices.Clone(n.Pods), func(pod *corev1.Pod) bool { return slices.Contains(leaving, pod) })
	return cluster.NewNode(n.Object, pods, n.report, n.devices.Holding(results))
}

// Mended returns the node as it would be if all its GPUs were well and on
// offer. Only its Object, View and Without differ.
func (n *Node) Mended() *Node {
	if n.agentProblem() == "" && !slices.ContainsFunc(n.GPUs, func(g GPU) bool { return g.State == Unavailable || g.FirstFault() != nil }) {
		return n
	}
	mended := *n
	mended.mendReport()
	if n.Mode == v1alpha1.ModeDRA {
		mended.slices = nil
		for _, slice := range n.slices {
			mended.slices = append(mended.slices, withDevices(slice, func(d *resourceapi.Device) { d.Taints = nil }))
		}
		mended.devices = newInventory(mended.slices).Devices(n.Name)
	} else {
		mended.mendPlugin()
	}
	mended.View = mended.Without()
	return &mended
}

func (n *Node) mendPlugin() {
	offered := map[corev1.ResourceName]int64{}
	for i := range n.GPUs {
		for _, d := range n.GPUs[i].devices() {
			if d.Resource != "" {
				offered[d.Resource] += int64(max(d.Replicas, 1))
			}
		}
	}
	n.Object = n.Object.DeepCopy()
	if n.Object.Status.Allocatable == nil {
		n.Object.Status.Allocatable = corev1.ResourceList{}
	}
	for name, count := range offered {
		n.Object.Status.Allocatable[name] = *resource.NewQuantity(count, resource.DecimalSI)
	}
}

func (n *Node) mendReport() {
	if n.report == nil {
		return
	}
	well := n.GPUNode.DeepCopy()
	well.Status.Conditions = nil
	for i := range well.Status.GPUs {
		for _, device := range schema.Devices(&well.Status.GPUs[i]) {
			device.Fault = nil
		}
	}
	n.report, _ = cluster.NewReport(well) // It was read without error before.
}

// read works out all that follows from the node's objects.
func (n *Node) read(gaps *Gaps) {
	var malformed error
	if n.GPUNode != nil {
		n.report, malformed = cluster.NewReport(n.GPUNode)
	}
	n.View = n.Without()
	if !gaps.Has(Nodes, Pods) {
		n.Left = &Room{max(n.View.Free().CPU, 0), max(n.View.Free().Memory, 0)}
	}
	n.GPUs = []GPU{}

	switch published := n.devices.GPUs(); {
	case len(published) > 0 && n.allocatable(schema.ResourceGPU) == 0:
		n.Mode = v1alpha1.ModeDRA
		n.listPublished(published, gaps)
	case n.isReported():
		n.Mode = cmp.Or(n.GPUNode.Status.Mode, v1alpha1.ModeDevicePlugin)
		n.listReported()
	case n.listCounted():
		n.Mode, n.Counted = v1alpha1.ModeDevicePlugin, true
	case n.GPUNode != nil && n.agentProblem() != "":
		n.Mode = cmp.Or(n.GPUNode.Status.Mode, v1alpha1.ModeDevicePlugin)
	default:
		return
	}
	if n.Mode == v1alpha1.ModeDevicePlugin && !gaps.Has(Pods) {
		n.matchPods()
	}
	n.Problem = cmp.Or(n.nodeProblem(), n.offerProblem(gaps))
	if malformed != nil {
		gaps.Note("gpunodes/"+Resource(n.Name), malformed)
	}
	for i := range n.GPUs {
		n.GPUs[i].settle(n.idleState(gaps))
	}
}

// idleState is the state of a GPU that is well and has no known holder.
func (n *Node) idleState(gaps *Gaps) State {
	switch {
	case n.Problem != "":
		return Unavailable
	case n.Machine != nil:
		return Free
	case n.Mode == v1alpha1.ModeDRA && gaps.Has(Claims), n.Mode != v1alpha1.ModeDRA && gaps.Has(Pods):
		return Unknown
	}
	return Free
}

// isReported is false of a GPUNode whose agent has left the node to another.
func (n *Node) isReported() bool {
	return n.report != nil && len(n.GPUNode.Status.GPUs) > 0 && (n.agentProblem() == "" || !n.View.HasGPUs())
}

func (n *Node) allocatable(name corev1.ResourceName) int {
	return cluster.Count(n.Object.Status.Allocatable[name])
}

// nodeProblem says why no pod is scheduled to the node, or is empty.
func (n *Node) nodeProblem() string {
	for _, c := range n.Object.Status.Conditions {
		if c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue {
			return "the node is not Ready"
		}
	}
	if n.Object.Spec.Unschedulable {
		return "the node is cordoned"
	}
	return ""
}

func (n *Node) agentProblem() string {
	if n.GPUNode == nil {
		return ""
	}
	ready := meta.FindStatusCondition(n.GPUNode.Status.Conditions, v1alpha1.ConditionReady)
	if ready == nil || ready.Status != metav1.ConditionFalse {
		return ""
	}
	return fmt.Sprintf("%s: %s", ready.Reason, ready.Message)
}

// offerProblem says why the node's agent offers none of its GPUs.
func (n *Node) offerProblem(gaps *Gaps) string {
	offers := n.View.HasGPUs()
	if offers && !n.View.Overstated() {
		return "" // Some agent serves the node, if not ours.
	}
	if problem := n.agentProblem(); problem != "" {
		return problem
	}
	// An agent that has gone leaves its GPUNode as it was.
	known := !gaps.Has(Nodes) && (n.Mode != v1alpha1.ModeDRA || !gaps.Has(Slices))
	if known && !offers && slices.ContainsFunc(n.GPUs, func(g GPU) bool { return g.FirstFault() == nil && !g.withheld }) {
		return "the kubelet offers none of its GPUs; is the GPU agent running there?"
	}
	return ""
}

// Published lists the GPUs that the node's slices describe.
func (n *Node) Published() []cluster.PublishedGPU { return n.devices.GPUs() }

// Idle returns the GPUs that could be handed out whole now.
func (n *Node) Idle() allocator.Set {
	var idle allocator.Set
	for i := range n.GPUs {
		if g := &n.GPUs[i]; g.State == Free || g.State == Stranded {
			idle |= allocator.SetOf(g.Index)
		}
	}
	return idle
}

// Model lists the node's kinds of GPU.
func (n *Node) Model() string {
	var models []string
	for i := range n.GPUs {
		if model := n.GPUs[i].Model; model != "" && !slices.Contains(models, model) {
			models = append(models, model)
		}
	}
	return screen.Some(models, 1)
}
