package clusterstate

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// RequestPerGPU is the CPU and the memory that go with one GPU.
type RequestPerGPU struct {
	MilliCPU, Memory int64
}

// TypicalRequestPerGPU returns what the nodes' pods request for each GPU, or part of one. It
// takes the 25th percentile, so that a GPU counts as stranded only if most pods could not use it.
func TypicalRequestPerGPU(nodes []*Node) RequestPerGPU {
	var cpu, memory []int64
	for _, n := range nodes {
		for _, pod := range n.Pods {
			if devices := int64(n.DeviceCount(pod)); devices > 0 {
				requests := workload.RequestsOf(pod)
				cpu, memory = append(cpu, requests.MilliCPU/devices), append(memory, requests.Memory/devices)
			}
		}
	}
	if len(cpu) == 0 {
		return RequestPerGPU{}
	}
	slices.Sort(cpu)
	slices.Sort(memory)
	return RequestPerGPU{MilliCPU: cpu[len(cpu)/4], Memory: memory[len(memory)/4]}
}

// DeviceCount counts the GPUs, MIG devices, replicas and shares that a pod holds.
func (n *Node) DeviceCount(pod *corev1.Pod) int {
	count := 0
	for i := range n.Allocations {
		if a := &n.Allocations[i]; a.HasPod(pod) {
			count += max(a.Replicas, 1)
		}
	}
	return count
}

// Stranded returns the free GPUs for which the node has too little left, and whether it lacks
// CPU or memory most. The GPUs that stay usable are those handed out first.
func (n *Node) Stranded(perGPU RequestPerGPU) (gpus allocator.Set, lacks corev1.ResourceName) {
	if n.Unread.Nodes || n.Unread.Pods {
		return 0, ""
	}
	free := n.FreeGPUs()
	usable := int64(free.Len())
	for _, need := range []workload.Quantity{
		{Name: corev1.ResourceCPU, Value: perGPU.MilliCPU},
		{Name: corev1.ResourceMemory, Value: perGPU.Memory},
	} {
		if left := max(n.Left(need.Name), 0); need.Value > 0 && left/need.Value < usable {
			usable, lacks = left/need.Value, need.Name
		}
	}
	return free &^ n.firstChoice(free, int(usable)), lacks
}

// Totals counts a cluster's free GPUs.
type Totals struct {
	// Free includes the GPUs that are Stranded.
	Free, Stranded int
	// FreeNodes counts the nodes whose GPUs are all free.
	FreeNodes int
}

// TotalsOf counts the free GPUs of some nodes.
func TotalsOf(nodes []*Node) Totals {
	var totals Totals
	perGPU := TypicalRequestPerGPU(nodes)
	for _, n := range nodes {
		free := n.FreeGPUs().Len()
		stranded, _ := n.Stranded(perGPU)
		totals.Free, totals.Stranded = totals.Free+free, totals.Stranded+stranded.Len()
		if free > 0 && free == len(n.GPUs) {
			totals.FreeNodes++
		}
	}
	return totals
}
