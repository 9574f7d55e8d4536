package top

import (
	"fmt"
	"slices"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/usage"
)

func (r *Report) printHolders(page *screen.Page) {
	tables, rows := make([]screen.Table, len(r.Nodes)), 0
	for i := range r.Nodes {
		tables[i] = r.holders(&r.Nodes[i])
		rows += len(tables[i].Rows)
	}
	page.Gap()
	if rows > mostHolders && !page.Wide && len(r.Nodes) > 1 {
		page.Textf(0, screen.Faint, "To see who holds each GPU, name some nodes, or add -l, -n or -o wide.")
		return
	}
	joined := screen.Table{Header: []string{"NODE", "PART", "HELD BY"}}
	if r.hasUsage() {
		joined.Header = append(joined.Header, podUseHeader...)
	}
	for i, table := range tables {
		name := r.Nodes[i].Name
		for _, row := range table.Rows {
			joined.Rows, name = append(joined.Rows, append(screen.Cells(name), row...)), ""
		}
	}
	if page.Wide || joined.Width() <= page.Width {
		page.Table(0, joined)
		return
	}
	// Long names leave no room for a column of nodes.
	for i, table := range tables {
		if len(table.Rows) > 0 {
			page.Textf(0, screen.Bold, "%s", r.Nodes[i].Name)
			if r.hasUsage() {
				table.Header = joined.Header[1:] // The figures do not explain themselves.
			}
			page.Table(2, table)
		}
	}
}

type holderRow struct {
	gpus         []int
	part, holder string
	// uses has the pod's use of each of the GPUs, which is nil where it is not known.
	uses []*usage.Pod
}

// heldRows has a row for each pod's whole GPUs, and for each part of a GPU that is held.
func (r *Report) heldRows(n *Node) []holderRow {
	var rows []holderRow
	for _, h := range n.Holdings() {
		if !r.lists(h.Namespace) {
			continue
		}
		next := holderRow{part: h.Part(), holder: h.String()}
		if h.Predicted {
			next.holder += " (predicted)"
		}
		if h.GPU != nil {
			next.gpus = []int{h.GPU.Index}
		}
		// A pod's use of a GPU is shown once, however many parts of it the pod holds.
		use := h.Usage()
		isShown := func(row holderRow) bool { return use != nil && slices.Contains(row.uses, use) }
		if h.Pod != "" && !slices.ContainsFunc(rows, isShown) {
			next.uses = []*usage.Pod{use}
		}
		i := slices.IndexFunc(rows, func(r holderRow) bool { return r.part == "" && r.holder == next.holder })
		if i >= 0 && next.part == "" {
			rows[i].gpus, rows[i].uses = append(rows[i].gpus, next.gpus...), append(rows[i].uses, next.uses...)
		} else {
			rows = append(rows, next)
		}
	}
	return rows
}

// holders has the rows of what is held, and one for what is left of each divided GPU.
func (r *Report) holders(n *Node) screen.Table {
	rows := r.heldRows(n)
	if r.namespace == "" {
		nobody := "(free)"
		if n.Hold != nil {
			nobody = "(on hold)"
		}
		for i := range n.GPUs {
			if left := leftOf(&n.GPUs[i]); left != "" {
				rows = append(rows, holderRow{gpus: []int{n.GPUs[i].Index}, part: left, holder: nobody})
			}
		}
		for _, pool := range n.Pools {
			left := fmt.Sprintf("%d of %s", pool.Replicas-pool.Held(), pool.Resource)
			rows = append(rows, holderRow{part: left, holder: nobody})
		}
	}
	slices.SortStableFunc(rows, func(a, b holderRow) int {
		return slices.Compare(a.gpus[:min(len(a.gpus), 1)], b.gpus[:min(len(b.gpus), 1)])
	})

	var table screen.Table
	for _, row := range rows {
		what := "GPU " + screen.Ranges(row.gpus)
		switch {
		case len(row.gpus) == 0:
			what = row.part
		case n.Counted:
			what = screen.Count(len(row.gpus), "GPU")
		case row.part != "":
			what += ": " + row.part
		}
		texts := []string{what, row.holder}
		if r.hasUsage() {
			texts = append(texts, podUse(row.uses)...)
		}
		table.Add(texts...)
	}
	return table
}

// leftOf names what can still be had of a GPU that is divided.
func leftOf(g *snapshot.GPU) string {
	if g.Fault != nil {
		return ""
	}
	var left []string
	for i := range g.Slices {
		if s := &g.Slices[i]; s.Fault == nil && s.Held() < max(s.Replicas, 1) {
			left = append(left, s.Profile)
		}
	}
	switch {
	case g.State == snapshot.Sliced && g.LargestNewSlice != "":
		left = append(left, "up to "+g.LargestNewSlice)
	case g.State != snapshot.Shared:
	case g.Held() < g.Replicas:
		return fmt.Sprintf("%d of %d replicas", g.Replicas-g.Held(), g.Replicas)
	case g.MemoryLeft > 0:
		return screen.Bytes(g.MemoryLeft)
	}
	return screen.Some(left, 3)
}
