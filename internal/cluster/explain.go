package cluster

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Holding returns the same devices with the given allocations and no others.
func (d *Devices) Holding(results []*resourceapi.DeviceRequestAllocationResult) *Devices {
	if d == nil {
		return nil
	}
	var allocations []allocation
	for _, result := range results {
		index := d.pool.indexOf(result.Device)
		memory := result.ConsumedCapacity[schema.CapacityMemory]
		switch {
		case index < 0:
		case result.ShareID == nil:
			allocations = append(allocations, allocation{index, exclusive})
		case memory.Sign() > 0:
			allocations = append(allocations, allocation{index, memory.Value()})
		}
	}
	return newDevices(d.pool, allocations)
}

// PublishedGPU is a GPU as a node's slices describe it.
type PublishedGPU struct {
	UUID, Model string
	MemoryBytes int64
	Devices     []*resourceapi.Device
}

// GPUs lists the published GPUs by index. A gap in the indexes has no UUID.
func (d *Devices) GPUs() []PublishedGPU {
	if d == nil {
		return nil
	}
	gpus := make([]PublishedGPU, len(d.pool.gpus))
	for i, g := range d.pool.gpus {
		gpus[i] = PublishedGPU{UUID: g.uuid, Model: g.model, MemoryBytes: g.memoryBytes}
	}
	for _, device := range d.pool.devices {
		gpus[device.gpu].Devices = append(gpus[device.gpu].Devices, device.api)
	}
	return gpus
}

// LabelledModel is a node's model as GPU Feature Discovery names it.
func LabelledModel(node *corev1.Node) string { return node.Labels[labelProduct] }

// Supply sets one of a pod's limits or claim requests against a node.
type Supply struct {
	// Resource is set for a limit, and Request for a request of a claim.
	Resource corev1.ResourceName
	Request  string
	// Needed counts devices. Matching counts those of the node that are of the
	// kind, and Free those of them that could be had now.
	Needed, Matching, Free int
	// Whole is set if each of them is an undivided GPU.
	Whole bool
	// ShareBytes is the memory that a share needs of each device. FreeBytes is
	// what the matching devices have left, and MostBytes the most on one.
	ShareBytes, FreeBytes, MostBytes int64
	// Err is set if a selector cannot be evaluated on some device.
	Err error
}

// Supplies has an entry for each limit and for each request that is still to be
// allocated, in the same order on every node. The object is the one that the
// node was made from.
func (n *Node) Supplies(ctx context.Context, object *corev1.Node, d *Demand) []Supply {
	var supplies []Supply
	for i := range d.limits {
		supplies = append(supplies, n.limitSupply(ctx, object, &d.limits[i]))
	}
	// Plain requests for the same devices compete, so they count as one.
	first := map[*selector]int{}
	for i := range d.claims {
		for _, request := range d.claims[i].requests {
			if d.claims[i].allocated {
				continue
			}
			s, r := n.requestSupply(ctx, request), &request[0]
			if len(request) == 1 && r.memoryBytes == 0 && len(r.minimums)+len(r.tolerations) == 0 {
				if at, seen := first[r.selector]; seen {
					supplies[at].Needed += s.Needed
					continue
				}
				first[r.selector] = len(supplies)
			}
			supplies = append(supplies, s)
		}
	}
	return supplies
}

func (n *Node) limitSupply(ctx context.Context, object *corev1.Node, l *limitDemand) Supply {
	s := Supply{Needed: l.total}
	switch offer := n.offered(l.name); {
	case slices.Contains(n.otherResources, l.name):
		s.Matching, s.Free = l.total, l.total
	case offer == nil && l.viaDRA != nil:
		s = n.deviceSupply(ctx, l.viaDRA)
	case offer == nil:
	case offer.gpus != 0:
		s.Matching, s.Free, s.Whole = offer.gpus.Len(), n.available(offer), true
	default:
		slots := n.free.Slots[slices.IndexFunc(n.free.Slots, func(s allocator.Slots) bool { return s.Name == string(l.name) })]
		s.Matching, s.Free = allocatable(object, l.name), max(slots.Count, 0)
	}
	s.Resource = l.name
	return s
}

// requestSupply takes the alternative that is nearest to being served.
func (n *Node) requestSupply(ctx context.Context, request claimRequest) Supply {
	best := n.deviceSupply(ctx, &request[0])
	for i := 1; i < len(request) && best.Err == nil; i++ {
		if s := n.deviceSupply(ctx, &request[i]); best.Matching == 0 || s.Matching > 0 && s.Needed-s.Free < best.Needed-best.Free {
			best = s
		}
	}
	return best
}

func (n *Node) deviceSupply(ctx context.Context, r *deviceRequest) Supply {
	s, m := Supply{Request: r.name, Needed: max(r.count(), 1), ShareBytes: r.memoryBytes}, noMatch
	if n.devices != nil {
		m = n.devices.pool.match(ctx, r.selector)
	}
	if m.failed {
		s.Err = n.devices.pool.selectorError(ctx, r.selector)
	}
	for _, index := range slices.Concat(m.gpus, m.instances) {
		device := &n.devices.pool.devices[index]
		if !device.isLargeEnough(r) {
			continue
		}
		s.Matching++
		if n.devices.hasRoom(index, r) {
			s.Free++
		}
		if use := &n.devices.uses[device.gpu]; device.Shareable && len(use.instances) == 0 && tolerates(r.tolerations, device.api.Taints) {
			left := max(device.MemoryBytes-n.devices.bytes[index], 0)
			s.FreeBytes, s.MostBytes = s.FreeBytes+left, max(s.MostBytes, left)
		}
	}
	if len(r.parts) == 0 {
		s.Needed = max(s.Matching, 1)
	}
	s.Whole = len(m.gpus) > 0 && len(m.instances) == 0 && r.memoryBytes == 0
	if m.other || r.roams {
		s.Matching, s.Free = s.Needed, s.Needed // Another driver's devices are not counted.
	}
	return s
}

func (p *pool) selectorError(ctx context.Context, s *selector) error {
	for i := range p.devices {
		if _, err := s.matches(ctx, schema.DriverName, p.devices[i].api); err != nil {
			return err
		}
	}
	return nil
}
