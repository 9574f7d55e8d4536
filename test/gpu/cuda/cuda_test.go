package cuda_test

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/test/gpu/cuda"
	"github.com/gpupack/gpupack/test/standin"
)

func TestMain(m *testing.M) {
	cuda.RunIfChild()
	os.Exit(m.Run())
}

func TestLaunchOnStandIn(t *testing.T) {
	root := standin.Root(t.TempDir())
	if err := errors.Join(root.Install(t.Context(), standin.Options{}), root.InstallCUDA(t.Context())); err != nil {
		t.Fatal(err)
	}
	const libcuda, compiler = "libcuda.so." + standin.Version, "libnvidia-ptxjitcompiler.so." + standin.Version
	both := []string{libcuda, compiler}

	for name, test := range map[string]struct {
		device, fault string
		mounted       []string
		want          string
	}{
		"a GPU":             {device: standin.GPU1, mounted: both},
		"a MIG instance":    {device: standin.MIG, mounted: both},
		"an unknown device": {device: "GPU-1", mounted: both, want: "cuInit: CUDA_ERROR_NO_DEVICE"},
		"too many devices": {
			device: standin.GPU0, fault: "ignore-visible", mounted: both, want: "CUDA shows 2 devices",
		},
		"no memory": {device: standin.GPU0, fault: "full", mounted: both, want: "CUDA_ERROR_OUT_OF_MEMORY"},
		"a wrong result": {
			device: standin.GPU0, fault: "miscompute", mounted: both, want: "thread 1023 of the kernel computed",
		},
		"exclusive mode": {device: standin.GPU0, fault: "exclusive", mounted: both, want: cuda.ErrReserved.Error()},
		"a library that only the host has": {
			device: standin.GPU0, mounted: []string{libcuda},
			want: "libnvidia-ptxjitcompiler.so.1, which the CDI spec does not mount",
		},
	} {
		t.Run(name, func(t *testing.T) {
			edits := specs.ContainerEdits{
				Env: []string{"STANDIN_CUDA_FAULT=" + test.fault},
				Mounts: []*specs.Mount{
					{HostPath: root.Path("usr/bin/nvidia-smi"), ContainerPath: "/usr/bin/nvidia-smi"},
				},
			}
			for _, library := range test.mounted {
				edits.Mounts = append(edits.Mounts, &specs.Mount{
					HostPath: root.Path(standin.LibraryDir, library), ContainerPath: "/usr/lib/" + library,
				})
			}
			used, err := cuda.Launch(t.Context(), t.TempDir(), test.device, edits)
			switch {
			case test.want == "" && (err != nil || !slices.Equal(used, both)):
				t.Errorf("got %v, %v; want a launch with %v", used, err, both)
			case test.want != "" && (err == nil || !strings.Contains(err.Error(), test.want)):
				t.Errorf("got %v, want %q", err, test.want)
			case errors.Is(err, cuda.ErrReserved) != (test.fault == "exclusive"):
				t.Errorf("got %v, but only an exclusive GPU is reserved", err)
			}
		})
	}
}
