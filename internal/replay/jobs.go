package replay

import (
	"cmp"
	"context"
	"math"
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
	// Movable, Seeds and Pool are only set if jobs may move. Pool has the waits if all GPUs were in one node,
	// so that none is ever lost to fragmentation.
	Movable *float64   `json:"movable,omitempty"`
	Seeds   int        `json:"seeds,omitempty"`
	Pool    *JobResult `json:"pool,omitempty"`
}

// JobResult is how long jobs waited under one policy.
type JobResult struct {
	Policy          Policy  `json:"policy,omitempty"`
	MeanWaitSeconds float64 `json:"meanWaitSeconds"`
	// BySize is in ascending order of GPUs.
	BySize []Wait `json:"bySize"`
	// Moves is set if jobs may move.
	Moves *int `json:"moves,omitempty"`
	// BySeed has the result of each draw of the jobs that may move, if there are several.
	BySeed []JobResult `json:"bySeed,omitempty"`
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
	largest := newJobNodes(trace, pods, BestFit).largestJob()
	jobs = slices.DeleteFunc(slices.Clone(jobs), func(j Job) bool { return j.GPUs > largest })
	slices.SortStableFunc(jobs, func(a, b Job) int { return cmp.Compare(a.Submitted, b.Submitted) })
	report.Oversized, report.LoadPercent = report.Jobs-len(jobs), load(jobs, gpus)

	draws := 1
	if c.Moving != nil {
		draws, report.Seeds = max(c.Moving.Seeds, 1), c.Moving.Seeds
	}
	p := &progress{report: c.Progress, total: len(jobs) * len(c.Policies) * draws}
	runs, err := inParallel(ctx, len(c.Policies)*draws, func(ctx context.Context, i int) (JobResult, error) {
		policy := c.Policies[i/draws]
		nodes := newJobNodes(trace, pods, policy)
		t := newTimeline(nodes, jobs)
		if c.Moving != nil {
			t.mover = newMover(t, nodes, c.Nodes, drawMovable(len(jobs), c.Moving.Fraction, uint64(i%draws)))
		}
		err := t.run(ctx, p)
		return t.result(policy), err
	})
	if err != nil {
		return nil, err
	}
	for ofPolicy := range slices.Chunk(runs, draws) {
		report.Results = append(report.Results, meanOfDraws(ofPolicy))
	}
	if c.Moving == nil {
		return report, nil
	}
	t := newTimeline(&gpuPool{gpus}, jobs)
	err = t.run(ctx, &progress{})
	report.Movable, report.Pool = &c.Moving.Fraction, new(t.result(""))
	return report, err
}

// meanOfDraws sums up runs that differ only in which jobs may move.
func meanOfDraws(runs []JobResult) JobResult {
	if len(runs) == 1 {
		return runs[0]
	}
	meanOf := func(value func(JobResult) float64) float64 {
		sum := 0.0
		for _, run := range runs {
			sum += value(run)
		}
		return sum / float64(len(runs))
	}
	mean := JobResult{Policy: runs[0].Policy, BySize: slices.Clone(runs[0].BySize), BySeed: runs}
	mean.MeanWaitSeconds = meanOf(func(r JobResult) float64 { return r.MeanWaitSeconds })
	mean.Moves = new(int(math.Round(meanOf(func(r JobResult) float64 { return float64(*r.Moves) }))))
	for i := range mean.BySize {
		mean.BySize[i].MeanWaitSeconds = meanOf(func(r JobResult) float64 { return r.BySize[i].MeanWaitSeconds })
	}
	return mean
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
