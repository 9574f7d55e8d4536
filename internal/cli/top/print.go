package top

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
)

// How much is listed without `-o wide`.
const (
	mostNodes       = 24
	mostHolders     = 48
	mostSickNodes   = 3
	mostNamespaces  = 10
	mostHolds       = 5
	mostMoves       = 5
	mostUsedOutside = 5
)

// look is how a state is drawn and named.
type look struct {
	state snapshot.State
	// The name follows a count, and the meaning the symbol.
	symbol, name, meaning string
	style                 screen.Style
}

var looks = []look{
	{snapshot.Free, ".", "free", "free", screen.Green},
	{snapshot.Used, "#", "in use", "in use", screen.Blue},
	{snapshot.Shared, "1-9", "shared", "tenths shared", screen.Cyan},
	{snapshot.Sliced, "M", "sliced", "MIG", screen.Cyan},
	{snapshot.Stranded, "s", "stranded", "stranded", screen.Yellow},
	{snapshot.OnHold, "h", "on hold", "on hold", screen.Yellow},
	{snapshot.Sick, "X", "sick", "sick", screen.Red},
	{snapshot.Unavailable, "-", "unavailable", "unavailable", screen.Faint},
	{snapshot.Unknown, "?", "unknown", "unknown", screen.Faint},
}

// freeButUsedOutside is how a free GPU is drawn while a process outside Kubernetes uses it.
var freeButUsedOutside = look{snapshot.Free, "o", "", "free, but used outside Kubernetes", screen.Yellow}

func isFreeButUsedOutside(g snapshot.GPU) bool {
	return g.State == snapshot.Free && g.UsedOutsideKubernetes
}

// Print lays the report out.
func (r *Report) Print(page *screen.Page) {
	if len(r.Nodes) == 0 {
		page.Textf(0, screen.Plain, "No nodes with GPUs were found.")
	} else {
		page.Textf(0, screen.Bold, "%s", r.headline())
		page.Gap()
		if page.Wide || len(r.Nodes) <= mostNodes {
			r.printNodes(page)
		} else {
			r.printOverview(page)
		}
		if r.hasUsage() {
			r.printGPUUsage(page)
		}
		r.printHolders(page)
		r.printEnforcement(page)
		if r.hasUsage() {
			r.printMissingUsage(page)
		}
		r.printUsedOutside(page)
		r.printSick(page)
		r.printHolds(page)
		r.printMoves(page)
	}
	r.printNamespaces(page)
	r.printRoom(page)
	r.Unread.Print(page)
}

func (r *Report) headline() string {
	var counts []string
	for _, l := range looks {
		if count := r.Totals[l.state]; count > 0 || l.state == snapshot.Free {
			counts = append(counts, fmt.Sprint(count, " ", l.name))
		}
	}
	return fmt.Sprintf("%s on %s: %s",
		screen.Count(r.Totals.sum(), "GPU"), screen.Count(len(r.Nodes), "node"), strings.Join(counts, ", "))
}

func (r *Report) printNodes(page *screen.Page) {
	table := screen.Table{
		Header: []string{"NODE", "GPUS", "FREE", "MODEL", "CPU LEFT", "MEMORY LEFT", "MODE"}, Optional: 4,
	}
	const useColumn = 3
	if r.hasUsage() {
		table.Header = slices.Insert(table.Header, useColumn, gpuUseHeader...)
	}
	for _, n := range r.Nodes {
		cpu, memory := "?", "?"
		if n.Left != nil {
			cpu, memory = screen.CPU(n.Left.Millicores), screen.Bytes(n.Left.MemoryBytes)
		}
		row := screen.Cells(n.Name, "", strconv.Itoa(n.free()), n.Models(), cpu, memory, n.mode())
		for i := range n.GPUs {
			row[1] = append(row[1], draw(&n.GPUs[i]))
		}
		if r.hasUsage() {
			row = slices.Insert(row, useColumn, screen.Cells(useOf(n.GPUs...)...)...)
		}
		table.Rows = append(table.Rows, row)
	}
	page.Table(0, table)
	r.printKey(page)
}

func (r *Report) printKey(page *screen.Page) {
	shown := slices.DeleteFunc(slices.Clone(looks), func(l look) bool { return r.Totals[l.state] == 0 })
	if slices.ContainsFunc(r.Nodes, func(n Node) bool { return slices.ContainsFunc(n.GPUs, isFreeButUsedOutside) }) {
		shown = append(shown, freeButUsedOutside)
	}
	var key []screen.Cell
	for _, l := range shown {
		key = append(key, screen.Cell{{Text: l.symbol, Style: l.style}, {Text: " " + l.meaning, Style: screen.Faint}})
	}
	page.Gap()
	page.Flow(key...)
}

func (n *Node) free() int {
	totals := Totals{}
	totals.add(n.Node)
	return totals[snapshot.Free]
}

func (n *Node) mode() string {
	switch {
	case n.Counted:
		return "counted"
	case n.Mode == v1alpha1.ModeDevicePlugin:
		return "plugin"
	}
	return string(n.Mode)
}

func draw(g *snapshot.GPU) screen.Span {
	l := looks[slices.IndexFunc(looks, func(l look) bool { return l.state == g.State })]
	switch {
	case isFreeButUsedOutside(*g):
		l = freeButUsedOutside
	case g.State != snapshot.Shared:
	case g.Allocated >= 1:
		l.symbol = "#"
	default:
		l.symbol = strconv.Itoa(min(max(int(g.Allocated*10+0.5), 1), 9))
	}
	return screen.Span{Text: l.symbol, Style: l.style}
}

func (r *Report) printSick(page *screen.Page) {
	var unlisted []string
	listed := 0
	for _, n := range r.Nodes {
		faults := repair.Faults(n.Node)
		switch {
		case len(faults) == 0:
			continue
		case listed == mostSickNodes && !page.Wide:
			unlisted = append(unlisted, n.Name)
			continue
		case listed == 0:
			page.Gap()
			page.Textf(0, screen.Red, "Out of service")
		}
		listed++
		for _, fault := range faults {
			page.Item(2, fault)
		}
		// On a large cluster the commands would crowd out the rest.
		if page.Wide || len(r.Nodes) <= mostNodes {
			for _, fix := range n.Fixes {
				fix.Print(page, 2)
			}
		}
	}
	if len(unlisted) > 0 {
		page.Item(2, "Also "+screen.Some(unlisted, 4)+".")
	}
	if len(unlisted) > 0 || listed > 0 && !page.Wide && len(r.Nodes) > mostNodes {
		page.Textf(2, screen.Faint, "Name a node to see how to bring its GPUs back.")
	}
}

func (r *Report) printNamespaces(page *screen.Page) {
	listed := r.Namespaces
	if len(listed) > mostNamespaces+1 && !page.Wide {
		rest := Namespace{Name: fmt.Sprintf("(%d more)", len(listed)-mostNamespaces)}
		for _, n := range listed[mostNamespaces:] {
			rest.GPUs, rest.Pods, rest.Waiting = rest.GPUs+n.GPUs, rest.Pods+n.Pods, rest.Waiting+n.Waiting
		}
		listed = append(slices.Clip(listed[:mostNamespaces]), rest)
	}
	table := screen.Table{Header: []string{"NAMESPACE", "GPUS", "PODS", "WAITING"}}
	for _, n := range listed {
		waiting := strconv.Itoa(n.Waiting)
		if r.Unread.Has(snapshot.Pods) {
			waiting = "?"
		}
		table.Add(n.Name, screen.Number(n.GPUs, 2), strconv.Itoa(n.Pods), waiting)
	}
	page.Gap()
	page.Table(0, table)
}

func (r *Report) printRoom(page *screen.Page) {
	page.Gap()
	for _, lack := range []struct {
		resource   corev1.ResourceName
		name, need string
	}{
		{corev1.ResourceCPU, "CPU", screen.CPU(r.PerGPU.Millicores)},
		{corev1.ResourceMemory, "memory", screen.Bytes(r.PerGPU.MemoryBytes)},
	} {
		var nodes []string
		totals := Totals{}
		for _, n := range r.Nodes {
			if n.Lacks == lack.resource {
				nodes = append(nodes, n.Name)
				totals.add(n.Node)
			}
		}
		if len(nodes) > 0 {
			page.Item(0, fmt.Sprintf("Stranded for lack of %s, at %s a GPU: %s on %s.",
				lack.name, lack.need, screen.Count(totals[snapshot.Stranded], "GPU"), screen.Some(nodes, 3)))
		}
	}
	switch largest := r.Largest; {
	case len(r.Nodes) == 0 || r.Totals[snapshot.Unknown] > 0 && largest == nil:
	case largest == nil:
		page.Item(0, "No pod that needs a whole GPU fits now.")
	case r.LargestLinked.gpus() == largest.GPUs:
		page.Item(0, "Largest pod that fits now: "+r.LargestLinked.describe("NVLinked GPU"))
	default:
		page.Item(0, "Largest pod that fits now: "+largest.describe("GPU"))
		if r.LargestLinked != nil {
			page.Item(0, "Largest with NVLink: "+r.LargestLinked.describe("GPU"))
		}
	}
	if share := r.LargestShare; share != nil {
		page.Item(0, fmt.Sprintf("Largest gap on a shared GPU: %s on %s.", screen.Bytes(share.ShareBytes), share.Node))
	}
}

func (f *Fit) describe(noun string) string {
	text := screen.Count(f.GPUs, noun)
	if f.Left != nil {
		text += fmt.Sprintf(", %s CPUs and %s", screen.CPU(f.Left.Millicores), screen.Bytes(f.Left.MemoryBytes))
	}
	return text + " on " + f.Node + "."
}
