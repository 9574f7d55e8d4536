package replay

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/pkg/allocator"
)

const (
	// A large pod has at least largeGPUs, and counts if it arrives before
	// largeBefore percent of capacity has been asked for.
	largeGPUs   = 8
	largeBefore = 90
	// protocolDemand is the percentage of capacity that the protocol asks for.
	protocolDemand = 130
	// maxCurveDemand is the percentage at which curves end.
	maxCurveDemand = 200
)

var errNoGPUs = errors.New("the nodes have no GPUs")

// PodReport compares policies on a list of pods.
type PodReport struct {
	Nodes int `json:"nodes"`
	GPUs  int `json:"gpus"`
	Pods  int `json:"pods"`
	// Oversized counts the listed pods that fit no node even when it is empty.
	Oversized int `json:"oversizedPods"`
	// DemandPercent is what the listed pods ask for, of all GPUs.
	DemandPercent float64 `json:"demandPercent"`
	// Seeds is the number of runs of the protocol, and 0 for one in file order.
	Seeds   int         `json:"seeds"`
	Results []PodResult `json:"results"`
}

// PodResult is how one policy did. Counts are summed over the seeds, and
// percentages are their mean.
type PodResult struct {
	Policy Policy `json:"policy"`
	// AllocatedPercent is the part of all GPUs that is allocated: at the end of
	// the list, or under the protocol when 100% has been asked for.
	AllocatedPercent float64 `json:"allocatedPercent"`
	// AllocatedBySeed has each run's AllocatedPercent under the protocol.
	AllocatedBySeed []float64 `json:"allocatedPercentBySeed,omitempty"`
	// Pods counts those that had arrived by then.
	Pods Tally `json:"pods"`
	// LargePods counts those of 8 GPUs or more that arrived before 90% demand.
	LargePods Tally `json:"largePods"`
	// Curve[i] is the percentage allocated when i% had been asked for.
	Curve []float64 `json:"curve"`
	// Placements has each pod's, for a run in file order.
	Placements []Placement `json:"-"`
}

// Tally counts pods.
type Tally struct {
	Arrived int `json:"arrived"`
	Placed  int `json:"placed"`
}

// Percent is the share placed. It is NaN if none arrived.
func (t Tally) Percent() float64 { return 100 * float64(t.Placed) / float64(t.Arrived) }

func (t *Tally) count(placed bool) {
	t.Arrived++
	if placed {
		t.Placed++
	}
}

func (t *Tally) add(other Tally) {
	t.Arrived += other.Arrived
	t.Placed += other.Placed
}

// InOrder offers the pods one by one to the empty cluster. None leaves, and one
// that does not fit is dropped.
func (c Comparison) InOrder(ctx context.Context, pods []Pod) (*PodReport, error) {
	trace := resolveNodes(c.Nodes)
	requests := trace.resolvePods(ctx, pods)
	report, err := describe(ctx, trace, requests)
	if err != nil {
		return nil, err
	}
	p := &progress{report: c.Progress, total: len(pods) * len(c.Policies)}
	report.Results, err = inParallel(ctx, len(c.Policies), func(ctx context.Context, i int) (PodResult, error) {
		return pack(ctx, trace, requests, c.Policies[i], 0, p)
	})
	return report, err
}

// Protocol measures as Weng et al. do in "Beware of Fragmentation" (USENIX ATC
// 2023). For each seed from 1 up, the pods are shuffled, topped up or thinned
// at random to 130% of capacity, and offered as by InOrder.
func (c Comparison) Protocol(ctx context.Context, pods []Pod, seeds int) (*PodReport, error) {
	trace := resolveNodes(c.Nodes)
	requests := trace.resolvePods(ctx, pods)
	report, err := describe(ctx, trace, requests)
	if err != nil {
		return nil, err
	}
	report.Seeds = seeds
	lists := make([][]*request, seeds)
	p := &progress{report: c.Progress}
	for i := range lists {
		lists[i], err = workload(c.Nodes, requests, uint64(i)+1)
		if err != nil {
			return nil, err
		}
		p.total += len(lists[i]) * len(c.Policies)
	}
	runs, err := inParallel(ctx, len(c.Policies)*seeds, func(ctx context.Context, i int) (PodResult, error) {
		list := lists[i%seeds]
		run, err := pack(ctx, trace, list, c.Policies[i/seeds], uint64(i%seeds)+1, p)
		if err == nil {
			run.stopAtCapacity(list, capacity(c.Nodes))
		}
		return run, err
	})
	if err != nil {
		return nil, err
	}
	for ofPolicy := range slices.Chunk(runs, seeds) {
		report.Results = append(report.Results, mean(ofPolicy))
	}
	return report, nil
}

func totalDemand(pods []*request) int64 {
	var total int64
	for i := range pods {
		total += pods[i].demand()
	}
	return total
}

func describe(ctx context.Context, trace *resolvedTrace, pods []*request) (*PodReport, error) {
	total := capacity(trace.nodes)
	if total == 0 {
		return nil, errNoGPUs
	}
	report := &PodReport{
		Nodes:         len(trace.nodes),
		GPUs:          int(total / allocator.Whole),
		Pods:          len(pods),
		DemandPercent: percent(totalDemand(pods), total),
	}
	counts := map[*request]int{}
	for _, pod := range pods {
		counts[pod]++
	}
	empty := newScheduler(trace, BestFit, 0)
	for r, count := range counts {
		if !empty.fits(ctx, r) {
			report.Oversized += count
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
	return report, nil
}

func percent(part, whole int64) float64 { return 100 * float64(part) / float64(whole) }

// pack is one run: it offers the pods in order to the empty nodes.
func pack(
	ctx context.Context, trace *resolvedTrace, pods []*request, policy Policy, seed uint64, p *progress,
) (PodResult, error) {
	s, total := newScheduler(trace, policy, seed), capacity(trace.nodes)
	// No pod leaves, so none needs an object of its own to be found by.
	object := &corev1.Pod{}
	result := PodResult{Policy: policy, Curve: []float64{0}, Placements: make([]Placement, len(pods))}
	var asked, allocated int64
	for i, pod := range pods {
		if err := p.step(ctx); err != nil {
			return PodResult{}, err
		}
		s.observe(pod)
		result.Placements[i] = s.schedule(ctx, object, pod)
		placed := result.Placements[i].Node != unplaced
		if placed {
			s.keepForever(result.Placements[i].Node)
		}
		result.Pods.count(placed)
		if pod.GPUs >= largeGPUs && asked*100 < total*largeBefore {
			result.LargePods.count(placed)
		}
		asked += pod.demand()
		if placed {
			allocated += pod.demand()
		}
		for len(result.Curve) <= int(min(asked*100/total, maxCurveDemand)) {
			result.Curve = append(result.Curve, percent(allocated, total))
		}
	}
	result.AllocatedPercent = percent(allocated, total)
	return result, nil
}

// stopAtCapacity sets a run's figures to what they were at 100% demand.
func (r *PodResult) stopAtCapacity(pods []*request, total int64) {
	r.Pods = Tally{}
	for i, asked := 0, int64(0); asked < total; i++ {
		asked += pods[i].demand()
		r.Pods.count(r.Placements[i].Node != unplaced)
	}
	r.AllocatedPercent, r.Curve, r.Placements = r.Curve[100], r.Curve[:protocolDemand+1], nil
}

func mean(runs []PodResult) PodResult {
	sum := PodResult{Policy: runs[0].Policy, Curve: make([]float64, len(runs[0].Curve))}
	for _, run := range runs {
		sum.Pods.add(run.Pods)
		sum.LargePods.add(run.LargePods)
		sum.AllocatedBySeed = append(sum.AllocatedBySeed, run.AllocatedPercent)
		for i, allocated := range run.Curve {
			sum.Curve[i] += allocated / float64(len(runs))
		}
	}
	sum.AllocatedPercent = sum.Curve[100]
	return sum
}
