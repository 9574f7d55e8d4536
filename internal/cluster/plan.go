package cluster

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// Verdict says whether a pod fits a node.
type Verdict int

// The verdicts. The first four are predictions.
const (
	// Fits means that the node has all that the pod asks for.
	Fits Verdict = iota
	// Crowded means that it has the GPUs, but too little CPU or memory.
	Crowded
	// Unlinked means that it has the GPUs, but not NVLinked as the pod needs.
	Unlinked
	// NoPlan means that no GPUs were found for the pod.
	NoPlan
	// NoDevices means that Kubernetes cannot allocate the pod's claims here.
	NoDevices
	// Withdrawn means that too few GPUs are left, though Kubernetes has yet to hear of it.
	Withdrawn
	// Unserved means that no agent would give the pod its GPUs.
	Unserved
)

// Plan is what a pod would get on a node.
type Plan struct {
	Verdict Verdict
	// Cost ranks the plans of one demand, lowest first. It is set if Placed.
	Cost allocator.Cost
	// GPUs has those that the pod would use, wholly or in part. It leaves out a
	// device plugin's MIG devices and replicas.
	GPUs allocator.Set
	// UsesGPUs is set if the pod would get a GPU or any part of one.
	UsesGPUs bool
	// OnGPUNode is set if the pod would use none of the GPUs that the node has.
	OnGPUNode bool
	// UsesDRA is set if the pod asks for GPUs that DRA hands out here.
	UsesDRA bool
	// Repeats is set if a container would get several time-sliced replicas of one device.
	Repeats bool
	// BesideReplica is set if the pod would share a GPU with another of its
	// ReplicaSet or StatefulSet. Only [Node.PlanReplica] sets it.
	BesideReplica bool

	// devices has the DRA devices to allocate, in the order of the requests.
	devices []int
}

// Placed reports whether the plan has all the GPUs that the pod needs.
func (p *Plan) Placed() bool { return p.Verdict <= Crowded }

// Compare orders the plans of one pod, the best first and those without GPUs for it last. A pod
// that needs no GPU prefers a node without any to one whose GPUs are taken, as those come free again.
func (p *Plan) Compare(other *Plan) int {
	switch {
	case p.Placed() != other.Placed():
		return cmp.Compare(p.Verdict, other.Verdict)
	case !p.Placed():
		return 0
	case p.OnGPUNode == other.OnGPUNode:
		return p.Cost.Compare(other.Cost)
	case p.OnGPUNode:
		return 1
	}
	return -1
}

// Allocates reports whether the plan chooses DRA devices.
func (p *Plan) Allocates() bool { return len(p.devices) > 0 }

// Strategy is how plans are chosen.
type Strategy struct {
	Policy allocator.Policy
	// Forecast is only for allocator.Lookahead.
	Forecast *allocator.Forecast
}

// planner makes one plan, request by request.
type planner struct {
	Strategy
	demand *Demand
	// free and devices are the node's own until a request has been taken.
	free    *allocator.Node
	devices *Devices
	// cpu and memory go with the first request.
	cpu, memory int64
	// last is the request placed last, which only a further one needs taken.
	last     allocator.Request
	lastGPUs allocator.Set
	placed   bool
	// whole and parts count the GPUs, and the MIG devices or replicas.
	whole, parts int
	// notFirst has the GPUs that the first claim request must leave.
	notFirst allocator.Set
	// avoid has the GPUs that no claim request may take.
	avoid allocator.Set
	plan  Plan
}

// Plan says what a pod would get on the node. It may be called concurrently.
func (n *Node) Plan(ctx context.Context, d *Demand, strategy Strategy) Plan {
	p := planner{Strategy: strategy, demand: d, free: &n.free, devices: n.devices}
	return p.planOn(ctx, n)
}

func (p *planner) planOn(ctx context.Context, n *Node) Plan {
	d := p.demand
	if d.fault != nil {
		return Plan{Verdict: NoDevices, UsesDRA: true}
	}
	if d.hasLimitOn(n.withdrawn.closed) {
		return Plan{Verdict: Unserved}
	}
	// The GPUs are worked out even where CPU is short, as preemption can free it.
	p.cpu, p.memory = min(d.cpu, max(n.free.CPU, 0)), min(d.memory, max(n.free.Memory, 0))
	crowded := p.cpu < d.cpu || p.memory < d.memory

	verdict := p.placeClaims(ctx, n)
	switch {
	case n.withdrawn.claims && verdict != NoDevices && (p.plan.UsesDRA || n.ServesAdminAccess(ctx, d)):
		verdict = Unserved
	case verdict == Fits:
		verdict = p.placeLimits(n)
	}
	if verdict != Fits {
		return Plan{Verdict: verdict, UsesDRA: p.plan.UsesDRA}
	}
	if !p.placed {
		p.place(p.Policy, allocator.Request{})
	}

	plan := p.plan
	plan.UsesGPUs = p.whole+p.parts > 0
	plan.OnGPUNode = !plan.UsesGPUs && n.HasGPUs()
	switch {
	case d.nvlink && p.whole+p.parts > 1 && (p.parts > 0 || !n.free.Wiring.NVLinked(plan.GPUs)):
		plan.Verdict = Unlinked
	case crowded:
		plan.Verdict = Crowded
	}
	return plan
}

// placeLimits places what the node's device plugin serves.
func (p *planner) placeLimits(n *Node) Verdict {
	short := NoPlan
	if p.demand.hasLimitOn(n.withdrawn.reduced) {
		short = Withdrawn
	}
	var slots []allocator.Slots
	for i := range p.demand.limits {
		l := &p.demand.limits[i]
		switch offer := n.offered(l.name); {
		case offer == nil:
			if l.viaDRA == nil {
				return short
			}
		case offer.gpus == 0:
			slots = append(slots, allocator.Slots{Name: string(l.name), Count: l.total})
			p.parts += l.total
			p.plan.Repeats = p.plan.Repeats || l.total > 1 && n.slotUse != nil && n.slotUse().repeats(&l.limit)
		case l.total > offer.left:
			return short
		default:
			allowed := offer.gpus
			if len(l.containers) > 1 {
				allowed = l.predict(n.free.Wiring, allowed&n.usable())
			}
			if _, ok := p.place(p.Policy, allocator.Request{GPUs: []int{l.total}, Exclude: ^allowed}); !ok {
				return short
			}
			p.whole += l.total
		}
	}
	if len(slots) > 0 {
		if _, ok := p.place(p.Policy, allocator.Request{Slots: slots}); !ok {
			return short
		}
	}
	return Fits
}

// place asks the allocator for one request, and adds the answer to the plan.
func (p *planner) place(policy allocator.Policy, request allocator.Request) (allocator.Set, bool) {
	if p.placed {
		p.free = p.free.Clone()
		p.free.Take(&p.last, p.lastGPUs)
		p.last, p.lastGPUs = allocator.Request{}, 0
	} else {
		request.CPU, request.Memory = p.cpu, p.memory
	}
	placement, fits := policy.Place(p.free, &request, p.Forecast)
	if !fits {
		return 0, false
	}
	p.last, p.lastGPUs, p.placed = request, placement.GPUs, true
	p.plan.GPUs |= placement.GPUs
	p.plan.Cost = p.plan.Cost.Add(placement.Cost)
	return placement.GPUs, true
}

// allocate adds DRA devices to the plan.
func (p *planner) allocate(r *deviceRequest, devices ...int) {
	p.devices = p.devices.clone()
	for _, index := range devices {
		p.devices.allocate(allocation{index, p.devices.pool.devices[index].takes(r)})
	}
	// Clip, since copies of the planner share the array.
	p.plan.devices = append(slices.Clip(p.plan.devices), devices...)
}
