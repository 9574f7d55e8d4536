package placement

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// maxValueAttempts bounds the values of matchAttribute constraints that are tried on one node.
const maxValueAttempts = 256

// placeClaims gives each request in turn the devices that the policy likes best. If that leaves
// a later request none, it searches the other choices.
func (p *planner) placeClaims(steps []step) Reason {
	if len(steps) == 0 {
		return Fits
	}
	p.pinsShares = len(steps) > 1 && p.node.Pool.IsOurs()
	start, matching, attempts := *p, p.matchingConstraints(steps), maxValueAttempts
	if !p.placeBestValues(steps, matching, &attempts) {
		*p = start
		if p.searchWithoutLastResorts(steps) {
			return Fits
		}
		return p.search(steps)
	}
	// An early request may have taken the only other GPU that a later one could use.
	if other := start; len(steps) > 1 && p.plan.Cost.LastResorts() > 0 && other.searchWithoutLastResorts(steps) {
		*p = other
		return Fits
	}
	// The first request may have taken a GPU that the rest cannot link to. If so, start from another.
	trial := *p
	for p.request.nvlink && len(steps) > 1 && p.parts == 0 && !p.free.Wiring.NVLinked(p.plan.GPUs) {
		start.notFirst |= allocator.SetOf(trial.plan.claimed[0].Device.GPU)
		trial = start
		if !trial.placeBestValues(steps, matching, &attempts) || trial.parts > 0 {
			break
		}
		if trial.free.Wiring.NVLinked(trial.plan.GPUs) {
			*p = trial
		}
	}
	return Fits
}

// valueChoice is a matchAttribute constraint, and the values that its requests' devices have.
type valueChoice struct {
	constraint *resourceapi.DeviceConstraint
	values     []attributeValue
}

func (p *planner) matchingConstraints(steps []step) []valueChoice {
	var choices []valueChoice
	for _, s := range steps {
		for i := range s {
			for constraint := range p.constraintsOn(&s[i]) {
				if constraint.MatchAttribute != nil {
					choices = addValues(choices, constraint, &s[i])
				}
			}
		}
	}
	return choices
}

func addValues(choices []valueChoice, constraint *resourceapi.DeviceConstraint, o *option) []valueChoice {
	i := slices.IndexFunc(choices, func(c valueChoice) bool { return c.constraint == constraint })
	if i < 0 {
		i, choices = len(choices), append(choices, valueChoice{constraint: constraint})
	}
	for _, d := range slices.Concat(o.WholeGPUs, o.MIGDevices) {
		if value, has := valueOf(constraint, d); has && !slices.Contains(choices[i].values, value) {
			choices[i].values = append(choices[i].values, value)
		}
	}
	return choices
}

// placeBestValues places the steps under each value of the constraints, and keeps the cheapest plan.
func (p *planner) placeBestValues(steps []step, choices []valueChoice, attempts *int) bool {
	if len(choices) == 0 {
		return !slices.ContainsFunc(steps, func(s step) bool { return !p.placeStep(s) })
	}
	var best *planner
	for _, value := range choices[0].values {
		if *attempts <= 0 {
			break
		}
		*attempts--
		trial := *p
		trial.values = append(slices.Clip(p.values), boundValue{choices[0].constraint, value})
		placed := trial.placeBestValues(steps, choices[1:], attempts)
		if placed && (best == nil || trial.plan.Cost.Compare(best.plan.Cost) < 0) {
			best = &trial
		}
	}
	if best != nil {
		*p = *best
	}
	return best != nil
}

// placeStep places the first alternative that fits.
func (p *planner) placeStep(s step) bool {
	before := *p
	for i := range s {
		o := &s[i]
		if p.placeWholeGPUs(o) {
			return true
		}
		*p = before
		if p.placeMIGDevices(o) {
			return true
		}
		*p = before
	}
	return false
}

// assumeTolerated has the allocator take for healthy the GPUs whose taints an option tolerates.
// Other options stay off them, since canUse checks each one's own tolerations.
func (p *planner) assumeTolerated(o *option, gpus allocator.Set) {
	if len(o.tolerations) == 0 {
		return
	}
	p.free = p.free.Clone()
	for i := range gpus.All() {
		p.free.GPUs[i].Unhealthy = false
	}
}

// placeWholeGPUs places an option on undivided GPUs, or on shares of them.
func (p *planner) placeWholeGPUs(o *option) bool {
	var usable allocator.Set
	request := allocator.Request{GPUs: []int{o.needed()}}
	for _, d := range o.WholeGPUs {
		if p.canUse(o, d) {
			usable |= allocator.SetOf(d.GPU)
			request.ShareBytes = max(request.ShareBytes, d.ShareBytes(o.capacities))
		}
	}
	if !p.plan.Allocates() {
		usable &^= p.notFirst
	}
	count := request.GPUs[0]
	if usable.Len() < count {
		return false
	}
	if held := p.plan.GPUs; p.request.nvlink && held.Len()+count > 1 {
		// Only the GPUs that are best linked to those held will do.
		last := allocator.LastResort{GPUs: p.free.LastResort, NeedsNVLink: true}
		if (usable &^ held).Len() >= count {
			usable = p.free.Wiring.Extend(usable&^held, held, held.Len()+count, last) &^ held
		} else {
			usable = p.free.Wiring.Extend(usable, 0, count, last)
		}
	}
	p.assumeTolerated(o, usable)
	request.Exclude = ^usable
	gpus, ok := p.place(request)
	if !ok {
		return false
	}
	p.wholeGPUs += gpus.Len()
	return p.allocate(o, p.splitAmongRequests(o, gpus)...)
}

// splitAmongRequests orders a set's devices so that each of the requests that were merged into
// an option gets the best linked of those left.
func (p *planner) splitAmongRequests(o *option, gpus allocator.Set) []*clusterstate.Device {
	ordered := make([]*clusterstate.Device, 0, gpus.Len())
	for i := 0; gpus != 0; i++ {
		part := gpus
		if i < len(o.counts)-1 {
			part = p.free.Wiring.Best(gpus, o.counts[i])
		}
		gpus &^= part
		for _, d := range o.WholeGPUs {
			if part.Has(d.GPU) {
				ordered = append(ordered, d)
			}
		}
	}
	return ordered
}

func (p *planner) placeMIGDevices(o *option) bool {
	candidates, first := o.MIGDevices, len(p.plan.claimed)
	if o.needed() > 1 {
		// A constraint may rule out most of them, which need be found only once.
		candidates = p.usable(o, candidates)
	}
	if len(candidates) < o.needed() {
		return false
	}
	for range o.needed() {
		d := p.bestMIGDevice(o, candidates, p.plan.claimed[first:])
		if d == nil || !p.placeDevice(o, d) {
			return false
		}
	}
	return true
}

// placeDevice adds one device that the caller has chosen to the plan.
func (p *planner) placeDevice(o *option, d *clusterstate.Device) bool {
	request := allocator.Request{GPUs: []int{1}, Exclude: ^allocator.SetOf(d.GPU), MIG: d.IsMIG()}
	// The counters have decided that the device fits. The share only ranks it, so rounding must not refuse it.
	p.takeLast()
	share := p.node.GPUs[d.GPU].NominalThousandths(d)
	if bytes := d.ShareBytes(o.capacities); bytes > 0 && !d.IsMIG() {
		share = allocator.ShareOf(bytes, d.MemoryBytes)
	}
	request.Share = min(share, p.free.GPUs[d.GPU].Free)
	if d.IsMIG() {
		p.parts++
	} else {
		p.wholeGPUs++
	}
	p.assumeTolerated(o, allocator.SetOf(d.GPU))
	if request.Share > 0 {
		p.place(request)
	}
	p.plan.GPUs |= allocator.SetOf(d.GPU)
	return p.allocate(o, d)
}

// bestMIGDevice returns the MIG device that keeps the most other placements possible, or nil.
// Spread first takes the emptiest GPU. A last resort comes after all others, and one request never gets a device twice.
func (p *planner) bestMIGDevice(
	o *option, candidates []*clusterstate.Device, chosen []clusterstate.ClaimedDevice,
) *clusterstate.Device {
	var (
		best     *clusterstate.Device
		bestRank [3]int64
		// A GPU's devices are listed together, so these are worked out once for each GPU.
		index = -1
		free  int64
		used  []gpu.Placement
	)
	for _, d := range candidates {
		if !p.canUse(o, d) || positionOf(chosen, d) >= 0 {
			continue
		}
		g := &p.node.GPUs[d.GPU]
		if d.GPU != index {
			index, free, used = d.GPU, int64(p.usage.FreeShare(d.GPU)), used[:0]
			for _, other := range g.Devices {
				if other.IsMIG() && p.usage.InUse(other) {
					used = append(used, other.Placement)
				}
			}
		}
		cost, _ := allocator.MIGCost(g.MIGProfiles, used, d.Placement) // canUse has checked the place.
		lastResort := int64((p.free.LastResort & allocator.SetOf(d.GPU)).Len())
		rank := [3]int64{lastResort, cost, free}
		if p.Policy == allocator.Spread {
			rank = [3]int64{lastResort, -free, cost}
		}
		if best == nil || slices.Compare(rank[:], bestRank[:]) < 0 {
			best, bestRank = d, rank
		}
	}
	return best
}
