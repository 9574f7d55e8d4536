package placement_test

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// twoModels lists small T4 nodes and large H100 nodes in turn, which share one zone.
func twoModels(each int) []*clusterstate.Node {
	var nodes []*clusterstate.Node
	for i := range each {
		t4, h100 := objects.Node(fmt.Sprint("t4-", i), 2), objects.Node(fmt.Sprint("h100-", i), 8)
		t4.Labels = map[string]string{clusterstate.LabelProduct: "T4", "type": "g4dn", "zone": "a"}
		h100.Labels = map[string]string{clusterstate.LabelProduct: "H100", "type": "p5", "zone": "a"}
		nodes = append(nodes, newNode(t4, nil, nil), newNode(h100, nil, nil))
	}
	return nodes
}

func onNodesWith(key, value string) lab.PodOption {
	return func(p *corev1.Pod) { p.Spec.NodeSelector = map[string]string{key: value} }
}

func withNodeAffinity(key string, operator corev1.NodeSelectorOperator, values ...string) lab.PodOption {
	requirements := []corev1.NodeSelectorRequirement{{Key: key, Operator: operator, Values: values}}
	return func(p *corev1.Pod) {
		p.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: requirements}},
			},
		}}
	}
}

func observe(t *testing.T, demand *placement.ModelDemand, times int, options ...lab.PodOption) {
	t.Helper()
	p := pod("p", options...)
	shape, _ := placement.NewResolver(nil, store{}, celFeatures).Shape(t.Context(), request(t, p))
	for range times {
		demand.Observe(p, shape)
	}
}

func TestWaysToNameAModel(t *testing.T) {
	const in, notIn = corev1.NodeSelectorOpIn, corev1.NodeSelectorOpNotIn
	for name, test := range map[string]struct {
		selects lab.PodOption
		gpus    int
		namesT4 bool
	}{
		"selector on the product":      {onNodesWith(clusterstate.LabelProduct, "T4"), 1, true},
		"selector on another label":    {onNodesWith("type", "g4dn"), 1, true},
		"affinity on the product":      {withNodeAffinity(clusterstate.LabelProduct, in, "T4", "L4"), 1, true},
		"affinity against the other":   {withNodeAffinity("type", notIn, "p5"), 2, true},
		"a label that all models have": {onNodesWith("zone", "a"), 1, false},
		"a label that no node has":     {onNodesWith("zone", "b"), 1, false},
		"invalid affinity":             {withNodeAffinity("type", in), 1, false},
		"no GPU":                       {onNodesWith("type", "g4dn"), 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			var demand placement.ModelDemand
			observe(t, &demand, 5, lab.GPUs(1))
			observe(t, &demand, 5, lab.GPUs(test.gpus), test.selects)
			nodes := twoModels(1)
			strategy := placement.Strategy{Scarcity: demand.Scarcity(slices.Values(nodes))}
			r := request(t, pod("any", lab.GPUs(1)))
			onT4, onH100 := r.Plan(t.Context(), nodes[0], strategy), r.Plan(t.Context(), nodes[1], strategy)
			if spares := onH100.Compare(&onT4) < 0; spares != test.namesT4 || spares != (strategy.Scarcity != nil) {
				t.Errorf("spares the T4s: %v, with %v; want %v", spares, strategy.Scarcity, test.namesT4)
			}
		})
	}
}

func TestModelDemandReadsFewNodesForEachPod(t *testing.T) {
	const pods = 2000
	for _, size := range []int{100, 1000} {
		var demand placement.ModelDemand
		nodes, read := twoModels(size/2), 0
		counted := func(yield func(*clusterstate.Node) bool) {
			read += len(nodes)
			slices.Values(nodes)(yield)
		}
		observe(t, &demand, pods, lab.GPUs(1))
		if demand.Scarcity(counted); read > 0 {
			t.Errorf("read %d nodes although no pod selects any", read)
		}
		for range pods {
			observe(t, &demand, 1, lab.GPUs(1), onNodesWith("type", "g4dn"))
			demand.Scarcity(counted)
		}
		if read > 10*pods || demand.Scarcity(counted) == nil {
			t.Errorf("on %d nodes it read %d for each pod, and found %v", size, read/pods, demand.Scarcity(counted))
		}
	}
}

func TestModelDemandKeepsCommonKindsAndForgetsOldOnes(t *testing.T) {
	var demand placement.ModelDemand
	nodes := slices.Values(twoModels(1))
	observe(t, &demand, 100, lab.GPUs(1), onNodesWith("type", "g4dn"))
	for i := range 500 {
		observe(t, &demand, 1, lab.GPUs(1), withNodeAffinity("zone", corev1.NodeSelectorOpNotIn, fmt.Sprint(i)))
	}
	if demand.Scarcity(nodes) == nil {
		t.Error("rare selectors pushed out the common one")
	}
	observe(t, &demand, 200_000, lab.GPUs(1))
	demand.Scarcity(func(func(*clusterstate.Node) bool) { t.Error("it still reads the nodes for selectors of long ago") })
}
