package nvml

import (
	"fmt"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/google/uuid"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// hopper is the major compute capability of the first GPUs with a fabric state.
const hopper = 9

// readFabric follows the driver's rule for letting CUDA use a GPU: the fabric
// manager has answered, even with an error, or the GPU is in MIG mode.
func (p *probe) readFabric() {
	if !p.has.fabric {
		return
	}
	// The newer call, GetGpuFabricInfoV, returns a type that cannot be simulated.
	info, code := p.handle.GetGpuFabricInfo()
	if !p.ok(code) {
		return
	}
	completed := info.State == gonvml.GPU_FABRIC_STATE_COMPLETED
	waiting := !completed && info.State != gonvml.GPU_FABRIC_STATE_NOT_SUPPORTED
	p.cache.vitals.FabricPending = waiting && !p.cache.mode.enabled
	p.cache.clique = ""
	joined := completed && gonvml.Return(info.Status) == gonvml.SUCCESS
	if cluster := uuid.UUID(info.ClusterUuid); joined && cluster != uuid.Nil {
		p.cache.clique = fmt.Sprintf("%s.%d", cluster, info.CliqueId)
	}
}

// inferFabricPending sets FabricPending for GPUs before Hopper, on a machine that needs a fabric
// manager. They report no fabric state, but the manager is what brings their links up. A single link
// that is up on any GPU shows that it has run, since it may leave a GPU with a broken link to work
// alone. The links of a GPU that is lost or in MIG mode do not count: they may be from before a reboot.
func (w *wiring) inferFabricPending(gpus []gpu.GPU) {
	hung := func(g gpu.GPU) bool { return g.Lost && g.Stale }
	if len(gpus) < minLinkedGPUs || slices.ContainsFunc(gpus, hung) {
		return // No link is read, so the wait would never end.
	}
	var waiting []*gpu.GPU
	for i := range gpus {
		g := &gpus[i]
		links := w.linksOf(g.UUID)
		switch {
		case g.ComputeCapability.Major >= hopper || g.MIG.Enabled || g.Lost || len(links) == 0:
		case countUp(links) > 0:
			return
		default:
			waiting = append(waiting, g)
		}
	}
	for _, g := range waiting {
		g.Vitals.FabricPending = true
	}
}
