package defrag

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/workload"
)

// Stay says why a node that has GPU pods is not emptied.
type Stay struct {
	Node string
	// Err is a [NoPlanError], or one of the errors below.
	Err error
}

// Why a node is not emptied, other than for its pods.
var (
	ErrTakesPods = errors.New("it takes pods from nodes that are emptied")
	ErrHeld      = errors.New("it is held")
	ErrNotReady  = errors.New("it is not Ready, so its pods could not end")
)

// repackSteps is for a node whose pods do not all fit their best places. All nodes together get quickSteps.
const repackSteps = 100_000

// compaction is the state of one call of Compact.
type compaction struct {
	*search
	// stays is indexed like the sites. It is nil for a site that is emptied, or still might be.
	stays []error
	// isUsed is indexed like the sites, and set for those that have GPU pods and are not being emptied.
	isUsed     []bool
	moves      int
	spareSteps int
}

// Compact returns a plan for each node that can be emptied of GPU pods, and says why the others
// cannot. Each plan holds once those before it are carried out. mayEmpty, unless nil, picks the
// nodes to empty; any node that is in use may take their pods.
func (p *Planner) Compact(ctx context.Context, mayEmpty func(*clusterstate.Node) bool) ([]*Plan, []Stay) {
	c := &compaction{search: p.newWorld(ctx, nil).newSearch(), spareSteps: quickSteps}
	c.stays, c.isUsed = make([]error, len(c.sites)), make([]bool, len(c.sites))
	var picked []*site
	costs, isKept := make([]cost, len(c.sites)), make([]bool, len(c.sites))
	for i, s := range c.sites {
		pods := c.gpuPodsOf(s)
		c.isUsed[i], s.closed = len(pods) > 0, s.closed || s.hold != nil
		isKept[i] = true
		if len(pods) > 0 && (mayEmpty == nil || mayEmpty(p.Nodes[i])) {
			picked, c.stays[i], costs[i] = append(picked, s), c.whyNodeStays(s), c.newClearance(pods).cost
			isKept[i] = c.stays[i] != nil
		}
	}
	c.mayLeave = func(*resident) bool { return false }
	c.mayHost = func(s *site, _ *demand) bool { return c.isUsed[s.index] }
	// A node that takes a pod can no longer be emptied, so those that stay anyway are filled first.
	c.prefer = func(a, b *site) int {
		return compareBools(!isKept[a.index] && c.stays[a.index] == nil, !isKept[b.index] && c.stays[b.index] == nil)
	}
	order := slices.Clone(picked)
	slices.SortStableFunc(order, func(a, b *site) int {
		ca, cb := costs[a.index], costs[b.index]
		return cmp.Or(cmp.Compare(ca.moves, cb.moves), cmp.Compare(ca.share, cb.share), ca.compare(cb))
	})
	var plans []*Plan
	for _, s := range order {
		if c.stays[s.index] != nil {
			continue
		}
		var plan *Plan
		if plan, c.stays[s.index] = c.empty(s); plan != nil {
			plans = append(plans, plan)
		}
	}
	var stays []Stay
	for _, s := range picked {
		if err := c.stays[s.index]; err != nil {
			stays = append(stays, Stay{s.base.Name, err})
		}
	}
	return plans, stays
}

// gpuPodsOf lists the pods that keep a site from being empty.
func (w *world) gpuPodsOf(s *site) []*resident {
	return slices.DeleteFunc(slices.Clone(w.residentsOf(s)), func(r *resident) bool {
		return r.size.share == 0 || workload.IsTiedToNode(r.pod)
	})
}

func (c *compaction) whyNodeStays(s *site) error {
	switch {
	case s.hold != nil:
		return ErrHeld
	case clusterstate.IsNodeNotReady(s.base.Object):
		return ErrNotReady
	}
	var staying []StayingPod
	for _, r := range c.gpuPodsOf(s) {
		if reason := c.ownReason(r); reason != "" {
			staying = append(staying, StayingPod{r.pod, reason})
		}
	}
	if len(staying) > 0 {
		return staysError(staying...)
	}
	return nil
}

// empty plans one site's moves, and takes them as done.
func (c *compaction) empty(s *site) (*Plan, error) {
	victims := c.gpuPodsOf(s)
	if r, reason := overdraws(victims); r != nil {
		return nil, staysError(StayingPod{r.pod, reason})
	}
	if c.Policy.MaxMoves > 0 && c.moves+len(victims) > c.Policy.MaxMoves {
		return nil, &NoPlanError{Cause: TooManyMoves, Moves: len(victims)}
	}
	before := s.state
	s.state, c.isUsed[s.index] = c.rebuild(s, victims, nil), false
	o := c.findPlaces(victims)
	s.state = before
	if o == nil {
		c.isUsed[s.index] = true
		if c.homeless == nil {
			return nil, cmp.Or(c.ctx.Err(), error(&NoPlanError{Cause: Undecided}))
		}
		return nil, &NoPlanError{Cause: NoPlace, Node: s.base.Name, Homeless: c.homeless.pod}
	}
	plan := c.plan(o)
	plan.Empties, plan.Fewest = s.base.Name, true
	c.moves += len(victims)
	draw(victims, 1)
	s.setBase(o.states[s.index].Node)
	for _, p := range o.placed {
		p.site.setBase(o.states[p.site.index].Node)
		c.stays[p.site.index] = cmp.Or(c.stays[p.site.index], ErrTakesPods)
		if p.owner != "" {
			c.replicaSites()[p.owner] = append(c.replicaSites()[p.owner], p.site)
		}
	}
	return plan, nil
}

func (c *compaction) findPlaces(victims []*resident) *outcome {
	pending := make([]*demand, len(victims))
	for i, r := range victims {
		pending[i] = r.replacement()
	}
	slices.SortStableFunc(pending, compareDemands)
	var found *outcome
	done := func() bool {
		if o := c.outcome(); c.isProved(o) {
			found = o
		}
		return found != nil
	}
	c.homeless, c.thorough, c.steps = nil, false, quickSteps
	// No other choice helps the first pod, since it had all nodes to choose from.
	if c.place(pending, 0, done) || c.homeless == pending[0].victim || c.spareSteps <= 0 {
		return found
	}
	c.thorough, c.steps = true, repackSteps
	c.place(pending, 0, done)
	c.spareSteps -= repackSteps - c.steps
	return found
}
