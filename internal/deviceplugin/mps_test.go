package deviceplugin

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
	"github.com/gpupack/gpupack/test/fakenode"
	"github.com/gpupack/gpupack/test/registrar"
)

const (
	twoT4s      = "model: T4\ncount: 2\n"
	usableT4MiB = 15360 - 448
)

func mpsConfig(replicas int) string {
	return fmt.Sprintf("sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: %d}]}}", replicas)
}

// newMPSBench starts a plugin with no cluster, and returns the pods of its node.
func newMPSBench(t *testing.T, machine, config string) (*bench, *fakenode.Node) {
	t.Helper()
	t.Parallel()
	b := newBench(t, machine)
	pods := fakenode.New(t, b.root)
	b.write("config.yaml", config)
	b.start("--config-file", b.path("config.yaml"), "--proc-root", pods.ProcRoot)
	return b, pods
}

func (b *bench) preStart(ctx context.Context, p *registrar.Plugin, id string) error {
	_, err := p.PreStartContainer(ctx, &pluginapi.PreStartContainerRequest{DevicesIds: []string{id}})
	return err
}

// awaitLimits waits until a new client of the daemon gets that part of the threads, and of each of so many T4s.
func (b *bench) awaitLimits(replicas, gpus int) {
	b.t.Helper()
	b.eventually(func() error {
		reply, err := sim.MPSCommand(b.path("mps/nvidia.com/gpu/pipe"), "simulate_client 1 0\nsimulate_client_exit 1")
		want := fmt.Sprint(100/replicas, "%", strings.Repeat(fmt.Sprintf(" %dM", usableT4MiB/replicas), gpus), "\n")
		if err == nil && reply != want {
			err = fmt.Errorf("a client gets %q, want %q", reply, want)
		}
		return err
	})
}

func (b *bench) awaitExclusiveGPUs(want int) {
	b.t.Helper()
	b.eventually(func() error {
		changed, err := sim.ChangedSettings(b.path("gpupack"))
		if err == nil && len(changed) != want {
			err = fmt.Errorf("the changed settings are %v, want %d", changed, want)
		}
		return err
	})
}

func TestMPSReplicas(t *testing.T) {
	b, _ := newMPSBench(t, twoT4s, mpsConfig(3))
	p := b.await(gpuResource, 6, 0)
	ids := p.IDs(pluginapi.Healthy)
	response, err := b.allocate(p, ids[0])
	b.must(err)
	got := map[string]string{"variable": response.GetEnvs()["CUDA_MPS_PIPE_DIRECTORY"]}
	for _, mount := range response.GetMounts() {
		got[mount.GetContainerPath()] = mount.GetHostPath()
	}
	want := map[string]string{
		"variable":                 "/mps/nvidia.com/gpu/pipe",
		"/mps/nvidia.com/gpu/pipe": b.path("mps/nvidia.com/gpu/pipe"),
		"/dev/shm":                 b.path("mps/shm"),
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("the response (-want +got):\n%s", diff)
	}
	b.awaitLimits(3, 2)
	b.must(b.preStart(t.Context(), p, ids[0]))
	if _, err := b.allocate(p, ids[0], ids[5]); err == nil || !strings.Contains(err.Error(), "failRequestsGreaterThanOne") {
		t.Errorf("two replicas: got %v, want a refusal", err)
	}

	// A sick GPU leaves an idle daemon.
	b.write("machine.yaml", twoT4s+"gpus: [{index: 1, lost: true}]")
	b.awaitLimits(3, 1)
	b.await(gpuResource, 3, 3)
	b.must(b.stop(syscall.SIGTERM))
	if _, err := sim.MPSCommand(b.path("mps/nvidia.com/gpu/pipe"), "get_server_list"); err == nil {
		t.Error("the daemon has outlived an agent with no cluster")
	}
}

func TestMPSConfigChangesUnderAClient(t *testing.T) {
	b, pods := newMPSBench(t, twoT4s, mpsConfig(2))
	p := b.await(gpuResource, 4, 0)
	id := p.IDs(pluginapi.Healthy)[0]
	end := pods.Run(podA, "main")
	pods.Allocate(fakenode.Entry(podA, "main", gpuResource, id))
	b.must(b.preStart(t.Context(), p, id))
	b.awaitExclusiveGPUs(1)

	b.write("config.yaml", mpsConfig(4))
	b.await(gpuResource, 0, 8)
	b.awaitLimits(2, 2)
	b.write("config.yaml", "")
	p = b.await(gpuResource, 1, 1)
	b.must(b.preStart(t.Context(), p, id))
	b.awaitLimits(2, 2)

	// The client ends while the agent is down.
	_ = b.stop(syscall.SIGKILL)
	end()
	pods.Allocate()
	b.start("--config-file", b.path("config.yaml"), "--proc-root", pods.ProcRoot)
	b.await(gpuResource, 2, 0)
	b.awaitExclusiveGPUs(0)
}

func TestMPSWaitsForATimeSlicedHolder(t *testing.T) {
	b, pods := newMPSBench(t, twoT4s, strings.Replace(mpsConfig(2), "mps", "timeSlicing", 1))
	id := b.await(gpuResource, 4, 0).IDs(pluginapi.Healthy)[0]
	end := pods.Run(podA, "main")
	pods.Allocate(fakenode.Entry(podA, "main", gpuResource, id))
	b.write("config.yaml", mpsConfig(2))
	b.must(b.preStart(t.Context(), b.await(gpuResource, 2, 2), id))
	b.awaitExclusiveGPUs(0)
	end()
	pods.Allocate()
	b.await(gpuResource, 4, 0)
}

func TestNoMPSReplicaWithoutADaemon(t *testing.T) {
	b, _ := newMPSBench(t, twoT4s, mpsConfig(2)+"\nflags: {mpsRoot: /dev/null/mps}")
	p := b.await(gpuResource, 0, 4)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if b.preStart(ctx, p, p.IDs(pluginapi.Unhealthy)[0]) == nil {
		t.Error("a container may start")
	}
}

func TestMPSRefusesMachines(t *testing.T) {
	for want, tc := range map[string]struct{ machine, config string }{
		"has MIG devices": {
			"model: A100-40GB\ncount: 1\ngpus: [{index: 0, mig: [7g.40gb]}]", mpsConfig(2) + "\nflags: {migStrategy: single}",
		},
		"older than Volta": {
			"model: old\ncount: 1\nmodels: [{name: old, product: Tesla P4, brand: Tesla, architecture: Pascal, " +
				"computeCapability: '6.1', memoryMiB: 7680}]",
			mpsConfig(2),
		},
		"takes at most 16": {"model: V100-32GB\ncount: 1", mpsConfig(17)},
	} {
		t.Run(want, func(t *testing.T) {
			b, _ := newMPSBench(t, tc.machine, tc.config)
			b.awaitHTTP("/readyz", http.StatusServiceUnavailable, want)
		})
	}
}

func TestReadsVersion1OfMPSReplicas(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/v1")); err != nil {
		t.Fatal(err)
	}
	got, err := newMPSSharing(node.Environment{StateDir: dir}).record.Load()
	if err != nil || !cmp.Equal(got, mpsGPUs{"GPU-a": gpuResource}) {
		t.Errorf("got %v and %v", got, err)
	}
}
