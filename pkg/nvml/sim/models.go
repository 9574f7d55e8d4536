package sim

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// model is a kind of GPU, built in or defined by a machine file.
type model struct {
	Name              string `yaml:"name"`
	Product           string `yaml:"product"`
	Brand             string `yaml:"brand,omitempty"`
	Architecture      string `yaml:"architecture,omitempty"`
	ComputeCapability string `yaml:"computeCapability,omitempty"`
	// MemoryMiB is zero for a GPU that cannot report its memory.
	MemoryMiB whole `yaml:"memoryMiB,omitempty"`
	// ReservedMiB is the part of the memory that the driver keeps for itself.
	ReservedMiB    whole  `yaml:"reservedMiB,omitempty"`
	AddressingMode string `yaml:"addressingMode,omitempty"`
	PCIClass       string `yaml:"pciClass,omitempty"`
	// NVLinks is how many lead to a switch when the file gives no topology.
	NVLinks     whole     `yaml:"nvlinks,omitempty"`
	MIGProfiles []profile `yaml:"migProfiles,omitempty"`
}

// profile is a size of MIG instance.
type profile struct {
	Name            string  `yaml:"name"`
	ID              whole   `yaml:"id"`
	Max             whole   `yaml:"max"`
	Size            whole   `yaml:"size"`
	Starts          []whole `yaml:"starts,flow"`
	MemoryMiB       whole   `yaml:"memoryMiB"`
	Multiprocessors whole   `yaml:"multiprocessors"`
	Engines         engines `yaml:"engines,flow"`
}

type engines struct {
	Copy    whole `yaml:"copy,omitempty"`
	Decoder whole `yaml:"decoder,omitempty"`
	Encoder whole `yaml:"encoder,omitempty"`
	JPEG    whole `yaml:"jpeg,omitempty"`
	OFA     whole `yaml:"ofa,omitempty"`
}

// The values of a model's fields, and what NVML calls them.
var (
	brands = map[string]gonvml.BrandType{
		"Unknown": gonvml.BRAND_UNKNOWN, "Quadro": gonvml.BRAND_QUADRO, "Tesla": gonvml.BRAND_TESLA,
		"NVS": gonvml.BRAND_NVS, "Grid": gonvml.BRAND_GRID, "GeForce": gonvml.BRAND_GEFORCE,
		"Titan": gonvml.BRAND_TITAN, "NvidiaVApps": gonvml.BRAND_NVIDIA_VAPPS, "NvidiaVPC": gonvml.BRAND_NVIDIA_VPC,
		"NvidiaVCS": gonvml.BRAND_NVIDIA_VCS, "NvidiaVWS": gonvml.BRAND_NVIDIA_VWS,
		"NvidiaCloudGaming": gonvml.BRAND_NVIDIA_CLOUD_GAMING, "QuadroRTX": gonvml.BRAND_QUADRO_RTX,
		"NvidiaRTX": gonvml.BRAND_NVIDIA_RTX, "Nvidia": gonvml.BRAND_NVIDIA,
		"GeForceRTX": gonvml.BRAND_GEFORCE_RTX, "TitanRTX": gonvml.BRAND_TITAN_RTX,
	}
	architectures = map[string]gonvml.DeviceArchitecture{
		"Unknown":      gonvml.DEVICE_ARCH_UNKNOWN,
		"Kepler":       gonvml.DEVICE_ARCH_KEPLER,
		"Maxwell":      gonvml.DEVICE_ARCH_MAXWELL,
		"Pascal":       gonvml.DEVICE_ARCH_PASCAL,
		"Volta":        gonvml.DEVICE_ARCH_VOLTA,
		"Turing":       gonvml.DEVICE_ARCH_TURING,
		"Ampere":       gonvml.DEVICE_ARCH_AMPERE,
		"Ada Lovelace": gonvml.DEVICE_ARCH_ADA,
		"Hopper":       gonvml.DEVICE_ARCH_HOPPER,
		"Blackwell":    gonvml.DEVICE_ARCH_BLACKWELL,
		"Rubin":        gonvml.DEVICE_ARCH_RUBIN,
	}
	addressingModes = map[string]gonvml.DeviceAddressingModeType{
		"None": gonvml.DEVICE_ADDRESSING_MODE_NONE,
		"HMM":  gonvml.DEVICE_ADDRESSING_MODE_HMM,
		"ATS":  gonvml.DEVICE_ADDRESSING_MODE_ATS,
	}
	pciClasses = map[string]gpu.PCIClass{"compute": gpu.PCIClassCompute, "graphics": gpu.PCIClassGraphics}

	// profileKinds has NVML's kinds for each name without its memory. A plain 1g
	// comes in two sizes.
	profileKinds = map[string][]int{
		"1g":        {gonvml.GPU_INSTANCE_PROFILE_1_SLICE, gonvml.GPU_INSTANCE_PROFILE_1_SLICE_REV2},
		"1g+me":     {gonvml.GPU_INSTANCE_PROFILE_1_SLICE_REV1},
		"1g+gfx":    {gonvml.GPU_INSTANCE_PROFILE_1_SLICE_GFX},
		"1g-me":     {gonvml.GPU_INSTANCE_PROFILE_1_SLICE_NO_ME},
		"1g+me.all": {gonvml.GPU_INSTANCE_PROFILE_1_SLICE_ALL_ME},
		"2g":        {gonvml.GPU_INSTANCE_PROFILE_2_SLICE},
		"2g+me":     {gonvml.GPU_INSTANCE_PROFILE_2_SLICE_REV1},
		"2g+gfx":    {gonvml.GPU_INSTANCE_PROFILE_2_SLICE_GFX},
		"2g-me":     {gonvml.GPU_INSTANCE_PROFILE_2_SLICE_NO_ME},
		"2g+me.all": {gonvml.GPU_INSTANCE_PROFILE_2_SLICE_ALL_ME},
		"3g":        {gonvml.GPU_INSTANCE_PROFILE_3_SLICE},
		"3g+gfx":    {gonvml.GPU_INSTANCE_PROFILE_3_SLICE_GFX},
		"4g":        {gonvml.GPU_INSTANCE_PROFILE_4_SLICE},
		"4g+gfx":    {gonvml.GPU_INSTANCE_PROFILE_4_SLICE_GFX},
		"6g":        {gonvml.GPU_INSTANCE_PROFILE_6_SLICE},
		"7g":        {gonvml.GPU_INSTANCE_PROFILE_7_SLICE},
		"8g":        {gonvml.GPU_INSTANCE_PROFILE_8_SLICE},
	}
	profileName = regexp.MustCompile(`^(\d)g\.\d+gb([-+][a-z.]+)?$`)
)

// shape is a profile's name without its memory, and "" if the name is malformed.
func (p profile) shape() string {
	if match := profileName.FindStringSubmatch(p.Name); match != nil {
		return match[1] + "g" + match[2]
	}
	return ""
}

func (p profile) computeSlices() int { return int(p.Name[0] - '0') }

// kinds maps NVML's profile kinds to the model's profiles.
func (m *model) kinds() map[int]profile {
	kinds := map[int]profile{}
	for _, p := range m.MIGProfiles {
		for _, kind := range profileKinds[p.shape()] {
			if _, taken := kinds[kind]; !taken {
				kinds[kind] = p
				break
			}
		}
	}
	return kinds
}

func (m *model) profile(id int) (profile, bool) {
	i := slices.IndexFunc(m.MIGProfiles, func(p profile) bool { return int(p.ID) == id })
	if i < 0 {
		return profile{}, false
	}
	return m.MIGProfiles[i], true
}

// largest is the profile that takes the whole GPU.
func (m *model) largest() profile {
	return slices.MaxFunc(m.MIGProfiles, func(a, b profile) int { return a.computeSlices() - b.computeSlices() })
}

func (m *model) modeChangeNeedsReset() bool { return m.Architecture == "Ampere" }

// reportsFabric is false for the generations whose driver does not ask the
// fabric manager about each GPU.
func (m *model) reportsFabric() bool { return m.Architecture != "Volta" && m.Architecture != "Ampere" }

func parseVersion(text string) (gpu.Version, bool) {
	majorText, minorText, _ := strings.Cut(text, ".")
	major, majorErr := strconv.ParseUint(majorText, 10, 8)
	minor, minorErr := strconv.ParseUint(minorText, 10, 6)
	return gpu.Version{Major: int(major), Minor: int(minor)}, majorErr == nil && minorErr == nil
}

func formatVersion(v gpu.Version) string { return fmt.Sprintf("%d.%d", v.Major, v.Minor) }

// maxSlices is the most memory slices that any GPU has.
const maxSlices = 8

func (m *model) validate(path string, errs *fieldErrors) {
	errs.require(m.Name != "", path+".name", "is required")
	errs.require(m.Product != "", path+".product", "is required")
	errs.require(m.MemoryMiB >= 0 && m.MemoryMiB < 1<<30, path+".memoryMiB", "is out of range")
	errs.require(m.ReservedMiB >= 0 && m.ReservedMiB <= max(m.MemoryMiB-1, 0), path+".reservedMiB", "is not less than memoryMiB")
	errs.require(m.NVLinks >= 0 && m.NVLinks <= gonvml.NVLINK_MAX_LINKS, path+".nvlinks",
		"must be from 0 to %d", gonvml.NVLINK_MAX_LINKS)
	_, ok := parseVersion(m.ComputeCapability)
	errs.require(ok || m.ComputeCapability == "", path+".computeCapability", "must be a version such as 9.0")
	errs.choose(path+".brand", &m.Brand, slices.Sorted(maps.Keys(brands)))
	errs.choose(path+".architecture", &m.Architecture, slices.Sorted(maps.Keys(architectures)))
	errs.choose(path+".addressingMode", &m.AddressingMode, slices.Sorted(maps.Keys(addressingModes)))
	errs.choose(path+".pciClass", &m.PCIClass, slices.Sorted(maps.Keys(pciClasses)))

	shapes, ids := map[string]int{}, map[whole]bool{}
	for i, p := range m.MIGProfiles {
		path := fmt.Sprintf("%s.migProfiles[%d]", path, i)
		shapes[p.shape()]++
		errs.require(shapes[p.shape()] <= len(profileKinds[p.shape()]),
			path+".name", "%q is no MIG profile, or one too many of its kind", p.Name)
		errs.require(p.ID >= 0 && !ids[p.ID], path+".id", "must be unique and not negative")
		ids[p.ID] = true
		p.validate(path, errs)
	}
}

func (p profile) validate(path string, errs *fieldErrors) {
	errs.require(p.Max > 0 && p.Max <= maxSlices, path+".max", "must be from 1 to %d", maxSlices)
	errs.require(p.Size > 0 && p.Size <= maxSlices, path+".size", "must be from 1 to %d", maxSlices)
	errs.require(p.MemoryMiB > 0 && p.MemoryMiB < 1<<30, path+".memoryMiB", "is out of range")
	e := p.Engines
	errs.require(min(p.Multiprocessors, e.Copy, e.Decoder, e.Encoder, e.JPEG, e.OFA) >= 0, path, "has a negative count")
	for _, start := range p.Starts {
		errs.require(start >= 0 && start <= maxSlices-p.Size, path+".starts",
			"%d lies outside the GPU's %d slices", start, maxSlices)
	}
}
