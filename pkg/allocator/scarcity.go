package allocator

import (
	"iter"
	"maps"
	"math"
	"slices"
)

// maxScarcity is the highest level. Models that are oversubscribed eight times or more count the same.
const maxScarcity = 4

// Scarcity has the GPU models that are running out for the pods which need them. Under BestFit, a
// pod that has a choice takes the least scarce. Nil means that none is scarce.
//
// It never changes, and is safe for concurrent use.
type Scarcity struct {
	// levels is indexed by model, and leaves out those at level 0.
	levels map[string]int
}

// Demand is what the pods of one kind have asked for in all.
type Demand struct {
	// Models lists the models that will do. Empty allows any.
	Models []string
	Size   PodSize
	// WholeGPUs sums the requests for whole GPUs, and ShareBytes those for shares.
	WholeGPUs, ShareBytes float64
}

// PodSize is what a pod of several GPUs needs on one node. It is zero for a pod of one GPU.
type PodSize struct {
	GPUs int
	// CPU is in millicores and Memory in bytes.
	CPU, Memory int64
}

func (s PodSize) fits(room PodSize) bool {
	return s.GPUs <= room.GPUs && s.CPU <= room.CPU && s.Memory <= room.Memory
}

// Update weighs the demand so far against what is free on the cluster's nodes. It returns s
// itself if no model's level has changed, so that what was cached for s stays valid.
//
// A model's load is the part of its free GPUs that the pods with a limited choice would take, if
// pods kept coming in the same mix until the cluster is full. The model is scarce from a load of
// 1, and rises a level with each doubling. Up to then best fit is left alone, since steering pods
// to larger nodes breaks those up.
func (s *Scarcity) Update(demands []Demand, nodes iter.Seq[*Node]) *Scarcity {
	levels := map[string]int{}
	for model, load := range loads(demands, supplyByModel(nodes)) {
		// A level lasts until the load has fallen by two, or a load near its edge would flip it all the time.
		if level := min(max(s.level(model), levelOf(load)), levelOf(2*load)); level > 0 {
			levels[model] = level
		}
	}
	switch {
	case len(levels) == 0:
		return nil
	case s != nil && maps.Equal(levels, s.levels):
		return s
	}
	return &Scarcity{levels}
}

func levelOf(load float64) int {
	_, exponent := math.Frexp(load) // 1 for a load from 1 to 2, and 0 for none.
	return min(max(exponent, 0), maxScarcity)
}

func (s *Scarcity) level(model string) int {
	if s == nil {
		return 0
	}
	return s.levels[model]
}

// Charge returns the cost of a pod that takes some of a node's GPUs, with the scarcity of their models.
func (s *Scarcity) Charge(cost Cost, n *Node, gpus Set) Cost {
	if s == nil {
		return cost
	}
	for i := range (gpus & firstGPUs(len(n.GPUs))).All() {
		cost.scarcity = max(cost.scarcity, int8(s.level(n.GPUs[i].Model)))
	}
	return cost
}

// supply is what is free on the cluster's GPUs of one model.
type supply struct {
	model       string
	memoryBytes int64
	freeShare   int
	// rooms has the largest pod that fits each node with several of these GPUs unused.
	rooms []PodSize
}

// supplyByModel leaves out the GPUs whose model is not known. The result is sorted by model.
func supplyByModel(nodes iter.Seq[*Node]) []*supply {
	byModel := map[string]*supply{}
	for n := range nodes {
		for rest := n.healthy(); rest != 0; {
			t, gpus := n.firstType(rest)
			rest &^= gpus
			if byModel[t.model] == nil {
				byModel[t.model] = &supply{model: t.model}
			}
			s, free := byModel[t.model], n.capacityAfter(gpus, &Request{}, 0)
			s.memoryBytes = max(s.memoryBytes, t.memory)
			s.freeShare += free.freeShare
			if free.wholeGPUs > 1 {
				s.rooms = append(s.rooms, PodSize{free.wholeGPUs, max(n.CPU, 0), max(n.Memory, 0)})
			}
		}
	}
	delete(byModel, "")
	var supplies []*supply
	for _, model := range slices.Sorted(maps.Keys(byModel)) {
		supplies = append(supplies, byModel[model])
	}
	return supplies
}

// usableBy sums the free share that pods of a size could take.
func (s *supply) usableBy(size PodSize) int {
	if size.GPUs == 0 {
		return s.freeShare
	}
	usable := 0
	for _, room := range s.rooms {
		if size.fits(room) {
			usable += room.GPUs * Whole
		}
	}
	return usable
}

// loads spreads each demand over the free GPUs that it can use. It is empty if no demand rules out a model.
func loads(demands []Demand, supplies []*supply) map[string]float64 {
	byModel, asked, namesModel := map[string]float64{}, 0.0, false
	for _, d := range demands {
		allowed := d.allowed(supplies)
		if len(allowed) == 0 {
			continue
		}
		gpus, confined := d.gpus(allowed), len(allowed) < len(supplies)
		asked += gpus
		namesModel = namesModel || confined
		// A pod of several GPUs has a limited choice too. Pods that are turned away from small
		// nodes of a scarce model must not take the last large ones. Such demand comes in lumps,
		// and strays from its mean by the root of their size, so it is given that much margin.
		if d.Size.GPUs > 0 {
			gpus *= math.Sqrt(float64(d.Size.GPUs))
			allowed = slices.DeleteFunc(allowed, func(s *supply) bool { return s.usableBy(d.Size) == 0 })
		} else if !confined {
			continue
		}
		usable := usableOf(allowed, d.Size)
		for _, s := range allowed {
			byModel[s.model] += gpus / usable
		}
	}
	if !namesModel || asked == 0 {
		return nil
	}
	toCome := usableOf(supplies, PodSize{}) / asked
	for model := range byModel {
		byModel[model] *= toCome
	}
	return byModel
}

// usableOf adds one GPU, so that ratios stay finite in a full cluster.
func usableOf(supplies []*supply, size PodSize) float64 {
	usable := Whole
	for _, s := range supplies {
		usable += s.usableBy(size)
	}
	return float64(usable) / Whole
}

func (d *Demand) allowed(supplies []*supply) []*supply {
	r := Request{Models: d.Models}
	return slices.DeleteFunc(slices.Clone(supplies), func(s *supply) bool { return !r.allows(s.model) })
}

// gpus is the demand in GPUs. Shares count by the largest model that they may use.
func (d *Demand) gpus(allowed []*supply) float64 {
	var largest int64
	for _, s := range allowed {
		largest = max(largest, s.memoryBytes)
	}
	if largest == 0 {
		return d.WholeGPUs
	}
	return d.WholeGPUs + d.ShareBytes/float64(largest)
}
