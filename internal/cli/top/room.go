package top

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/clusterstate"
)

// Fit is a pod that would fit a node now.
type Fit struct {
	Node       string `json:"node"`
	Model      string `json:"model,omitempty"`
	GPUs       int    `json:"gpus,omitempty"`
	ShareBytes int64  `json:"shareBytes,omitempty"`
	// Left is the most that it could request.
	Left *snapshot.Room `json:"left,omitempty"`
}

// markStranded marks the free GPUs for which the node has too little left, and returns what it lacks most.
func markStranded(n *snapshot.Node, perGPU clusterstate.RequestPerGPU) corev1.ResourceName {
	if n.Hold != nil {
		return ""
	}
	stranded, lacks := n.Model.Stranded(perGPU)
	for i := range n.GPUs {
		if g := &n.GPUs[i]; stranded.Has(g.Index) {
			g.State = snapshot.Stranded
		}
	}
	return lacks
}

// considerFits keeps the node's largest pods where they beat those so far.
func (r *Report) considerFits(n *snapshot.Node) {
	if n.Problem != "" || n.Hold != nil {
		return
	}
	free := 0
	for i := range n.GPUs {
		g := &n.GPUs[i]
		if g.State == snapshot.Free {
			free++
		}
		if g.State == snapshot.Shared && g.MemoryLeft > 0 &&
			(r.LargestShare == nil || g.MemoryLeft > r.LargestShare.ShareBytes) {
			r.LargestShare = &Fit{Node: n.Name, Model: g.Model, ShareBytes: g.MemoryLeft, Left: n.Left}
		}
	}
	for size := free; size > min(r.Largest.gpus(), max(r.LargestLinked.gpus(), 1)); size-- {
		gpus, fit := n.Model.NextWholeGPUs(size, true), &Fit{Node: n.Name, Model: n.Models(), GPUs: size, Left: n.Left}
		if gpus != 0 && size > r.Largest.gpus() {
			r.Largest = fit
		}
		if gpus.Len() > max(r.LargestLinked.gpus(), 1) && n.Model.Wiring().NVLinked(gpus) {
			r.LargestLinked = fit
		}
	}
}

func (f *Fit) gpus() int {
	if f == nil {
		return 0
	}
	return f.GPUs
}
