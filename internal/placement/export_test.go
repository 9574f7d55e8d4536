package placement

import (
	"context"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// PlanBySearch is [Request.Plan] for a pod that has only claims, without the greedy attempt that
// spares most pods the search.
func (r *Request) PlanBySearch(ctx context.Context, n *clusterstate.Node) Plan {
	p := newPlanner(r, n, Strategy{})
	steps, reason := p.checkClaims(ctx)
	if reason == Fits {
		reason = p.search(steps)
	}
	if reason != Fits {
		return Plan{Reason: reason, Shortage: p.plan.Shortage}
	}
	return p.finish()
}
