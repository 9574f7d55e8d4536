package standin

import (
	"context"
	_ "embed"
	"errors"
)

var (
	//go:embed driver/cuda.c
	cudaSource string
	//go:embed driver/ptxjit.c
	ptxCompilerSource string
)

// InstallCUDA gives an installed driver a libcuda that runs the kernel of test/gpu/cuda.
func (r Root) InstallCUDA(ctx context.Context) error {
	return errors.Join(
		// As a host's loader would, it finds the compiler even if a CDI spec leaves that out.
		r.compile(ctx, "libcuda", Version, cudaSource, "-Wl,--enable-new-dtags,-rpath,"+r.Path(LibraryDir)),
		r.compile(ctx, "libnvidia-ptxjitcompiler", Version, ptxCompilerSource),
	)
}
