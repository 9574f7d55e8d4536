package repack

import (
	"fmt"
	"strconv"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/replay"
)

// Report is a replay of a cluster's own pods.
type Report struct {
	*replay.PodReport
	// NodesInUse counts the nodes that have GPU pods now.
	NodesInUse int `json:"nodesInUse"`
	// Packings has what each policy makes of the pods, in the order of their creation.
	Packings []Packing `json:"packings"`
	// NodesFreed is the most that a policy frees while it places all pods.
	NodesFreed int `json:"nodesFreed"`
	// NodesFreedByCompact is what `kubectl gpu compact` would free now. It is absent if no plan could be made.
	NodesFreedByCompact *int          `json:"nodesFreedByCompact,omitempty"`
	Unread              snapshot.Gaps `json:"unread,omitempty"`
}

// Packing is how many nodes one policy uses.
type Packing struct {
	Policy     replay.Policy `json:"policy"`
	NodesInUse int           `json:"nodesInUse"`
	// Unplaced counts the pods for which it has left no room.
	Unplaced int `json:"unplacedPods"`
}

// NewReport adds to a comparison the nodes that were used in a run of the trace in its own order.
func NewReport(t *Trace, comparison, inOrder *replay.PodReport) *Report {
	r := &Report{PodReport: comparison, NodesInUse: t.NodesInUse}
	for _, result := range inOrder.Results {
		used := sets.New[int]()
		for _, placement := range result.Placements {
			if placement.Node >= 0 {
				used.Insert(placement.Node)
			}
		}
		packing := Packing{result.Policy, len(used), result.Pods.Arrived - result.Pods.Placed}
		if packing.Unplaced == 0 {
			r.NodesFreed = max(r.NodesFreed, t.NodesInUse-packing.NodesInUse)
		}
		r.Packings = append(r.Packings, packing)
	}
	return r
}

// Print lays out what follows the comparison.
func (r *Report) Print(page *screen.Page) {
	table := screen.Table{Header: []string{"PLACED BY", "NODES IN USE", "PODS LEFT OUT"}}
	table.Add("(now)", strconv.Itoa(r.NodesInUse), "0")
	for _, p := range r.Packings {
		table.Add(string(p.Policy), strconv.Itoa(p.NodesInUse), strconv.Itoa(p.Unplaced))
	}
	page.Table(0, table)
	r.Unread.Print(page)
	page.Gap()
	text := fmt.Sprintf("Packing would free %d of the %s in use", r.NodesFreed, screen.Count(r.NodesInUse, "node"))
	if r.NodesFreedByCompact != nil {
		text += fmt.Sprintf("; compact could free %d now", *r.NodesFreedByCompact)
	}
	page.Textf(0, screen.Bold, "%s.", text)
}
