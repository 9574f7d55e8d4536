package replay

import (
	"cmp"
	"container/heap"
	"context"
	"maps"
	"slices"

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
	room := newTimeline(c.Nodes, BestFit).room()
	jobs = slices.DeleteFunc(slices.Clone(jobs), func(j Job) bool { return j.GPUs > room })
	slices.SortStableFunc(jobs, func(a, b Job) int { return cmp.Compare(a.Submitted, b.Submitted) })
	report.Oversized, report.LoadPercent = report.Jobs-len(jobs), load(jobs, gpus)

	var err error
	p := &progress{report: c.Progress, total: len(jobs) * len(c.Policies)}
	report.Results, err = inParallel(ctx, len(c.Policies), func(ctx context.Context, i int) (JobResult, error) {
		t := newTimeline(c.Nodes, c.Policies[i])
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
	cluster *cluster
	// podGPUs is the size of the largest node.
	podGPUs int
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

func newTimeline(nodes []Node, policy Policy) *timeline {
	largest := slices.MaxFunc(nodes, func(a, b Node) int { return cmp.Compare(a.GPUs, b.GPUs) })
	return &timeline{
		cluster: newCluster(nodes, policy, 0),
		podGPUs: largest.GPUs,
		waiting: map[int][]int{},
		waited:  map[int]waitSum{},
	}
}

// run takes sorted jobs that all fit the empty cluster.
func (t *timeline) run(ctx context.Context, jobs []Job, p *progress) error {
	for next := 0; next < len(jobs) || len(t.waiting) > 0; {
		if next < len(jobs) && (len(t.running) == 0 || jobs[next].Submitted < t.running[0].at) {
			t.now = jobs[next].Submitted
		} else {
			t.now = t.running[0].at
		}
		for len(t.running) > 0 && t.running[0].at <= t.now {
			for _, m := range t.running[0].members {
				t.cluster.release(m.request, m.Placement)
			}
			heap.Pop(&t.running)
		}
		for ; next < len(jobs) && jobs[next].Submitted <= t.now; next++ {
			size := jobs[next].GPUs
			t.waiting[size] = append(t.waiting[size], next)
			for _, r := range t.requests(size) {
				t.cluster.observe(r)
			}
		}
		for t.startOldest(jobs) {
			if err := p.step(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *timeline) requests(gpus int) []*allocator.Request {
	var requests []*allocator.Request
	for ; gpus > 0; gpus -= t.podGPUs {
		requests = append(requests, &allocator.Request{GPUs: []int{min(gpus, t.podGPUs)}, Share: allocator.Whole})
	}
	return requests
}

// room returns the largest job that could start now. Any smaller one could too.
func (t *timeline) room() int {
	wholeNodes, rest := 0, 0
	for _, s := range t.cluster.states {
		if free := s.free.FreeShare() / allocator.Whole; free == t.podGPUs {
			wholeNodes += len(s.nodes)
		} else {
			rest = max(rest, free)
		}
	}
	return wholeNodes*t.podGPUs + rest
}

// startOldest starts the oldest waiting job that fits, if there is one.
func (t *timeline) startOldest(jobs []Job) bool {
	oldest, room := len(jobs), t.room()
	for size, queue := range t.waiting {
		if size <= room {
			oldest = min(oldest, queue[0])
		}
	}
	if oldest == len(jobs) {
		return false
	}
	job := jobs[oldest]
	if t.waiting[job.GPUs] = t.waiting[job.GPUs][1:]; len(t.waiting[job.GPUs]) == 0 {
		delete(t.waiting, job.GPUs)
	}
	d := departure{at: t.now + job.Duration}
	for _, r := range t.requests(job.GPUs) {
		d.members = append(d.members, member{r, t.cluster.place(r)})
	}
	heap.Push(&t.running, d)
	sum := t.waited[job.GPUs]
	t.waited[job.GPUs] = waitSum{sum.jobs + 1, sum.seconds + float64(t.now-job.Submitted)}
	return true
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

type member struct {
	request *allocator.Request
	Placement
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
