package topo

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Print lays the report out.
func (r *Report) Print(page *screen.Page) {
	facts := []string{screen.Count(len(r.GPUs), "GPU"), r.Models(), "mode " + string(r.Mode)}
	if r.DriverVersion != "" {
		facts = append(facts, "driver "+r.DriverVersion)
	}
	if len(r.Places) > 0 && r.Places[0].Clique != "" {
		facts = append(facts, "clique "+r.Places[0].Clique)
	}
	page.Textf(0, screen.Bold, "%s: %s",
		r.Name, strings.Join(slices.DeleteFunc(facts, func(fact string) bool { return fact == "" }), ", "))
	page.Gap()
	page.Table(0, r.gpuTable(page.Wide))
	page.Gap()
	if r.Links == nil {
		page.Textf(0, screen.Plain, "Links and NUMA nodes are not known without a GPUNode from gpupack's agent.")
	} else {
		if len(r.Links) > 1 {
			all := allocator.Set(1<<len(r.Links) - 1)
			PrintMatrix(page, slices.Collect(all.All()), func(a, b int) string { return r.Links[a][b] })
		}
		r.printFree(page)
	}
	page.Gap()
	if r.Hold != nil {
		page.Item(0, fmt.Sprintf("The node is held %s. Other pods need a priority above %d.",
			r.Hold.Purpose, r.Hold.Priority))
	}
	r.printNotes(page)
	for _, fault := range repair.Faults(r.Node) {
		page.Item(0, fault)
	}
	for _, fix := range r.Fixes {
		fix.Print(page, 0)
	}
	r.Unread.Print(page)
}

// printNotes names the GPUs that are used outside Kubernetes, and what holds shares to their size.
func (r *Report) printNotes(page *screen.Page) {
	if gpus := r.Model.UsedOutside(); gpus != 0 {
		page.Item(0, fmt.Sprintf("Used outside Kubernetes, and so handed out last: GPU %s.",
			screen.Ranges(slices.Collect(gpus.All()))))
	}
	for _, level := range snapshot.EnforcementLevels {
		var gpus []int
		for i := range r.GPUs {
			if r.GPUs[i].Enforcement == level {
				gpus = append(gpus, r.GPUs[i].Index)
			}
		}
		if len(gpus) > 0 {
			page.Item(0, fmt.Sprintf("Memory shares of GPU %s are %s.", screen.Ranges(gpus), snapshot.DescribeEnforcement(level)))
		}
	}
}

func (r *Report) gpuTable(wide bool) screen.Table {
	holders := map[*snapshot.GPU][]string{}
	for _, h := range r.Holdings() {
		if !slices.Contains(holders[h.GPU], h.String()) {
			holders[h.GPU] = append(holders[h.GPU], h.String())
		}
	}
	table := screen.Table{
		Header: []string{"GPU", "NUMA", "STATE", "HELD BY", "MEMORY", "PCI ADDRESS", "MODEL", "UUID"}, Optional: 4,
	}
	for i := range r.GPUs {
		g := &r.GPUs[i]
		index, numa, memory, place, most := strconv.Itoa(g.Index), "?", "?", Place{}, 1
		if r.Counted {
			index = "?"
		}
		if r.Places != nil {
			place = r.Places[g.Index]
		}
		if place.NUMANode != nil {
			numa = strconv.Itoa(*place.NUMANode)
		}
		if g.MemoryBytes > 0 {
			memory = screen.Bytes(g.MemoryBytes)
		}
		if wide {
			most = len(holders[g])
		}
		table.Add(index, numa, string(g.State), screen.Some(holders[g], most),
			memory, place.PCIAddress, g.Model, g.UUID)
	}
	return table
}

func (r *Report) printFree(page *screen.Page) {
	if r.Hold != nil {
		return
	}
	page.Gap()
	if len(r.FreeSets) == 0 {
		page.Textf(0, screen.Plain, "No whole GPU is free.")
		return
	}
	text := "Free: " + screen.Ranges(slices.Collect(r.Model.FreeGPUs().All())) + "."
	var groups []string
	for _, group := range r.FreeGroups {
		groups = append(groups, "{"+screen.Ranges(group)+"}")
	}
	if len(groups) > 0 {
		text += fmt.Sprintf(" Free and NVLinked: %s.", strings.Join(groups, " "))
	}
	page.Item(0, text)
	table := screen.Table{Header: []string{"A POD OF", "WOULD GET", "NVLINKED", "NUMA", "PATHS"}}
	for _, set := range r.FreeSets {
		linked := map[bool]string{true: "yes", false: "no"}[set.NVLinked]
		if len(set.GPUs) == 1 {
			linked = ""
		}
		table.Add(screen.Count(len(set.GPUs), "GPU"), screen.Ranges(set.GPUs),
			linked, screen.Ranges(set.NUMANodes), strings.Join(set.Paths, " "))
	}
	page.Gap()
	page.Table(0, table)
}
