package placement

import (
	"cmp"
	"math"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// problem is a pod's requests on one node, reduced to numbers that a search can change and restore quickly.
// It is never stricter than Kubernetes' allocator, so a problem without a solution proves that the pod does not fit.
type problem struct {
	// alternatives has each request's, the most wanted first. Equal ones share an address.
	alternatives [][]*demand
	// demands has each once.
	demands []*demand
	// cells is all that a choice of device changes: what a counter has left, and how many of the
	// pod's requests have a device, have a value of a constraint, or are under a constraint.
	cells []int64
	// kinds counts the kinds of counter.
	kinds int
}

// demand asks for count different devices among its candidates, which are in the order of their GPUs.
type demand struct {
	id, count   int
	candidates  []candidate
	constraints []constraint
	// leastBytes is the memory that its smallest candidate takes.
	leastBytes int64
}

// constraint is a matchAttribute or distinctAttribute constraint.
type constraint struct {
	// cell counts the devices that were taken under it.
	cell       int
	isDistinct bool
}

// candidate is a device that could serve a demand, if the pod's other requests leave it room.
type candidate struct {
	device *clusterstate.Device
	// holders is the cell of the device, and values has the cell of its value under each of the demand's constraints.
	holders int
	values  []int
	// own is what each holder takes, and shared what only the first does.
	own, shared []charge
}

// charge is an amount of a counter. Counters of one kind, such as all memory slices, can be added up.
type charge struct {
	cell, kind int
	value      int64
}

// group is equal for demands whose first matchAttribute constraint is the same, and lowest for those without one.
func (d *demand) group() int {
	if i := slices.IndexFunc(d.constraints, func(c constraint) bool { return !c.isDistinct }); i >= 0 {
		return d.constraints[i].cell
	}
	return -1
}

// loosest returns a demand that is met whenever one of the alternatives is.
func loosest(alternatives []*demand) *demand {
	if len(alternatives) == 1 {
		return alternatives[0]
	}
	loose := &demand{id: -1, count: math.MaxInt, leastBytes: math.MaxInt64}
	for _, d := range alternatives {
		loose.count, loose.leastBytes = min(loose.count, d.count), min(loose.leastBytes, d.leastBytes)
		loose.candidates = append(loose.candidates, d.candidates...)
	}
	return loose
}

// fits reports whether a demand can have a candidate beside the devices taken so far.
func (p *problem) fits(d *demand, c *candidate) bool {
	isHeld := p.cells[c.holders] > 0
	if isHeld && !c.device.Shareable || !p.covers(c.own) || !isHeld && !p.covers(c.shared) {
		return false
	}
	for i, constraint := range d.constraints {
		isFirst, isKnown := p.cells[constraint.cell] == 0, p.cells[c.values[i]] > 0
		if !isFirst && isKnown == constraint.isDistinct {
			return false
		}
	}
	return true
}

func (p *problem) covers(charges []charge) bool {
	for _, c := range charges {
		if c.value > p.cells[c.cell] {
			return false
		}
	}
	return true
}

func (p *problem) take(d *demand, c *candidate) {
	p.change(d, c, 1, p.cells[c.holders] == 0)
}

func (p *problem) giveBack(d *demand, c *candidate) {
	p.change(d, c, -1, p.cells[c.holders] == 1)
}

func (p *problem) change(d *demand, c *candidate, holders int64, isOnlyHolder bool) {
	p.cells[c.holders] += holders
	for _, own := range c.own {
		p.cells[own.cell] -= holders * own.value
	}
	if isOnlyHolder {
		for _, shared := range c.shared {
			p.cells[shared.cell] -= holders * shared.value
		}
	}
	for i, constraint := range d.constraints {
		p.cells[constraint.cell] += holders
		p.cells[c.values[i]] += holders
	}
}

// problemBuilder numbers the cells and kinds of a problem.
type problemBuilder struct {
	*problem
	planner *planner

	counterCells    map[int]int
	deviceCells     map[*clusterstate.Device]int
	constraintCells map[*resourceapi.DeviceConstraint]int
	valueCells      map[boundValue]int
	kindNames       []string
}

func (p *planner) newProblem(steps []step) *problem {
	b := problemBuilder{
		problem: &problem{}, planner: p,
		counterCells: map[int]int{}, deviceCells: map[*clusterstate.Device]int{},
		constraintCells: map[*resourceapi.DeviceConstraint]int{}, valueCells: map[boundValue]int{},
	}
	for _, s := range steps {
		alternatives := make([]*demand, len(s))
		for i := range s {
			alternatives[i] = b.intern(b.newDemand(&s[i]))
		}
		b.alternatives = append(b.alternatives, alternatives)
	}
	b.kinds = len(b.kindNames)
	return b.problem
}

func (b *problemBuilder) newDemand(o *option) *demand {
	d := &demand{id: len(b.demands), count: o.needed(), leastBytes: math.MaxInt64}
	devices := b.planner.usable(o, slices.Concat(o.WholeGPUs, o.MIGDevices))
	slices.SortStableFunc(devices, func(a, b *clusterstate.Device) int { return cmp.Compare(a.GPU, b.GPU) })
	d.candidates = make([]candidate, len(devices))
	for i, device := range devices {
		own, shared := b.planner.usage.Charges(device, o.capacities)
		d.candidates[i] = candidate{
			device: device, holders: cellOf(b.problem, b.deviceCells, device, 0),
			own: b.charges(own), shared: b.charges(shared),
		}
		d.leastBytes = min(d.leastBytes, cmp.Or(device.ShareBytes(o.capacities), device.MemoryBytes))
	}
	for c := range b.planner.constraintsOn(o) {
		b.addConstraint(d, c)
	}
	return d
}

func (b *problemBuilder) addConstraint(d *demand, c *resourceapi.DeviceConstraint) {
	values := make([]int, len(d.candidates))
	for i := range d.candidates {
		value, _ := valueOf(c, d.candidates[i].device) // canUse has found it.
		if value.isList {
			return // Lists match if they overlap, which is left to Kubernetes.
		}
		values[i] = cellOf(b.problem, b.valueCells, boundValue{c, value}, 0)
	}
	d.constraints = append(d.constraints, constraint{cellOf(b.problem, b.constraintCells, c, 0), c.MatchAttribute == nil})
	for i, value := range values {
		d.candidates[i].values = append(d.candidates[i].values, value)
	}
}

func (b *problemBuilder) charges(amounts []clusterstate.Charge) []charge {
	charges := make([]charge, len(amounts))
	for i, amount := range amounts {
		// Any grouping of counters gives true bounds. This one keeps a GPU's memory slices together.
		name := strings.TrimRightFunc(amount.Name, func(r rune) bool { return '0' <= r && r <= '9' })
		kind := slices.Index(b.kindNames, name)
		if kind < 0 {
			kind, b.kindNames = len(b.kindNames), append(b.kindNames, name)
		}
		charges[i] = charge{cellOf(b.problem, b.counterCells, amount.Counter, amount.Left), kind, amount.Value}
	}
	return charges
}

// intern returns the problem's demand that is equal to this one, which it adds if there is none.
func (b *problemBuilder) intern(d *demand) *demand {
	same := func(x, y candidate) bool { return x.device == y.device && slices.Equal(x.own, y.own) }
	for _, known := range b.demands {
		if known.count == d.count && slices.Equal(known.constraints, d.constraints) &&
			slices.EqualFunc(known.candidates, d.candidates, same) {
			return known
		}
	}
	b.demands = append(b.demands, d)
	return d
}

// cellOf returns the cell of a key, which it adds with an initial value if there is none.
func cellOf[Key comparable](p *problem, cells map[Key]int, key Key, initial int64) int {
	cell, known := cells[key]
	if !known {
		cell, p.cells = len(p.cells), append(p.cells, initial)
		cells[key] = cell
	}
	return cell
}
