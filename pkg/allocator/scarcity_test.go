package allocator

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func wholeDemand(gpus float64, models ...string) Demand {
	return Demand{Models: models, WholeGPUs: gpus}
}

// threeModels has 10 T4s and 10 L4s on small nodes, and 80 H100s on large ones.
func threeModels() []*Node {
	t4 := withModel(wholeNode(2), "T4")
	for i := range t4.GPUs {
		t4.GPUs[i].MemoryBytes = 16 << 30
	}
	return slices.Concat(slices.Repeat([]*Node{t4, withModel(wholeNode(2), "L4")}, 5),
		slices.Repeat([]*Node{withModel(wholeNode(8), "H100")}, 10))
}

func TestScarcityLevels(t *testing.T) {
	for name, test := range map[string]struct {
		demands []Demand
		want    map[string]int
	}{
		"no pod names a model":     {[]Demand{wholeDemand(1), {Size: PodSize{GPUs: 8}, WholeGPUs: 800}}, nil},
		"pods allow every model":   {[]Demand{wholeDemand(100, "T4", "L4", "H100")}, nil},
		"the model does not exist": {[]Demand{wholeDemand(100, "B200"), {Size: PodSize{GPUs: 8}, WholeGPUs: 800}}, nil},
		"there will be enough":     {[]Demand{wholeDemand(95), wholeDemand(5, "T4")}, nil},
		"there will be too few":    {[]Demand{wholeDemand(85), wholeDemand(15, "T4")}, map[string]int{"T4": 1}},
		"a second model will do":   {[]Demand{wholeDemand(85), wholeDemand(15, "T4", "L4")}, nil},
		"one is scarcer": {
			[]Demand{wholeDemand(35), wholeDemand(50, "T4"), wholeDemand(15, "L4")}, map[string]int{"T4": 3, "L4": 1},
		},
		"shares count by their size": {
			[]Demand{wholeDemand(85), {Models: []string{"T4"}, ShareBytes: 15 * 16 << 30}},
			map[string]int{"T4": 1},
		},
		"large pods need large nodes": {
			[]Demand{wholeDemand(15, "T4"), {Size: PodSize{GPUs: 8}, WholeGPUs: 85}}, map[string]int{"T4": 1, "H100": 2},
		},
		"a pod that fits no node spares none": {
			[]Demand{wholeDemand(15, "T4"), {Size: PodSize{GPUs: 8, CPU: 1 << 40}, WholeGPUs: 85}}, map[string]int{"T4": 1},
		},
	} {
		t.Run(name, func(t *testing.T) {
			var got map[string]int
			if s := (*Scarcity)(nil).Update(test.demands, slices.Values(threeModels())); s != nil {
				got = s.levels
			}
			if diff := cmp.Diff(test.want, got); diff != "" {
				t.Errorf("levels (-want +got):\n%s", diff)
			}
		})
	}
}

func TestScarcityKeepsItsAddressWhileTheLoadWavers(t *testing.T) {
	update := func(s *Scarcity, percent float64) *Scarcity {
		return s.Update([]Demand{wholeDemand(100 - percent), wholeDemand(percent, "T4")}, slices.Values(threeModels()))
	}
	scarce := update(nil, 12)
	if scarce == nil {
		t.Fatal("a tenth of the GPUs is not scarce at 12% of the demand")
	}
	for _, percent := range []float64{9, 20, 6} {
		if got := update(scarce, percent); got != scarce {
			t.Errorf("at %v%% it became %v", percent, got)
		}
	}
	if got := update(scarce, 5); got != nil {
		t.Errorf("at 5%% it is still %v", got)
	}
}

func TestScarcityRanksAfterLinksAndBeforePacking(t *testing.T) {
	scarcity := &Scarcity{map[string]int{"T4": 1}}
	cost := func(n *Node, gpus int) Cost {
		placement, _ := BestFit.Place(n, &Request{GPUs: []int{gpus}}, nil)
		return scarcity.Charge(placement.Cost, n, placement.GPUs)
	}
	tightT4, roomy := withModel(wholeNode(2), "T4"), withModel(wholeNode(8), "H100")
	if cost(roomy, 2).Compare(cost(tightT4, 2)) >= 0 {
		t.Error("a pod took the scarce model for its tighter node")
	}
	if cost(tightT4, 0).Compare(cost(roomy, 0)) >= 0 {
		t.Error("a pod without GPUs was charged for them")
	}
	unlinked := wiredNode(NewWiring(pairsMachine(4)), 0, 1)
	if cost(unlinked, 2).LinkShortfall() == 0 || cost(tightT4, 2).Compare(cost(unlinked, 2)) >= 0 {
		t.Error("a pod gave up its links to spare a model")
	}
}
