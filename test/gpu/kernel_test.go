package gpu_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/gpupack/gpupack/pkg/nvml/nvmltest"
	"github.com/gpupack/gpupack/test/gpu/cuda"
)

// TestCUDAKernel leaves out devices that are in use: a CUDA context takes hundreds
// of megabytes, which a running job may be about to ask for.
func TestCUDAKernel(t *testing.T) {
	client, machine := hardware(t)
	common := commonEdits(t, client)
	launched := 0
	for _, device := range devicesOf(machine) {
		if device.GPU.MIG.Enabled && device.MIG == nil {
			continue // Only its instances compute.
		}
		t.Run(device.UUID(), func(t *testing.T) {
			if err := nvmltest.CheckIdle(host(), device); err != nil {
				t.Skipf("the device is not known to be idle: %v", err)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
			defer cancel()
			libraries, err := cuda.Launch(ctx, t.TempDir(), device.UUID(), common)
			if errors.Is(err, cuda.ErrReserved) {
				t.Skip(err)
			}
			must(t, err)
			launched++
			t.Logf("the result is right, with %v", libraries)
		})
	}
	if launched == 0 && !t.Failed() {
		t.Skip("no device is free to run a kernel")
	}
}
