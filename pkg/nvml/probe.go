package nvml

import (
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// reading is what one poll found out about a GPU.
type reading struct {
	gpu    gpu.GPU
	handle gonvml.Device
}

// responsive reports whether the GPU can be called without a long wait.
func (r reading) responsive() bool { return !r.gpu.Lost && !r.gpu.Stale }

func (r reading) reportsLinks() bool { return r.responsive() && !r.gpu.MIG.Enabled }

// gpuCache holds a GPU's fixed facts, and the last values of its polled readings, which are used when a call fails.
type gpuCache struct {
	uuid       string
	registered bool

	mode migMode
	// facts and profiles are read again when the MIG mode changes.
	facts    *gpu.GPU
	profiles []migProfile

	instances []gpu.MIGInstance
	vitals    gpu.Vitals
	clique    string
	// These are set once the reading has succeeded, so that a zero value can be told from no value.
	instancesRead, eccRead, rowRemapRead, sramRead, recoveryRead bool
}

// A probe is a series of calls to one GPU, in its lane. Most readings are optional,
// so it classifies failures itself, and its methods return whatever could be read.
type probe struct {
	*session
	index  int
	uuid   string
	handle gonvml.Device
	cache  *gpuCache

	// fatal is set once the GPU or the driver has turned out to be gone.
	fatal error
	// failures counts the calls that may succeed if they are tried again.
	failures      int
	resetRequired bool
}

func (s *session) probe(index int) (*probe, error) {
	handle, err := s.handle(index)
	if err != nil {
		return nil, err
	}
	uuid, code := handle.GetUUID()
	if err := check("read the GPU's UUID", code); err != nil {
		return nil, err
	}
	s.gpuPollers[index].lane.answered()
	p := &probe{session: s, index: index, uuid: uuid, handle: handle, cache: &s.gpus[index]}
	if p.cache.uuid != uuid {
		*p.cache = gpuCache{uuid: uuid}
	}
	p.readMIGMode()
	return p, p.fatal
}

// ok reports whether a call succeeded, and notes why if it did not.
func (p *probe) ok(code gonvml.Return) bool {
	p.gpuPollers[p.index].lane.answered()
	switch {
	case code == gonvml.SUCCESS:
		return true
	case unavailable(code):
		return false
	case code == gonvml.ERROR_GPU_IS_LOST, code == gonvml.ERROR_GPU_NOT_FOUND, driverGone(code):
		p.fatal = code
	case code == gonvml.ERROR_RESET_REQUIRED:
		p.resetRequired = true
	}
	p.failures++
	return false
}

// unavailable reports whether a code means that the reading will never be available, so that a retry is useless.
func unavailable(code gonvml.Return) bool {
	return code == gonvml.ERROR_NOT_SUPPORTED || code == gonvml.ERROR_INVALID_ARGUMENT ||
		code == gonvml.ERROR_NOT_FOUND || code == gonvml.ERROR_FUNCTION_NOT_FOUND ||
		code == gonvml.ERROR_NO_PERMISSION || code == gonvml.ERROR_DEPRECATED
}

// facts returns what the GPU is and where it sits.
func (p *probe) facts() gpu.GPU {
	if p.cache.facts != nil {
		return *p.cache.facts
	}
	failures := p.failures
	g := gpu.GPU{Index: p.index, UUID: p.uuid, NUMANode: gpu.NoNUMANode}
	var code gonvml.Return
	g.Minor, code = p.handle.GetMinorNumber()
	if !p.ok(code) {
		// A guess would hand out another GPU's device node.
		p.fatal = code
		return g
	}
	if name, code := p.handle.GetName(); p.ok(code) {
		g.Product = name
	}
	if major, minor, code := p.handle.GetCudaComputeCapability(); p.ok(code) {
		g.ComputeCapability = gpu.Version{Major: major, Minor: minor}
	}
	if memory, code := p.handle.GetMemoryInfo(); p.ok(code) {
		g.MemoryBytes = int64(memory.Total)
	}
	if p.has.reservedMemory {
		if memory, code := p.handle.GetMemoryInfo_v2(); p.ok(code) {
			g.ReservedBytes = int64(memory.Reserved)
		}
	}
	if info, code := p.handle.GetPciInfo(); p.ok(code) {
		g.PCI, g.NUMANode = p.backend.Locate(pciAddress(info))
	}
	if p.has.virtualization {
		mode, code := p.handle.GetVirtualizationMode()
		g.Virtual = p.ok(code) && mode == gonvml.GPU_VIRTUALIZATION_MODE_VGPU
	}
	p.readNames(&g)
	if p.failures == failures {
		p.cache.facts = &g
	}
	return g
}

// readNames leaves empty what go-nvlib has no name for, as on a GPU newer than
// it is.
func (p *probe) readNames(g *gpu.GPU) {
	named, err := p.nvlib.NewDevice(p.handle)
	if err != nil {
		return
	}
	g.Brand, _ = named.GetBrandAsString()
	g.AddressingMode, _ = named.GetAddressingModeAsString()
	if p.has.architecture {
		g.Architecture, _ = named.GetArchitectureAsString()
	}
	// go-nvlib's errors hide their codes, so ask whether the GPU is still there.
	_, code := p.handle.GetBrand()
	p.ok(code)
}
