package gpu_test

import (
	"os"
	"testing"

	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/nvmltest"
	"github.com/gpupack/gpupack/test/gpu/overrun"
)

// hostPIDNamespace has the kernel's PROC_PID_INIT_INO.
const hostPIDNamespace = "pid:[4026531836]"

// TestWatchdog uses one idle GPU. It kills only a child process of its own.
func TestWatchdog(t *testing.T) {
	client, machine := hardware(t)
	if namespace, err := os.Readlink("/proc/self/ns/pid"); namespace != hostPIDNamespace {
		t.Skipf("the test must be in the host's PID namespace, as the agents are: it is in %q (%v)", namespace, err)
	}
	common := commonEdits(t, client)
	for _, g := range machine.GPUs {
		if g.Lost || g.MIG.Enabled || g.MemoryBytes == 0 {
			continue
		}
		if err := nvmltest.CheckIdle(host(), nvml.Device{GPU: g}); err != nil {
			t.Logf("GPU %d is not known to be idle: %v", g.Index, err)
			continue
		}
		contextBytes := overrun.Check(t, client, g, common)
		t.Logf("a CUDA context takes %d MiB of the %s, with driver %s", contextBytes>>20, g.Product, machine.Driver.Version)
		return
	}
	t.Skip("no GPU is idle, out of MIG mode and able to report its memory")
}
