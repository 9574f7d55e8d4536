package sim

import (
	"bytes"
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/gpupack/gpupack/pkg/gpu"
)

var recoveryNames = map[gpu.RecoveryAction]string{
	gpu.RecoveryReset:         "reset",
	gpu.RecoveryReboot:        "reboot",
	gpu.RecoveryDrainP2P:      "drain-p2p",
	gpu.RecoveryDrainAndReset: "drain-and-reset",
	gpu.RecoveryIMEXDomain:    "recover-imex-domain",
}

// Describe returns a machine file that simulates the given machine. It defines
// any model that is not built in.
func Describe(m *gpu.Machine) ([]byte, error) {
	file := &machineFile{
		Count:         new(whole(len(m.GPUs))),
		DriverVersion: m.Driver.Version,
		CUDAVersion:   formatVersion(m.Driver.CUDA),
	}
	old := hasOldDriver(m)
	if old {
		file.Driver = driverOld
	}
	for _, g := range m.GPUs {
		spec := describeGPU(g)
		if g.UUID != "" {
			spec.Model = file.nameModel(modelOf(g))
		}
		if hidesProfiles(g) && !old {
			spec.Unsupported = append(spec.Unsupported, noProfiles)
		}
		if g.Vitals.NoPersistence {
			file.PersistenceMode = new(false)
		}
		file.Model = cmp.Or(file.Model, spec.Model)
		if spec.Model == file.Model {
			spec.Model = ""
		}
		file.Clique = cmp.Or(file.Clique, g.Clique)
		if g.Vitals.FabricPending {
			file.Driver = driverFabricPending
		}
		file.GPUs = append(file.GPUs, spec)
	}
	if len(m.GPUs) > 0 && file.Model == "" {
		file.Model = file.nameModel(model{Product: "Unknown"})
	}
	file.placeUnknownGPUs(m)
	if err := file.describeWiring(m); err != nil {
		return nil, err
	}

	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := cmp.Or(encoder.Encode(file), encoder.Close()); err != nil {
		return nil, err
	}
	return text.Bytes(), nil
}

func describeGPU(g gpu.GPU) gpuSpec {
	spec := gpuSpec{Index: new(whole(g.Index)), UUID: g.UUID, VGPU: g.Virtual, Condition: condition{
		Lost:                  g.Lost,
		UncorrectableECC:      whole(g.Vitals.UncorrectableECC),
		RowRemapFailed:        g.Vitals.RowRemapFailed,
		SRAMThresholdExceeded: g.Vitals.SRAMThresholdExceeded,
		Recovery:              recoveryNames[g.Vitals.Recovery],
	}}
	if g.UUID == "" {
		return spec
	}
	spec.PCIAddress, spec.PCIeRoot = g.PCI.Address, &g.PCI.Root
	if g.Minor != g.Index {
		spec.Minor = new(whole(g.Minor))
	}
	if g.Vitals.Recovery == gpu.RecoveryUnknown {
		spec.Unsupported = []string{noRecovery}
	}
	if g.MIG.Enabled {
		list := []string{}
		for _, instance := range g.MIG.Instances {
			entry := instance.Profile
			if instance.Placement.Size > 0 {
				entry += "@" + strconv.Itoa(instance.Placement.Start)
			}
			list = append(list, entry)
		}
		spec.MIG = &list
	}
	return spec
}

// placeUnknownGPUs gives each GPU of which nothing is known a minor and a PCI
// address that the others do not have.
func (f *machineFile) placeUnknownGPUs(m *gpu.Machine) {
	minor := 0
	for i, g := range m.GPUs {
		if g.UUID != "" {
			continue
		}
		for slices.ContainsFunc(m.GPUs, func(other gpu.GPU) bool { return other.UUID != "" && other.Minor == minor }) {
			minor++
		}
		f.GPUs[i].Minor, f.GPUs[i].PCIAddress = new(whole(minor)), fmt.Sprintf("ffff:%02x:00.0", i)
		minor++
	}
}

// hasOldDriver reports whether the simulator's old driver would give the machine
// back. Missing profiles alone do not show that.
func hasOldDriver(m *gpu.Machine) bool {
	beyondOld := func(g gpu.GPU) bool {
		return g.Vitals.Recovery != gpu.RecoveryUnknown || g.AddressingMode != "" || g.Clique != "" ||
			g.Vitals.FabricPending || g.MIG.Enabled && hidesProfiles(g)
	}
	const firstNewCUDA = 12
	return m.Driver.CUDA.Major < firstNewCUDA &&
		slices.ContainsFunc(m.GPUs, hidesProfiles) && !slices.ContainsFunc(m.GPUs, beyondOld)
}

// hidesProfiles is true of a GPU that has a MIG mode and lists no profile.
func hidesProfiles(g gpu.GPU) bool { return g.MIG.Capable && len(g.MIG.Profiles) == 0 }

func modelOf(g gpu.GPU) model {
	m := model{
		Product: cmp.Or(g.Product, "Unknown"), Brand: g.Brand, Architecture: g.Architecture,
		ComputeCapability: formatVersion(g.ComputeCapability), MemoryMiB: whole(g.MemoryBytes / mebibyte),
		AddressingMode: g.AddressingMode, ReservedMiB: whole(g.ReservedBytes / mebibyte),
	}
	for name, class := range pciClasses {
		if class == g.PCI.Class {
			m.PCIClass = name
		}
	}
	for _, builtIn := range catalog() {
		if hidesProfiles(g) && builtIn.Product == g.Product {
			m.MIGProfiles = builtIn.MIGProfiles
		}
	}
	for _, p := range g.MIG.Profiles {
		r := p.Resources
		described := profile{
			Name: p.Name, ID: whole(p.ID), Max: whole(p.MaxInstances), Size: 1,
			MemoryMiB: whole(r.MemoryBytes / mebibyte), Multiprocessors: whole(r.Multiprocessors),
			Engines: engines{
				Copy: whole(r.CopyEngines), Decoder: whole(r.Decoders), Encoder: whole(r.Encoders),
				JPEG: whole(r.JPEGEngines), OFA: whole(r.OFAEngines),
			},
		}
		for _, placement := range p.Placements {
			described.Size, described.Starts = whole(placement.Size), append(described.Starts, whole(placement.Start))
		}
		m.MIGProfiles = append(m.MIGProfiles, described)
	}
	return m
}

// nameModel returns the name of a model like m, and defines one if it has to.
func (f *machineFile) nameModel(m model) string {
	known := append(catalog(), f.Models...)
	for _, candidate := range known {
		m.Name, m.NVLinks = candidate.Name, candidate.NVLinks
		if reflect.DeepEqual(m, candidate) {
			return m.Name
		}
	}
	name := strings.Join(strings.Fields(m.Product), "-")
	m.Name, m.NVLinks = name, 0
	isTaken := func(other model) bool { return strings.EqualFold(other.Name, m.Name) }
	for n := 2; slices.ContainsFunc(known, isTaken); n++ {
		m.Name = fmt.Sprintf("%s-%d", name, n)
	}
	f.Models = append(f.Models, m)
	return m.Name
}

// describeWiring adds the matrix, and whatever a reader could not infer from it.
func (f *machineFile) describeWiring(m *gpu.Machine) error {
	if len(m.GPUs) == 0 {
		return nil
	}
	f.Topology = formatMatrix(m, gpu.Link.String)
	read, err := parseMatrix(f.Topology)
	if err != nil {
		return fmt.Errorf("describe the topology: %w", err)
	}
	switched := false
	for a := range m.GPUs {
		for b := range a {
			link := m.Topology.Between(a, b)
			switched = switched || link.NVSwitch
			if link.PCIe != read.pcieLevel(a, b) && f.PCIe == "" {
				f.PCIe = formatMatrix(m, func(l gpu.Link) string { return l.PCIe.String() })
			}
		}
	}
	if switched != looksSwitched(read.links) {
		f.NVSwitch = &switched
	}
	return nil
}

func formatMatrix(m *gpu.Machine, cell func(gpu.Link) string) string {
	var text strings.Builder
	row := func(cells ...string) {
		line := ""
		for _, c := range cells {
			line += fmt.Sprintf("%-5s ", c)
		}
		text.WriteString(strings.TrimRight(line, " ") + "\n")
	}
	names := make([]string, len(m.GPUs))
	for i := range names {
		names[i] = "GPU" + strconv.Itoa(i)
	}
	row(slices.Concat([]string{""}, names, []string{"NUMA Affinity"})...)
	for a, g := range m.GPUs {
		cells := []string{names[a]}
		for b := range m.GPUs {
			cells = append(cells, cell(m.Topology.Between(a, b)))
		}
		cells[1+a] = " X"
		numaNode := "N/A"
		if g.NUMANode != gpu.NoNUMANode {
			numaNode = strconv.Itoa(g.NUMANode)
		}
		row(append(cells, numaNode)...)
	}
	return text.String()
}
