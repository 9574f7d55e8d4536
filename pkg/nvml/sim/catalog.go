package sim

import "fmt"

// sizes describes the profiles of a GPU with seven compute slices: 1g, 1g with
// twice the memory, 2g, 3g, 4g and 7g.
type sizes struct {
	gb, mib, multiprocessors [6]whole
	engines                  [6]engines
	// mediaEngines are those of the +me profile.
	mediaEngines engines
}

func (s sizes) profiles() []profile {
	geometry := [6]profile{
		{Name: "1g", ID: 19, Max: 7, Size: 1, Starts: []whole{0, 1, 2, 3, 4, 5, 6}},
		{Name: "1g", ID: 15, Max: 4, Size: 2, Starts: []whole{0, 2, 4, 6}},
		{Name: "2g", ID: 14, Max: 3, Size: 2, Starts: []whole{0, 2, 4}},
		{Name: "3g", ID: 9, Max: 2, Size: 4, Starts: []whole{0, 4}},
		{Name: "4g", ID: 5, Max: 1, Size: 4, Starts: []whole{0}},
		{Name: "7g", ID: 0, Max: 1, Size: 8, Starts: []whole{0}},
	}
	var profiles []profile
	for i, p := range geometry {
		p.Name = fmt.Sprintf("%s.%dgb", p.Name, s.gb[i])
		p.MemoryMiB, p.Multiprocessors, p.Engines = s.mib[i], s.multiprocessors[i], s.engines[i]
		profiles = append(profiles, p)
		if i == 0 {
			p.Name, p.ID, p.Max, p.Engines = p.Name+"+me", 20, 1, s.mediaEngines
			profiles = append(profiles, p)
		}
	}
	return profiles
}

func ampereProfiles(gb, mib [6]whole) []profile {
	return sizes{
		gb: gb, mib: mib, multiprocessors: [6]whole{14, 14, 28, 42, 56, 98},
		engines: [6]engines{
			{Copy: 1}, {Copy: 1, Decoder: 1}, {Copy: 2, Decoder: 1}, {Copy: 3, Decoder: 2}, {Copy: 4, Decoder: 2},
			{Copy: 7, Decoder: 5, JPEG: 1, OFA: 1},
		},
		mediaEngines: engines{Copy: 1, Decoder: 1, JPEG: 1, OFA: 1},
	}.profiles()
}

func hopperProfiles(gb, mib, multiprocessors [6]whole) []profile {
	each := func(n whole) engines { return engines{Copy: n, Decoder: n, JPEG: n} }
	return sizes{
		gb: gb, mib: mib, multiprocessors: multiprocessors,
		engines:      [6]engines{each(1), each(1), each(2), each(3), each(4), {Copy: 8, Decoder: 7, JPEG: 7, OFA: 1}},
		mediaEngines: engines{Copy: 1, Decoder: 1, JPEG: 1, OFA: 1},
	}.profiles()
}

func a30Profiles() []profile {
	singles, doubles := []whole{0, 1, 2, 3}, []whole{0, 2}
	return []profile{
		{
			Name: "1g.6gb", ID: 14, Max: 4, Size: 1, Starts: singles,
			MemoryMiB: 5836, Multiprocessors: 14, Engines: engines{Copy: 1},
		},
		{
			Name: "1g.6gb+me", ID: 21, Max: 1, Size: 1, Starts: singles, MemoryMiB: 5836,
			Multiprocessors: 14, Engines: engines{Copy: 1, Decoder: 1, JPEG: 1, OFA: 1},
		},
		{
			Name: "2g.12gb", ID: 5, Max: 2, Size: 2, Starts: doubles, MemoryMiB: 11672,
			Multiprocessors: 28, Engines: engines{Copy: 2, Decoder: 2},
		},
		{
			Name: "2g.12gb+me", ID: 6, Max: 1, Size: 2, Starts: doubles, MemoryMiB: 11672,
			Multiprocessors: 28, Engines: engines{Copy: 2, Decoder: 2, JPEG: 1, OFA: 1},
		},
		{
			Name: "4g.24gb", ID: 0, Max: 1, Size: 4, Starts: []whole{0}, MemoryMiB: 23344,
			Multiprocessors: 56, Engines: engines{Copy: 4, Decoder: 4, JPEG: 1, OFA: 1},
		},
	}
}

// reservedMiB is what drivers have been recorded to reserve. Models with no recording reserve nothing.
var reservedMiB = map[string]whole{"T4": 448, "L40S": 609, "H100-80GB": 480, "H200": 614, "B200": 728}

// catalog returns the built-in models.
func catalog() []model {
	card := func(name, product, architecture, capability string, mib, nvlinks whole, profiles []profile) model {
		return model{
			Name: name, Product: product, Brand: "Nvidia", Architecture: architecture, ComputeCapability: capability,
			MemoryMiB: mib, AddressingMode: "None", PCIClass: "compute", NVLinks: nvlinks, MIGProfiles: profiles,
			ReservedMiB: reservedMiB[name],
		}
	}
	v100 := card("V100-32GB", "Tesla V100-SXM2-32GB", "Volta", "7.0", 32768, 6, nil)
	v100.Brand = "Tesla"
	gb10 := card("GB10", "NVIDIA GB10", "Blackwell", "12.1", 0, 0, nil)
	gb10.AddressingMode, gb10.PCIClass = "ATS", "graphics"
	hopperMultiprocessors := [6]whole{16, 26, 32, 60, 64, 132}
	return []model{
		card("T4", "Tesla T4", "Turing", "7.5", 15360, 0, nil),
		card("A10", "NVIDIA A10", "Ampere", "8.6", 23028, 0, nil),
		card("L40S", "NVIDIA L40S", "Ada Lovelace", "8.9", 46068, 0, nil),
		v100,
		card("A30", "NVIDIA A30", "Ampere", "8.0", 24576, 0, a30Profiles()),
		card("A100-40GB", "NVIDIA A100-SXM4-40GB", "Ampere", "8.0", 40960, 12,
			ampereProfiles([6]whole{5, 10, 10, 20, 20, 40}, [6]whole{4864, 9856, 9856, 19968, 19968, 40192})),
		card("A100-80GB", "NVIDIA A100-SXM4-80GB", "Ampere", "8.0", 81920, 12,
			ampereProfiles([6]whole{10, 20, 20, 40, 40, 80}, [6]whole{9856, 19968, 19968, 40192, 40192, 80384})),
		card("H100-80GB", "NVIDIA H100 80GB HBM3", "Hopper", "9.0", 81559, 18,
			hopperProfiles([6]whole{10, 20, 20, 40, 40, 80},
				[6]whole{9984, 20096, 20096, 40448, 40448, 81152}, hopperMultiprocessors)),
		card("H200", "NVIDIA H200", "Hopper", "9.0", 143771, 18,
			hopperProfiles([6]whole{18, 35, 35, 71, 71, 141},
				[6]whole{16384, 33280, 33280, 71424, 71424, 143360}, hopperMultiprocessors)),
		card("B200", "NVIDIA B200", "Blackwell", "10.0", 183359, 18,
			hopperProfiles([6]whole{23, 45, 45, 90, 90, 180},
				[6]whole{22528, 45312, 45312, 91136, 91136, 182784}, [6]whole{18, 30, 36, 70, 72, 148})),
		gb10,
	}
}
