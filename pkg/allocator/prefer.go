package allocator

import (
	"cmp"
	"slices"
)

// WholeGPU is the Instance of a Device that is not a MIG instance.
const WholeGPU = -1

// Device is one thing that a device plugin offers: a GPU, a MIG instance, or a
// time-sliced replica of either.
type Device struct {
	// GPU is the index of the physical GPU.
	GPU int
	// Instance is the index of the MIG instance in its GPU, or WholeGPU.
	Instance int
	// Replica is the replica's number, and 0 for a device that is not shared.
	Replica int
}

func compareDevices(a, b Device) int {
	return cmp.Or(cmp.Compare(a.GPU, b.GPU), cmp.Compare(a.Instance, b.Instance), cmp.Compare(a.Replica, b.Replica))
}

// Sharing says which time-sliced device a new replica comes from.
type Sharing int

const (
	// Distributed takes the device with the most replicas free.
	Distributed Sharing = iota
	// Packed takes the device with the fewest replicas free.
	Packed
)

// Preference is the kubelet's question: which Size of these devices?
type Preference struct {
	Available, MustInclude []Device
	Size                   int
	Sharing                Sharing
	// Avoid has the GPUs to take from only when the others have no device left.
	Avoid Set
}

// Prefer chooses devices for one container. The result is sorted, does not
// depend on the order of the input, and always has all of MustInclude. It is
// short of Size only if too few devices are available.
//
// Whole GPUs are chosen as by Best. MIG instances fill one GPU before the next.
// Replicas come from different devices as long as there are any.
func (w *Wiring) Prefer(p Preference) []Device {
	chosen := sortedDevices(p.MustInclude)
	units := groupUnits(sortedDevices(p.Available), chosen)
	for len(chosen) < p.Size {
		tier := nextTier(units, p.Sharing, p.Avoid)
		if len(tier) == 0 {
			break
		}
		if need := p.Size - len(chosen); need < len(tier) {
			tier = w.narrow(tier, chosen, need)
		}
		for _, u := range tier {
			chosen = append(chosen, u.free[0])
			u.free = u.free[1:]
			u.taken++
		}
	}
	slices.SortFunc(chosen, compareDevices)
	return chosen
}

func sortedDevices(devices []Device) []Device {
	sorted := slices.Clone(devices)
	slices.SortFunc(sorted, compareDevices)
	return slices.Compact(sorted)
}

// unit is a GPU or MIG instance, with its replicas.
type unit struct {
	gpu, instance int
	free          []Device
	// taken counts the replicas in this answer.
	taken int
}

// groupUnits takes sorted devices, and overwrites those available.
func groupUnits(available, chosen []Device) []unit {
	available = slices.DeleteFunc(available, func(d Device) bool {
		_, found := slices.BinarySearchFunc(chosen, d, compareDevices)
		return found
	})
	taken := make(map[[2]int]int, len(chosen))
	for _, d := range chosen {
		taken[[2]int{d.GPU, d.Instance}]++
	}
	var units []unit
	for len(available) > 0 {
		d, n := available[0], 1
		for n < len(available) && available[n].GPU == d.GPU && available[n].Instance == d.Instance {
			n++
		}
		units = append(units, unit{d.GPU, d.Instance, available[:n], taken[[2]int{d.GPU, d.Instance}]})
		available = available[n:]
	}
	return units
}

// nextTier returns the units that have an equal claim to give the next replica.
func nextTier(units []unit, sharing Sharing, avoid Set) []*unit {
	var tier []*unit
	for i := range units {
		u := &units[i]
		if len(u.free) == 0 {
			continue
		}
		order := -1
		if len(tier) > 0 {
			load := cmp.Compare(len(tier[0].free), len(u.free))
			if sharing == Packed {
				load = -load
			}
			avoided := cmp.Compare(oneIf(avoid.Has(u.gpu)), oneIf(avoid.Has(tier[0].gpu)))
			order = cmp.Or(cmp.Compare(u.taken, tier[0].taken), avoided, load)
		}
		if order < 0 {
			tier = tier[:0]
		}
		if order <= 0 {
			tier = append(tier, u)
		}
	}
	return tier
}

// narrow returns at least one and at most need of the tier's units.
func (w *Wiring) narrow(tier []*unit, chosen []Device, need int) []*unit {
	var free, held Set
	for _, u := range tier {
		if u.instance == WholeGPU {
			free |= SetOf(u.gpu) & w.known()
		}
	}
	for _, d := range chosen {
		held |= SetOf(d.GPU)
	}
	if free == 0 {
		return fromOneParent(tier, held, need)
	}
	best := w.search(free, held&w.known()&^free, min(need, free.Len())).set
	return slices.DeleteFunc(tier, func(u *unit) bool { return u.instance != WholeGPU || !best.Has(u.gpu) })
}

// fromOneParent prefers a GPU that is already in the answer, then the fullest
// that has room for all, then the emptiest.
func fromOneParent(tier []*unit, held Set, need int) []*unit {
	var best []*unit
	var bestRank [3]int
	for len(tier) > 0 {
		n := 1
		for n < len(tier) && tier[n].gpu == tier[0].gpu {
			n++
		}
		rank := [3]int{1, max(need-n, 0), n}
		if held.Has(tier[0].gpu) {
			rank[0] = 0
		}
		if best == nil || slices.Compare(rank[:], bestRank[:]) < 0 {
			best, bestRank = tier[:n], rank
		}
		tier = tier[n:]
	}
	return best[:min(need, len(best))]
}

func oneIf(b bool) int64 {
	if b {
		return 1
	}
	return 0
}
