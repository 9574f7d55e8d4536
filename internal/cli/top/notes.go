package top

import (
	"fmt"
	"slices"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
)

// nodeGroup is the nodes about which there is the same to say.
type nodeGroup struct {
	text  string
	nodes []string
}

// groupNodes leaves out the nodes whose text is empty.
func groupNodes(nodes []Node, textOf func(*Node) string) []nodeGroup {
	var groups []nodeGroup
	for i := range nodes {
		text := textOf(&nodes[i])
		if text == "" {
			continue
		}
		at := slices.IndexFunc(groups, func(g nodeGroup) bool { return g.text == text })
		if at < 0 {
			at, groups = len(groups), append(groups, nodeGroup{text: text})
		}
		groups[at].nodes = append(groups[at].nodes, nodes[i].Name)
	}
	return groups
}

func (g *nodeGroup) names(page *screen.Page) string {
	if page.Wide {
		return screen.Some(g.nodes, len(g.nodes))
	}
	return screen.Some(g.nodes, 3)
}

// printEnforcement says what holds the listed memory shares to their size.
func (r *Report) printEnforcement(page *screen.Page) {
	page.Gap()
	for _, level := range snapshot.EnforcementLevels {
		hasShare := func(h snapshot.Holding) bool { return r.lists(h.Namespace) && h.Enforcement() == level }
		var group nodeGroup
		for _, n := range r.Nodes {
			if slices.ContainsFunc(n.Holdings(), hasShare) {
				group.nodes = append(group.nodes, n.Name)
			}
		}
		if len(group.nodes) > 0 {
			page.Item(0, fmt.Sprintf("Memory shares on %s are %s.", group.names(page), snapshot.DescribeEnforcement(level)))
		}
	}
}

func (r *Report) printUsedOutside(page *screen.Page) {
	nodes := slices.DeleteFunc(slices.Clone(r.Nodes), func(n Node) bool { return n.Model.UsedOutside() == 0 })
	printSome(page, "Used outside Kubernetes, and so handed out last", nodes, mostUsedOutside, func(n Node) string {
		text := fmt.Sprintf("%s, GPU %s", n.Name, screen.Ranges(slices.Collect(n.Model.UsedOutside().All())))
		var bytes int64
		for i := range n.GPUs {
			if g := &n.GPUs[i]; g.UsedOutsideKubernetes && g.Usage != nil && g.Usage.OutsideMemoryBytes != nil {
				bytes += *g.Usage.OutsideMemoryBytes
			}
		}
		if bytes > 0 {
			text += ": " + screen.Bytes(bytes)
		}
		return text
	})
}
