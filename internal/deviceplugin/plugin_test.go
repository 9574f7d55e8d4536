package deviceplugin

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/nvmltest"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

// inProcessPlugin is a plugin with no agent around it, on a fake clock.
type inProcessPlugin struct {
	*plugin

	clock   *clocktesting.FakeClock
	wakeups atomic.Int32
}

func (b *bench) newInProcessPlugin() *inProcessPlugin {
	p := &inProcessPlugin{clock: clocktesting.NewFakeClock(time.Now())}
	p.plugin = newPlugin(node.Environment{
		KubeletRoot: b.root, CDIRoot: b.path("cdi"), Clock: p.clock, Wake: func() { p.wakeups.Add(1) },
	})
	b.t.Cleanup(p.Stop)
	return p
}

// serveOneGPU serves nvidia.com/gpu, and returns its endpoint.
func (p *inProcessPlugin) serveOneGPU(t *testing.T, guarded bool) *endpoint {
	t.Helper()
	devices := []*pluginapi.Device{{ID: "GPU-0", Health: pluginapi.Healthy}}
	wanted := map[corev1.ResourceName]listing{gpuResource: {devices: devices, guarded: guarded}}
	if problem := p.endpoints.serve(t.Context(), wanted); problem != nil {
		t.Fatal(problem)
	}
	p.endpoints.mutex.Lock()
	defer p.endpoints.mutex.Unlock()
	return p.endpoints.endpoints[gpuResource]
}

func TestMissingDeviceFileCostsOnlyItsGPU(t *testing.T) {
	t.Parallel()
	for _, strategy := range []config.ListStrategy{config.ListCDICRI, config.ListEnvVar} {
		for name, tc := range map[string]struct {
			missing   []int
			wantReady bool
		}{
			"one GPU":     {missing: []int{1}, wantReady: true},
			"all but one": {missing: []int{0, 1, 3}, wantReady: true},
			"every GPU":   {missing: []int{0, 1, 2, 3}},
		} {
			t.Run(string(strategy)+"/"+name, func(t *testing.T) {
				t.Parallel()
				b := newBench(t, fourT4s)
				backend, err := sim.New(sim.Options{File: b.path("machine.yaml")})
				b.must(err)
				hardware := nvml.New(&nvmltest.MissingDeviceFiles{Backend: backend, Minors: tc.missing})
				t.Cleanup(func() { b.must(hardware.Close()) })
				state := &node.State{Role: node.Serving, Config: config.Default(), Hardware: hardware}
				state.Config.Flags.Plugin.ListStrategies = config.ListStrategies{strategy}
				state.Config.Flags.Plugin.PassDeviceSpecs = true
				state.Machine, err = hardware.Discover(t.Context())
				b.must(err)

				report := b.newInProcessPlugin().Sync(t.Context(), state)
				b.await(gpuResource, 4-len(tc.missing), len(tc.missing))
				if ready := report.Problem == nil; ready != tc.wantReady {
					t.Errorf("the node's problem is %+v, want it ready: %t", report.Problem, tc.wantReady)
				}
				for _, g := range state.Machine.GPUs {
					withheld := report.Devices[g.UUID].Withheld
					got := withheld != nil && withheld.Reason == v1alpha1.FaultDeviceFilesMissing
					if got != slices.Contains(tc.missing, g.Minor) {
						t.Errorf("nvidia%d is withheld with %+v, and the missing are %v", g.Minor, withheld, tc.missing)
					}
				}
			})
		}
	}
}

func TestReplacedEndpointStaysOpenBriefly(t *testing.T) {
	t.Parallel()
	p := newBench(t, fourT4s).newInProcessPlugin()
	p.endpoints.kubeletSocket = "" // Without a kubelet, only the test reconciles the endpoints.
	old := p.serveOneGPU(t, true)
	if p.serveOneGPU(t, false) == old {
		t.Fatal("new options did not replace the endpoint")
	}

	p.clock.Step(retireAfter - time.Millisecond)
	p.serveOneGPU(t, false)
	if _, err := os.Stat(old.socket); err != nil {
		t.Errorf("the old socket is gone early: %v", err)
	}
	p.clock.Step(time.Millisecond)
	p.serveOneGPU(t, false)
	if _, err := os.Stat(old.socket); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the old socket is still there (%v)", err)
	}
}

func TestRegistrationIsLostIfTheKubeletNeverWatches(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	p := b.newInProcessPlugin()
	kubeletSocket := p.endpoints.kubeletSocket
	p.endpoints.kubeletSocket = "" // The bench's kubelet would watch at once.
	e := p.serveOneGPU(t, true)
	kubeletFile, err := os.Stat(kubeletSocket)
	b.must(err)
	e.registeredAt, e.kubelet, e.kubeletFile = p.clock.Now(), kubeletSocket, kubeletFile

	p.clock.Step(watchTimeout)
	if p.serveOneGPU(t, true) != e {
		t.Fatal("the endpoint was replaced before the timeout")
	}
	p.clock.Step(time.Millisecond)
	if p.serveOneGPU(t, true) == e {
		t.Error("the endpoint was kept after the timeout")
	}
}

func TestAllocateWakesTheAgentAfterADelay(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	p := b.newInProcessPlugin()
	_, err := p.endpoints.newServer(gpuResource, true).Allocate(t.Context(), &pluginapi.AllocateRequest{})
	b.must(err)
	before := p.wakeups.Load()
	p.clock.Step(allocateResyncDelay)
	if after := p.wakeups.Load(); before != 0 || after != 1 {
		t.Errorf("there were %d wakeups before the delay and %d after it, want 0 and 1", before, after)
	}
}

// silentPodResources is a kubelet whose PodResources service does not answer.
type silentPodResources struct {
	podresourcesapi.PodResourcesListerClient
}

func (silentPodResources) Get(
	context.Context, *podresourcesapi.GetPodResourcesRequest, ...grpc.CallOption,
) (*podresourcesapi.GetPodResourcesResponse, error) {
	return nil, errors.New("connection refused")
}

func TestWarmUpEndsEvenIfTheKubeletCannotBeAsked(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	p := b.newInProcessPlugin()
	p.env.Pod = types.NamespacedName{Namespace: "gpupack", Name: "device-plugin"}
	p.env.Holders = holders.NewTracker(holders.Options{
		Mode: v1alpha1.ModeDevicePlugin, StateDir: b.root, PodResources: silentPodResources{},
	})
	socket, err := os.Stat(p.endpoints.kubeletSocket)
	b.must(err)

	p.clock.SetTime(socket.ModTime().Add(maxWarmUp))
	if problem := p.kubeletWarmUp(t.Context()); problem == nil || problem.Reason != v1alpha1.ReasonKubeletStarting {
		t.Errorf("the problem at the end of the warm-up is %+v, want KubeletStarting", problem)
	}
	p.clock.Step(time.Millisecond)
	if problem := p.kubeletWarmUp(t.Context()); problem != nil {
		t.Errorf("the problem after the warm-up is %+v, want none", problem)
	}
}
