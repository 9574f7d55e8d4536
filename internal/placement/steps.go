package placement

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// step is one request for the node's GPUs or MIG devices, with those of its alternatives that have enough.
type step []option

// option is one alternative of a request, with the devices that it selects.
type option struct {
	*deviceRequest
	*clusterstate.Selection
	// claim is the position of the request's claim. The limits come after the last.
	claim    int
	resource corev1.ResourceName
	// hasFallback is set if a later alternative, which the step leaves out, could get other devices.
	hasFallback bool
}

// mayUseOtherDevices reports whether devices that the planner does not place could serve the request.
func (o *option) mayUseOtherDevices() bool { return o.MatchesOther || o.nonLocal || o.hasFallback }

// needed counts the devices that the option takes.
func (o *option) needed() int {
	if len(o.counts) > 0 {
		return o.count()
	}
	// A request for all devices leaves out those that are too small.
	count := 0
	for _, d := range slices.Concat(o.WholeGPUs, o.MIGDevices) {
		if d.IsLargeEnough(o.capacities) {
			count++
		}
	}
	return max(count, 1)
}

// checkClaims lists the requests that our devices would serve, in the order in which Kubernetes
// allocates them, and counts the devices for each.
func (p *planner) checkClaims(ctx context.Context) ([]step, Reason) {
	var steps []step
	reason := Fits
	add := func(alternatives []deviceRequest, claim int, resource corev1.ResourceName) {
		s, why := p.newStep(ctx, alternatives, option{claim: claim, resource: resource})
		if len(s) > 0 {
			steps = append(steps, s)
		}
		if why != Fits && reason != ClaimsUnsatisfiable {
			reason = why
		}
	}
	for i := range p.request.claims {
		if claim := &p.request.claims[i]; !claim.allocated {
			for _, alternatives := range claim.requests {
				add(alternatives, i, "")
			}
		}
	}
	for i := range p.request.limits {
		if l := &p.request.limits[i]; l.isServedByDRA(p.node) {
			for _, request := range p.requestsOf(ctx, l) {
				add([]deviceRequest{request}, len(p.request.claims), l.Name)
			}
		}
	}
	p.plan.UsesDRA = reason != Fits || len(steps) > 0
	if reason != Fits {
		return nil, reason
	}
	steps, reason = p.merge(steps)
	isHere := p.countAllocated()
	if isHere || reason == ClaimsUnsatisfiable {
		return steps, reason
	}
	// Kubernetes searches such a node for the other claims all the same, unless that is known to be in vain.
	if len(steps) > 1 && p.search(steps) == ClaimsUnsatisfiable {
		return nil, ClaimsUnsatisfiable
	}
	return nil, AllocatedElsewhere
}

// requestsOf returns one request for a whole limit, unless its containers could share a device.
func (p *planner) requestsOf(ctx context.Context, l *limitRequest) []deviceRequest {
	if len(l.viaDRA.counts) == 1 || !isSharedByDefault(p.node.Pool.Select(ctx, l.viaDRA.selector)) {
		return []deviceRequest{*l.viaDRA}
	}
	requests := slices.Repeat([]deviceRequest{*l.viaDRA}, len(l.viaDRA.counts))
	for i := range requests {
		requests[i].counts = l.viaDRA.counts[i : i+1]
	}
	return requests
}

// newStep returns no step for a request that another driver would serve.
func (p *planner) newStep(ctx context.Context, alternatives []deviceRequest, o option) (step, Reason) {
	var s step
	var nearest Shortage
	for i := range alternatives {
		o.deviceRequest = &alternatives[i]
		o.Selection = p.node.Pool.Select(ctx, o.selector)
		switch {
		case o.Err != nil:
			p.plan.Err = o.Err
			return nil, InvalidClaim
		case p.node.Pool.HasGPUs() && !p.node.UsesPool() && len(o.WholeGPUs)+len(o.MIGDevices) > 0:
			return nil, NoPlacementFound // A device plugin offers the GPUs as well.
		}
		supply := p.supplyOf(&o)
		switch {
		case supply.Free >= supply.Needed:
			s = append(s, o)
		case o.mayUseOtherDevices():
			for j := range s {
				s[j].hasFallback = true
			}
			return s, Fits
		case nearest.Matching == 0 || supply.Matching > 0 && supply.Needed-supply.Free < nearest.Needed-nearest.Free:
			nearest = supply
		}
	}
	if len(s) == 0 {
		if len(alternatives) == 1 && isExclusive(step{o}) {
			nearest.Needed = max(nearest.Needed, p.request.claimedWith(o.selector))
		}
		p.noteShortage(nearest)
		return nil, ClaimsUnsatisfiable
	}
	return s, Fits
}

// claimedWith counts the devices that the pod's unallocated claims simply ask for with one selector.
func (r *Request) claimedWith(selector *selector) int {
	count := 0
	for _, claim := range r.claims {
		for _, alternatives := range claim.requests {
			first := &alternatives[0]
			if !claim.allocated && len(alternatives) == 1 && first.selector == selector && first.isPlain() {
				count += first.count()
			}
		}
	}
	return count
}

// supplyOf counts an option's devices. It stops once it has found enough,
// so the counts are complete only for a shortage.
func (p *planner) supplyOf(o *option) Shortage {
	s := Shortage{Resource: o.resource, Request: o.name, Needed: o.needed(), ShareBytes: o.memoryBytes()}
	s.Whole = len(o.WholeGPUs) > 0 && len(o.MIGDevices) == 0 && s.ShareBytes == 0 && !isSharedByDefault(o.Selection)
	for _, devices := range [...][]*clusterstate.Device{o.WholeGPUs, o.MIGDevices} {
		for _, d := range devices {
			if !d.IsLargeEnough(o.capacities) {
				continue
			}
			s.Matching++
			if !d.Tolerated(o.tolerations) {
				continue
			}
			if p.usage.HasRoom(d, o.capacities) {
				s.Free++
			}
			if s.Free >= s.Needed {
				return s
			}
			if s.ShareBytes > 0 {
				left := p.usage.CapacityLeft(d, schema.CapacityMemory)
				s.FreeBytes, s.MostBytes = s.FreeBytes+left, max(s.MostBytes, left)
			}
		}
	}
	return s
}

// countAllocated adds the devices of claims that are allocated already. It reports false if
// they are on another node.
func (p *planner) countAllocated() bool {
	for i := range p.request.claims {
		claim := &p.request.claims[i]
		for _, name := range claim.held {
			p.plan.UsesDRA = true
			if p.node.Pool == nil || p.node.Name != claim.pool {
				return false
			}
			if d := p.node.Pool.Device(name); d == nil || d.IsMIG() {
				p.parts++
			} else {
				p.wholeGPUs++
				p.plan.GPUs |= allocator.SetOf(d.GPU)
			}
		}
	}
	return true
}

// merge joins neighbours that compete for the same devices, so that they are counted together
// and get one well-linked set.
func (p *planner) merge(steps []step) ([]step, Reason) {
	merged := steps[:min(len(steps), 1)]
	for _, s := range steps[len(merged):] {
		last := merged[len(merged)-1]
		competes := isExclusive(last) && isExclusive(s) && last[0].selector == s[0].selector
		if !competes || !p.sameConstraints(&last[0], &s[0]) {
			merged = append(merged, s)
			continue
		}
		joined := *last[0].deviceRequest
		joined.counts = slices.Concat(joined.counts, s[0].counts)
		last[0].deviceRequest, last[0].hasFallback = &joined, last[0].hasFallback || s[0].hasFallback
	}
	if len(merged) == len(steps) {
		return merged, Fits
	}
	for _, s := range merged {
		if supply := p.supplyOf(&s[0]); supply.Free < supply.Needed {
			if s[0].mayUseOtherDevices() {
				return nil, NoPlacementFound
			}
			p.noteShortage(supply)
			return nil, ClaimsUnsatisfiable
		}
	}
	return merged, Fits
}

// isExclusive reports whether a step simply asks for some devices to itself.
func isExclusive(s step) bool {
	return len(s) == 1 && s[0].isPlain() && !isSharedByDefault(s[0].Selection)
}

// isPlain reports whether a request is for a number of devices, with no capacity or toleration.
func (r *deviceRequest) isPlain() bool {
	return len(r.counts) > 0 && len(r.capacities)+len(r.tolerations) == 0
}

func isSharedByDefault(s *clusterstate.Selection) bool {
	shared := (*clusterstate.Device).IsSharedByDefault
	return slices.ContainsFunc(s.WholeGPUs, shared) || slices.ContainsFunc(s.MIGDevices, shared)
}
