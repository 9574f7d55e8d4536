package allocator

import (
	"cmp"
	"iter"
	"maps"
	"slices"
)

const (
	// coverage is the part of all pods whose shapes a forecast weighs, the most
	// common first. Shapes of several GPUs are weighed however rare they are.
	coverage = 0.99
	// smoothing is added to amounts of free GPU, so that their ratios stay finite in a full cluster.
	smoothing = 8 * Whole
	// maxMultiGPUScarcity caps the scarcity in the stranded term of a shape of several
	// GPUs. A node that has the GPUs for such a shape but not the CPU sheds that term
	// when one of the GPUs is taken. Without a cap, a single pod that fits few nodes
	// would make it pay to break up all the empty nodes that it nearly fits.
	maxMultiGPUScarcity = 32
	// wholeNodeCPU is the part of an empty node's CPU that a pod which takes
	// all its GPUs is assumed to need.
	wholeNodeCPU = 0.9
)

// Forecast is what Lookahead expects of the pods to come. It never changes, and
// is safe for concurrent use.
type Forecast struct {
	// types is not empty. The first entry also stands in for types that are not listed.
	types []typeCosts
}

// typeCosts has what is needed to estimate the waste on GPUs of one type.
type typeCosts struct {
	gpuType gpuType
	// fragments has the waste of a partly used GPU, by the level of its free share.
	fragments levelTable
	// wrongType is the waste for each free thousandth, due to the shapes that cannot run on this type.
	wrongType float64
	// shapes has those that can, sorted by share.
	shapes []shapeCosts
}

// shapeCosts is one shape's weight in each term of the waste.
type shapeCosts struct {
	shapeSize
	stranded, unusable, strandedFragment, reserve float64
}

// shapeSize is what a shape takes of a node whose GPUs are of a given type.
type shapeSize struct {
	share, count int
	cpu, memory  float64
}

func sizeOn(t gpuType, r *Request) shapeSize {
	return shapeSize{r.shareOn(t.memory), r.gpuCount(), float64(max(r.CPU, 0)), float64(max(r.Memory, 0))}
}

// Forecast weighs the mix against what is free on the cluster's nodes. It keeps
// no reference to either. It is nil if the mix is empty or no GPU is healthy.
func (m *Mix) Forecast(nodes iter.Seq[*Node]) *Forecast {
	types, free := capacityByType(nodes), 0
	for _, t := range types {
		free += t.freeShare
	}
	m.requestsSince, m.gpusUntilStale = 0, free/Whole/staleDivisor
	if len(m.shapes) == 0 || len(types) == 0 {
		return nil
	}

	shapes := slices.SortedFunc(maps.Values(m.shapes), mostCommonFirst)
	f := &Forecast{types: make([]typeCosts, len(types))}
	for i, fragments := range fragmentCosts(types, shapes, free) {
		f.types[i] = typeCosts{gpuType: types[i].gpuType, fragments: fragments}
	}
	total := 0.0
	for _, s := range shapes {
		total += s.weight
	}
	covered := 0.0
	for _, s := range shapes {
		if count := s.request.gpuCount(); count > 1 || count == 1 && covered < coverage*total {
			f.addShape(&s.request, s.weight/total, scarcity(&s.request, types, free))
		}
		covered += s.weight
	}
	for i, t := range types {
		f.types[i].reserveEmptyNodes(t, 1/total, free)
		f.types[i].mergeShapes()
	}
	return f
}

// scarcity divides the cluster's free GPU by the part of it that a request can use.
func scarcity(r *Request, types []*typeCapacity, free int) float64 {
	usable := 0
	for _, t := range types {
		usable += t.usableBy(r)
	}
	if usable == 0 {
		return 1 // The request fits nowhere, so no placement can make it worse off.
	}
	return float64(free+smoothing) / float64(usable+smoothing)
}

// reserve is the weight of keeping count GPUs free on one node. It grows faster than the scarcity,
// so that empty nodes are given up freely while there are many, and the last ones only in a full cluster.
func reserve(count int, frequency, scarcity float64) float64 {
	if count < 2 {
		return 0
	}
	return reserveWeight * frequency * float64(count) * scarcity * scarcity
}

func (f *Forecast) addShape(r *Request, frequency, scarcity float64) {
	for i := range f.types {
		t := &f.types[i]
		if !t.gpuType.canRun(r) {
			t.wrongType += wrongTypeWeight * frequency * scarcity
			continue
		}
		s := shapeCosts{
			shapeSize:        sizeOn(t.gpuType, r),
			stranded:         strandedWeight * frequency * scarcity,
			unusable:         unusableWeight * frequency,
			strandedFragment: strandedFragmentWeight * frequency * scarcity,
			reserve:          reserve(r.gpuCount(), frequency, scarcity),
		}
		if s.count > 1 {
			s.stranded = strandedWeight * frequency * min(scarcity, maxMultiGPUScarcity)
		}
		if s.share < Whole {
			s.stranded *= 2
			s.unusable *= 2
		}
		t.shapes = append(t.shapes, s)
	}
}

// reserveEmptyNodes expects, for each size of empty node, a pod that needs all of it. Such
// pods are rare, and once the first has been seen it is too late to keep a node free for it.
func (t *typeCosts) reserveEmptyNodes(capacity *typeCapacity, frequency float64, free int) {
	for _, count := range slices.Sorted(maps.Keys(capacity.emptyNodeCPU)) {
		r := &Request{CPU: int64(capacity.emptyNodeCPU[count] * wholeNodeCPU), GPUs: []int{count}}
		t.shapes = append(t.shapes, shapeCosts{
			shapeSize: sizeOn(t.gpuType, r),
			reserve:   reserve(count, frequency, scarcity(r, []*typeCapacity{capacity}, free)),
		})
	}
}

// mergeShapes sorts the shapes, and joins those that differ only in which other types they allow.
func (t *typeCosts) mergeShapes() {
	slices.SortStableFunc(t.shapes, func(a, b shapeCosts) int {
		return cmp.Or(
			cmp.Compare(a.share, b.share), cmp.Compare(a.count, b.count),
			cmp.Compare(a.cpu, b.cpu), cmp.Compare(a.memory, b.memory),
		)
	})
	var merged []shapeCosts
	for _, s := range t.shapes {
		if len(merged) == 0 || merged[len(merged)-1].shapeSize != s.shapeSize {
			merged = append(merged, s)
			continue
		}
		last := &merged[len(merged)-1]
		last.stranded += s.stranded
		last.unusable += s.unusable
		last.strandedFragment += s.strandedFragment
		last.reserve += s.reserve
	}
	t.shapes = merged
}

func (f *Forecast) costsOf(t gpuType) *typeCosts {
	for i := range f.types {
		if f.types[i].gpuType == t {
			return &f.types[i]
		}
	}
	return &f.types[0]
}
