package top

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/hold"
)

// Move is a pod that was evicted to go to another node.
type Move struct {
	hold.Move
	To string `json:"to"`
}

// findMoves looks at all nodes, since a move is recorded only where it went.
func (r *Report) findMoves(c *snapshot.Cluster) {
	shown := sets.New[string]()
	for _, n := range r.Nodes {
		shown.Insert(n.Name)
	}
	for _, n := range c.Nodes {
		for _, m := range hold.MovesTo(n.Model.Object) {
			if r.lists(m.Workload.Namespace) && shown.HasAny(n.Name, m.From) {
				r.Moves = append(r.Moves, Move{m, n.Name})
			}
		}
	}
	slices.SortStableFunc(r.Moves, func(a, b Move) int { return b.Time.Compare(a.Time.Time) })
}

// printHolds has a line for the nodes of each purpose.
func (r *Report) printHolds(page *screen.Page) {
	var holds []*snapshot.Hold
	nodes := map[string][]string{}
	for _, n := range r.Nodes {
		if n.Hold == nil {
			continue
		}
		purpose := n.Hold.Purpose
		if nodes[purpose] == nil {
			holds = append(holds, n.Hold)
		}
		nodes[purpose] = append(nodes[purpose], n.Name)
	}
	printSome(page, "On hold", holds, mostHolds, func(h *snapshot.Hold) string {
		names, most := nodes[h.Purpose], 4
		if page.Wide {
			most = len(names)
		}
		return fmt.Sprintf("%s: held %s (%s so far)",
			screen.Some(names, most), h.Purpose, screen.Duration(r.now.Sub(h.Since.Time)))
	})
}

func (r *Report) printMoves(page *screen.Page) {
	printSome(page, "Recent moves", r.Moves, mostMoves, func(m Move) string {
		purpose := "to empty that node"
		if m.Reason != hold.Compact {
			purpose = "for " + m.For.String()
		}
		return fmt.Sprintf("%s ago: %s/%s to %s from %s, %s",
			screen.Duration(r.now.Sub(m.Time.Time)), m.Workload.Namespace, m.Pod, m.To, m.From, purpose)
	})
}

// printSome lists the first few items under a heading, unless there are none.
func printSome[T any](page *screen.Page, heading string, items []T, most int, describe func(T) string) {
	if len(items) == 0 {
		return
	}
	page.Gap()
	page.Textf(0, screen.Bold, "%s", heading)
	if page.Wide || len(items) < most {
		most = len(items)
	}
	for _, item := range items[:most] {
		page.Item(2, describe(item))
	}
	if left := len(items) - most; left > 0 {
		page.Textf(2, screen.Faint, "-o wide shows %d more.", left)
	}
}
