package prepare

import (
	"strconv"

	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/dra/memorycap"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// These variables tell a container its memory. Each is also set with "_<N>" appended, for /dev/nvidia<N>.
const (
	envMemoryBytes    = "GPUPACK_MEMORY_BYTES"
	envMemoryFraction = "GPUPACK_MEMORY_FRACTION"
)

// contextAllowance is left for a process's CUDA context and libraries. They count against its share,
// but PyTorch's fraction does not cover them, and vLLM wants its fraction free once they are loaded.
const contextAllowance = 1 << 30

// decideCap settles whether a share is capped. That then holds for as long as the claim is prepared, so
// a cap that stops working fails a container's start, and does not let it run without.
func (g *Grant) decideCap(caps *memorycap.Caps, parent *gpu.GPU) (err error) {
	if g.IsShare(parent) && g.MemoryBytes > 0 {
		g.Capped, err = caps.Works(g.GPU)
	}
	return err
}

// addMemoryEdits tells a container how much of an undivided GPU's memory it has, and caps it.
func (g *Grant) addMemoryEdits(edits *specs.ContainerEdits, caps *memorycap.Caps, parent *gpu.GPU) {
	bytes := min(g.MemoryBytes, catalog.ShareableBytes(parent))
	if g.Admin || bytes == 0 {
		return
	}
	// CUDA's total may leave out the reserved memory, which only makes the fraction safer.
	total := parent.MemoryBytes
	if g.Capped && caps != nil {
		caps.AddTo(edits, g.GPU, bytes)
		total = bytes // CUDA gives the cap as the GPU's total.
	}
	ofProcess := bytes
	if g.MPS != nil && g.MPS.MemoryMiB > 0 {
		ofProcess = min(bytes, g.MPS.MemoryMiB*mps.Mebibyte)
	}
	for _, suffix := range []string{"", "_" + strconv.Itoa(parent.Minor)} {
		edits.Env = append(edits.Env,
			envMemoryBytes+suffix+"="+strconv.FormatInt(bytes, 10),
			envMemoryFraction+suffix+"="+fraction(ofProcess-min(contextAllowance, ofProcess/2), total))
	}
}

// fraction rounds down, so that it never stands for more than the bytes.
func fraction(bytes, total int64) string {
	const digits, scale = 6, 1_000_000
	steps := max((total+schema.ShareStep-1)/schema.ShareStep, 1)
	return strconv.FormatFloat(float64(bytes/schema.ShareStep*scale/steps)/scale, 'f', digits, 64)
}
