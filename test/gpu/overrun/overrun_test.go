package overrun_test

import (
	"errors"
	"os"
	"testing"

	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/test/gpu/cuda"
	"github.com/gpupack/gpupack/test/gpu/overrun"
	"github.com/gpupack/gpupack/test/standin"
)

func TestMain(m *testing.M) {
	cuda.RunIfChild()
	os.Exit(m.Run())
}

func TestOverrunOnStandIn(t *testing.T) {
	if err := holders.ProcFS("/proc").CheckHostPID(); err != nil {
		t.Skipf("the watchdog would be blind: %v", err)
	}
	ctx, root := t.Context(), standin.Root(t.TempDir())
	err := errors.Join(root.Install(ctx, standin.Options{}), root.InstallCUDA(ctx), root.LoadModule(standin.Version))
	if err != nil {
		t.Fatal(err)
	}
	client := nvml.New(nvml.NewHost(nvml.HostOptions{DriverRoot: string(root)}))
	defer client.Close()
	machine, err := client.Discover(ctx)
	if err != nil {
		t.Fatal(err)
	}
	const libcuda = "libcuda.so." + standin.Version
	common := specs.ContainerEdits{
		Mounts: []*specs.Mount{{HostPath: root.Path(standin.LibraryDir, libcuda), ContainerPath: "/usr/lib/" + libcuda}},
	}
	if got := overrun.Check(t, client, machine.GPUs[1], common); got != standin.ContextBytes {
		t.Errorf("a context was measured as %d bytes, want %d", got, standin.ContextBytes)
	}
}
