// Package gpu describes the GPUs of one machine as plain data: what they are,
// how they are linked, how they can be partitioned and what is wrong with them.
//
// Discovery produces these values and the allocator consumes them, so the
// package depends on neither NVML nor Kubernetes. Values are snapshots: treat
// them as read-only once they are shared.
package gpu

// MaxGPUs is the most GPUs that a machine may have.
const MaxGPUs = 64

// NoNUMANode is the NUMA node of a GPU that has no affinity to one.
const NoNUMANode = -1

// Machine is the GPU hardware of one node.
type Machine struct {
	Driver Driver
	// GPUs is in NVML's order: GPUs[i].Index is i.
	GPUs     []GPU
	Topology Topology
}

// Find returns the GPU with the given UUID.
func (m *Machine) Find(uuid string) (GPU, bool) {
	for _, g := range m.GPUs {
		if g.UUID == uuid && uuid != "" {
			return g, true
		}
	}
	return GPU{}, false
}

// Driver identifies the loaded NVIDIA driver.
type Driver struct {
	// Version is as the driver reports it, such as "550.107.02".
	Version string
	// CUDA is the newest CUDA version that the driver supports.
	CUDA Version
}

// Version is a CUDA version or a compute capability.
type Version struct {
	Major, Minor int
}

// GPU is one physical device.
type GPU struct {
	// Index is NVML's index, which can change at a reboot.
	Index int
	// Lost is set when the driver counts the GPU but cannot reach it. The
	// other fields then hold what was last known, which may be nothing.
	Lost bool
	// Stale is set while the GPU is slow to answer. The other fields then come from an earlier reading, and
	// a call to the GPU would block. A stale GPU counts as healthy until Lost is set too, after a timeout.
	Stale bool

	UUID string
	// Minor is the N of /dev/nvidiaN. It need not equal Index.
	Minor int
	// Product is NVML's name, such as "NVIDIA H100 80GB HBM3".
	Product string
	// Brand is the product line, such as "Nvidia", "Tesla" or "GeForce".
	Brand string
	// Architecture is the chip generation, such as "Hopper".
	Architecture      string
	ComputeCapability Version
	// MemoryBytes is zero for a GPU that cannot report its memory.
	MemoryBytes int64
	// ReservedBytes is the part of MemoryBytes that the driver keeps for itself, if it says.
	ReservedBytes int64
	// AddressingMode is "HMM", "ATS" or "None", and empty when unknown.
	AddressingMode string
	// Virtual is set for a vGPU, as its guest sees it.
	Virtual bool

	PCI PCI
	// NUMANode is NoNUMANode when unknown.
	NUMANode int
	// Clique names the GPU's multi-node NVLink domain as
	// "<cluster UUID>.<clique ID>". It is empty outside of one.
	Clique string

	MIG    MIG
	Vitals Vitals
}

// UsableBytes is how much memory processes can allocate.
func (g *GPU) UsableBytes() int64 { return max(g.MemoryBytes-g.ReservedBytes, 0) }

// BeforeVolta reports whether the GPU is known to be of the generations whose MPS has no limits, and takes one user.
func (g *GPU) BeforeVolta() bool {
	return g.ComputeCapability.Major > 0 && g.ComputeCapability.Major < 7
}

// PCI is a GPU's place on the PCI bus.
type PCI struct {
	// Address is in the form that sysfs uses, such as "0000:65:00.0".
	Address string
	// Root is the root complex, such as "pci0000:64", and empty when unknown.
	Root  string
	Class PCIClass
}

// PCIClass tells data centre cards from those that can drive a display.
type PCIClass int

// The PCI classes of GPUs.
const (
	PCIClassUnknown PCIClass = iota
	PCIClassCompute
	PCIClassGraphics
)
