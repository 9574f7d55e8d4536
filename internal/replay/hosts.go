package replay

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// jobNodes runs jobs on a trace's nodes, where a policy places their pods.
type jobNodes struct {
	scheduler *scheduler
	// pods has the request of a pod of each size, indexed by its GPUs. The last is of podGPUs, the largest node's.
	pods    []*request
	podGPUs int
	// made counts the pods so far, to give each a name.
	made int
}

// wholeGPUPods lists a pod for each number of GPUs, from none to those of the largest node.
func wholeGPUPods(nodes []Node) []Pod {
	largest := slices.MaxFunc(nodes, func(a, b Node) int { return cmp.Compare(a.GPUs, b.GPUs) })
	pods := make([]Pod, largest.GPUs+1)
	for gpus := 1; gpus < len(pods); gpus++ {
		pods[gpus] = Pod{GPUs: gpus, Share: allocator.Whole}
	}
	return pods
}

func newJobNodes(trace *resolvedTrace, pods []*request, policy Policy) *jobNodes {
	return &jobNodes{scheduler: newScheduler(trace, policy, 0), pods: pods, podGPUs: len(pods) - 1}
}

// requests splits a job into pods.
func (n *jobNodes) requests(gpus int) []*request {
	var requests []*request
	for ; gpus > 0; gpus -= n.podGPUs {
		requests = append(requests, n.pods[min(gpus, n.podGPUs)])
	}
	return requests
}

func (n *jobNodes) observe(gpus int) {
	for _, r := range n.requests(gpus) {
		n.scheduler.observe(r)
	}
}

func (n *jobNodes) largestJob() int {
	wholeNodes, rest := 0, 0
	for i := range n.scheduler.groups.list {
		g := &n.scheduler.groups.list[i]
		if free := g.node.Free().FreeShare() / allocator.Whole; free == n.podGPUs {
			wholeNodes += len(g.members)
		} else {
			rest = max(rest, free)
		}
	}
	return wholeNodes*n.podGPUs + rest
}

func (n *jobNodes) freeGPUs() int {
	free := 0
	for i := range n.scheduler.groups.list {
		g := &n.scheduler.groups.list[i]
		free += len(g.members) * g.node.Free().FreeShare() / allocator.Whole
	}
	return free
}

func (n *jobNodes) newPod(r *request) *corev1.Pod {
	n.made++
	pod := newPod(&r.Pod)
	pod.Name = strconv.Itoa(n.made)
	return pod
}

func (n *jobNodes) start(ctx context.Context, job *runningJob) {
	for _, r := range n.requests(job.gpus) {
		pod := n.newPod(r)
		job.members = append(job.members, member{pod, n.scheduler.schedule(ctx, pod, r).Node})
	}
}

// startOn adds a pod to a job, on a node that has room for it.
func (n *jobNodes) startOn(ctx context.Context, job *runningJob, gpus, node int) {
	pod := n.newPod(n.pods[gpus])
	n.scheduler.bind(ctx, pod, n.pods[gpus], node)
	job.members = append(job.members, member{pod, node})
}

func (n *jobNodes) end(job *runningJob) {
	for _, m := range job.members {
		n.scheduler.remove(m.pod, m.node)
	}
	job.members = nil
}

// gpuPool runs jobs on GPUs that no node boundaries divide.
type gpuPool struct{ free int }

func (*gpuPool) observe(int)                                {}
func (p *gpuPool) largestJob() int                          { return p.free }
func (p *gpuPool) start(_ context.Context, job *runningJob) { p.free -= job.gpus }
func (p *gpuPool) end(job *runningJob)                      { p.free += job.gpus }
