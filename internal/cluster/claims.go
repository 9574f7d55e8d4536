package cluster

import (
	"context"
	"slices"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// step is one request for our devices, with the devices that it selects.
type step struct {
	claim   int
	options []option
}

type option struct {
	*deviceRequest
	*match
}

// placeClaims places what DRA serves on the node.
func (p *planner) placeClaims(ctx context.Context, n *Node) Verdict {
	steps, verdict := p.steps(ctx, n)
	p.plan.UsesDRA = verdict != Fits || len(steps) > 0
	if verdict != Fits {
		return verdict
	}
	if !p.countHeld() {
		return NoPlan
	}
	if len(steps) == 0 {
		return Fits
	}
	if len(p.free.GPUs) != len(p.devices.uses) {
		return NoPlan // A device plugin offers the GPUs as well.
	}
	var pins []pin
	for i := range p.demand.claims {
		for j := range p.demand.claims[i].matching {
			pins = append(pins, pin{claim: i, constraint: &p.demand.claims[i].matching[j]})
		}
	}
	if !p.placeSteps(mergeAlike(steps, pins), pins) {
		return NoPlan
	}
	return Fits
}

// placeSteps places the requests in turn. The first may take a GPU that the rest
// cannot link to, so for a pod that needs NVLink it starts again from another.
func (p *planner) placeSteps(steps []step, pins []pin) bool {
	start, attempts := *p, maxAttempts
	if !p.search(steps, pins, 0, &attempts) {
		return false
	}
	trial := *p
	for p.demand.nvlink && len(steps) > 1 && p.parts == 0 && !p.free.Wiring.NVLinked(p.plan.GPUs) {
		start.notFirst |= allocator.SetOf(p.devices.pool.devices[trial.plan.devices[0]].gpu)
		if trial = start; !trial.search(steps, pins, 0, &attempts) || trial.parts > 0 {
			break
		}
		if trial.free.Wiring.NVLinked(trial.plan.GPUs) {
			*p = trial
		}
	}
	return true
}

// steps lists the requests that our devices would serve, in the order in which
// Kubernetes allocates them.
func (p *planner) steps(ctx context.Context, n *Node) ([]step, Verdict) {
	var steps []step
	verdict := Fits
	add := func(claim int, request claimRequest) {
		s, v := p.newStep(ctx, claim, request)
		if verdict = max(verdict, v); v == Fits && len(s.options) > 0 {
			steps = append(steps, s)
		}
	}
	for i := range p.demand.claims {
		if claim := &p.demand.claims[i]; !claim.allocated {
			for _, request := range claim.requests {
				add(i, request)
			}
		}
	}
	for i := range p.demand.limits {
		if l := &p.demand.limits[i]; l.viaDRA != nil && n.offered(l.name) == nil && !slices.Contains(n.otherResources, l.name) {
			add(len(p.demand.claims), claimRequest{*l.viaDRA})
		}
	}
	return steps, verdict
}

// newStep keeps the alternatives that have enough devices with room. It keeps
// none for a request that another driver would serve.
func (p *planner) newStep(ctx context.Context, claim int, request claimRequest) (step, Verdict) {
	s, verdict := step{claim: claim}, NoDevices
	for i := range request {
		o := option{&request[i], noMatch}
		if p.devices != nil {
			o.match = p.devices.pool.match(ctx, o.selector)
		}
		switch {
		case o.failed:
			return s, NoPlan
		case p.withRoom(o) >= max(o.count(), 1):
			s.options, verdict = append(s.options, o), Fits
		case o.other || o.roams:
			return s, Fits
		}
	}
	return s, verdict
}

func (p *planner) withRoom(o option) int {
	count := 0
	for _, devices := range [...][]int{o.gpus, o.instances} {
		for _, index := range devices {
			if p.devices.hasRoom(index, o.deviceRequest) {
				count++
			}
		}
	}
	return count
}

// countHeld adds the devices of claims that are allocated already. It reports
// false if they are on another node.
func (p *planner) countHeld() bool {
	for i := range p.demand.claims {
		claim := &p.demand.claims[i]
		for _, name := range claim.held {
			p.plan.UsesDRA = true
			if p.devices == nil || p.devices.pool.node != claim.node {
				return false
			}
			devices := p.devices.pool.devices
			if index := p.devices.pool.indexOf(name); index < 0 || devices[index].isMIG() {
				p.parts++
			} else {
				p.whole++
				p.plan.GPUs |= allocator.SetOf(devices[index].gpu)
			}
		}
	}
	return true
}

// mergeAlike joins neighbours that ask for the same undivided devices, so that
// they get one well-linked set.
func mergeAlike(steps []step, pins []pin) []step {
	merged := steps[:1]
	for _, s := range steps[1:] {
		last := &merged[len(merged)-1]
		if !alike(*last, s, pins) {
			merged = append(merged, s)
			continue
		}
		joined := *last.options[0].deviceRequest
		joined.parts = slices.Concat(joined.parts, s.options[0].parts)
		last.options[0].deviceRequest = &joined
	}
	return merged
}

func alike(a, b step, pins []pin) bool {
	plain := func(s step) bool {
		o := s.options[0]
		return len(s.options) == 1 && len(o.parts) > 0 && o.memoryBytes == 0 && len(o.minimums)+len(o.tolerations) == 0
	}
	return plain(a) && plain(b) && a.options[0].selector == b.options[0].selector &&
		!slices.ContainsFunc(pins, func(p pin) bool { return p.covers(a.claim, a.options[0]) != p.covers(b.claim, b.options[0]) })
}

// placeStep places the first alternative that fits.
func (p *planner) placeStep(s step, pins []pin) bool {
	for _, o := range s.options {
		allowed := func(index int) bool {
			return !p.avoid.Has(p.devices.pool.devices[index].gpu) && !slices.ContainsFunc(pins, func(pin pin) bool {
				value, _ := pin.valueOf(p.devices.pool.devices[index].api)
				return pin.covers(s.claim, o) && value != pin.value
			})
		}
		before := *p
		p.tolerate(o)
		if p.placeGPUs(o, allowed) {
			return true
		}
		if p.placeInstances(o, allowed) {
			return true
		}
		*p = before
	}
	return false
}

// tolerate counts as healthy the GPUs whose taints a request tolerates. Other
// requests stay off them, since hasRoom checks each one's own tolerations.
func (p *planner) tolerate(o option) {
	if len(o.tolerations) == 0 {
		return
	}
	p.free = p.free.Clone()
	for _, index := range slices.Concat(o.gpus, o.instances) {
		if p.devices.hasRoom(index, o.deviceRequest) {
			p.free.GPUs[p.devices.pool.devices[index].gpu].Unhealthy = false
		}
	}
}

func (p *planner) placeGPUs(o option, allowed func(int) bool) bool {
	devices := p.devices.pool.devices
	request := allocator.Request{GPUs: []int{o.count()}, Exclude: ^allocator.Set(0)}
	if len(o.parts) == 0 {
		request.GPUs[0] = len(o.gpus)
	}
	for _, index := range o.gpus {
		if p.devices.hasRoom(index, o.deviceRequest) && allowed(index) {
			request.Exclude &^= allocator.SetOf(devices[index].gpu)
			if devices[index].Shareable {
				request.ShareBytes = o.memoryBytes
			}
		}
	}
	if len(p.plan.devices) == 0 {
		request.Exclude |= p.notFirst
	}
	if request.Exclude == ^allocator.Set(0) {
		return false
	}
	if p.demand.nvlink && p.plan.GPUs.Len()+request.GPUs[0] > 1 {
		request.Exclude = ^extendBy(p.free.Wiring, ^request.Exclude, p.plan.GPUs, request.GPUs[0])
	}
	gpus, ok := p.place(p.Policy, request)
	if !ok {
		return false
	}
	p.whole += gpus.Len()
	p.allocate(o.deviceRequest, p.dealOut(o, gpus)...)
	return true
}

// extendBy returns count of the free GPUs, best linked to those already held.
func extendBy(wiring *allocator.Wiring, free, held allocator.Set, count int) allocator.Set {
	if (free &^ held).Len() < count {
		return wiring.Best(free, count)
	}
	return extend(wiring, free&^held, held, held.Len()+count) &^ held
}

// dealOut orders a set's devices so that each part of a merged request gets the
// best of those left.
func (p *planner) dealOut(o option, gpus allocator.Set) []int {
	ordered := make([]int, 0, gpus.Len())
	for part := 0; gpus != 0; part++ {
		hand := gpus
		if part < len(o.parts)-1 {
			hand = p.free.Wiring.Best(gpus, o.parts[part])
		}
		gpus &^= hand
		for _, index := range o.gpus {
			if hand.Has(p.devices.pool.devices[index].gpu) {
				ordered = append(ordered, index)
			}
		}
	}
	return ordered
}

func (p *planner) placeInstances(o option, allowed func(int) bool) bool {
	count := o.count()
	if len(o.parts) == 0 {
		count = len(o.instances)
	}
	for range count {
		index := p.bestInstance(o, allowed)
		if index < 0 {
			return false
		}
		d := &p.devices.pool.devices[index]
		share := min(d.share, p.devices.uses[d.gpu].free)
		request := allocator.Request{GPUs: []int{1}, Share: max(share, 1), MIG: true, Exclude: ^allocator.SetOf(d.gpu)}
		if _, ok := p.place(p.Policy, request); !ok {
			return false
		}
		p.parts++
		p.allocate(o.deviceRequest, index)
	}
	return count > 0
}

// bestInstance returns the MIG device that keeps the most possible, or -1.
// Spread first takes the emptiest GPU.
func (p *planner) bestInstance(o option, allowed func(int) bool) int {
	best, bestRank := -1, [2]int64{}
	for _, index := range o.instances {
		if !p.devices.hasRoom(index, o.deviceRequest) || !allowed(index) {
			continue
		}
		d := &p.devices.pool.devices[index]
		use := &p.devices.uses[d.gpu]
		cost, _ := allocator.MIGCost(p.devices.pool.gpus[d.gpu].profiles, use.instances, d.Placement) // hasRoom has checked the place.
		rank := [2]int64{cost, int64(use.free)}
		if p.Policy == allocator.Spread {
			rank = [2]int64{-int64(use.free), cost}
		}
		if best < 0 || slices.Compare(rank[:], bestRank[:]) < 0 {
			best, bestRank = index, rank
		}
	}
	return best
}
