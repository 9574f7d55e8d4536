package allocator

import (
	"math/rand/v2"
	"testing"
)

// timeSlicedNode has four GPUs of four replicas each, of which some are free.
func timeSlicedNode(free int) *Node {
	n := nodeOf(0, 0, 0, 0)
	n.Slots = []Slots{{"nvidia.com/gpu", free, Whole / 4}}
	return n
}

func costOf(t *testing.T, policy Policy, n *Node, r Request, f *Forecast) Cost {
	t.Helper()
	placement, fits := policy.Place(n, &r, f)
	if !fits {
		t.Fatalf("%+v does not fit %+v", r, n)
	}
	return placement.Cost
}

// One limit can be a whole GPU on one node, and a replica or a MIG device on another.
func TestCostsCompareAcrossKindsOfDevice(t *testing.T) {
	type option struct {
		node    *Node
		request Request
	}
	whole := Request{GPUs: []int{1}, CPU: 8000}
	replica := Request{Slots: []Slots{{Name: "nvidia.com/gpu", Count: 1}}, CPU: 8000}
	mig := Request{GPUs: []int{1}, Share: 125, MIG: true, CPU: 8000}
	mixed := withCPU(timeSlicedNode(2), 10)
	mixed.GPUs[0].Free = Whole
	for name, test := range map[string]struct {
		policy        Policy
		better, worse option
	}{
		"a node's last whole GPU before a replica": {
			Lookahead, option{nodeOf(0, Whole), whole}, option{timeSlicedNode(16), replica},
		},
		"a replica before a GPU of the last empty node": {
			Lookahead, option{timeSlicedNode(16), replica}, option{wholeNode(8), whole},
		},
		"a replica whose CPU strands no whole GPU": {
			Lookahead, option{timeSlicedNode(16), replica}, option{mixed, replica},
		},
		"the node with the fewest replicas left": {
			Lookahead, option{timeSlicedNode(2), replica}, option{timeSlicedNode(16), replica},
		},
		"a whole GPU before partitioning one": {
			Lookahead, option{nodeOf(0, Whole), whole}, option{nodeOf(0, Whole), mig},
		},
		"a MIG device before a GPU of the last empty node": {
			Lookahead, option{nodeOf(500), mig}, option{wholeNode(8), whole},
		},
		"a partitioned GPU before a fresh one": {
			Lookahead, option{nodeOf(875, Whole, Whole), mig}, option{nodeOf(Whole), mig},
		},
		"the fullest partitioned GPU": {
			Lookahead, option{nodeOf(250, 875), mig}, option{nodeOf(375), mig},
		},
		"a MIG device whose CPU strands no whole GPU": {
			Lookahead, option{nodeOf(500, Whole), mig}, option{withCPU(nodeOf(250, Whole), 10), mig},
		},
		"what is left of replicas counts as a share": {
			BestFit, option{nodeOf(250), mig}, option{timeSlicedNode(4), replica},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := forecastOf([]*Node{test.better.node, test.worse.node, nodeOf(0, Whole)}, times(20, whole)...)
			better := costOf(t, test.policy, test.better.node, test.better.request, f)
			worse := costOf(t, test.policy, test.worse.node, test.worse.request, f)
			if better.Compare(worse) >= 0 {
				t.Errorf("%+v is not below %+v", better, worse)
			}
		})
	}
}

// A pod's GPUs are one request under the device plugin, but one for each claim under DRA.
func TestCostDoesNotGrowWithTheNumberOfRequests(t *testing.T) {
	one, two := Request{GPUs: []int{1}}, Request{GPUs: []int{1, 1}}
	for _, policy := range policies {
		n := nodeOf(0, Whole, Whole, Whole)
		f := forecastOf([]*Node{n}, &one)
		together, first := costOf(t, policy, n, two, f), costOf(t, policy, n, one, f)
		n.Take(&one, SetOf(1))
		if sum := first.Add(costOf(t, policy, n, one, f)); sum != together {
			t.Errorf("%s: two requests cost %+v, and the same GPUs in one %+v", policy, sum, together)
		}
	}
}

func TestCostProperties(t *testing.T) {
	random := rand.New(rand.NewPCG(9, 9))
	for _, policy := range policies {
		var costs []Cost
		for len(costs) < 40 {
			n, r := randomNode(random), randomRequest(random)
			n.Wiring = NewWiring(randomMachine(random, 8))
			if placement, fits := policy.Place(n, r, forecastOf([]*Node{n}, r)); fits {
				costs = append(costs, placement.Cost)
			}
		}
		for _, a := range costs {
			if a.Compare(Cost{}) <= 0 || a.Add(Cost{}) != a {
				t.Fatalf("%s: the zero cost is not below %+v, or changes it when added", policy, a)
			}
			for _, b := range costs {
				if order := a.Compare(b); order != -b.Compare(a) || (order == 0) != (a == b) {
					t.Fatalf("%s: %+v and %+v compare as %d and %d", policy, a, b, order, b.Compare(a))
				}
				sum := a.Add(b)
				if sum != b.Add(a) || sum.LinkShortfall() != max(a.LinkShortfall(), b.LinkShortfall()) {
					t.Fatalf("%s: %+v and %+v add up to %+v and %+v", policy, a, b, sum, b.Add(a))
				}
			}
		}
	}
}
