package allocator

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestPreferTakesALastResortLast(t *testing.T) {
	all, first := wholeGPUs(0, 1, 2, 3), LastResort{GPUs: SetOf(0)}
	linked := LastResort{GPUs: SetOf(0), NeedsNVLink: true}
	// GPUs 0 and 2 are linked, as are 1 and 3.
	for name, test := range map[string]struct {
		Preference
		want []Device
	}{
		"its peer first":      {Preference{Available: all, Size: 1, LastResort: first}, wholeGPUs(2)},
		"the other pair":      {Preference{Available: all, Size: 2, LastResort: first}, wholeGPUs(1, 3)},
		"when all are needed": {Preference{Available: all, Size: 4, LastResort: first}, all},
		"an unlinked pair":    {Preference{Available: all[:3], Size: 2, LastResort: first}, wholeGPUs(1, 2)},
		"for NVLink":          {Preference{Available: all[:3], Size: 2, LastResort: linked}, wholeGPUs(0, 2)},
		"not for NVLink that others have": {
			Preference{Available: all, Size: 2, LastResort: linked}, wholeGPUs(1, 3),
		},
		"not for NVLink that it cannot give": {
			Preference{Available: all, Size: 3, LastResort: linked}, wholeGPUs(1, 2, 3),
		},
		"a busier GPU's replica": {Preference{Available: replicas(4, 1), Size: 1, LastResort: first}, replicas(0, 1)},
		"an avoided GPU's replica": {
			Preference{Available: replicas(4, 4), Size: 1, Avoid: SetOf(1), LastResort: first}, replicas(0, 1),
		},
		"before one device twice":  {Preference{Available: replicas(4, 4), Size: 2, LastResort: first}, replicas(1, 1)},
		"an emptier GPU's devices": {Preference{Available: instances(1, 7), Size: 1, LastResort: first}, instances(0, 1)},
	} {
		if diff := cmp.Diff(test.want, NewWiring(pairsMachine(4)).Prefer(test.Preference)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestPlaceTakesAsFewLastResortsAsItCan(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	for round := range 2000 {
		n, r := randomNode(random), randomRequest(random)
		n.Wiring = NewWiring(randomMachine(random, 8))
		policy, forecast := policies[round%len(policies)], forecastOf([]*Node{n}, r)
		without, fitted := policy.Place(n, r, forecast)
		n.LastResort = Set(random.IntN(1 << 8))
		placement, fits := policy.Place(n, r, forecast)
		if fits != fitted {
			t.Fatalf("round %d: fits is %t with last resorts, and %t without", round, fits, fitted)
		}
		if !fits {
			continue
		}
		fewest := max(r.gpuCount()-(usableGPUs(n, r)&^n.LastResort).Len(), 0)
		if got := (placement.GPUs & n.LastResort).Len(); got != fewest || placement.Cost.LastResorts() != fewest {
			t.Fatalf("round %d: %s takes %d last resorts at %+v, want %d", round, policy, got, placement.Cost, fewest)
		}
		if fewest > 0 && placement.Cost.Compare(without.Cost) <= 0 {
			t.Fatalf("round %d: %s ranks %+v before %+v", round, policy, placement.Cost, without.Cost)
		}
	}
}

func TestPlacePredictsPreferBesideLastResorts(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 6))
	for round := range 500 {
		n := 1 + random.IntN(10)
		w, free := NewWiring(randomMachine(random, n)), Set(1+random.IntN(1<<n-1))
		node, size := wiredNode(w, indexes(free)...), 1+random.IntN(free.Len())
		node.LastResort = Set(random.IntN(1 << n))
		preference := Preference{Available: wholeGPUs(indexes(free)...), Size: size}
		preference.LastResort.GPUs = node.LastResort
		placement, _ := BestFit.Place(node, &Request{GPUs: []int{size}}, nil)
		if want := w.Prefer(preference); !slices.Equal(wholeGPUs(indexes(placement.GPUs)...), want) {
			t.Fatalf("round %d: Place predicts %v, but the plugin takes %v", round, indexes(placement.GPUs), want)
		}
		preference.LastResort.NeedsNVLink = true
		if w.NVLinked(w.Best(free, size)) && !w.NVLinked(GPUsOf(w.Prefer(preference))) {
			t.Fatalf("round %d: the last resorts cost a pod the NVLinks that it needs", round)
		}
	}
}
