package release

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/test/baseimage"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/registrar"
	"github.com/gpupack/gpupack/test/standin"
)

// foreignArchitecture is the released one that this machine does not have.
func foreignArchitecture() baseimage.Architecture {
	return baseimage.Architectures[slices.IndexFunc(baseimage.Architectures, func(a baseimage.Architecture) bool {
		return a.Name != runtime.GOARCH
	})]
}

// emulator runs the programs of an image on the image's own loader and libraries.
type emulator struct{ qemu, root string }

func (e emulator) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, e.qemu,
		append([]string{"-L", e.root, e.root + "/usr/bin/" + program}, args...)...)
	// The agents read flags from the environment, and would find a cluster there.
	command.Env = []string{}
	return command
}

func (e emulator) output(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := e.command(t.Context(), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}

// TestUnderEmulation runs the image for arm64, or on an arm64 machine that for amd64.
func TestUnderEmulation(t *testing.T) {
	arch := foreignArchitecture()
	qemu, err := exec.LookPath("qemu-" + arch.Machine)
	if err != nil && os.Getenv("CI") != "true" {
		t.Skipf("Debian's qemu-user has the emulator: %v", err)
	}
	must(t, err)
	e := emulator{qemu: qemu, root: unpack(t, arch.Name)}

	t.Run("every program starts", func(t *testing.T) {
		for _, program := range []string{"device-plugin", "dra-driver", "topo-scorer"} {
			wantIn(t, e.output(t, program, "--version"), version)
		}
		wantIn(t, e.output(t, "nvidia-cdi-hook", "--help"), "update-ldcache")
	})
	t.Run("the agent serves simulated GPUs", e.serveSimulated)
	t.Run("the agent loads the stand-in library", func(t *testing.T) {
		driver := crossCompileDriver(t, arch)
		out := e.output(t, "device-plugin", "inspect",
			"--nvml-library", driver.Path(standin.LibraryDir, "libnvidia-ml.so.1"))
		for _, want := range []string{standin.GPU0, standin.GPU1, standin.Version, "NV12"} {
			wantIn(t, out, want)
		}
	})
}

func (e emulator) serveSimulated(t *testing.T) {
	root := registrar.Root(t)
	kubelet := registrar.Start(t, root)
	write(t, root+"/machine.yaml", "model: B200\ncount: 4\n")
	var log strings.Builder
	agent := e.command(t.Context(), "device-plugin", "--simulate", root+"/machine.yaml", "--kubelet-root", root,
		"--cdi-root", root+"/cdi", "--device-list-strategy=cdi-cri")
	agent.Stdout, agent.Stderr = &log, &log
	must(t, agent.Start())
	defer func() {
		must(t, agent.Process.Signal(syscall.SIGTERM))
		if err := agent.Wait(); err != nil || t.Failed() {
			t.Errorf("the agent ended with %v:\n%s", err, &log)
		}
	}()

	var plugin *registrar.Plugin
	must(t, lab.Poll(t.Context(), "four healthy GPUs", func(context.Context) error {
		plugin = kubelet.Plugin("nvidia.com/gpu")
		if len(plugin.IDs(pluginapi.Healthy)) != 4 {
			return fmt.Errorf("the plugin lists %v", plugin.Devices())
		}
		return nil
	}))
	id := plugin.IDs(pluginapi.Healthy)[0]
	response, err := plugin.Allocate(t.Context(), &pluginapi.AllocateRequest{
		ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: []string{id}}},
	})
	must(t, err)
	devices := response.GetContainerResponses()[0].GetCdiDevices()
	if len(devices) != 1 || !strings.HasSuffix(devices[0].GetName(), "="+id) {
		t.Errorf("a container that is given %s gets %v", id, devices)
	}
}

func crossCompileDriver(t *testing.T, arch baseimage.Architecture) standin.Root {
	t.Helper()
	compiler, err := exec.LookPath(arch.Compiler())
	must(t, err)
	// The stand-in is built with the cc on the path.
	bin := t.TempDir()
	must(t, os.Symlink(compiler, bin+"/cc"))
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	driver := standin.Root(t.TempDir())
	must(t, driver.Install(t.Context(), standin.Options{}))
	must(t, driver.LoadModule(standin.Version))
	return driver
}
