package top

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/usage"
)

// unknown stands for a reading that is missing, which must never look like 0.
const unknown = "unknown"

// mostReasons bounds the lines that say why readings are missing.
const mostReasons = 4

// Shown returns the nodes of the report, whose usage can then be read.
func (r *Report) Shown() []*snapshot.Node {
	nodes := make([]*snapshot.Node, len(r.Nodes))
	for i := range r.Nodes {
		nodes[i] = r.Nodes[i].Node
	}
	return nodes
}

func (r *Report) hasUsage() bool { return len(r.Nodes) > 0 && r.Nodes[0].Sample != nil }

// gpuUse sums up some GPUs. Each figure covers those that have a reading of it.
type gpuUse struct {
	gpus      int
	allocated float64

	withUtilization int
	utilization     float64

	hasMemory                bool
	memoryUsed, memoryOfThem int64
}

var gpuUseHeader = []string{"ALLOCATED", "BUSY", "GPU MEMORY USED"}

func (u *gpuUse) add(gpus ...snapshot.GPU) {
	for i := range gpus {
		g := &gpus[i]
		u.gpus, u.allocated = u.gpus+1, u.allocated+g.Allocated
		if g.Usage == nil {
			continue
		}
		if g.Usage.Utilization != nil {
			u.withUtilization, u.utilization = u.withUtilization+1, u.utilization+*g.Usage.Utilization
		}
		if g.Usage.MemoryUsedBytes != nil {
			u.hasMemory, u.memoryUsed, u.memoryOfThem = true, u.memoryUsed+*g.Usage.MemoryUsedBytes, u.memoryOfThem+g.MemoryBytes
		}
	}
}

// texts follows gpuUseHeader.
func (u *gpuUse) texts() []string {
	allocated, busy, memory := unknown, unknown, unknown
	if u.gpus > 0 {
		allocated = percent(u.allocated / float64(u.gpus))
	}
	if u.withUtilization > 0 {
		busy = percent(u.utilization / float64(u.withUtilization))
	}
	if 0 < u.withUtilization && u.withUtilization < u.gpus {
		busy += " of " + strconv.Itoa(u.withUtilization)
	}
	if u.hasMemory {
		memory = screen.Bytes(u.memoryUsed)
	}
	if u.memoryOfThem > 0 {
		memory += "/" + screen.Bytes(u.memoryOfThem)
	}
	return []string{allocated, busy, memory}
}

func useOf(gpus ...snapshot.GPU) []string {
	var use gpuUse
	use.add(gpus...)
	return use.texts()
}

func percent(ratio float64) string { return screen.Number(100*ratio, 0) + "%" }

var podUseHeader = []string{"BUSY", "MEMORY USED"}

// podUse sums up a pod's use of several GPUs, and follows podUseHeader.
func podUse(uses []*usage.Pod) []string {
	if len(uses) == 0 {
		return []string{"", ""}
	}
	utilization, memory := 0.0, int64(0)
	hasUtilization, hasMemory := true, true
	for _, use := range uses {
		if hasUtilization = hasUtilization && use != nil && use.Utilization != nil; hasUtilization {
			utilization += *use.Utilization
		}
		if hasMemory = hasMemory && use != nil && use.MemoryUsedBytes != nil; hasMemory {
			memory += *use.MemoryUsedBytes
		}
	}
	texts := []string{unknown, unknown}
	if hasUtilization {
		texts[0] = percent(utilization / float64(len(uses)))
	}
	if hasMemory {
		texts[1] = screen.Bytes(memory)
	}
	return texts
}

// printGPUUsage has a row for each GPU of the nodes whose agents have answered.
func (r *Report) printGPUUsage(page *screen.Page) {
	table := screen.Table{
		Header: slices.Concat([]string{"NODE", "GPU"}, gpuUseHeader, []string{"POWER", "TEMP", "THROTTLED"}), Optional: 3,
	}
	for _, n := range r.Nodes {
		if n.Sample.Error != "" {
			continue
		}
		name := n.Name
		for _, g := range n.GPUs {
			table.Add(slices.Concat([]string{name, strconv.Itoa(g.Index)}, useOf(g), condition(g.Usage))...)
			name = ""
		}
	}
	page.Gap()
	if len(table.Rows) > mostHolders && !page.Wide && len(r.Nodes) > 1 {
		page.Textf(0, screen.Faint, "To see each GPU's use, name some nodes, or add -l or -o wide.")
		return
	}
	page.Table(0, table)
}

// condition returns a GPU's power, its temperature and what throttles it.
func condition(g *usage.GPU) []string {
	if g == nil {
		return []string{unknown, unknown, ""}
	}
	inUnit := func(reading *float64, unit string) string {
		if reading == nil {
			return unknown
		}
		return screen.Number(*reading, 0) + unit
	}
	return []string{inUnit(g.PowerWatts, "W"), inUnit(g.TemperatureCelsius, "C"), strings.Join(g.ThrottledBy, ",")}
}

// printMissingUsage says why nodes have no readings, or none by pod.
func (r *Report) printMissingUsage(page *screen.Page) {
	groups := groupNodes(r.Nodes, func(n *Node) string {
		if n.Sample.ProcessesHidden != "" {
			return "by pod, as the agent cannot see processes: " + n.Sample.ProcessesHidden
		}
		return n.Sample.Error
	})
	printSome(page, "Use is unknown", groups, mostReasons, func(g nodeGroup) string {
		return fmt.Sprintf("%s: %s", g.names(page), g.text)
	})
}
