package top

import (
	"cmp"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
)

// IdleReport is the answer of `kubectl gpu top --idle`.
type IdleReport struct {
	// Holders has the pod that has wasted most first.
	Holders []IdleHolder `json:"holders"`
	// Share and GPUHours are the sums over all holders.
	Share    float64 `json:"share"`
	GPUHours float64 `json:"gpuHours"`
	// UnknownNodes names the nodes on which no agent of gpupack runs to tell.
	UnknownNodes []string      `json:"unknownNodes,omitempty"`
	Unread       snapshot.Gaps `json:"unread,omitempty"`

	now time.Time
}

// IdleHolder is a pod that does not use some of what it holds.
type IdleHolder struct {
	Namespace string    `json:"namespace"`
	Pod       string    `json:"pod"`
	UID       types.UID `json:"uid,omitempty"`
	Node      string    `json:"node"`
	// GPUs has the indexes of those that it leaves idle, and Share sums its parts of them.
	GPUs  []int   `json:"gpus"`
	Share float64 `json:"share"`
	// IdleSince is that of the GPU that has been idle for longest.
	IdleSince metav1.Time `json:"idleSince"`
	// GPUHours sums each part times the hours for which it has been idle.
	GPUHours float64 `json:"gpuHours"`

	// parts names those that are not whole GPUs.
	parts []string
}

// NewIdle lists the holders that the GPUNodes call idle.
func NewIdle(c *snapshot.Cluster, o Options) *IdleReport {
	r := &IdleReport{Holders: []IdleHolder{}, now: o.Now}
	// The GPUNodes have all that is needed, so the lack of another right is no gap.
	r.Unread = slices.DeleteFunc(slices.Clone(c.Gaps), func(gap snapshot.Gap) bool {
		return !strings.Contains(string(gap.Resource), string(snapshot.GPUNodes))
	})
	for _, n := range c.Nodes {
		switch status := n.Model.Status; {
		case !o.picks(n):
		// An agent that has gone leaves its GPUNode as it was, though the pods may be at work again.
		case !n.Model.Reported || status.Agent() != nil && !status.AgentRuns():
			r.UnknownNodes = append(r.UnknownNodes, n.Name)
		default:
			r.Holders = append(r.Holders, idleHolders(n, o)...)
		}
	}
	slices.SortFunc(r.Holders, func(a, b IdleHolder) int {
		return cmp.Or(cmp.Compare(b.GPUHours, a.GPUHours), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod))
	})
	for i := range r.Holders {
		h := &r.Holders[i]
		r.Share, r.GPUHours = r.Share+h.Share, r.GPUHours+h.GPUHours
		h.Share, h.GPUHours = clusterstate.Rounded(h.Share), clusterstate.Rounded(h.GPUHours)
	}
	r.Share, r.GPUHours = clusterstate.Rounded(r.Share), clusterstate.Rounded(r.GPUHours)
	return r
}

func idleHolders(n *snapshot.Node, o Options) []IdleHolder {
	var holders []IdleHolder
	for _, h := range n.Holdings() {
		since := idleSince(n, &h)
		if since.IsZero() || o.Namespace != "" && o.Namespace != h.Namespace {
			continue
		}
		i := slices.IndexFunc(holders, func(other IdleHolder) bool { return h.IsNamed(other.Namespace, other.Pod, other.UID) })
		if i < 0 {
			first := IdleHolder{Namespace: h.Namespace, Pod: h.Pod, UID: h.UID, Node: n.Name, IdleSince: since}
			i, holders = len(holders), append(holders, first)
		}
		holders[i].add(&h, since, o.Now)
	}
	return holders
}

// idleSince is zero unless the GPUNode calls the pod idle on that GPU.
func idleSince(n *snapshot.Node, h *snapshot.Holding) metav1.Time {
	if h.GPU == nil {
		return metav1.Time{}
	}
	for _, device := range schema.Devices(&n.Model.Status.Object.Status.GPUs[h.GPU.Index]) {
		for i := range device.Holders {
			if listed := &device.Holders[i]; h.IsNamed(listed.Namespace, listed.Name, listed.UID) {
				return listed.IdleSince
			}
		}
	}
	return metav1.Time{}
}

func (idle *IdleHolder) add(h *snapshot.Holding, since metav1.Time, now time.Time) {
	if since.Before(&idle.IdleSince) {
		idle.IdleSince = since
	}
	if !slices.Contains(idle.GPUs, h.GPU.Index) {
		idle.GPUs = append(idle.GPUs, h.GPU.Index)
	}
	if part := h.Part(); part != "" {
		idle.parts = append(idle.parts, part)
	}
	idle.Share += h.Share
	idle.GPUHours += h.Share * max(now.Sub(since.Time), 0).Hours() // The node's clock may be ahead.
}

// Print lays the report out.
func (r *IdleReport) Print(page *screen.Page) {
	if len(r.Holders) == 0 {
		page.Textf(0, screen.Plain, "No idle holder of a GPU was found.")
	} else {
		page.Textf(0, screen.Bold, "Idle: %s with %s, and %s wasted",
			screen.Count(len(r.Holders), "pod"), amount(r.Share, "GPU"), amount(r.GPUHours, "GPU-hour"))
		page.Gap()
		r.printHolders(page)
	}
	if len(r.UnknownNodes) > 0 {
		page.Gap()
		unknown := nodeGroup{nodes: r.UnknownNodes}
		page.Textf(0, screen.Yellow, "Idleness is unknown on %s, where no agent of gpupack reports.", unknown.names(page))
	}
	r.Unread.Print(page)
}

// amount is [screen.Count] for what need not be whole.
func amount(value float64, noun string) string {
	number := screen.Number(value, 2)
	if number != "1" {
		noun += "s"
	}
	return number + " " + noun
}

func (r *IdleReport) printHolders(page *screen.Page) {
	listed := r.Holders
	if !page.Wide {
		listed = listed[:min(len(listed), mostHolders)]
	}
	table := screen.Table{Header: []string{"POD", "GPU-HOURS", "IDLE FOR", "GPUS", "NODE", "PART"}, Optional: 2}
	for i := range listed {
		h := &listed[i]
		part := "GPU " + screen.Ranges(h.GPUs)
		if len(h.parts) > 0 {
			part += ": " + screen.Some(h.parts, 2)
		}
		table.Add(h.Namespace+"/"+h.Pod, screen.Number(h.GPUHours, 2), screen.Duration(r.now.Sub(h.IdleSince.Time)),
			screen.Number(h.Share, 2), h.Node, part)
	}
	page.Table(0, table)
	if left := len(r.Holders) - len(listed); left > 0 {
		page.Textf(0, screen.Faint, "-o wide shows %d more.", left)
	}
}
