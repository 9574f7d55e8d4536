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

// GPUsOf returns the GPUs that some devices are, or are parts of.
func GPUsOf(devices []Device) Set {
	var gpus Set
	for _, d := range devices {
		gpus |= SetOf(d.GPU)
	}
	return gpus
}

// Sharing says which time-sliced device a new replica comes from.
type Sharing int

const (
	// Distributed takes the device with the most replicas free.
	Distributed Sharing = iota
	// Packed takes the device with the fewest replicas free.
	Packed
)

// Preference is a GetPreferredAllocation request: it asks for Size of the available devices.
type Preference struct {
	Available, MustInclude []Device
	Size                   int
	Sharing                Sharing
	// Avoid has the GPUs to take from only when the others have no device left.
	Avoid Set
	// LastResort comes later still.
	LastResort LastResort
}

// Prefer chooses devices for one container. The result is sorted, does not
// depend on the order of the input, and always has all of MustInclude. It is
// short of Size only if too few devices are available.
//
// Whole GPUs are chosen as by Best. MIG instances fill one GPU before the next.
// Replicas come from different devices as long as there are any.
func (w *Wiring) Prefer(p Preference) []Device {
	chosen := w.prefer(p)
	if last := p.LastResort; last.GPUs != 0 && last.NeedsNVLink && !w.NVLinked(GPUsOf(chosen)) {
		p.LastResort = LastResort{}
		if linked := w.prefer(p); w.NVLinked(GPUsOf(linked)) {
			return linked
		}
	}
	return chosen
}

func (w *Wiring) prefer(p Preference) []Device {
	chosen := sortedDevices(p.MustInclude)
	devices := groupReplicas(sortedDevices(p.Available), chosen)
	for len(chosen) < p.Size {
		candidates := nextCandidates(devices, &p)
		if len(candidates) == 0 {
			break
		}
		if need := p.Size - len(chosen); need < len(candidates) {
			candidates = w.breakTie(candidates, chosen, need)
		}
		for _, d := range candidates {
			chosen = append(chosen, d.free[0])
			d.free = d.free[1:]
			d.taken++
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

// physicalDevice is a GPU or MIG instance, with its replicas.
type physicalDevice struct {
	gpu, instance int
	free          []Device
	// taken counts its replicas that have been chosen so far.
	taken int
}

// groupReplicas groups the available replicas by device. Both lists must be sorted, and it overwrites the first.
func groupReplicas(available, chosen []Device) []physicalDevice {
	available = slices.DeleteFunc(available, func(d Device) bool {
		_, found := slices.BinarySearchFunc(chosen, d, compareDevices)
		return found
	})
	taken := make(map[[2]int]int, len(chosen))
	for _, d := range chosen {
		taken[[2]int{d.GPU, d.Instance}]++
	}
	var devices []physicalDevice
	for len(available) > 0 {
		d, n := available[0], 1
		for n < len(available) && available[n].GPU == d.GPU && available[n].Instance == d.Instance {
			n++
		}
		devices = append(devices, physicalDevice{d.GPU, d.Instance, available[:n], taken[[2]int{d.GPU, d.Instance}]})
		available = available[n:]
	}
	return devices
}

// nextCandidates returns the devices that are equally good for the next replica.
func nextCandidates(devices []physicalDevice, p *Preference) []*physicalDevice {
	var candidates []*physicalDevice
	for i := range devices {
		d := &devices[i]
		if len(d.free) == 0 {
			continue
		}
		order := -1
		if len(candidates) > 0 {
			load := cmp.Compare(len(candidates[0].free), len(d.free))
			if p.Sharing == Packed {
				load = -load
			}
			lastResort := compareBools(p.LastResort.GPUs.Has(d.gpu), p.LastResort.GPUs.Has(candidates[0].gpu))
			avoided := compareBools(p.Avoid.Has(d.gpu), p.Avoid.Has(candidates[0].gpu))
			order = cmp.Or(cmp.Compare(d.taken, candidates[0].taken), lastResort, avoided, load)
		}
		if order < 0 {
			candidates = candidates[:0]
		}
		if order <= 0 {
			candidates = append(candidates, d)
		}
	}
	return candidates
}

// breakTie returns at least one and at most need of the candidates: GPUs by their links, MIG instances by parent.
func (w *Wiring) breakTie(candidates []*physicalDevice, chosen []Device, need int) []*physicalDevice {
	var free, held Set
	for _, d := range candidates {
		if d.instance == WholeGPU {
			free |= SetOf(d.gpu) & w.known()
		}
	}
	for _, d := range chosen {
		held |= SetOf(d.GPU)
	}
	if free == 0 {
		return fromOneParent(candidates, held, need)
	}
	best := w.search(free, held&w.known()&^free, min(need, free.Len())).set
	return slices.DeleteFunc(candidates, func(d *physicalDevice) bool {
		return d.instance != WholeGPU || !best.Has(d.gpu)
	})
}

// fromOneParent returns MIG instances of one GPU. It prefers a GPU from which some are
// already chosen, then the fullest that has all that are needed, then the emptiest.
func fromOneParent(candidates []*physicalDevice, held Set, need int) []*physicalDevice {
	var best []*physicalDevice
	var bestRank [3]int
	for len(candidates) > 0 {
		n := 1
		for n < len(candidates) && candidates[n].gpu == candidates[0].gpu {
			n++
		}
		rank := [3]int{1, max(need-n, 0), n}
		if held.Has(candidates[0].gpu) {
			rank[0] = 0
		}
		if best == nil || slices.Compare(rank[:], bestRank[:]) < 0 {
			best, bestRank = candidates[:n], rank
		}
		candidates = candidates[n:]
	}
	return best[:min(need, len(best))]
}
