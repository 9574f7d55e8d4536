package snapshot

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/usage"
)

// The types of this file are the model's node as the commands print it. Scripts rely on their JSON.

// Node is one node's GPUs.
type Node struct {
	Name string `json:"name"`
	// Mode is empty for a node without GPUs.
	Mode v1alpha1.Mode `json:"mode,omitempty"`
	// Counted is set where it is known how many GPUs are in each state, but not
	// which, as under NVIDIA's device plugin.
	Counted bool `json:"counted,omitempty"`
	// Problem says why the node takes no new GPU pods.
	Problem string `json:"problem,omitempty"`
	// Hold is set while the scheduler keeps the node's room for certain pods.
	Hold *Hold `json:"hold,omitempty"`
	// Left is absent if pods or nodes could not be read.
	Left *Room `json:"left,omitempty"`
	GPUs []GPU `json:"gpus"`
	// Pools has the MIG devices and replicas whose GPUs are not known.
	Pools []Pool `json:"pools,omitempty"`
	// Sample is set only by [Client.ReadUsage].
	Sample *Sample `json:"sample,omitempty"`

	// Model is what all of the above was taken from.
	Model *clusterstate.Node `json:"-"`
}

// Room is the CPU and memory that no pod has requested.
type Room struct {
	Millicores  int64 `json:"millicores"`
	MemoryBytes int64 `json:"memoryBytes"`
}

// State is a [clusterstate.GPUState], with an allocated GPU's told apart by how it is divided.
type State string

// The states.
const (
	// Sick is a GPU that is withdrawn for a fault, or cordoned, wholly or in part.
	Sick State = "sick"
	// Sliced is a GPU that has MIG devices.
	Sliced State = "sliced"
	Used   State = "used"
	// Shared is a GPU of which memory shares or replicas are held.
	Shared State = "shared"
	// Unavailable is a GPU that nobody holds, and that no new pod could get.
	Unavailable State = "unavailable"
	// Unknown is a GPU whose holders could not be read.
	Unknown State = "unknown"
	// Stranded is a free GPU whose node lacks the CPU or memory to use it. Only
	// a look at the whole cluster tells it from Free.
	Stranded State = "stranded"
	// OnHold is a free GPU whose node has a [Hold].
	OnHold State = "onHold"
	Free   State = "free"
)

var states = map[clusterstate.GPUState]State{
	clusterstate.Hidden: Unavailable, clusterstate.Cordoned: Sick, clusterstate.Unhealthy: Sick,
	clusterstate.Allocated: Used, clusterstate.Sliced: Sliced, clusterstate.Unavailable: Unavailable,
	clusterstate.Unknown: Unknown, clusterstate.Free: Free,
}

// GPU is one physical GPU.
type GPU struct {
	Index int    `json:"index"`
	Model string `json:"model,omitempty"`
	State State  `json:"state"`
	// Allocated is the part of the GPU that is held, from 0 to 1.
	Allocated   float64 `json:"allocated"`
	MemoryBytes int64   `json:"memoryBytes,omitempty"`
	Device
	// Slices lists the MIG devices.
	Slices []Slice `json:"slices,omitempty"`
	// LargestNewSlice is the largest profile that could be made beside those.
	LargestNewSlice string `json:"largestNewSlice,omitempty"`
	// UsedOutsideKubernetes is set while a process that is in no pod uses the GPU, whatever its State.
	UsedOutsideKubernetes bool `json:"usedOutsideKubernetes,omitempty"`
	// Enforcement is what holds its memory shares to their size.
	Enforcement v1alpha1.Enforcement `json:"enforcement,omitempty"`
	// Usage is set only by [Client.ReadUsage], if the node's agent tells it.
	Usage *usage.GPU `json:"usage,omitempty"`
	// MemoryLeft is the largest share of memory that a further claim could get.
	MemoryLeft int64 `json:"-"`
}

// Slice is a MIG device.
type Slice struct {
	Profile string `json:"profile"`
	Device
}

// Pool is a resource whose devices are only counted.
type Pool struct {
	Device
	// Share is the part of a GPU that one device is.
	Share float64 `json:"share"`
}

// Device is what GPUs, MIG devices and pools have in common.
type Device struct {
	UUID string `json:"uuid,omitempty"`
	// Resource is the name under which a device plugin offers it.
	Resource corev1.ResourceName `json:"resource,omitempty"`
	// Replicas is how many pods can hold it through that name, if several can.
	Replicas int             `json:"replicas,omitempty"`
	Fault    *v1alpha1.Fault `json:"fault,omitempty"`
	Holders  []Holder        `json:"holders,omitempty"`
}

// Describe lays out a node of the model for printing.
func Describe(model *clusterstate.Node) *Node {
	n := &Node{Name: model.Name, Mode: model.Mode, Counted: model.Counted, GPUs: []GPU{}, Model: model}
	n.Hold = holdOf(model)
	if !model.Unread.Nodes && !model.Unread.Pods {
		n.Left = &Room{max(model.Left(corev1.ResourceCPU), 0), max(model.Left(corev1.ResourceMemory), 0)}
	}
	if !model.HasGPUs() {
		return n
	}
	n.Problem = model.Problem()
	for i, state := range model.States() {
		// The indexes that a node's slices publish can have gaps.
		if model.Reported || len(model.GPUs[i].Devices) > 0 {
			g := describeGPU(model, &model.GPUs[i], state)
			if g.State == Free && n.Hold != nil {
				g.State = OnHold
			}
			n.GPUs = append(n.GPUs, g)
		}
	}
	for i := range model.Resources {
		if r := &model.Resources[i]; r.Counted != nil && r.Share > 0 && model.Counted {
			pool := Pool{
				Device: describeDevice(model, r.Counted), Share: model.DeviceShare(r.Counted) / float64(r.Total),
			}
			pool.Replicas = r.Total
			n.Pools = append(n.Pools, pool)
		}
	}
	return n
}

func describeGPU(model *clusterstate.Node, source *clusterstate.GPU, state clusterstate.GPUState) GPU {
	g := GPU{
		Index: source.Index, Model: strings.TrimPrefix(source.Model, "NVIDIA-"), State: states[state],
		MemoryBytes: source.MemoryBytes, Device: describeDevice(model, source.Whole()),
	}
	if model.Reported {
		status := &model.Status.Object.Status.GPUs[source.Index]
		g.UsedOutsideKubernetes, g.Enforcement = status.UsedOutsideKubernetes, status.Enforcement
	}
	held := model.HeldShare(source.Whole())
	for _, d := range model.MIGDevices(source.Index) {
		g.Slices = append(g.Slices, Slice{d.Profile, describeDevice(model, d)})
		held += model.HeldShare(d)
	}
	g.Allocated = clusterstate.Rounded(min(held, 1))
	if d := model.LargestNewMIGDevice(source.Index); d != nil && len(g.Slices) > 0 {
		g.LargestNewSlice = d.Profile
	}
	for _, d := range source.Devices {
		// A share of memory takes an equal share too.
		if !d.IsMIG() && d.Shareable && d.Tolerated(nil) &&
			(d.EqualShares == 0 || model.Usage().CapacityLeft(d, schema.CapacityShares) > 0) {
			g.MemoryLeft = model.Usage().CapacityLeft(d, schema.CapacityMemory)
		}
	}
	switch {
	case g.State != Used:
	case len(g.Slices) > 0:
		g.State = Sliced
	case slices.ContainsFunc(g.Holders, func(h Holder) bool { return h.MemoryBytes > 0 || h.Replicas > 0 || h.EqualShares > 0 }):
		g.State = Shared
	}
	return g
}

func describeDevice(model *clusterstate.Node, source *clusterstate.Device) Device {
	reported := source
	if source.IsMIG() {
		reported = model.AsReported(source)
	}
	d := Device{UUID: reported.UUID, Resource: reported.Resource}
	if reported.Replicas > 1 {
		d.Replicas = reported.Replicas
	}
	// That fault is the node's problem, and the same for all of its GPUs.
	if fault := reported.Fault; fault != nil && fault.Reason != v1alpha1.FaultDriverUnavailable {
		d.Fault = fault
	}
	for i := range model.Allocations {
		if a := &model.Allocations[i]; a.Device.IsSameAs(source) {
			d.Holders = append(d.Holders, HoldersOf(model, a)...)
		}
	}
	return d
}

// Held counts the replicas that are held, or is 1 for a device that is held whole.
func (d *Device) Held() int {
	held := 0
	for _, h := range d.Holders {
		held += max(h.Replicas, 1)
	}
	return held
}

// FirstFault returns the fault of the GPU or else of a MIG device, or nil.
func (g *GPU) FirstFault() *v1alpha1.Fault {
	fault := g.Fault
	for i := 0; fault == nil && i < len(g.Slices); i++ {
		fault = g.Slices[i].Fault
	}
	return fault
}

// Models lists the node's kinds of GPU.
func (n *Node) Models() string {
	var models []string
	for i := range n.GPUs {
		if model := n.GPUs[i].Model; model != "" && !slices.Contains(models, model) {
			models = append(models, model)
		}
	}
	return screen.Some(models, 1)
}
