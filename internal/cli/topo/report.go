// Package topo describes how one node's GPUs are wired, and which sets of them
// are free.
package topo

import (
	"maps"
	"slices"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Report is the answer of `kubectl gpu topo`.
type Report struct {
	*snapshot.Node
	DriverVersion string `json:"driverVersion,omitempty"`
	// Places and Links are by GPU index, and absent without a usable GPUNode.
	Places []Place    `json:"places,omitempty"`
	Links  [][]string `json:"links,omitempty"`
	// FreeGroups has the free GPUs, in the largest sets that NVLinks hold together.
	FreeGroups [][]int `json:"freeGroups,omitempty"`
	// FreeSets has what the next pod would get, for each usual size. A node on hold has neither.
	FreeSets []Set         `json:"freeSets,omitempty"`
	Fixes    []repair.Fix  `json:"fixes,omitempty"`
	Unread   snapshot.Gaps `json:"unread,omitempty"`
}

// Place is where a GPU sits.
type Place struct {
	PCIAddress string `json:"pciAddress,omitempty"`
	NUMANode   *int   `json:"numaNode,omitempty"`
	Clique     string `json:"clique,omitempty"`
}

// Set is some GPUs that one pod would get.
type Set struct {
	GPUs     []int `json:"gpus"`
	NVLinked bool  `json:"nvlinked"`
	// Paths lists the kinds of path between them.
	Paths     []string `json:"paths,omitempty"`
	NUMANodes []int    `json:"numaNodes,omitempty"`
}

// New makes the report.
func New(n *snapshot.Node, gaps snapshot.Gaps, kubectl repair.Kubectl) *Report {
	r := &Report{Node: n, Fixes: kubectl.Fixes(n), Unread: gaps}
	model := n.Model
	if !model.Reported {
		return r
	}
	status := &model.Status.Object.Status
	r.DriverVersion = status.DriverVersion
	for a := range status.GPUs {
		g := &status.GPUs[a]
		place := Place{PCIAddress: g.PCIAddress, Clique: g.Clique}
		if g.NUMANode != nil {
			place.NUMANode = new(int(*g.NUMANode))
		}
		links := make([]string, len(status.GPUs))
		for b := range links {
			links[b] = model.Status.Topology.Between(a, b).String()
		}
		links[a] = "X"
		r.Places, r.Links = append(r.Places, place), append(r.Links, links)
	}
	if n.Hold != nil {
		return r
	}
	// The usual sizes are the powers of two, and the largest that fits.
	for size := len(status.GPUs); size > 0; size-- {
		if gpus := model.NextWholeGPUs(size, false); gpus != 0 && (size&(size-1) == 0 || len(r.FreeSets) == 0) {
			r.FreeSets = slices.Insert(r.FreeSets, 0, r.describe(model.Wiring(), gpus))
		}
	}
	r.FreeGroups = linkedGroups(model.Wiring(), model.FreeGPUs())
	return r
}

func (r *Report) describe(wiring *allocator.Wiring, gpus allocator.Set) Set {
	set := Set{GPUs: slices.Collect(gpus.All()), NVLinked: gpus.Len() > 1 && wiring.NVLinked(gpus)}
	paths, numaNodes := map[string]bool{}, map[int]bool{}
	for i, a := range set.GPUs {
		if numa := r.Places[a].NUMANode; numa != nil {
			numaNodes[*numa] = true
		}
		for _, b := range set.GPUs[i+1:] {
			paths[r.Links[a][b]] = true
		}
	}
	set.Paths, set.NUMANodes = slices.Sorted(maps.Keys(paths)), slices.Sorted(maps.Keys(numaNodes))
	return set
}

// linkedGroups leaves out GPUs that have no NVLink to another of the set.
func linkedGroups(wiring *allocator.Wiring, rest allocator.Set) [][]int {
	var groups [][]int
	for first := range rest.All() {
		group := allocator.SetOf(first) & rest
		for before := allocator.Set(0); group != before; {
			before = group
			for next := range (rest &^ group).All() {
				if wiring.NVLinked(group | allocator.SetOf(next)) {
					group |= allocator.SetOf(next)
				}
			}
		}
		rest &^= group
		if group.Len() > 1 {
			groups = append(groups, slices.Collect(group.All()))
		}
	}
	return groups
}
