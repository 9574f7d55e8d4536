package allocator

import (
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// machineOf has perNUMA GPUs on each NUMA node, and the given links.
func machineOf(n, perNUMA int, link func(a, b int) gpu.Link) *gpu.Machine {
	m := &gpu.Machine{Topology: gpu.NewTopology(n)}
	for a := range n {
		m.GPUs = append(m.GPUs, gpu.GPU{Index: a, NUMANode: a / perNUMA})
		for b := range a {
			m.Topology.Connect(a, b, link(b, a))
		}
	}
	return m
}

// pairsMachine has NVLink between 0 and 2, 1 and 3, 4 and 6, and so on.
func pairsMachine(n int) *gpu.Machine {
	return machineOf(n, 4, func(a, b int) gpu.Link {
		if a^b == 2 {
			return gpu.Link{NVLinks: 12}
		}
		return gpu.Link{PCIe: gpu.PCIeSystem}
	})
}

func switchMachine(n int) *gpu.Machine {
	return machineOf(n, 4, func(int, int) gpu.Link { return gpu.Link{NVLinks: 18, NVSwitch: true} })
}

// pcieMachine has two GPUs on each bridge, and four on each socket.
func pcieMachine(n int) *gpu.Machine {
	return machineOf(n, 4, func(a, b int) gpu.Link {
		switch {
		case a/2 == b/2:
			return gpu.Link{PCIe: gpu.PCIeSingleBridge}
		case a/4 == b/4:
			return gpu.Link{PCIe: gpu.PCIeSeveralBridges}
		}
		return gpu.Link{PCIe: gpu.PCIeSystem}
	})
}

// randomMachine has few kinds of link, so that ties are common.
func randomMachine(random *rand.Rand, n int) *gpu.Machine {
	links := make([]gpu.Link, 1+random.IntN(4))
	for i := range links {
		links[i] = gpu.Link{PCIe: gpu.PCIeLevel(random.IntN(7)), NVLinks: random.IntN(2) * random.IntN(4)}
	}
	return machineOf(n, 1+random.IntN(n), func(int, int) gpu.Link { return links[random.IntN(len(links))] })
}

func indexes(s Set) []int { return slices.Collect(s.All()) }

func TestBest(t *testing.T) {
	for name, test := range map[string]struct {
		machine    *gpu.Machine
		free, want []int
	}{
		"a pair is linked":                     {pairsMachine(4), []int{0, 1, 3}, []int{1, 3}},
		"one GPU spares the last pair":         {pairsMachine(4), []int{0, 2, 3}, []int{3}},
		"one GPU spares the last four":         {switchMachine(8), []int{0, 1, 2, 3, 5, 6}, []int{5}},
		"a pair spares the last four":          {pcieMachine(8), []int{0, 1, 2, 3, 6, 7}, []int{6, 7}},
		"four GPUs are two pairs":              {pairsMachine(8), []int{0, 1, 2, 4, 5, 7}, []int{0, 2, 5, 7}},
		"NUMA breaks ties":                     {switchMachine(8), []int{3, 4, 6}, []int{4, 6}},
		"the nearest bridge wins":              {pcieMachine(8), []int{0, 2, 6, 7}, []int{6, 7}},
		"GPUs of unknown wiring come last":     {pairsMachine(4), []int{1, 8, 9}, []int{1, 8}},
		"the last of 64 GPUs can be in a pair": {pairsMachine(64), []int{0, 1, 61, 63}, []int{61, 63}},
	} {
		t.Run(name, func(t *testing.T) {
			got := NewWiring(test.machine).Best(SetOf(test.free...), len(test.want))
			if diff := cmp.Diff(test.want, indexes(got)); diff != "" {
				t.Errorf("Best (-want +got):\n%s", diff)
			}
		})
	}
}

// plainRank is the documented order of sets, written without bit fields.
func plainRank(m *gpu.Machine, set []int) []int {
	var nvlinks, pcie int
	reached := map[int]bool{set[0]: true}
	for range set {
		for _, a := range set {
			for _, b := range set {
				reached[b] = reached[b] || reached[a] && m.Topology.Between(a, b).NVLinks > 0
			}
		}
	}
	for i, a := range set {
		for _, b := range set[:i] {
			link := m.Topology.Between(a, b)
			nvlinks += link.NVLinks
			if link.NVLinks == 0 {
				pcie += int(link.PCIe)
			}
		}
	}
	connected := 1
	if slices.ContainsFunc(set, func(i int) bool { return !reached[i] }) {
		connected = 0
	}
	return []int{connected, nvlinks, pcie}
}

// subsets lists those of one size.
func subsets(of Set, size int) []Set {
	var all []Set
	for s := of; s != 0; s = (s - 1) & of {
		if s.Len() == size {
			all = append(all, s)
		}
	}
	return all
}

func bestPlainRank(m *gpu.Machine, free Set, size int) []int {
	best := []int{0, 0, 0}
	for _, s := range subsets(free, size) {
		if rank := plainRank(m, indexes(s)); slices.Compare(rank, best) > 0 {
			best = rank
		}
	}
	return best
}

func TestBestAgreesWithBruteForce(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for round := range 400 {
		n := 2 + random.IntN(7)
		m, free := randomMachine(random, n), Set(1+random.IntN(1<<n-1))
		w, size := NewWiring(m), 1+random.IntN(free.Len())
		withLeftover := func(s Set) []int {
			return slices.Concat(plainRank(m, indexes(s)), bestPlainRank(m, free&^s, 2))
		}
		got := w.Best(free, size)
		if got.Len() != size || got&^free != 0 {
			t.Fatalf("round %d: Best(%v, %d) = %v", round, indexes(free), size, indexes(got))
		}
		for _, other := range subsets(free, size) {
			if slices.Compare(withLeftover(other), withLeftover(got)) > 0 {
				t.Fatalf("round %d: Best(%v, %d) = %v, but %v is better",
					round, indexes(free), size, indexes(got), indexes(other))
			}
		}
		rank := plainRank(m, indexes(got))
		if want := rank[0] == 1; w.NVLinked(got) != want {
			t.Fatalf("round %d: NVLinked(%v) is not %t", round, indexes(got), want)
		}
		ideal := slices.Equal(rank, bestPlainRank(m, firstGPUs(n), size))
		if linkRatio := w.linkRatio(got); (linkRatio == 1) != ideal || linkRatio < 0 || linkRatio > 1 {
			t.Fatalf("round %d: linkRatio(%v) = %v; as good as the best: %t", round, indexes(got), linkRatio, ideal)
		}
	}
}

func TestBestOnTheLargestMachine(t *testing.T) {
	w := NewWiring(pairsMachine(gpu.MaxGPUs))
	free := firstGPUs(gpu.MaxGPUs) &^ SetOf(0, 5)
	for size := 2; size <= 60; size += 2 {
		got := w.Best(free, size)
		if got.Len() != size || slices.ContainsFunc(indexes(got), func(i int) bool { return !got.Has(i ^ 2) }) {
			t.Errorf("Best of %d is not made of pairs: %v", size, indexes(got))
		}
	}
}

func TestBestWithoutAChoice(t *testing.T) {
	wirings := map[string]*Wiring{"nil": nil, "no GPUs": NewWiring(&gpu.Machine{}), "wired": NewWiring(pairsMachine(4))}
	for name, w := range wirings {
		for size, want := range map[int]Set{-1: 0, 0: 0, 2: SetOf(1, 2), 99: SetOf(1, 2)} {
			if got := w.Best(SetOf(1, 2), size); got != want {
				t.Errorf("%s: Best of %d = %v, want %v", name, size, indexes(got), indexes(want))
			}
		}
	}
}

func TestCachedAnswersAreRightUnderConcurrency(t *testing.T) {
	m := randomMachine(rand.New(rand.NewPCG(2, 2)), 8)
	shared, alone := NewWiring(m), NewWiring(m)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			for free := range Set(256) {
				for size := 1; size < free.Len(); size++ {
					if got, want := shared.Best(free, size), alone.search(free, 0, size).set; got != want {
						t.Errorf("Best(%v, %d) = %v, want %v", indexes(free), size, indexes(got), indexes(want))
					}
				}
			}
		})
	}
	group.Wait()
}

func TestNVLinkGroups(t *testing.T) {
	chain := machineOf(3, 3, func(a, b int) gpu.Link { return gpu.Link{NVLinks: (b - a) % 2} })
	for name, test := range map[string]struct {
		machine *gpu.Machine
		want    []int
	}{
		"pairs":               {pairsMachine(4), []int{0, 1, 0, 1}},
		"switch":              {switchMachine(4), []int{0, 0, 0, 0}},
		"no NVLink":           {pcieMachine(4), []int{0, 1, 2, 3}},
		"a chain is no group": {chain, []int{0, 0, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			if diff := cmp.Diff(test.want, NewWiring(test.machine).NVLinkGroups()); diff != "" {
				t.Errorf("NVLinkGroups (-want +got):\n%s", diff)
			}
		})
	}
}
