package standin

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
)

var (
	//go:embed driver/cuda.c
	cudaSource string
	//go:embed driver/ptxjit.c
	ptxCompilerSource string
)

// ContextBytes is the memory that the stand-in counts for a CUDA context.
const ContextBytes = 300 << 20

// InstallCUDA gives an installed driver a libcuda that runs the kernel of test/gpu/cuda.
// Its NVML lists the processes that allocate memory.
func (r Root) InstallCUDA(ctx context.Context) error {
	return errors.Join(
		os.MkdirAll(r.Path("processes"), 0o755),
		// As a host's loader would, it finds the compiler even if a CDI spec leaves that out.
		r.compile(ctx, "libcuda", Version, cudaSource, "-Wl,--enable-new-dtags,-rpath,"+r.Path(LibraryDir),
			fmt.Sprintf("-DPROCESSES_DIR=%q", r.Path("processes")), fmt.Sprint("-DCONTEXT_BYTES=", ContextBytes)),
		r.compile(ctx, "libnvidia-ptxjitcompiler", Version, ptxCompilerSource),
	)
}
