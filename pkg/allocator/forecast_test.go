package allocator

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func times(n int, r Request) []*Request { return slices.Repeat([]*Request{&r}, n) }

func TestLookahead(t *testing.T) {
	share := func(share int) Request { return Request{GPUs: []int{1}, Share: share} }
	one := func(cores int64, models ...string) Request {
		return Request{GPUs: []int{1}, CPU: cores * 1000, Models: models}
	}
	pairs := NewWiring(pairsMachine(4))
	for name, test := range map[string]struct {
		seen    []*Request
		request Request
		nodes   []*Node
	}{
		"keeps a fragment that a common share fills": {
			slices.Concat(times(20, share(400)), times(1, share(300))), share(300),
			[]*Node{nodeOf(400), nodeOf(700)},
		},
		"leaves the CPU that free GPUs need": {
			times(20, one(10)), one(30),
			[]*Node{withCPU(wholeNode(2), 32), wholeNode(3)},
		},
		"leaves the CPU that a fragment needs": {
			times(20, Request{GPUs: []int{1}, Share: 500, CPU: 8000}), one(8),
			[]*Node{withCPU(nodeOf(500, Whole), 10), nodeOf(500, Whole, Whole)},
		},
		"spares a model that others must have": {
			times(20, one(1, "T4")), one(1),
			[]*Node{withModel(wholeNode(1), "T4"), nodeOf(Whole, Whole, 0)},
		},
		"keeps the last large node whole before any large pod is seen": {
			times(20, one(1)), one(1),
			[]*Node{withModel(wholeNode(8), "B200"), nodeOf(append([]int{0}, slices.Repeat([]int{Whole}, 15)...)...)},
		},
		"keeps a pod without GPUs from free ones": {
			times(20, one(1)), Request{CPU: 1000},
			[]*Node{wholeNode(1), nodeOf(0)},
		},
		"puts links first": {
			times(20, Request{GPUs: []int{4}}), Request{GPUs: []int{2}},
			[]*Node{wiredNode(pairs, 0, 1), wiredNode(pairs, 0, 1, 2, 3)},
		},
		"packs when nothing else differs": {
			times(20, one(0)), one(0),
			[]*Node{nodeOf(0, Whole, Whole, Whole), nodeOf(0, 0, Whole, Whole)},
		},
	} {
		t.Run(name, func(t *testing.T) {
			wantCheapest(t, Lookahead, test.nodes, &test.request, forecastOf(test.nodes, test.seen...))
		})
	}
}

func TestAPodThatFitsFewNodesDoesNotBreakUpTheOthers(t *testing.T) {
	small, large := Request{GPUs: []int{1}, CPU: 8000}, Request{GPUs: []int{8}, CPU: 64_000}
	tooLarge := &Request{GPUs: []int{8}, CPU: 120_000}
	for _, roomy := range []int{0, 1} {
		nodes := slices.Concat(
			slices.Repeat([]*Node{withCPU(wholeNode(8), 96)}, 500),
			slices.Repeat([]*Node{withCPU(wholeNode(8), 128)}, roomy),
		)
		forecast := forecastOf(nodes, slices.Concat(times(1000, small), times(20, large), []*Request{tooLarge})...)
		halfFull := withCPU(nodeOf(0, 0, 0, 0, Whole, Whole, Whole, Whole), 64)
		wantCheapest(t, Lookahead, []*Node{nodes[0], halfFull}, &small, forecast)
	}
}

func TestLookaheadChoosesTheGPUOfAShare(t *testing.T) {
	node, request := nodeOf(400, 700), Request{GPUs: []int{1}, Share: 300}
	forecast := forecastOf([]*Node{node}, append(times(20, Request{GPUs: []int{1}, Share: 400}), &request)...)
	if got, _ := Lookahead.Place(node, &request, forecast); got.GPUs != SetOf(1) {
		t.Errorf("the share went to GPU %v, want 1, which leaves two fragments of 400", indexes(got.GPUs))
	}
}

func TestNoForecastWithoutPodsOrGPUs(t *testing.T) {
	if forecastOf([]*Node{wholeNode(1)}) != nil || forecastOf([]*Node{nodeOf()}, &Request{GPUs: []int{1}}) != nil {
		t.Error("got a forecast")
	}
}

func TestForecastDoesNotDependOnOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 8))
	var nodes []*Node
	var seen []*Request
	for range 50 {
		nodes, seen = append(nodes, randomNode(random)), append(seen, randomRequest(random))
	}
	first := forecastOf(nodes, seen...)
	slices.Reverse(nodes)
	slices.Reverse(seen)
	fields := cmp.AllowUnexported(Forecast{}, typeCosts{}, gpuType{}, shapeCosts{}, shapeSize{})
	if diff := cmp.Diff(first, forecastOf(nodes, seen...), fields); diff != "" {
		t.Errorf("forecasts differ (-first +reversed):\n%s", diff)
	}
}

// Every pod is different and tiny, and every node is of another model.
func TestForecastIsBoundedAndFinite(t *testing.T) {
	var nodes []*Node
	for i := range 2 * maxGPUTypes {
		nodes = append(nodes, withModel(wholeNode(8), strconv.Itoa(i)))
	}
	var mix Mix
	common := &Request{GPUs: []int{8}}
	for i := range 4 * maxShapes {
		r := &Request{GPUs: []int{1}, Share: 1, CPU: int64(i), Models: []string{"0"}}
		for bit := range 12 {
			if i>>bit&1 == 1 {
				r.Models = append(r.Models, strconv.Itoa(10+bit))
			}
		}
		mix.Observe(r)
		if i < 2 {
			mix.Observe(common)
		}
	}
	if len(mix.shapes) != maxShapes || mix.shapes[shapeKey(common)] == nil {
		t.Errorf("the mix has %d shapes; want %d, with the most common", len(mix.shapes), maxShapes)
	}
	forecast := mix.Forecast(slices.Values(nodes))
	if len(forecast.types) != maxGPUTypes {
		t.Errorf("the forecast has %d types, want %d", len(forecast.types), maxGPUTypes)
	}
	for _, n := range nodes {
		cost := forecast.addedWaste(n, &Request{GPUs: []int{1}, Share: 1}, SetOf(0))
		if math.IsNaN(cost) || math.IsInf(cost, 0) {
			t.Errorf("the cost on model %s is %v", n.GPUs[0].Model, cost)
		}
	}
}

func TestMixTellsShapesApart(t *testing.T) {
	one := []int{1}
	shapes := []Request{
		{}, {CPU: 1}, {Memory: 1}, {GPUs: one}, {GPUs: []int{2}}, {GPUs: one, Share: 1}, {GPUs: one, ShareBytes: 1},
		{GPUs: one, Models: []string{"ab"}}, {GPUs: one, Models: []string{"a", "b"}},
	}
	notNew := []Request{
		{GPUs: []int{1, 1}}, {GPUs: one, Exclude: 1}, {GPUs: one, Models: []string{"b", "a"}},
		{GPUs: one, Share: 125, MIG: true}, {CPU: 2, Slots: []Slots{{Name: "a", Count: 1}}},
	}
	var mix Mix
	for _, r := range slices.Concat(shapes, notNew) {
		mix.Observe(&r)
	}
	if len(mix.shapes) != len(shapes) {
		t.Errorf("the mix has %d shapes, want %d", len(mix.shapes), len(shapes))
	}
}

func TestMixForgets(t *testing.T) {
	var mix Mix
	old, recent := Request{GPUs: []int{1}}, Request{GPUs: []int{2}}
	for _, r := range slices.Concat(times(2*halfLife, old), times(halfLife, recent)) {
		mix.Observe(r)
	}
	if mix.shapes[shapeKey(&old)].weight >= mix.shapes[shapeKey(&recent)].weight {
		t.Error("twice as many old pods still outweigh the recent ones")
	}
}

func TestForecastsComeSoonerInAFullerCluster(t *testing.T) {
	for name, test := range map[string]struct {
		nodes int
		want  []int
	}{
		"one node":    {1, []int{1, 2, 4, 8, 16, 32, 64, 96, 128, 160}},
		"2,000 nodes": {2000, []int{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 1536}},
	} {
		t.Run(name, func(t *testing.T) {
			nodes := slices.Repeat([]*Node{wholeNode(8)}, test.nodes)
			var mix Mix
			var got []int
			for seen := 1; seen <= slices.Max(test.want); seen++ {
				if mix.Observe(&Request{GPUs: []int{1}}) {
					mix.Forecast(slices.Values(nodes))
					got = append(got, seen)
				}
			}
			if diff := cmp.Diff(test.want, got); diff != "" {
				t.Errorf("forecasts after these pods (-want +got):\n%s", diff)
			}
		})
	}
}
