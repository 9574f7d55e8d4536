package clusterstate

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"
	"unique"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// The labels of GPU Feature Discovery, which describe a node that has no GPUNode.
const (
	LabelProduct  = "nvidia.com/gpu.product"
	labelReplicas = "nvidia.com/gpu.replicas"
	labelMemory   = "nvidia.com/gpu.memory"
)

// Resource is an extended resource under which a device plugin offers devices.
type Resource struct {
	Name corev1.ResourceName
	// Total counts the units, healthy or not. Offered counts those that the kubelet could give
	// to pods, in use or not.
	Total, Offered int
	// Overstated is set if the Node's allocatable is higher than Offered.
	Overstated bool
	// GPUs has the resource's GPUs if each unit is a whole one. It is empty for MIG devices and replicas.
	GPUs allocator.Set
	// Share is the thousandths of a GPU that one unit is. It is 0 for other hardware, such as network cards.
	Share int
	// Counted stands for all units if their devices are not known, and is otherwise nil.
	Counted *Device

	// index is the position among the node's Resources.
	index int
	// unitShare is Share before rounding. Only a counted resource has it.
	unitShare float64
}

// Resource returns the named resource, or nil if no device plugin has registered it.
func (l *layout) Resource(name corev1.ResourceName) *Resource {
	for i := range l.Resources {
		if l.Resources[i].Name == name {
			return &l.Resources[i]
		}
	}
	return nil
}

var unhealthyToKubelet = &v1alpha1.Fault{
	Reason: "Unhealthy", Message: "the device plugin calls it unhealthy, or is not running",
}

// useCounts makes up GPUs for a node of which only the kubelet's counts are known.
func (l *layout) useCounts() {
	l.Mode, l.set = v1alpha1.ModeDevicePlugin, &deviceSet{}
	if l.Status != nil {
		l.Mode = cmp.Or(l.Status.service.mode, l.Mode)
	}
	healthy := allocatable(l.Object, schema.ResourceGPU)
	if healthy > gpu.MaxGPUs || labelledShare(l.Object, schema.ResourceGPU) < 1 {
		return // The name stands for replicas or MIG devices.
	}
	total := min(max(workload.Count(l.Object.Status.Capacity[schema.ResourceGPU]), healthy), gpu.MaxGPUs)
	l.set.gpus = make([]GPU, total)
	for i := range total {
		g := &l.set.gpus[i]
		g.Index, g.Model = i, l.Object.Labels[LabelProduct]
		if i >= healthy {
			g.Fault = unhealthyToKubelet
		}
		l.set.add(&Device{GPU: i, Resource: schema.ResourceGPU, Fault: g.Fault})
	}
	if total > 0 {
		l.Mode, l.GPUs, l.Counted = v1alpha1.ModeDevicePlugin, l.set.gpus, true
		l.offered = l.Status.offered(l.Object, schema.ResourceGPU) > 0
	}
}

// addResources lists the resources of the known devices, and counts the kubelet's others.
func (l *layout) addResources() {
	add := func(name corev1.ResourceName) *Resource {
		offered := l.Status.offered(l.Object, name)
		overstated := offered < allocatable(l.Object, name)
		l.Resources = append(l.Resources, Resource{Name: name, Offered: offered, Overstated: overstated})
		return &l.Resources[len(l.Resources)-1]
	}
	for _, d := range l.set.devices {
		if d.Resource == "" {
			continue
		}
		r := l.Resource(d.Resource)
		if r == nil {
			r = add(d.Resource)
		}
		r.Total, r.Share = r.Total+d.Replicas, unitThousandths(l.GPUs[d.GPU].nominalShare(d)/float64(d.Replicas))
		if d.isOfferedWhole() {
			r.GPUs |= allocator.SetOf(d.GPU)
		}
	}
	for name := range l.Object.Status.Allocatable {
		count := allocatable(l.Object, name)
		if count == 0 || l.Resource(name) != nil || !workload.IsNVIDIAResource(name) {
			continue
		}
		r := add(name)
		r.Total, r.unitShare = count, labelledShare(l.Object, name)
		r.Share, r.Counted = unitThousandths(r.unitShare), &Device{GPU: NoGPU, Resource: name, Replicas: count}
		if r.Share > 0 && r.Offered > 0 && !l.Reported && !l.UsesPool() {
			l.Mode, l.Counted = v1alpha1.ModeDevicePlugin, true
		}
	}
	slices.SortFunc(l.Resources, func(a, b Resource) int { return cmp.Compare(a.Name, b.Name) })
	for i := range l.Resources {
		// With one copy of each name for all nodes, looking a resource up reads less memory.
		l.Resources[i].index, l.Resources[i].Name = i, unique.Make(l.Resources[i].Name).Value()
	}
}

// unitThousandths never rounds to 0, or a node with very many replicas would always look full.
func unitThousandths(share float64) int {
	if share == 0 {
		return 0
	}
	return max(int(share*allocator.Whole), 1)
}

// labelledShare is the part of a GPU that one unit of a resource is, as far as
// its name and the node's labels tell.
func labelledShare(node *corev1.Node, name corev1.ResourceName) float64 {
	if profile, ok := strings.CutPrefix(string(name), schema.ResourceMIGPrefix); ok {
		return parseProfile(profile).share(labelledMemorySlices(node, profile), 0)
	}
	if !strings.HasPrefix(string(name), string(schema.ResourceGPU)) {
		return 0
	}
	share := 1.0
	if _, profile, ok := strings.Cut(node.Labels[LabelProduct], "-MIG-"); ok {
		share = parseProfile(profile).share(0, 0)
	}
	replicas, _ := strconv.Atoi(node.Labels[labelReplicas]) // Zero when absent.
	return share / float64(max(replicas, 1))
}

// labelledMemorySlices compares the 20gb of "1g.20gb" with the GPU's memory. It is 0 if either is unknown.
func labelledMemorySlices(node *corev1.Node, profile string) int {
	size, _, _ := strings.Cut(profile, "gb")
	gibibytes, _ := strconv.Atoi(size[strings.LastIndex(size, ".")+1:]) // Zero on an error.
	mebibytes, _ := strconv.Atoi(node.Labels[labelMemory])              // Zero when absent.
	if gibibytes <= 0 || mebibytes <= 0 {
		return 0
	}
	return int(math.Round(float64(gibibytes) * 1024 / float64(mebibytes) * usualMemorySlices))
}

// Available counts the units of a resource that one more pod could get. A GPU that fails in
// use lowers it twice: Kubernetes takes it from allocatable, and still counts the pod's request.
func (n *Node) Available(r *Resource) int { return n.available[r.index] }

// unheld returns the whole GPUs of a resource that nobody holds: the healthy ones, or else the unhealthy ones.
func (n *Node) unheld(r *Resource, unhealthy bool) allocator.Set {
	var gpus allocator.Set
	for i := range r.GPUs.All() {
		if g := &n.GPUs[i]; (g.Fault != nil) == unhealthy && !n.usage.InUse(g.Devices[0]) {
			gpus |= allocator.SetOf(i)
		}
	}
	return gpus
}
