// Package gfd works out the node labels of NVIDIA's GPU Feature Discovery.
package gfd

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// LabelTimestamp holds when the other labels last changed, in Unix seconds.
// Labels leaves it to the writer.
const LabelTimestamp = schema.ResourcePrefix + "gfd.timestamp"

// LabelMPSCapable is "true" on the nodes that may need MPS daemons. The supervisor's pod selects on it.
const LabelMPSCapable = schema.ResourcePrefix + "mps.capable"

const mebibyte = 1 << 20

type labels map[string]string

func (l labels) text(key, value string)       { l[schema.ResourcePrefix+key] = clean(value) }
func (l labels) number(key string, value int) { l.text(key, strconv.Itoa(value)) }
func (l labels) flag(key string, value bool)  { l.text(key, strconv.FormatBool(value)) }

// Labels describes the GPUs that the config does not hide. With several models,
// the gpu.* labels describe the commonest.
func Labels(machine *gpu.Machine, cfg *config.Config, machineType string) map[string]string {
	gpus := slices.DeleteFunc(slices.Clone(machine.GPUs), func(g gpu.GPU) bool {
		return g.Product == "" || cfg.Hides(g)
	})
	l := labels{}
	if len(gpus) == 0 {
		return l
	}
	l.text("gpu.machine", cmp.Or(clean(machineType), "unknown"))
	l.addDriver(machine.Driver)
	l.addNode(gpus)

	offers := cfg.Offers(machine)
	l[LabelMPSCapable] = strconv.FormatBool(slices.ContainsFunc(offers, func(o config.Offer) bool { return o.MPS }))
	l.addModel(commonestModel(gpus), offers)
	switch cfg.Flags.MIGStrategy {
	case config.MIGSingle:
		l.text("mig.strategy", string(config.MIGSingle))
		l.addSingleMIG(gpus, offers)
	case config.MIGMixed:
		l.text("mig.strategy", string(config.MIGMixed))
		for profile, same := range byProfile(offers) {
			l.addMIG(strings.TrimPrefix(string(schema.MIGResource(profile)), schema.ResourcePrefix), same)
		}
	case config.MIGNone:
	}
	return l
}

func (l labels) addDriver(driver gpu.Driver) {
	major, rest, _ := strings.Cut(driver.Version, ".")
	minor, revision, _ := strings.Cut(rest, ".")
	l.text("cuda.driver-version.full", driver.Version)
	l.text("cuda.driver-version.revision", revision)
	l.text("cuda.driver.rev", revision)
	l.text("cuda.runtime-version.full", fmt.Sprintf("%d.%d", driver.CUDA.Major, driver.CUDA.Minor))
	for _, form := range []string{"-version", ""} { // The second form is deprecated.
		l.text("cuda.driver"+form+".major", major)
		l.text("cuda.driver"+form+".minor", minor)
		l.number("cuda.runtime"+form+".major", driver.CUDA.Major)
		l.number("cuda.runtime"+form+".minor", driver.CUDA.Minor)
	}
}

func (l labels) addNode(gpus []gpu.GPU) {
	l.flag("mig.capable", slices.ContainsFunc(gpus, func(g gpu.GPU) bool { return g.MIG.Capable }))
	l.flag("vgpu.present", slices.ContainsFunc(gpus, func(g gpu.GPU) bool { return g.Virtual }))
	modes := map[gpu.PCIClass]string{gpu.PCIClassCompute: "compute", gpu.PCIClassGraphics: "graphics"}
	l.text("gpu.mode", cmp.Or(agreed(gpus, func(g gpu.GPU) string { return modes[g.PCI.Class] }), "unknown"))
	if clique := agreed(gpus, func(g gpu.GPU) string { return g.Clique }); clique != "" {
		l.text("gpu.clique", clique)
	}
}

func (l labels) addModel(gpus []gpu.GPU, offers []config.Offer) {
	// Of a lost GPU, only the product may be known.
	model := gpus[max(0, slices.IndexFunc(gpus, func(g gpu.GPU) bool { return !g.Lost }))]
	whole := slices.DeleteFunc(slices.Clone(offers), func(o config.Offer) bool {
		return o.GPU.MIG.Enabled || o.GPU.Product != model.Product
	})
	l.addSharing("gpu", model.Product, whole)
	l.number("gpu.count", len(gpus))
	if model.MemoryBytes > 0 {
		l.number("gpu.memory", int(model.MemoryBytes/mebibyte))
	}
	l.text("gpu.family", family(&model))
	l.number("gpu.compute.major", model.ComputeCapability.Major)
	l.number("gpu.compute.minor", model.ComputeCapability.Minor)
}

// addSharing describes the most shared of the offers.
func (l labels) addSharing(resource, product string, offers []config.Offer) {
	replicas, strategy := min(len(offers), 1), "none"
	if len(offers) > 0 {
		most := slices.MaxFunc(offers, func(a, b config.Offer) int { return a.Replicas - b.Replicas })
		if most.Replicas > 0 {
			replicas, strategy = most.Replicas, "time-slicing"
			if most.MPS {
				strategy = "mps"
			}
			if !most.Renamed {
				product += "-SHARED"
			}
		}
	}
	l.text(resource+".product", product)
	l.number(resource+".replicas", replicas)
	l.text(resource+".sharing-strategy", strategy)
}

func (l labels) addSingleMIG(gpus []gpu.GPU, offers []config.Offer) {
	first := slices.IndexFunc(gpus, func(g gpu.GPU) bool { return g.MIG.Enabled })
	if first < 0 {
		return
	}
	profiles := byProfile(offers)
	if len(profiles) != 1 ||
		slices.ContainsFunc(gpus, func(g gpu.GPU) bool { return !g.Lost && len(g.MIG.Instances) == 0 }) {
		l.text("gpu.product", gpus[first].Product+"-MIG-INVALID")
		l.text("gpu.sharing-strategy", "")
		for _, key := range []string{"gpu.count", "gpu.replicas", "gpu.memory"} {
			l.number(key, 0)
		}
		return
	}
	for _, same := range profiles {
		l.addMIG("gpu", same)
	}
}

// addMIG describes MIG devices of one profile.
func (l labels) addMIG(resource string, offers []config.Offer) {
	mig := offers[0].MIG
	l.addSharing(resource, offers[0].GPU.Product+"-MIG-"+strings.ReplaceAll(mig.Profile, "+", "."), offers)
	for suffix, value := range map[string]int{
		"count":           len(offers),
		"memory":          int(mig.Resources.MemoryBytes / mebibyte),
		"multiprocessors": mig.Resources.Multiprocessors,
		"slices.gi":       mig.GPUInstanceSlices,
		"slices.ci":       mig.ComputeInstanceSlices,
		"engines.copy":    mig.Resources.CopyEngines,
		"engines.decoder": mig.Resources.Decoders,
		"engines.encoder": mig.Resources.Encoders,
		"engines.jpeg":    mig.Resources.JPEGEngines,
		"engines.ofa":     mig.Resources.OFAEngines,
	} {
		l.number(resource+"."+suffix, value)
	}
}

func byProfile(offers []config.Offer) map[string][]config.Offer {
	profiles := map[string][]config.Offer{}
	for _, offer := range offers {
		if offer.MIG != nil {
			profiles[offer.MIG.Profile] = append(profiles[offer.MIG.Profile], offer)
		}
	}
	return profiles
}

func commonestModel(gpus []gpu.GPU) []gpu.GPU {
	models := map[string][]gpu.GPU{}
	for _, g := range gpus {
		models[g.Product] = append(models[g.Product], g)
	}
	first := slices.MaxFunc(gpus, func(a, b gpu.GPU) int { return len(models[a.Product]) - len(models[b.Product]) })
	return models[first.Product]
}

// agreed returns the value that all GPUs which have one share, or "".
func agreed(gpus []gpu.GPU, valueOf func(gpu.GPU) string) string {
	var common string
	for _, g := range gpus {
		value := valueOf(g)
		if value != "" && common != "" && value != common {
			return ""
		}
		common = cmp.Or(value, common)
	}
	return common
}

// family goes by the compute capability only where NVML names no architecture.
func family(g *gpu.GPU) string {
	capability := g.ComputeCapability
	switch {
	case g.Architecture != "" && g.Architecture != "Unknown":
		return strings.ToLower(g.Architecture)
	case capability.Major == 7 && capability.Minor >= 5:
		return "turing"
	case capability.Major == 8 && capability.Minor >= 9:
		return "ada-lovelace"
	}
	families := map[int]string{
		1: "tesla", 2: "fermi", 3: "kepler", 5: "maxwell", 6: "pascal", 7: "volta",
		8: "ampere", 9: "hopper", 10: "blackwell", 12: "blackwell", 13: "rubin",
	}
	return cmp.Or(families[capability.Major], "undefined")
}

var notInLabels = regexp.MustCompile(`[^A-Za-z0-9_. -]`)

// clean makes any text a valid label value.
func clean(text string) string {
	value := strings.Join(strings.Fields(notInLabels.ReplaceAllString(text, "")), "-")
	return strings.Trim(value[:min(len(value), validation.LabelValueMaxLength)], "-_.")
}
