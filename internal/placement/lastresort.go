package placement

import (
	"context"

	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// The allocator takes a last resort only where one request has no other choice. This file carries
// that rule over to what it cannot see: a device plugin's slots, and several requests together.

// chargeLastResorts adds to the cost if a limit's replicas or MIG devices would be on such a GPU.
func (p *planner) chargeLastResorts(l *workload.Limit) {
	if p.free.LastResort == 0 {
		return
	}
	var gpus allocator.Set
	for _, d := range p.node.PredictReplicas(l.Name, l.Total, 0) {
		gpus |= allocator.SetOf(d.GPU)
	}
	p.plan.Cost = p.plan.Cost.Add(p.free.LastResortCost(gpus))
}

// searchWithoutLastResorts places the steps on the other GPUs, if a search finds a way.
func (p *planner) searchWithoutLastResorts(steps []step) bool {
	if p.free.LastResort&^p.avoid == 0 {
		return false
	}
	trial := *p
	trial.avoid |= p.free.LastResort
	if trial.search(steps) != Fits {
		return false
	}
	*p = trial
	return true
}

// runLinked is run for a pod that may need NVLink. If keeping off the last resorts has left its
// claims unlinked, it plans again as if there were none.
func (p *planner) runLinked(ctx context.Context) Plan {
	if !p.request.nvlink || p.free.LastResort == 0 {
		return p.run(ctx)
	}
	again := *p
	plan := p.run(ctx)
	if plan.Reason != NotNVLinked || !plan.UsesDRA {
		return plan
	}
	again.free = again.free.Clone()
	again.free.LastResort = 0
	plan = again.run(ctx)
	plan.Cost = plan.Cost.Add(p.node.Free().LastResortCost(plan.GPUs))
	return plan
}
