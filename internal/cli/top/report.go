// Package top sums up what a cluster's GPUs are doing.
package top

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// Options narrows a report.
type Options struct {
	// Nodes and Selector pick nodes. Left empty, each picks all.
	Nodes    []string
	Selector labels.Selector
	// Namespace, if set, is the only one whose pods are listed and summed.
	Namespace string
	Kubectl   repair.Kubectl
	Now       time.Time
}

// picks reports whether a node has GPUs, and is asked for.
func (o *Options) picks(n *snapshot.Node) bool {
	named := len(o.Nodes) == 0 || slices.Contains(o.Nodes, n.Name)
	selected := o.Selector == nil || o.Selector.Matches(labels.Set(n.Model.Object.Labels))
	return named && selected && n.Model.HasGPUs()
}

// Report is the answer of `kubectl gpu top`.
type Report struct {
	Totals     Totals      `json:"totals"`
	Nodes      []Node      `json:"nodes"`
	Namespaces []Namespace `json:"namespaces"`
	// Moves has the recent moves from and to the nodes, the latest first.
	Moves []Move `json:"moves,omitempty"`
	// PerGPU is what a modest pod requests for each GPU. A free GPU whose node has
	// less left is stranded.
	PerGPU snapshot.Room `json:"modestRequestPerGPU"`
	// Largest is the pod with the most GPUs that would fit now, LargestLinked that
	// with the most NVLinked ones, and LargestShare the largest memory share of a
	// GPU that is shared already.
	Largest       *Fit          `json:"largestPod,omitempty"`
	LargestLinked *Fit          `json:"largestNVLinkedPod,omitempty"`
	LargestShare  *Fit          `json:"largestShare,omitempty"`
	Unread        snapshot.Gaps `json:"unread,omitempty"`

	namespace string
	now       time.Time
}

// Totals counts GPUs by state.
type Totals map[snapshot.State]int

// Node is a node with GPUs.
type Node struct {
	*snapshot.Node
	// Lacks is what strands some of its GPUs: cpu or memory.
	Lacks corev1.ResourceName `json:"lacks,omitempty"`
	Fixes []repair.Fix        `json:"fixes,omitempty"`
}

// Namespace is what one namespace holds.
type Namespace struct {
	Name string `json:"name"`
	// GPUs counts shares, MIG devices and replicas as their part of a GPU.
	GPUs float64 `json:"gpus"`
	Pods int     `json:"pods"`
	// Waiting counts the pods that ask for GPUs and have no node.
	Waiting int `json:"waiting"`
}

// New makes the report. It marks the cluster's stranded GPUs.
func New(c *snapshot.Cluster, o Options) *Report {
	models := make([]*clusterstate.Node, len(c.Nodes))
	for i, n := range c.Nodes {
		models[i] = n.Model
	}
	perGPU := clusterstate.TypicalRequestPerGPU(models)
	r := &Report{
		Totals: Totals{}, Nodes: []Node{}, Unread: c.Gaps, namespace: o.Namespace, now: o.Now,
		PerGPU: snapshot.Room{Millicores: perGPU.MilliCPU, MemoryBytes: perGPU.Memory},
	}
	for _, n := range c.Nodes {
		if !o.picks(n) {
			continue
		}
		r.Nodes = append(r.Nodes, Node{Node: n, Lacks: markStranded(n, perGPU), Fixes: o.Kubectl.Fixes(n)})
		r.Totals.add(n)
		r.considerFits(n)
	}
	r.sumNamespaces(c)
	r.findMoves(c)
	return r
}

func (t Totals) add(n *snapshot.Node) {
	for i := range n.GPUs {
		t[n.GPUs[i].State]++
	}
}

func (t Totals) sum() int {
	sum := 0
	for _, count := range t {
		sum += count
	}
	return sum
}

func (r *Report) lists(namespace string) bool { return r.namespace == "" || r.namespace == namespace }

func (r *Report) sumNamespaces(c *snapshot.Cluster) {
	sums := map[string]*Namespace{}
	sum := func(name string) *Namespace {
		if sums[name] == nil {
			sums[name] = &Namespace{Name: name}
		}
		return sums[name]
	}
	counted := sets.New[[2]string]()
	for _, n := range r.Nodes {
		for _, h := range n.Holdings() {
			sum(h.Namespace).GPUs += h.Share
			if pod := [2]string{h.Namespace, h.Pod}; h.Pod != "" && !counted.Has(pod) {
				counted.Insert(pod)
				sum(h.Namespace).Pods++
			}
		}
	}
	for _, pod := range c.Pods {
		if pod.Spec.NodeName == "" && asksForGPUs(c, pod) {
			sum(pod.Namespace).Waiting++
		}
	}
	r.Namespaces = []Namespace{}
	for s := range maps.Values(sums) {
		s.GPUs = clusterstate.Rounded(s.GPUs)
		if r.lists(s.Name) {
			r.Namespaces = append(r.Namespaces, *s)
		}
	}
	slices.SortFunc(r.Namespaces, func(a, b Namespace) int {
		return cmp.Or(cmp.Compare(b.GPUs, a.GPUs), cmp.Compare(b.Waiting, a.Waiting), cmp.Compare(a.Name, b.Name))
	})
}

func asksForGPUs(c *snapshot.Cluster, pod *corev1.Pod) bool {
	if workload.LongRunningGPUCount(pod) > 0 {
		return true
	}
	for _, claim := range c.ClaimsOf(pod) {
		if slices.ContainsFunc(snapshot.ClassesOf(claim), func(name string) bool { return isGPUClass(c, name) }) {
			return true
		}
	}
	return false
}

// isGPUClass reports whether a class's selectors name the GPU driver.
func isGPUClass(c *snapshot.Cluster, name string) bool {
	class := c.Class(name)
	if class == nil {
		return name == schema.ClassGPU || name == schema.ClassMIG
	}
	return slices.ContainsFunc(class.Spec.Selectors, func(s resourceapi.DeviceSelector) bool {
		return s.CEL != nil && strings.Contains(s.CEL.Expression, schema.DriverName)
	})
}
