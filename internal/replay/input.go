// Package replay runs recorded workloads through the scheduler's placement code, with no cluster.
//
// It reads the CSV formats of two public traces: nodes and pods as in Alibaba's
// cluster-trace-gpu-v2023, and jobs as in Microsoft's elasticflow-traces.
package replay

import (
	"slices"
	"strings"

	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// The limits of one replay.
const (
	MaxNodes = 10_000
	MaxSeeds = 100

	maxPods      = 200_000
	maxMilliCPU  = 10_000_000
	maxMemoryMiB = 1 << 30
	maxJobGPUs   = 65_536
	maxSeconds   = 1 << 33
)

var (
	nodeLayout = layout{
		what: "nodes", maxRows: MaxNodes,
		required: []string{"sn", "cpu_milli", "memory_mib", "gpu"}, optional: []string{"model"},
	}
	podLayout = layout{
		what: "pods", maxRows: maxPods,
		required: []string{"name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"}, optional: []string{"gpu_spec"},
	}
	jobLayout = layout{what: "jobs", maxRows: maxPods, required: []string{"submission_time", "duration", "num_gpu"}}
)

// Node is a machine of the cluster, empty.
type Node struct {
	Name string
	// CPU is in millicores and Memory in bytes.
	CPU, Memory int64
	GPUs        int
	Model       string
}

// Pod is a pod that stays once it is placed.
type Pod struct {
	Name string
	// CPU is in millicores and Memory in bytes.
	CPU, Memory int64
	// Share is the thousandths that the pod needs of each of its GPUs.
	GPUs, Share int
	// Models lists the GPU models that will do. Empty allows any.
	Models []string
}

// demand is in thousandths of a GPU.
func (p *Pod) demand() int64 { return int64(p.GPUs * p.Share) }

func (p *Pod) allows(model string) bool {
	return len(p.Models) == 0 || slices.Contains(p.Models, model)
}

// Job is a training job that waits for its GPUs, runs and leaves.
type Job struct {
	// Submitted and Duration are in seconds.
	Submitted, Duration int64
	GPUs                int
}

// ReadNodes reads a list of nodes.
func ReadNodes(path string) ([]Node, error) {
	return readTable(path, nodeLayout, nodeNames{}.parseNode)
}

// nodeNames has the names in the rows read so far, to refuse a node that is listed twice.
type nodeNames map[string]bool

func (seen nodeNames) parseNode(r *row) Node {
	n := Node{
		Name:   r.name("sn"),
		CPU:    r.number("cpu_milli", maxMilliCPU),
		Memory: r.number("memory_mib", maxMemoryMiB) << 20,
		GPUs:   int(r.number("gpu", gpu.MaxGPUs)),
		Model:  strings.ToUpper(r.text("model")),
	}
	if seen[n.Name] {
		r.failf("node %.80q is listed twice", n.Name)
	}
	seen[n.Name] = true
	return n
}

// ReadPods reads a list of pods.
func ReadPods(path string) ([]Pod, error) {
	return readTable(path, podLayout, parsePod)
}

func parsePod(r *row) Pod {
	p := Pod{
		Name:   r.name("name"),
		CPU:    r.number("cpu_milli", maxMilliCPU),
		Memory: r.number("memory_mib", maxMemoryMiB) << 20,
	}
	count := int(r.number("num_gpu", gpu.MaxGPUs))
	if count == 0 && r.text("gpu_milli") == "" {
		return p
	}
	share := int(r.number("gpu_milli", allocator.Whole))
	if (count == 0) != (share == 0) {
		r.failf("num_gpu is %d and gpu_milli is %d: "+
			"want both 0, or a count and the share of each GPU (1000 is whole)", count, share)
	}
	if count > 0 {
		p.GPUs, p.Share, p.Models = count, share, parseModels(r.text("gpu_spec"))
	}
	return p
}

func parseModels(spec string) []string {
	var models []string
	for model := range strings.SplitSeq(strings.ToUpper(spec), "|") {
		if model = strings.TrimSpace(model); model != "" {
			models = append(models, model)
		}
	}
	slices.Sort(models)
	return slices.Compact(models)
}

// ReadJobs reads a trace of jobs.
func ReadJobs(path string) ([]Job, error) {
	return readTable(path, jobLayout, parseJob)
}

func parseJob(r *row) Job {
	return Job{
		Submitted: r.number("submission_time", maxSeconds),
		Duration:  r.number("duration", maxSeconds),
		GPUs:      int(r.number("num_gpu", maxJobGPUs)),
	}
}

// UniformNodes returns identical nodes, for traces that ask only for GPUs.
func UniformNodes(count, gpus int) []Node {
	return slices.Repeat([]Node{{GPUs: gpus}}, count)
}

// capacity is in thousandths of a GPU.
func capacity(nodes []Node) int64 {
	var total int64
	for _, n := range nodes {
		total += int64(n.GPUs) * allocator.Whole
	}
	return total
}
