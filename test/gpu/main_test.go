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
	"slices"
	"sync"
	"testing"
	"time"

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

// sharedClient serves most tests, because each new client reads all NVLinks, and
// running jobs wait for the driver meanwhile.
var sharedClient = sync.OnceValue(func() *nvml.Client { return nvml.New(host()) })

// hardware skips the test on a machine without GPUs.
func hardware(t *testing.T) (*nvml.Client, *gpu.Machine) {
	t.Helper()
	return sharedClient(), discoverAll(t, sharedClient())
}

func newClient(t *testing.T, backend nvml.Backend) *nvml.Client {
	t.Helper()
	client := nvml.New(backend)
	t.Cleanup(func() { must(t, client.Close()) })
	return client
}

// discoverAll waits for what Discover does not: slow GPUs, and the links that are
// read in the background.
func discoverAll(t *testing.T, client *nvml.Client) *gpu.Machine {
	t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); ; time.Sleep(200 * time.Millisecond) {
		// Links come first, so that the machine's topology is no older.
		links := client.Links()
		machine, err := client.Discover(t.Context())
		if errors.Is(err, nvml.ErrNoDriver) {
			t.Skipf("no GPU to test: %v", err)
		}
		must(t, err)
		if len(machine.GPUs) == 0 {
			t.Skip("no GPU to test: the driver counts none")
		}
		unread := slices.IndexFunc(machine.GPUs, func(g gpu.GPU) bool {
			_, linksRead := links[g.UUID]
			return g.Stale || !linksRead && !g.Lost && !g.MIG.Enabled && len(machine.GPUs) > 1
		})
		if unread < 0 {
			return machine
		}
		if time.Now().After(deadline) {
			t.Fatalf("GPU %d has not answered in full: %+v", unread, machine.GPUs[unread])
		}
	}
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
