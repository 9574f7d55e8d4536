package allocator

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/gpupack/gpupack/pkg/gpu"
)

func wholeGPUs(gpus ...int) []Device {
	var devices []Device
	for _, i := range gpus {
		devices = append(devices, Device{i, WholeGPU, 0})
	}
	return devices
}

// replicas has counts[i] replicas of GPU i.
func replicas(counts ...int) []Device {
	var devices []Device
	for i, count := range counts {
		for replica := range count {
			devices = append(devices, Device{i, WholeGPU, replica})
		}
	}
	return devices
}

// instances has counts[i] MIG instances of GPU i.
func instances(counts ...int) []Device {
	devices := replicas(counts...)
	for i, d := range devices {
		devices[i] = Device{d.GPU, d.Replica, 0}
	}
	return devices
}

func TestPrefer(t *testing.T) {
	for name, test := range map[string]struct {
		Preference
		want []Device
	}{
		"a linked pair": {Preference{Available: wholeGPUs(0, 1, 3), Size: 2}, wholeGPUs(1, 3)},
		"the peer of a required GPU": {
			Preference{Available: wholeGPUs(0, 1, 2, 3), MustInclude: wholeGPUs(3), Size: 2}, wholeGPUs(1, 3),
		},
		"a required GPU not listed": {
			Preference{Available: wholeGPUs(0, 1, 2), MustInclude: wholeGPUs(3), Size: 2}, wholeGPUs(1, 3),
		},
		"more required than asked for":   {Preference{MustInclude: wholeGPUs(2, 1), Size: 1}, wholeGPUs(1, 2)},
		"too few":                        {Preference{Available: wholeGPUs(2, 2), Size: 3}, wholeGPUs(2)},
		"none":                           {Preference{Available: wholeGPUs(0), Size: -1}, nil},
		"unknown GPUs come last":         {Preference{Available: wholeGPUs(-5, 99, 3), Size: 2}, wholeGPUs(-5, 3)},
		"the fullest MIG parent":         {Preference{Available: instances(7, 2, 3), Size: 1}, instances(0, 1)},
		"a MIG parent with room for all": {Preference{Available: instances(7, 2, 3), Size: 3}, instances(0, 0, 3)},
		"the fewest MIG parents":         {Preference{Available: instances(2, 3, 4), Size: 6}, instances(2, 0, 4)},
		"the parent of a required slice": {
			Preference{Available: instances(1, 7), MustInclude: instances(0, 1), Size: 2}, instances(0, 2),
		},
		"distributed": {Preference{Available: replicas(2, 4, 3), Size: 1}, replicas(0, 1)},
		"packed": {
			Preference{Available: replicas(4, 2, 3), Size: 1, Sharing: Packed}, replicas(0, 1),
		},
		"replicas of linked GPUs":      {Preference{Available: replicas(0, 4, 4, 4), Size: 2}, replicas(0, 1, 0, 1)},
		"different GPUs, however busy": {Preference{Available: replicas(9, 1), Size: 2}, replicas(1, 1)},
		"different GPUs, even if packed": {
			Preference{Available: replicas(2, 9, 3), Size: 2, Sharing: Packed}, replicas(1, 0, 1),
		},
		"more replicas than GPUs": {Preference{Available: replicas(4, 3), Size: 5}, replicas(3, 2)},
	} {
		t.Run(name, func(t *testing.T) {
			got := NewWiring(pairsMachine(4)).Prefer(test.Preference)
			if diff := cmp.Diff(test.want, got, cmpopts.EquateEmpty()); diff != "" {
				t.Errorf("Prefer (-want +got):\n%s", diff)
			}
		})
	}
}

func countDevices(devices []Device) int {
	seen := map[[2]int]bool{}
	for _, d := range devices {
		seen[[2]int{d.GPU, d.Instance}] = true
	}
	return len(seen)
}

func TestPreferProperties(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 3))
	for round := range 2000 {
		w := NewWiring(randomMachine(random, 1+random.IntN(6)))
		if round%10 == 0 {
			w = nil
		}
		p := Preference{Sharing: Sharing(random.IntN(2))}
		for range 1 + random.IntN(20) {
			device := Device{random.IntN(8) - 1, random.IntN(1+round%3) - 1, random.IntN(1 + round%4)}
			p.Available = append(p.Available, device)
		}
		distinct := sortedDevices(p.Available)
		p.Size = 1 + random.IntN(len(distinct))
		p.MustInclude = sortedDevices(p.Available[:random.IntN(min(p.Size, 3)+1)])

		input := slices.Clone(p.Available)
		got := w.Prefer(p)
		within := func(part, whole []Device) bool {
			return !slices.ContainsFunc(part, func(d Device) bool { return !slices.Contains(whole, d) })
		}
		rightSize := len(got) == p.Size && len(sortedDevices(got)) == p.Size
		if !rightSize || !within(got, distinct) || !within(p.MustInclude, got) {
			t.Fatalf("round %d: Prefer(%+v) = %v", round, p, got)
		}
		want := min(countDevices(p.MustInclude)+p.Size-len(p.MustInclude), countDevices(distinct))
		if countDevices(got) != want {
			t.Fatalf("round %d: Prefer(%+v) = %v, want %d different devices", round, p, got, want)
		}
		if !slices.Equal(input, p.Available) {
			t.Fatalf("round %d: Prefer changed its input", round)
		}
		random.Shuffle(len(input), func(i, j int) { p.Available[i], p.Available[j] = p.Available[j], p.Available[i] })
		if again := w.Prefer(p); !slices.Equal(got, again) {
			t.Fatalf("round %d: Prefer gave %v, and in another order %v", round, got, again)
		}
	}
}

// The scheduler predicts with Place what the device plugin chooses with Prefer.
func TestPlacePredictsPrefer(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	for round := range 500 {
		n := 1 + random.IntN(10)
		w, free := NewWiring(randomMachine(random, n)), Set(1+random.IntN(1<<n-1))
		node := wiredNode(w, indexes(free)...)
		size := 1 + random.IntN(free.Len())
		want := w.Prefer(Preference{Available: wholeGPUs(indexes(free)...), Size: size})
		request := &Request{GPUs: []int{size}}
		for _, policy := range policies {
			placement, _ := policy.Place(node, request, forecastOf([]*Node{node}, request))
			if got := wholeGPUs(indexes(placement.GPUs)...); !slices.Equal(got, want) {
				t.Fatalf("round %d: %s predicts %v, but the plugin takes %v", round, policy, got, want)
			}
		}
	}
}

func BenchmarkPrefer(b *testing.B) {
	eight := NewWiring(switchMachine(8))
	sixteen := wholeGPUs(indexes(firstGPUs(16))...)
	// The worst case: all sets are equally fast, yet no two GPUs are wired alike.
	random := rand.New(rand.NewPCG(1, 1))
	irregular := machineOf(16, 8, func(int, int) gpu.Link {
		return gpu.Link{NVLinks: 6, PCIe: gpu.PCIeLevel(random.IntN(7))}
	})
	for _, bench := range []struct {
		name   string
		wiring *Wiring
		Preference
	}{
		{"4-of-8", NewWiring(pairsMachine(8)), Preference{Available: sixteen[:8], Size: 4}},
		{"8-of-16-switch", NewWiring(switchMachine(16)), Preference{Available: sixteen, Size: 8}},
		{"8-of-16-irregular", NewWiring(irregular), Preference{Available: sixteen, Size: 8}},
		{"32-of-64", NewWiring(pairsMachine(64)), Preference{Available: wholeGPUs(indexes(^Set(0))...), Size: 32}},
		{"20-of-56-slices", eight, Preference{Available: instances(slices.Repeat([]int{7}, 8)...), Size: 20}},
		{"100-of-800-replicas", eight, Preference{Available: replicas(slices.Repeat([]int{100}, 8)...), Size: 100}},
	} {
		b.Run(bench.name, func(b *testing.B) {
			for b.Loop() {
				bench.wiring.Prefer(bench.Preference)
			}
		})
	}
}
