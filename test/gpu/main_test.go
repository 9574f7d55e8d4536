// Package gpu_test checks gpupack against this machine's real GPUs. It changes no
// setting, runs a kernel only on idle devices, and needs no cluster and no file of
// the checkout. docs/hardware.md says how to run it.
package gpu_test

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/test/gpu/cuda"
)

var driverRoot = flag.String("driver-root", "/", "root of the NVIDIA driver's files")

func TestMain(m *testing.M) {
	cuda.RunIfChild()
	os.Exit(m.Run())
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func discover(t *testing.T, backend nvml.Backend) (*nvml.Client, *gpu.Machine) {
	t.Helper()
	client := nvml.New(backend)
	t.Cleanup(func() { must(t, client.Close()) })
	machine, err := client.Discover(t.Context())
	if errors.Is(err, nvml.ErrNoDriver) {
		t.Skipf("no GPU to test: %v", err)
	}
	must(t, err)
	if len(machine.GPUs) == 0 {
		t.Skip("no GPU to test: the driver counts none")
	}
	return client, machine
}

// hardware skips the test on a machine without GPUs.
func hardware(t *testing.T) (*nvml.Client, *gpu.Machine) {
	t.Helper()
	return discover(t, host())
}

func host() nvml.Backend {
	return nvml.NewHost(nvml.HostOptions{DriverRoot: *driverRoot, HostDriverRoot: *driverRoot})
}

func nvidiaSMI(t *testing.T, args ...string) string {
	t.Helper()
	program, err := exec.LookPath(filepath.Join(*driverRoot, "usr/bin/nvidia-smi"))
	if err != nil {
		program = "nvidia-smi"
	}
	output, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("nvidia-smi %q: %v\n%s", args, err, output)
	}
	return string(output)
}
