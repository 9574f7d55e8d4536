package placement

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// planner makes one plan, request by request. A copy of it can go its own way, which is how
// a search backtracks: nothing that it points to is changed in place.
type planner struct {
	Strategy
	request *Request
	node    *clusterstate.Node
	// free and usage are the node's own until a request has been placed.
	free  *allocator.Node
	usage *clusterstate.Usage
	// last is the request placed last. It is pending until another follows, since taking it
	// from free costs a copy, and most pods have only one request.
	last                allocator.Request
	lastGPUs            allocator.Set
	placed, lastPending bool
	// wholeGPUs counts the whole and shared GPUs so far, and parts the MIG devices and replicas.
	wholeGPUs, parts int
	// notFirst has the GPUs that the first claim request must not take, and avoid those that none may.
	notFirst, avoid allocator.Set
	// values has the attribute values to which the claims' constraints are bound so far.
	values []boundValue
	// pinsShares is set if the plan must say which request gets a share of which GPU.
	pinsShares bool
	plan       Plan
}

func newPlanner(r *Request, n *clusterstate.Node, strategy Strategy) planner {
	return planner{Strategy: strategy, request: r, node: n, free: n.Free(), usage: n.Usage()}
}

func (p *planner) run(ctx context.Context) Plan {
	r, n := p.request, p.node
	if r.invalid != nil {
		return Plan{Reason: InvalidClaim, Err: r.invalid, UsesDRA: true}
	}
	ofLimits := p.checkLimits()
	steps, ofClaims := p.checkClaims(ctx)
	var reason Reason
	switch {
	case ofLimits == AgentNotServing, ofLimits == TooManyReplicas:
		reason, p.plan.UsesDRA = ofLimits, false
	case ofClaims != ClaimsUnsatisfiable && n.ClaimsUnserved() && (p.plan.UsesDRA || r.NeedsAdminAccess(ctx, n)):
		reason = AgentNotServing
	case ofClaims != Fits:
		reason = ofClaims
	case ofLimits != Fits:
		reason = ofLimits
	default:
		reason = p.placeClaims(steps)
	}
	if reason == Fits && !p.placeLimits() {
		reason = NoPlacementFound
	}
	if reason != Fits {
		return Plan{Reason: reason, Shortage: p.plan.Shortage, Err: p.plan.Err, UsesDRA: p.plan.UsesDRA}
	}
	return p.finish()
}

func (p *planner) finish() Plan {
	if !p.placed {
		p.place(allocator.Request{})
	}
	plan, count := p.plan, p.wholeGPUs+p.parts
	plan.UsesGPUs, plan.OnGPUNode = count > 0, count == 0 && p.node.OffersGPUs()
	plan.Cost = p.Scarcity.Charge(plan.Cost, p.free, plan.GPUs)
	// A resource that the node does not list may be one that the scheduler is set to ignore.
	isListed := func(name corev1.ResourceName) bool {
		_, listed := p.node.Object.Status.Allocatable[name]
		return listed
	}
	switch {
	case p.request.nvlink && count > 1 && (p.parts > 0 || !p.free.Wiring.NVLinked(plan.GPUs)):
		plan.Reason = NotNVLinked
	case slices.ContainsFunc(p.request.Insufficient(p.node), isListed):
		plan.Reason = InsufficientResources
	}
	return plan
}

func (p *planner) noteShortage(s Shortage) {
	if known := p.plan.Shortage; known == nil || known.Matching > 0 && s.Matching == 0 {
		p.plan.Shortage = &s
	}
}

// checkLimits counts the devices for the limits that the node's device plugin serves.
func (p *planner) checkLimits() Reason {
	reason := Fits
	for i := range p.request.limits {
		l := &p.request.limits[i]
		resource := p.node.Resource(l.Name)
		if resource == nil {
			if l.viaDRA == nil {
				p.noteShortage(Shortage{Resource: l.Name, Needed: l.Total})
				reason = max(reason, InsufficientGPUs)
			}
			continue
		}
		asksForSeveral := func(c workload.ContainerLimit) bool { return c.Count > 1 }
		if l.Total > 1 && p.node.AllowsOnlyOne(l.Name) && slices.ContainsFunc(l.Containers, asksForSeveral) {
			p.noteShortage(Shortage{Resource: l.Name, Needed: l.Total, Matching: 1})
			reason = max(reason, TooManyReplicas)
			continue
		}
		free := p.node.Available(resource)
		if free >= l.Total {
			continue
		}
		p.noteShortage(Shortage{
			Resource: l.Name, Needed: l.Total, Matching: resource.Total, Free: free, Whole: resource.GPUs != 0,
		})
		switch {
		case resource.Overstated && resource.Offered == 0:
			reason = AgentNotServing
		case resource.Overstated:
			reason = max(reason, DevicesWithdrawn)
		default:
			reason = max(reason, InsufficientGPUs)
		}
	}
	return reason
}

// placeLimits places the limits that checkLimits has found room for.
func (p *planner) placeLimits() bool {
	var slots []allocator.Slots
	for i := range p.request.limits {
		l := &p.request.limits[i].Limit
		switch resource := p.node.Resource(l.Name); {
		case resource == nil:
		case resource.GPUs == 0:
			slots = append(slots, allocator.Slots{Name: string(l.Name), Count: l.Total})
			p.parts += l.Total
			p.plan.RepeatsDevice = p.plan.RepeatsDevice || p.repeatsDevice(l)
			p.chargeLastResorts(l)
		default:
			allowed := resource.GPUs
			if len(l.Containers) > 1 || p.request.nvlink && p.node.UsedOutside() != 0 {
				allowed = p.node.PredictGPUs(l, p.request.nvlink)
			}
			if _, ok := p.place(allocator.Request{GPUs: []int{l.Total}, Exclude: ^allowed}); !ok {
				return false
			}
			p.wholeGPUs += l.Total
		}
	}
	if len(slots) == 0 {
		return true
	}
	_, ok := p.place(allocator.Request{Slots: slots})
	return ok
}

// repeatsDevice reports whether a container would get several replicas of one device.
func (p *planner) repeatsDevice(l *workload.Limit) bool {
	if l.Total == 1 {
		return false
	}
	distinct := p.node.DevicesWithFreeReplicas(l.Name)
	needsMore := func(c workload.ContainerLimit) bool { return c.Count > distinct }
	return distinct > 0 && slices.ContainsFunc(l.Containers, needsMore)
}

func (p *planner) takeLast() {
	if p.lastPending {
		p.free, p.lastPending = p.free.Clone(), false
		p.free.Take(&p.last, p.lastGPUs)
	}
}

// place asks the allocator for one request, and adds the answer to the plan.
func (p *planner) place(request allocator.Request) (allocator.Set, bool) {
	p.takeLast()
	if !p.placed {
		// The GPUs are chosen even where CPU or memory is short, as preemption can free those.
		request.CPU = min(p.request.resources.MilliCPU, max(p.free.CPU, 0))
		request.Memory = min(p.request.resources.Memory, max(p.free.Memory, 0))
	}
	placement, fits := p.Policy.Place(p.free, &request, p.Forecast)
	if !fits {
		return 0, false
	}
	p.last, p.lastGPUs, p.placed, p.lastPending = request, placement.GPUs, true, true
	p.plan.GPUs |= placement.GPUs
	p.plan.Cost = p.plan.Cost.Add(placement.Cost)
	return placement.GPUs, true
}
