package replay

import (
	"cmp"
	"container/heap"
	"context"
	"maps"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// JobReport compares policies on a trace of jobs.
type JobReport struct {
	Nodes int `json:"nodes"`
	GPUs  int `json:"gpus"`
	Jobs  int `json:"jobs"`
	// Oversized counts the jobs that do not fit the empty cluster. They are
	// left out of the other figures.
	Oversized int `json:"oversizedJobs"`
	// LoadPercent is the GPU time asked for, of what the cluster has between
	// the first and the last submission. It is 0 if they coincide.
	LoadPercent float64     `json:"loadPercent"`
	Results     []JobResult `json:"results"`
}

// JobResult is how long jobs waited under one policy.
type JobResult struct {
	Policy          Policy  `json:"policy"`
	MeanWaitSeconds float64 `json:"meanWaitSeconds"`
	// BySize is in ascending order of GPUs.
	BySize []Wait `json:"bySize"`
}

// Wait is how long the jobs of one size waited.
type Wait struct {
	GPUs            int     `json:"gpus"`
	Jobs            int     `json:"jobs"`
	MeanWaitSeconds float64 `json:"meanWaitSeconds"`
}

// Jobs replays a trace in time. Waiting jobs start in order of submission, but
// one that fits overtakes one that does not. A job larger than the largest node
// is a gang of pods of that node's size, which start together or not at all.
func (c Comparison) Jobs(ctx context.Context, jobs []Job) (*JobReport, error) {
	gpus := int(capacity(c.Nodes) / allocator.Whole)
	if gpus == 0 {
		return nil, errNoGPUs
	}
	report := &JobReport{Nodes: len(c.Nodes), GPUs: gpus, Jobs: len(jobs)}
	trace := resolveNodes(c.Nodes)
	pods := trace.resolvePods(ctx, wholeGPUPods(c.Nodes))
	largest := newTimeline(trace, pods, BestFit).largestJob()
	jobs = slices.DeleteFunc(slices.Clone(jobs), func(j Job) bool { return j.GPUs > largest })
	slices.SortStableFunc(jobs, func(a, b Job) int { return cmp.Compare(a.Submitted, b.Submitted) })
	report.Oversized, report.LoadPercent = report.Jobs-len(jobs), load(jobs, gpus)

	var err error
	p := &progress{report: c.Progress, total: len(jobs) * len(c.Policies)}
	report.Results, err = inParallel(ctx, len(c.Policies), func(ctx context.Context, i int) (JobResult, error) {
		t := newTimeline(trace, pods, c.Policies[i])
		err := t.run(ctx, jobs, p)
		return t.result(c.Policies[i]), err
	})
	return report, err
}

func load(jobs []Job, gpus int) float64 {
	if len(jobs) == 0 || jobs[len(jobs)-1].Submitted == jobs[0].Submitted {
		return 0
	}
	work := 0.0
	for _, j := range jobs {
		work += float64(j.Duration) * float64(j.GPUs)
	}
	return 100 * work / float64(gpus) / float64(jobs[len(jobs)-1].Submitted-jobs[0].Submitted)
}

// timeline is a cluster with jobs that wait, run and leave.
type timeline struct {
	scheduler *scheduler
	// pods has the request of a pod of each size, indexed by its GPUs. The last is of podGPUs, the largest node's.
	pods    []*request
	podGPUs int
	// started counts the pods so far, to give each a name.
	started int
	now     int64
	// waiting has a queue of indexes into the trace for each size of job.
	waiting map[int][]int
	running departures
	waited  map[int]waitSum
}

type waitSum struct {
	jobs    int
	seconds float64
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

func newTimeline(trace *resolvedTrace, pods []*request, policy Policy) *timeline {
	return &timeline{
		scheduler: newScheduler(trace, policy, 0),
		pods:      pods,
		podGPUs:   len(pods) - 1,
		waiting:   map[int][]int{},
		waited:    map[int]waitSum{},
	}
}

// run replays the jobs until all have started. They must be sorted, and each must fit the empty cluster.
func (t *timeline) run(ctx context.Context, jobs []Job, p *progress) error {
	for next := 0; next < len(jobs) || len(t.waiting) > 0; {
		if next < len(jobs) && (len(t.running) == 0 || jobs[next].Submitted < t.running[0].at) {
			t.now = jobs[next].Submitted
		} else {
			t.now = t.running[0].at
		}
		for len(t.running) > 0 && t.running[0].at <= t.now {
			for _, m := range t.running[0].members {
				t.scheduler.remove(m.pod, m.node)
			}
			heap.Pop(&t.running)
		}
		for ; next < len(jobs) && jobs[next].Submitted <= t.now; next++ {
			size := jobs[next].GPUs
			t.waiting[size] = append(t.waiting[size], next)
			for _, r := range t.requests(size) {
				t.scheduler.observe(r)
			}
		}
		for oldest := t.oldestThatFits(); oldest >= 0; oldest = t.oldestThatFits() {
			t.start(ctx, jobs[oldest])
			if err := p.step(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// requests splits a job into pods.
func (t *timeline) requests(gpus int) []*request {
	var requests []*request
	for ; gpus > 0; gpus -= t.podGPUs {
		requests = append(requests, t.pods[min(gpus, t.podGPUs)])
	}
	return requests
}

// largestJob returns the GPUs of the largest job that could start now. Any smaller one could too.
func (t *timeline) largestJob() int {
	wholeNodes, rest := 0, 0
	for i := range t.scheduler.groups.list {
		g := &t.scheduler.groups.list[i]
		if free := g.node.Free().FreeShare() / allocator.Whole; free == t.podGPUs {
			wholeNodes += len(g.members)
		} else {
			rest = max(rest, free)
		}
	}
	return wholeNodes*t.podGPUs + rest
}

// oldestThatFits returns the index of the oldest waiting job that could start now, or -1.
func (t *timeline) oldestThatFits() int {
	if len(t.waiting) == 0 {
		return -1
	}
	oldest, largest := -1, t.largestJob()
	for size, queue := range t.waiting {
		if size <= largest && (oldest < 0 || queue[0] < oldest) {
			oldest = queue[0]
		}
	}
	return oldest
}

// start binds the pods of a job that is the first in its queue.
func (t *timeline) start(ctx context.Context, job Job) {
	t.waiting[job.GPUs] = t.waiting[job.GPUs][1:]
	if len(t.waiting[job.GPUs]) == 0 {
		delete(t.waiting, job.GPUs)
	}
	d := departure{at: t.now + job.Duration}
	for _, r := range t.requests(job.GPUs) {
		t.started++
		pod := newPod(&r.Pod)
		pod.Name = strconv.Itoa(t.started)
		d.members = append(d.members, member{pod, t.scheduler.schedule(ctx, pod, r).Node})
	}
	heap.Push(&t.running, d)
	sum := t.waited[job.GPUs]
	t.waited[job.GPUs] = waitSum{sum.jobs + 1, sum.seconds + float64(t.now-job.Submitted)}
}

func (t *timeline) result(policy Policy) JobResult {
	result := JobResult{Policy: policy, BySize: []Wait{}}
	var all waitSum
	for _, size := range slices.Sorted(maps.Keys(t.waited)) {
		sum := t.waited[size]
		result.BySize = append(result.BySize, Wait{size, sum.jobs, sum.seconds / float64(sum.jobs)})
		all = waitSum{all.jobs + sum.jobs, all.seconds + sum.seconds}
	}
	result.MeanWaitSeconds = all.seconds / float64(max(all.jobs, 1))
	return result
}

// member is one of a running job's pods.
type member struct {
	pod  *corev1.Pod
	node int
}

type departure struct {
	at      int64
	members []member
}

// departures is a heap with the earliest on top.
type departures []departure

func (d *departures) Len() int           { return len(*d) }
func (d *departures) Less(i, j int) bool { return (*d)[i].at < (*d)[j].at }
func (d *departures) Swap(i, j int)      { (*d)[i], (*d)[j] = (*d)[j], (*d)[i] }

func (d *departures) Push(x any) {
	if next, ok := x.(departure); ok {
		*d = append(*d, next)
	}
}

func (d *departures) Pop() any {
	last := (*d)[len(*d)-1]
	*d = (*d)[:len(*d)-1]
	return last
}
