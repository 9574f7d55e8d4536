package top

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
)

// nodesPerGroup is how many nodes stand between two spaces of the map.
const nodesPerGroup = 10

// printOverview draws a character for each node, and sums up by model.
func (r *Report) printOverview(page *screen.Page) {
	longest := 0
	for _, n := range r.Nodes {
		longest = max(longest, utf8.RuneCountInString(n.Name))
	}
	const mostGroups = 10
	groups := min(max((page.Width-longest-1)/(nodesPerGroup+1), 1), mostGroups)
	if groups > mostGroups/2 && groups < mostGroups {
		groups = mostGroups / 2 // Rows of 50 or 100 are easy to count along.
	}
	var table screen.Table
	for row := range slices.Chunk(r.Nodes, groups*nodesPerGroup) {
		var drawn screen.Cell
		for i := range row {
			if i > 0 && i%nodesPerGroup == 0 {
				drawn = append(drawn, screen.Span{Text: " "})
			}
			drawn = append(drawn, row[i].draw())
		}
		table.Rows = append(table.Rows, []screen.Cell{{{Text: row[0].Name}}, drawn})
	}
	page.Table(0, table)
	page.Gap()
	page.Textf(0, screen.Faint, "Each character is a node: 1-9 or + free GPUs, # none, "+
		"s only stranded ones, h on hold, X a sick GPU, - unavailable, ? unknown.")
	page.Gap()
	r.printModels(page)
}

func (n *Node) draw() screen.Span {
	totals := Totals{}
	totals.add(n.Node)
	switch free := totals[snapshot.Free]; {
	case totals[snapshot.Sick] > 0:
		return screen.Span{Text: "X", Style: screen.Red}
	case n.Problem != "":
		return screen.Span{Text: "-", Style: screen.Faint}
	case n.Hold != nil:
		return screen.Span{Text: "h", Style: screen.Yellow}
	case totals[snapshot.Unknown] > 0:
		return screen.Span{Text: "?", Style: screen.Faint}
	case free > 9:
		return screen.Span{Text: "+", Style: screen.Green}
	case free > 0:
		return screen.Span{Text: strconv.Itoa(free), Style: screen.Green}
	case totals[snapshot.Stranded] > 0:
		return screen.Span{Text: "s", Style: screen.Yellow}
	}
	return screen.Span{Text: "#", Style: screen.Blue}
}

func (r *Report) printModels(page *screen.Page) {
	type sum struct {
		totals           Totals
		nodes, idleNodes int
		use              gpuUse
	}
	sums := map[string]*sum{}
	for _, n := range r.Nodes {
		model := cmp.Or(n.Models(), "(unknown)")
		if sums[model] == nil {
			sums[model] = &sum{totals: Totals{}}
		}
		s := sums[model]
		s.totals.add(n.Node)
		s.nodes++
		s.use.add(n.GPUs...)
		if len(n.GPUs) > 0 && n.free() == len(n.GPUs) {
			s.idleNodes++
		}
	}
	table := screen.Table{Header: []string{"MODEL", "NODES", "IDLE NODES", "GPUS", "FREE", "STRANDED", "SICK"}}
	uses := screen.Table{Header: append([]string{"MODEL"}, gpuUseHeader...)}
	for _, model := range slices.Sorted(maps.Keys(sums)) {
		s, row := sums[model], []string{model}
		for _, count := range []int{
			s.nodes, s.idleNodes, s.totals.sum(), s.totals[snapshot.Free],
			s.totals[snapshot.Stranded], s.totals[snapshot.Sick],
		} {
			row = append(row, strconv.Itoa(count))
		}
		table.Add(row...)
		uses.Add(append([]string{model}, s.use.texts()...)...)
	}
	page.Table(0, table)
	if r.hasUsage() {
		page.Gap()
		page.Table(0, uses)
	}
}
