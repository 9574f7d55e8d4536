package allocator

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

const gib = 1 << 30

var policies = []Policy{BestFit, Lookahead, Spread}

// nodeOf has GPUs with the given free shares, and plenty of CPU and memory.
func nodeOf(free ...int) *Node {
	n := &Node{CPU: 96_000, Memory: 1024 * gib}
	for _, f := range free {
		n.GPUs = append(n.GPUs, GPU{Model: "H100", Free: f, MemoryBytes: 80 * gib})
	}
	return n
}

func wholeNode(gpus int) *Node { return nodeOf(slices.Repeat([]int{Whole}, gpus)...) }

func wiredNode(w *Wiring, free ...int) *Node {
	n := nodeOf(make([]int, w.size)...)
	n.Wiring = w
	for _, i := range free {
		n.GPUs[i].Free = Whole
	}
	return n
}

func withCPU(n *Node, cores int64) *Node {
	n.CPU = cores * 1000
	return n
}

func withModel(n *Node, model string) *Node {
	for i := range n.GPUs {
		n.GPUs[i].Model = model
	}
	return n
}

func slotNode(count int) *Node { return &Node{Slots: []Slots{{"mig-1g", count, 143}}} }

func forecastOf(nodes []*Node, seen ...*Request) *Forecast {
	var mix Mix
	for _, r := range seen {
		mix.Observe(r)
	}
	return mix.Forecast(slices.Values(nodes))
}

// wantCheapest checks that the last node alone is the cheapest.
func wantCheapest(t *testing.T, policy Policy, nodes []*Node, r *Request, f *Forecast) {
	t.Helper()
	want, fits := policy.Place(nodes[len(nodes)-1], r, f)
	if !fits {
		t.Fatal("the request does not fit the last node")
	}
	for i, n := range nodes[:len(nodes)-1] {
		if got, fits := policy.Place(n, r, f); !fits || got.Cost.Compare(want.Cost) <= 0 {
			t.Errorf("node %d gives %+v and fits = %t; want a fit that costs more than %+v", i, got, fits, want)
		}
	}
}

func TestCheapestNode(t *testing.T) {
	pairs, nvswitch, pcie := NewWiring(pairsMachine(4)), NewWiring(switchMachine(8)), NewWiring(pcieMachine(4))
	one, two := Request{GPUs: []int{1}, CPU: 10_000}, Request{GPUs: []int{2}}
	share, slot := Request{GPUs: []int{1}, Share: 300}, Request{Slots: []Slots{{Name: "mig-1g", Count: 1}}}
	for name, test := range map[string]struct {
		policy  Policy
		request Request
		nodes   []*Node
	}{
		"the least GPU left":  {BestFit, two, []*Node{wholeNode(8), wholeNode(4), wholeNode(3)}},
		"the tightest device": {BestFit, share, []*Node{nodeOf(500), nodeOf(Whole, 350, Whole)}},
		"the linked pair":     {BestFit, two, []*Node{wiredNode(pairs, 0, 1), wiredNode(pairs, 0, 2)}},
		"links before tightness": {
			BestFit, two, []*Node{wiredNode(pairs, 0, 1), wiredNode(pairs, 0, 1, 2, 3)},
		},
		"NUMA does not open a node": {
			BestFit, two, []*Node{wiredNode(nvswitch, 0, 1, 2), wiredNode(nvswitch, 0, 7)},
		},
		"NVLink among equals": {
			BestFit, two, []*Node{withCPU(wiredNode(pcie, 0, 1), 8), withCPU(wholeNode(2), 8), wiredNode(pairs, 0, 2)},
		},
		"the least CPU that strands none": {
			BestFit, one, []*Node{withCPU(wholeNode(2), 12), wholeNode(2), withCPU(wholeNode(2), 24)},
		},
		"no GPUs, away from free ones": {BestFit, Request{CPU: 1000}, []*Node{wholeNode(1), nodeOf(200), nodeOf(0)}},
		"the fewest slots":             {BestFit, slot, []*Node{slotNode(7), slotNode(2)}},
		"lookahead with no forecast":   {Lookahead, two, []*Node{wholeNode(8), wholeNode(3)}},
		"spread: the emptiest node":    {Spread, two, []*Node{wholeNode(3), wholeNode(8)}},
		"spread: the emptiest device":  {Spread, share, []*Node{nodeOf(500, 500), nodeOf(Whole, 0)}},
		"spread: the most slots":       {Spread, slot, []*Node{slotNode(2), slotNode(7)}},
		"spread: the most CPU":         {Spread, Request{CPU: 1000}, []*Node{withCPU(nodeOf(), 4), nodeOf()}},
	} {
		t.Run(name, func(t *testing.T) { wantCheapest(t, test.policy, test.nodes, &test.request, nil) })
	}
}

func TestPlace(t *testing.T) {
	pairs := NewWiring(pairsMachine(4))
	unhealthy := wholeNode(2)
	unhealthy.GPUs[0].Unhealthy = true
	for name, test := range map[string]struct {
		node    *Node
		request Request
		want    []int
		refused bool
	}{
		"a share takes the fullest GPU": {
			node: nodeOf(Whole, 200, 400, 600), request: Request{GPUs: []int{1}, Share: 300}, want: []int{2},
		},
		"a share spares a pair": {
			node: wiredNode(pairs, 0, 2, 3), request: Request{GPUs: []int{1}, Share: 300}, want: []int{3},
		},
		"a share in bytes": {
			node: nodeOf(374, 375), request: Request{GPUs: []int{1}, ShareBytes: 30 * gib}, want: []int{1},
		},
		"a pair for each container": {
			node: wiredNode(pairs, 0, 1, 2, 3), request: Request{GPUs: []int{2, 2}}, want: []int{0, 1, 2, 3},
		},
		"an unhealthy GPU": {node: unhealthy, request: Request{GPUs: []int{1}}, want: []int{1}},
		"an excluded GPU": {
			node: wholeNode(2), request: Request{GPUs: []int{1}, Exclude: SetOf(0)}, want: []int{1},
		},
		"no CPU on an overbooked node": {
			node: withCPU(wholeNode(1), -1), request: Request{GPUs: []int{1}}, want: []int{0},
		},

		"partly used GPUs": {node: nodeOf(999, Whole), request: Request{GPUs: []int{2}}, refused: true},
		"another model": {
			node: wholeNode(1), request: Request{GPUs: []int{1}, Models: []string{"T4"}}, refused: true,
		},
		"too small a GPU": {node: wholeNode(1), request: Request{GPUs: []int{1}, ShareBytes: 81 * gib}, refused: true},
		"too few slots": {
			node: slotNode(1), request: Request{Slots: []Slots{{Name: "mig-1g", Count: 2}}}, refused: true,
		},
		"CPU":    {node: wholeNode(1), request: Request{CPU: 96_001}, refused: true},
		"memory": {node: wholeNode(1), request: Request{Memory: 1025 * gib}, refused: true},
	} {
		t.Run(name, func(t *testing.T) {
			got, fits := BestFit.Place(test.node, &test.request, nil)
			if fits == test.refused {
				t.Errorf("fits = %t", fits)
			}
			if diff := cmp.Diff(test.want, indexes(got.GPUs)); diff != "" {
				t.Errorf("GPUs (-want +got):\n%s", diff)
			}
		})
	}
}

func randomNode(random *rand.Rand) *Node {
	n := &Node{CPU: random.Int64N(64_000) - 1000, Memory: random.Int64N(256 * gib)}
	for range random.IntN(9) {
		n.GPUs = append(n.GPUs, GPU{
			Model:       []string{"A", "B"}[random.IntN(2)],
			Free:        min(random.IntN(2*Whole), Whole),
			MemoryBytes: []int64{0, 16 * gib, 80 * gib}[random.IntN(3)],
			Unhealthy:   random.IntN(10) == 0,
		})
	}
	return n
}

func randomRequest(random *rand.Rand) *Request {
	r := &Request{CPU: random.Int64N(5) * 4000, Memory: random.Int64N(3) * 32 * gib}
	for range random.IntN(3) {
		r.GPUs = append(r.GPUs, 1+random.IntN(2))
	}
	switch random.IntN(4) {
	case 0:
		r.Share = 1 + random.IntN(Whole)
	case 1:
		r.ShareBytes = 1 + random.Int64N(40*gib)
	case 2:
		r.Models = []string{"A"}
	}
	return r
}

// Every policy must accept exactly what fits, or a pod stays Pending or a GPU
// is given twice.
func TestPlaceAcceptsExactlyWhatFits(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	var nodes []*Node
	var requests []*Request
	for range 60 {
		nodes, requests = append(nodes, randomNode(random)), append(requests, randomRequest(random))
	}
	forecast := forecastOf(nodes[:3], requests[:40]...)
	for _, n := range nodes {
		for _, r := range requests {
			usable := usableGPUs(n, r)
			fits := usable.Len() >= r.gpuCount() && (r.CPU == 0 || r.CPU <= n.CPU) && r.Memory <= n.Memory
			for _, policy := range policies {
				got, placed := policy.Place(n, r, forecast)
				if placed != fits || fits && (got.GPUs.Len() != r.gpuCount() || got.GPUs&^usable != 0) {
					t.Fatalf("%s.Place(%+v, %+v) = %+v, %t", policy, n, r, got, placed)
				}
				after := n.Clone()
				after.Take(r, got.GPUs)
				after.Release(r, got.GPUs)
				if diff := cmp.Diff(n, after, cmpopts.IgnoreFields(Node{}, "Wiring")); diff != "" {
					t.Fatalf("Release does not undo Take (-want +got):\n%s", diff)
				}
			}
		}
	}
}

func usableGPUs(n *Node, r *Request) Set {
	var usable Set
	for i, g := range n.GPUs {
		need := Whole
		if r.Share+int(r.ShareBytes) > 0 {
			need = r.Share + ShareOf(r.ShareBytes, g.MemoryBytes)
		}
		allowed := r.Models == nil || g.Model == r.Models[0]
		if allowed && !g.Unhealthy && g.Free >= need && r.ShareBytes <= g.MemoryBytes {
			usable |= SetOf(i)
		}
	}
	return usable
}

func TestBytesThatFitAlsoFitAsAShare(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 6))
	for range 10_000 {
		total := 1 + random.Int64N(200*gib)
		free := 1 + random.Int64N(total)>>random.IntN(20)
		n := &Node{GPUs: []GPU{{Free: ShareOf(free, total), MemoryBytes: total}}}
		if _, fits := BestFit.Place(n, &Request{GPUs: []int{1}, ShareBytes: free}, nil); !fits {
			t.Fatalf("%d bytes do not fit into as many, of %d", free, total)
		}
	}
}

func TestParsePolicy(t *testing.T) {
	_, err := ParsePolicy("tight")
	for _, want := range policies {
		if got, err := ParsePolicy(string(want)); got != want || err != nil {
			t.Errorf("ParsePolicy(%q) = %q, %v", want, got, err)
		}
		if err == nil || !strings.Contains(err.Error(), string(want)) {
			t.Errorf("the error %v does not list %s", err, want)
		}
	}
}

func busyNode() (*Node, *Request, *Forecast) {
	random := rand.New(rand.NewPCG(7, 7))
	node := wiredNode(NewWiring(pairsMachine(8)), 0, 2, 3, 5, 6)
	node.GPUs[1].Free = 400
	var seen []*Request
	for range 100 {
		seen = append(seen, randomRequest(random))
	}
	return node, &Request{GPUs: []int{2}, CPU: 8000}, forecastOf([]*Node{node}, seen...)
}

func TestPlaceDoesNotAllocate(t *testing.T) {
	node, whole, forecast := busyNode()
	for _, policy := range policies {
		for _, r := range []*Request{whole, {GPUs: []int{1}, Share: 300}} {
			if allocs := testing.AllocsPerRun(10, func() { policy.Place(node, r, forecast) }); allocs != 0 {
				t.Errorf("%s allocates %v times for %+v", policy, allocs, r)
			}
		}
	}
}

func BenchmarkPlace(b *testing.B) {
	node, request, forecast := busyNode()
	for _, policy := range policies {
		b.Run(string(policy), func(b *testing.B) {
			for b.Loop() {
				policy.Place(node, request, forecast)
			}
		})
	}
}
