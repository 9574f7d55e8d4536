// Package repack is `kubectl gpu replay --from-cluster`. It turns a cluster into the nodes and pods
// of a replay, and sets the result against the nodes that are in use now.
package repack

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/replay"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Trace is a cluster as replay takes it.
type Trace struct {
	// Nodes have the GPUs that are in service or in use, and the CPU and memory that other pods leave.
	Nodes []replay.Node
	// Pods has those that hold GPUs, the oldest first. Each keeps to the model that it runs on.
	Pods []replay.Pod
	// NodesInUse counts the nodes of those pods.
	NodesInUse int
}

// holder is a pod, and what it takes in a replay.
type holder struct {
	object *corev1.Pod
	replay.Pod
}

// NewTrace reads a cluster whose nodes, pods and claims are all known.
func NewTrace(c *snapshot.Cluster) *Trace {
	t := &Trace{}
	var holders []holder
	for _, n := range c.Nodes {
		node := replay.Node{
			Name: n.Name, CPU: n.Model.Left(corev1.ResourceCPU), Memory: n.Model.Left(corev1.ResourceMemory),
		}
		for i := range n.GPUs {
			if g := &n.GPUs[i]; g.Allocated > 0 || g.State != snapshot.Sick && g.State != snapshot.Unavailable {
				node.GPUs, node.Model = node.GPUs+1, cmp.Or(node.Model, g.Model)
			}
		}
		if node.GPUs == 0 {
			continue
		}
		own := holdersOf(n, node.Model)
		for _, h := range own {
			node.CPU, node.Memory = node.CPU+h.CPU, node.Memory+h.Memory
		}
		node.CPU, node.Memory = max(node.CPU, 0), max(node.Memory, 0)
		t.Nodes, holders, t.NodesInUse = append(t.Nodes, node), append(holders, own...), t.NodesInUse+min(len(own), 1)
	}
	slices.SortFunc(holders, func(a, b holder) int {
		return cmp.Or(a.object.CreationTimestamp.Compare(b.object.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	for _, h := range holders {
		t.Pods = append(t.Pods, h.Pod)
	}
	return t
}

// holdersOf spreads each pod's part of the node evenly over its GPUs, as a replay's pod has one share.
func holdersOf(n *snapshot.Node, model string) []holder {
	var holders []holder
	holdings := n.Holdings()
	for _, pod := range n.Model.Pods {
		gpus, held := map[*snapshot.GPU]bool{}, 0.0
		for _, h := range holdings {
			if h.Is(pod) {
				gpus[h.GPU], held = true, held+h.Share
			}
		}
		if held == 0 {
			continue
		}
		// Rounding down lets the parts of a full GPU fit it again. The tolerance is for the error of the sum.
		const tolerance = 1e-6
		count, requests := max(len(gpus), int(math.Ceil(held-tolerance))), workload.RequestsOf(pod)
		h := holder{pod, replay.Pod{
			Name: pod.Namespace + "/" + pod.Name,
			CPU:  requests.Of(corev1.ResourceCPU), Memory: requests.Of(corev1.ResourceMemory),
			GPUs: count, Share: max(int(held/float64(count)*allocator.Whole+tolerance), 1),
		}}
		if model != "" {
			h.Models = []string{model}
		}
		holders = append(holders, h)
	}
	return holders
}
