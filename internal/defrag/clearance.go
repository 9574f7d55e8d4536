package defrag

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// This file lists the sets of pods whose leaving makes room for one more on a node. It goes by
// which pods hold the devices that the pod could take, so it never tries sets that free nothing.

// These bound the work on one node.
const (
	// maxCovers is for the ways to make up one deficit, such as a GPU's memory.
	maxCovers = 32
	// maxClearances is for all sets. It is above the 70 ways to take 4 of 8 GPUs.
	maxClearances = 256
	maxChoices    = 16 * maxClearances
)

// clearance is pods of one node that could leave, and what that would cost.
type clearance struct {
	victims []*resident
	cost    cost
}

// clearances is the ways to make room for one request on one node, the cheapest first.
type clearances struct {
	list []clearance
	// partial is set if some were left out, and mayLackFewest if those could have fewer pods than the first.
	partial, mayLackFewest bool
}

// cost is that of some pods' leaving. compare reads the fields in their order.
type cost struct {
	// obstacles counts what no move can solve. Only searches that do not move pods set it.
	obstacles, moves int
	// priority is the highest of a victim, shifted to be positive.
	priority int64
	// gpuTime is the run time that could be lost, in seconds times thousandths of a GPU.
	gpuTime int64
	share   int
}

func (c cost) add(other cost) cost {
	return cost{
		c.obstacles + other.obstacles, c.moves + other.moves, max(c.priority, other.priority),
		c.gpuTime + other.gpuTime, c.share + other.share,
	}
}

func (c cost) compare(other cost) int {
	if c.obstacles != other.obstacles || c.moves != other.moves {
		return cmp.Or(cmp.Compare(c.obstacles, other.obstacles), cmp.Compare(c.moves, other.moves))
	}
	return cmp.Or(
		cmp.Compare(c.priority, other.priority), cmp.Compare(c.gpuTime, other.gpuTime), cmp.Compare(c.share, other.share),
	)
}

// podSet has a bit for each of the first residents of a site. Any beyond those stay.
type podSet [4]uint64

const podSetSize = 64 * len(podSet{})

func (s podSet) has(r *resident) bool { return s[r.index/64]&(1<<(r.index%64)) != 0 }

func (s podSet) with(r *resident) podSet {
	s[r.index/64] |= 1 << (r.index % 64)
	return s
}

// deficit is an amount that must be freed, and what each pod that may leave has of it.
type deficit struct {
	amount  int64
	holders []holder
}

type holder struct {
	*resident
	amount int64
}

// obstruction is all that keeps a pod from one device.
type obstruction struct {
	device   *clusterstate.Device
	deficits []deficit
}

// clearer lists the clearances for one request on one node.
type clearer struct {
	*search
	node *nodeState
	// candidates has the pods that may leave, the cheapest first.
	candidates []*resident
	request    *placement.Request

	found clearances
	seen  map[podSet]bool
	// leaves counts the sets so far, and choices the devices that were tried for them.
	leaves, choices int
	// searched counts the deficits that can be made up in several ways.
	searched int
}

// clearancesOn may list sets that turn out not to do, if the pod's requests compete or are constrained.
func (s *search) clearancesOn(site *site, n *nodeState, d *demand) *clearances {
	if known := n.clearances[d.request]; known != nil {
		return known
	}
	c := &clearer{search: s, node: n, request: d.request, seen: map[podSet]bool{}}
	if s.planOn(n, d) != nil {
		c.found.list = []clearance{{}}
	} else {
		c.candidates = s.candidatesOn(site, n)
		c.run()
	}
	if n.clearances == nil {
		n.clearances = map[*placement.Request]*clearances{}
	}
	found := c.found
	n.clearances[d.request] = &found
	return &found
}

func (s *search) candidatesOn(site *site, n *nodeState) []*resident {
	var candidates []*resident
	for _, r := range s.residentsOf(site) {
		if r.index < podSetSize && !slices.Contains(n.leaving, r) && s.mayLeave(r) {
			candidates = append(candidates, r)
		}
	}
	slices.SortStableFunc(candidates, func(a, b *resident) int { return s.costOf(a).compare(s.costOf(b)) })
	return candidates
}

func (c *clearer) run() {
	if len(c.candidates) == 0 {
		return
	}
	c.steps -= stepsPerRebuild
	wants := c.request.Wants(c.ctx, c.node.Node)
	var scalars []deficit
	for _, name := range c.request.Insufficient(c.node.Node) {
		scalars = append(scalars, c.deficitOf(name, c.request.Resources().Of(name)-c.node.Left(name)))
	}
	c.eachWant(wants, podSet{}, func(set podSet) { c.cover(scalars, set, c.add) })
	// It is not known what such a GPU would offer, so the search is left to enlarge the empty set.
	if slices.ContainsFunc(c.node.GPUs, func(g clusterstate.GPU) bool { return g.IsHeldUnderOldConfig() }) {
		c.add(podSet{})
	}
	// The first way to make up a lone deficit takes the largest pods, and so the fewest.
	takesOne := len(wants) == 1 && !slices.ContainsFunc(wants[0], func(w placement.Want) bool { return w.Count > 1 })
	isLone := len(scalars) == 0 && takesOne || len(scalars) == 1 && c.searched == 1
	c.found.mayLackFewest = c.isFull() || c.found.partial && !isLone
	c.found.partial = c.found.partial || c.isFull()
	slices.SortStableFunc(c.found.list, func(a, b clearance) int { return a.cost.compare(b.cost) })
}

func (c *clearer) add(set podSet) {
	c.steps -= len(c.candidates)
	c.leaves++
	if c.seen[set] {
		return
	}
	c.seen[set] = true
	var victims []*resident
	for _, r := range c.candidates {
		if set.has(r) {
			victims = append(victims, r)
		}
	}
	c.found.list = append(c.found.list, c.newClearance(victims))
}

func (s *search) newClearance(victims []*resident) clearance {
	c := clearance{victims: victims}
	for _, r := range victims {
		c.cost = c.cost.add(s.costOf(r))
	}
	return c
}

func (c *clearer) isFull() bool { return c.leaves > maxClearances || c.choices > maxChoices }

// eachWant extends a set in each way that leaves room for all of the wants.
func (c *clearer) eachWant(wants [][]placement.Want, set podSet, then func(podSet)) {
	if len(wants) == 0 {
		then(set)
		return
	}
	for i := range wants[0] {
		want := &wants[0][i]
		next := func(set podSet) { c.eachWant(wants[1:], set, then) }
		if want.Resource == nil {
			c.eachChoice(want, set, next)
			continue
		}
		// The kubelet counts a device plugin's units. Which GPUs they are matters only for the links.
		name := want.Resource.Name
		units := []deficit{c.deficitOf(name, int64(want.Count)-c.node.Left(name))}
		if want.Whole {
			c.eachChoice(want, set, func(set podSet) { c.cover(units, set, next) })
		} else {
			c.cover(units, set, next)
		}
	}
}

// eachChoice extends a set in each way that frees enough of a want's devices.
func (c *clearer) eachChoice(want *placement.Want, set podSet, then func(podSet)) {
	var obstructions []obstruction
	count := want.Count
	for _, d := range want.Devices {
		switch o, possible := c.obstructionOf(d, want); {
		case !possible:
		case len(o.deficits) == 0 && !c.request.IsConstrained() && (!d.IsMIG() || want.Count == 1):
			count--
		default:
			obstructions = append(obstructions, o)
		}
	}
	slices.SortStableFunc(obstructions, func(a, b obstruction) int { return cmp.Compare(a.holderCount(), b.holderCount()) })

	var choose func(rest []obstruction, chosen []*clusterstate.Device, set podSet)
	choose = func(rest []obstruction, chosen []*clusterstate.Device, set podSet) {
		if len(chosen) >= count {
			if c.isLinked(chosen) {
				then(set)
			}
			return
		}
		for i := 0; i+count-len(chosen) <= len(rest) && !c.isFull(); i++ {
			c.steps--
			c.choices++
			if o := &rest[i]; !slices.ContainsFunc(chosen, o.device.Overlaps) {
				c.cover(o.deficits, set, func(set podSet) { choose(rest[i+1:], append(chosen, o.device), set) })
			}
		}
	}
	choose(obstructions, nil, set)
}

func (c *clearer) isLinked(devices []*clusterstate.Device) bool {
	if !c.request.NeedsNVLink() || len(devices) < 2 {
		return true
	}
	var gpus allocator.Set
	for _, d := range devices {
		gpus |= allocator.SetOf(d.GPU)
	}
	return c.node.Wiring().NVLinked(gpus)
}

func (o *obstruction) holderCount() int {
	count := 0
	for _, d := range o.deficits {
		count += len(d.holders)
	}
	return count
}

// obstructionOf reports false if the pods that may leave cannot free the device.
func (c *clearer) obstructionOf(device *clusterstate.Device, want *placement.Want) (obstruction, bool) {
	o := obstruction{device: device}
	var sharers []*clusterstate.Allocation
	c.steps -= len(c.node.Allocations) / 4
	for i := range c.node.Allocations {
		switch a := &c.node.Allocations[i]; {
		case !a.Device.Overlaps(device):
		case a.Device == device && len(a.Capacities) > 0 && !want.Whole:
			sharers = append(sharers, a)
		default:
			holders := c.holdersOf(a)
			if len(holders) == 0 {
				return o, false
			}
			for _, r := range holders {
				o.deficits = append(o.deficits, deficit{1, []holder{{r, 1}}})
			}
		}
	}
	if len(sharers) == 0 {
		return o, true
	}
	for _, needed := range device.AmountFor(want.Capacities).Capacities {
		d := deficit{amount: needed.Value - c.node.Usage().CapacityLeft(device, needed.Name)}
		if d.amount <= 0 {
			continue
		}
		for _, a := range sharers {
			held, _ := clusterstate.CapacityValue(a.Capacities, needed.Name)
			for _, r := range c.holdersOf(a) {
				d.add(r, held/int64(len(a.Pods)))
			}
		}
		o.deficits = append(o.deficits, d.sorted())
	}
	return o, true
}

// holdersOf returns an allocation's pods if all of them may leave, and that frees it.
func (c *clearer) holdersOf(a *clusterstate.Allocation) []*resident {
	var holders []*resident
	for _, r := range c.candidates {
		if a.HasPod(r.pod) {
			holders = append(holders, r)
		}
	}
	if a.Retained || len(holders) < len(a.Pods) {
		return nil
	}
	return holders
}

func (c *clearer) deficitOf(name corev1.ResourceName, amount int64) deficit {
	d := deficit{amount: amount}
	for _, r := range c.candidates {
		d.add(r, r.requests.Of(name))
	}
	return d.sorted()
}

func (d *deficit) add(r *resident, amount int64) {
	if i := slices.IndexFunc(d.holders, func(h holder) bool { return h.resident == r }); i >= 0 {
		d.holders[i].amount += amount
	} else if amount > 0 {
		d.holders = append(d.holders, holder{r, amount})
	}
}

// sorted puts the largest holders first.
func (d *deficit) sorted() deficit {
	slices.SortStableFunc(d.holders, func(a, b holder) int { return cmp.Compare(b.amount, a.amount) })
	return *d
}

// cover extends a set in the ways that make up all deficits with no pod to spare.
func (c *clearer) cover(deficits []deficit, set podSet, then func(podSet)) {
	if len(deficits) == 0 {
		then(set)
		return
	}
	amount, available := deficits[0].amount, int64(0)
	var rest []holder
	for _, h := range deficits[0].holders {
		if set.has(h.resident) {
			amount -= h.amount
		} else {
			rest, available = append(rest, h), available+h.amount
		}
	}
	if amount > 0 && len(rest) > 1 {
		c.searched++
	}
	covers := 0
	var extend func(rest []holder, amount, available int64, set podSet)
	extend = func(rest []holder, amount, available int64, set podSet) {
		if amount <= 0 {
			covers++
			c.cover(deficits[1:], set, then)
			return
		}
		for i := 0; i < len(rest) && available >= amount && !c.isFull(); i++ {
			if covers >= maxCovers {
				c.found.partial = true
				return
			}
			available -= rest[i].amount
			extend(rest[i+1:], amount-rest[i].amount, available, set.with(rest[i].resident))
		}
	}
	extend(rest, amount, available, set)
}
