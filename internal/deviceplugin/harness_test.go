package deviceplugin

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/renameio/v2"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/component-base/cli"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/test/registrar"
)

const (
	gpuResource = "nvidia.com/gpu"
	// asPlugin makes the test binary be the plugin, so that tests can give it an
	// environment, signal it and see it exit.
	asPlugin = "GPUPACK_TEST_AS_PLUGIN"
	// raceExitCode is how a process that was built with -race exits after a race.
	raceExitCode = 66
)

func TestMain(m *testing.M) {
	if os.Getenv(asPlugin) != "" {
		os.Exit(cli.Run(NewCommand()))
	}
	os.Exit(m.Run())
}

// bench is a folder with a machine file, on which a plugin can be run.
type bench struct {
	t       *testing.T
	root    string
	kubelet *registrar.Registrar
	env     []string
	http    string
	process *exec.Cmd
}

func newBench(t *testing.T, machine string) *bench {
	t.Helper()
	b := &bench{t: t, root: registrar.Root(t)}
	b.kubelet = registrar.Start(t, b.root)
	b.write("machine.yaml", machine)
	return b
}

func (b *bench) path(name string) string { return filepath.Join(b.root, name) }

func (b *bench) must(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

func (b *bench) write(name, content string) {
	b.t.Helper()
	b.must(renameio.WriteFile(b.path(name), []byte(content), 0o600))
}

func (b *bench) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(b.t.Context(), os.Args[0],
		append([]string{"--simulate", b.path("machine.yaml"), "--kubelet-root", b.root}, args...)...)
	cmd.Env = append([]string{asPlugin + "=1", "GORACE=halt_on_error=1 atexit_sleep_ms=0"}, b.env...)
	return cmd
}

func (b *bench) start(args ...string) {
	b.t.Helper()
	// Each process has a loopback address of its own, so the port stays free.
	listener, err := net.Listen("tcp", fmt.Sprintf("127.%d.%d.1:0", 1+os.Getpid()%250, time.Now().Nanosecond()%250))
	b.must(err)
	b.http = listener.Addr().String()
	b.must(listener.Close())

	process := b.command(append(args, "--http-endpoint", b.http)...)
	process.Stderr = b.t.Output()
	b.must(process.Start())
	b.process = process
	b.t.Cleanup(func() {
		_ = process.Wait() // The test's context has killed it.
		if process.ProcessState.ExitCode() == raceExitCode {
			b.t.Error("the plugin had a data race")
		}
	})
}

func (b *bench) stop(signal syscall.Signal) error {
	b.t.Helper()
	b.must(b.process.Process.Signal(signal))
	return b.process.Wait()
}

func (b *bench) eventually(condition func() error) {
	b.t.Helper()
	var last error
	if wait.PollUntilContextTimeout(b.t.Context(), 20*time.Millisecond,
		2*time.Minute, true, func(context.Context) (bool, error) {
			last = condition()
			return last == nil, nil
		}) != nil {
		b.t.Fatal(last)
	}
}

// await waits until a resource has so many healthy and unhealthy devices.
func (b *bench) await(resource string, healthy, unhealthy int) *registrar.Plugin {
	b.t.Helper()
	var p *registrar.Plugin
	b.eventually(func() error {
		p = b.kubelet.Plugin(resource)
		gotHealthy, gotUnhealthy := len(p.IDs(pluginapi.Healthy)), len(p.IDs(pluginapi.Unhealthy))
		if gotHealthy != healthy || gotUnhealthy != unhealthy {
			return fmt.Errorf("%s has %d healthy and %d unhealthy devices, want %d and %d",
				resource, gotHealthy, gotUnhealthy, healthy, unhealthy)
		}
		return nil
	})
	return p
}

// awaitHTTP waits until a path answers with the status and a body that has the text.
func (b *bench) awaitHTTP(path string, status int, text string) {
	b.t.Helper()
	b.eventually(func() error {
		response, err := http.Get("http://" + b.http + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err == nil && (response.StatusCode != status || !strings.Contains(string(body), text)) {
			err = fmt.Errorf("%s answers %d %q, want %d with %q", path, response.StatusCode, body, status, text)
		}
		return err
	})
}

func (b *bench) allocate(p *registrar.Plugin, ids ...string) (*pluginapi.ContainerAllocateResponse, error) {
	response, err := p.Allocate(b.t.Context(), &pluginapi.AllocateRequest{
		ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: ids}},
	})
	if err != nil {
		return nil, err
	}
	return response.GetContainerResponses()[0], nil
}

func (b *bench) prefer(p *registrar.Plugin, size int32, available []string, mustInclude ...string) []string {
	b.t.Helper()
	response, err := p.GetPreferredAllocation(b.t.Context(), &pluginapi.PreferredAllocationRequest{
		ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{
			{AvailableDeviceIDs: available, MustIncludeDeviceIDs: mustInclude, AllocationSize: size},
		},
	})
	b.must(err)
	return response.GetContainerResponses()[0].GetDeviceIDs()
}
