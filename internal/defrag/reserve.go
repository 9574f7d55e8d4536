package defrag

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// DefaultReserveMaxGPUs is the default of the most GPUs that reserved nodes have together.
const DefaultReserveMaxGPUs = 64

// Why a target needs no nodes held for it.
var (
	ErrNotLarge = errors.New("any GPU that comes free would start it")
	ErrFits     = errors.New("it fits already")
)

// NearestToFree returns the nodes to hold for a target until their pods have ended, which have
// at most maxGPUs together. Of equal nodes it keeps those that are reserved for the target already.
// The error says why holding nodes cannot help.
func (p *Planner) NearestToFree(ctx context.Context, target *Target, maxGPUs int) ([]Start, error) {
	g, err := p.newGoal(ctx, target)
	if err != nil {
		return nil, err
	}
	isOwn := func(s *site) bool {
		return s.hold != nil && s.hold.Reason == hold.Reserve && s.hold.For == target.Workload()
	}
	nearest := func(mayHost func(*search, *site) bool) *outcome {
		s := g.newSearch()
		s.mayLeave, s.costOf = g.mayWaitFor, costOfWaiting
		s.mayHost = func(site *site, _ *demand) bool { return mayHost(s, site) }
		s.prefer = func(a, b *site) int { return compareBools(isOwn(b), isOwn(a)) }
		return g.waitFor(s)
	}
	isOpen := func(_ *search, s *site) bool { return s.hold == nil || isOwn(s) }
	o := nearest(func(search *search, s *site) bool { return isOpen(search, s) && search.gpusWith(s) <= maxGPUs })
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	// Nodes that have come free stay held until the target has them.
	case o != nil && len(o.victims()) == 0 && !slices.ContainsFunc(g.sites, isOwn):
		return nil, ErrFits
	case o != nil && !g.isLarge(o):
		return nil, ErrNotLarge
	case o != nil:
		if err := g.prove(o.victims(), o.placed); err != nil {
			return nil, err
		}
		return g.plan(o).Starts, nil
	case nearest(isOpen) != nil:
		return nil, fmt.Errorf("its nodes would have more than the %d GPUs that may be held", maxGPUs)
	case nearest(func(*search, *site) bool { return true }) != nil:
		return nil, &NoPlanError{Cause: NodesHeld}
	}
	return nil, &NoPlanError{Cause: NeverFits}
}

// mayWaitFor is false of the target's own pods, which may be waiting for it in turn.
func (g *goal) mayWaitFor(r *resident) bool {
	return mayEnd(r) && !workload.Same(r.pod, g.target.Pods[0])
}

func costOfWaiting(r *resident) cost {
	// A pod without GPUs must end too, and counts as little.
	c := cost{share: max(r.size.share, 1)}
	if r.pod.Spec.RestartPolicy != corev1.RestartPolicyNever && r.pod.Spec.RestartPolicy != corev1.RestartPolicyOnFailure {
		c.obstacles = c.share
	}
	return c
}

// gpusWith counts the GPUs of the sites that are chosen so far, and of one more.
func (s *search) gpusWith(next *site) int {
	gpus := len(next.base.GPUs)
	for _, p := range s.placed {
		if p.site != next && p.site.state.arrivals[0] == p.demand {
			gpus += len(p.site.base.GPUs)
		}
	}
	return gpus
}

// isLarge is true of more than one GPU in all, and of a whole one that small pods keep sharing.
func (g *goal) isLarge(o *outcome) bool {
	total := 0
	for _, p := range o.placed {
		total += g.shareOn(p.site, p.demand)
	}
	isPart := func(r *resident) bool { return r.size.share > 0 && r.size.share < allocator.Whole }
	// The node stays held after the last share has gone, until the pod has it.
	isShared := slices.ContainsFunc(o.victims(), isPart) || o.placed[0].site.hold != nil
	return total > allocator.Whole || total == allocator.Whole && isShared
}
