package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/fakenode"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// forceDeleteStuck force-deletes a pod whose container then runs on until release
// is called, as one does that hangs in the driver. It stops the pod's shim, through
// which the runtime would kill it.
func (e nodeEnv) forceDeleteStuck(c lab.Container) (release func()) {
	e.T.Helper()
	status, err := os.ReadFile(filepath.Join(c.Proc, "status"))
	e.Must(err)
	_, rest, _ := strings.Cut(string(status), "PPid:")
	signalShim := func(signal string) error {
		_, err := e.node.Exec(context.WithoutCancel(e.T.Context()),
			"sh", "-c", `kill -"$0" "$1"`, signal, strings.Fields(rest)[0])
		return err
	}
	e.Must(signalShim("STOP"))
	e.T.Cleanup(func() { _ = signalShim("CONT") }) // After release it is gone.
	e.Must(e.Kube.CoreV1().Pods(e.Namespace).Delete(e.T.Context(),
		c.Pod, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}))
	return func() { e.Must(signalShim("CONT")) }
}

// restartContainer kills a container, and waits for the kubelet to start it again
// with the same devices.
func (e nodeEnv) restartContainer(c lab.Container) lab.Container {
	e.T.Helper()
	e.Must(e.node.Signal(e.T.Context(), c, "KILL"))
	var again lab.Container
	e.Eventually(c.Pod+" to restart", func(ctx context.Context) error {
		containers, err := e.node.Containers(ctx)
		for _, again = range containers {
			if again.PodUID == c.PodUID && again.ID != c.ID {
				return nil
			}
		}
		return errors.Join(err, errors.New(lab.Describe(e.Pod(c.Pod))))
	})
	e.wantGPUs(again, c.GPUs...)
	return again
}

// The guard needs this for a GPU that was given twice, which no test can force on a
// kubelet that takes the plugin's advice.
func TestHoldersAreFoundByContainer(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, "model: T4\ncount: 2\n")
	e.Run("job", lab.GPUs(1), objects.Init(2))
	proc, err := e.node.Path(t.Context(), "/proc")
	e.Must(err)
	tracker := holders.NewTracker(holders.Options{
		StateDir: t.TempDir(), KubeletRoot: e.node.DiskPath("/var/lib/kubelet"), ProcRoot: proc,
		APIPods: func(context.Context) ([]corev1.Pod, bool) { return nil, false },
	})
	pods, err := tracker.Current(t.Context())
	e.Must(err)
	if len(pods) != 1 || len(pods[0].Devices) != 3 {
		t.Fatalf("the holders are %#v, want one pod with two GPUs for its init container and one for the other", pods)
	}
	if !tracker.AnyRuns(pods, func(d holders.Device) bool { return d.Container == lab.MainContainer }) {
		t.Error("the running container was not found")
	}
	if tracker.AnyRuns(pods, func(d holders.Device) bool { return d.Container != lab.MainContainer }) {
		t.Error("the ended init container was found")
	}
}

func TestPluginWaitsForAForceDeletedPodSkew(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, "model: T4\ncount: 2\n")
	defer watchForDoubleUse(draEnv{e.nodeEnv})()
	old := e.Run("old", lab.GPUs(1))
	release := e.forceDeleteStuck(old)

	// The kubelet takes both GPUs for free.
	e.wantGPUs(e.Run("first", lab.GPUs(1)), 1-old.GPUs[0])
	// By now neither it nor the API server remembers the old pod.
	e.Must(e.node.RestartAgent(t.Context(), lab.DevicePlugin))
	e.waitState("Serving", "")
	e.waitOffers(schema.ResourceGPU, 2)
	e.Create(lab.NewPod("second", lab.GPUs(1), func(pod *corev1.Pod) {
		pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	}))
	e.waitEvent("second", "Failed", "as after a forced deletion")
	e.wantUndisturbed(old)

	release()
	e.wantGPUs(e.WaitRunning("second"), old.GPUs...)
}

func TestPluginPodsRestartWhenTheirResourceIsNotOffered(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, "model: T4\ncount: 1\n")
	c := e.Run("holder", lab.GPUs(1))
	// A plugin that has left keeps its capacity for five minutes, and after that the
	// kubelet starts none of its containers. One that lists no device has none at once.
	wantEmptyEndpoint := func() {
		e.Eventually("a capacity of 0", func(ctx context.Context) error {
			n, err := e.Kube.CoreV1().Nodes().Get(ctx, e.node.Name, metav1.GetOptions{})
			if capacity := n.Status.Capacity[schema.ResourceGPU]; err == nil && !capacity.IsZero() {
				return fmt.Errorf("it is %s", &capacity)
			}
			return err
		})
	}
	offerAgain := func() {
		e.useConfig("default")
		e.waitOffers(schema.ResourceGPU, 1)
	}

	t.Log("A renamed resource")
	e.useConfig("partly-shared")
	wantEmptyEndpoint()
	c = e.restartContainer(c)
	offerAgain()

	t.Log("A start with a bad config")
	e.useConfig("broken")
	e.waitState("Serving", "keeping the last good config")
	e.Must(e.node.RestartAgent(t.Context(), lab.DevicePlugin))
	c = e.restartContainer(c)
	e.waitState("Serving", "keeping the last good config")
	e.waitOffers(schema.ResourceGPU, 1)

	t.Log("And no good one to fall back on")
	e.Must(os.Remove(e.node.DiskPath("/var/lib/kubelet/gpupack/config.json")))
	e.Must(e.node.RestartAgent(t.Context(), lab.DevicePlugin))
	wantEmptyEndpoint()
	c = e.restartContainer(c)
	offerAgain()

	t.Log("A change of mode")
	dra := draEnv{e.nodeEnv}
	dra.setMode(v1alpha1.ModeDRA)
	wantEmptyEndpoint()
	e.restartContainer(c)
	dra.waitCondition(v1alpha1.ModeDevicePlugin, false, e.Namespace+"/holder")
	e.DeletePods("holder")
	dra.waitCondition(v1alpha1.ModeDRA, true, "")
	// The kubelet must not ask the plugin that has left about this one.
	e.wantGPUs(e.Run("limit", lab.GPUs(1)), 0)
}

// This is the kubelet's checkpoint five minutes after any GPU plugin has left.
func TestDRAServesLimitsAfterAPluginHasLeft(t *testing.T) {
	t.Parallel()
	leased := newEnv(t, lab.Need{DRA: 1, Restart: true})
	e, ctx := draEnv{nodeEnv{leased, leased.DRA[0]}}, t.Context()
	checkpoint := e.node.DiskPath("/var/lib/kubelet/" + holders.CheckpointFile)
	ended := fakenode.Entry(fakenode.UID(1), lab.MainContainer, string(schema.ResourceGPU), "GPU-ended")
	ended.AllocResp = []byte{}
	e.Must(e.node.StopKubelet(ctx))
	e.Must(os.WriteFile(checkpoint, fakenode.Checkpoint(t, ended), 0o600))
	t.Cleanup(func() { e.Must(os.Remove(checkpoint)) })
	e.Must(e.node.RestartKubelet(ctx))
	e.Must(e.node.WaitOffered(ctx))

	e.Create(lab.NewPod("limit", lab.GPUs(1)))
	if c := e.waitRetried("limit"); len(c.GPUs) != 1 {
		t.Errorf("the pod has GPUs %v", c.GPUs)
	}
}

// slowPlugin is another vendor's device plugin. It prefers the lowest device,
// and answers an Allocate only when it is told to.
type slowPlugin struct {
	pluginapi.UnimplementedDevicePluginServer

	asked   chan string
	proceed chan struct{}
}

const slowResource = "example.com/card"

func (*slowPlugin) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{GetPreferredAllocationAvailable: true}, nil
}

func (*slowPlugin) ListAndWatch(
	_ *pluginapi.Empty, stream grpc.ServerStreamingServer[pluginapi.ListAndWatchResponse],
) error {
	devices := []*pluginapi.Device{{ID: "0", Health: pluginapi.Healthy}, {ID: "1", Health: pluginapi.Healthy}}
	err := stream.Send(&pluginapi.ListAndWatchResponse{Devices: devices})
	<-stream.Context().Done()
	return err
}

func (*slowPlugin) GetPreferredAllocation(
	_ context.Context, r *pluginapi.PreferredAllocationRequest,
) (*pluginapi.PreferredAllocationResponse, error) {
	lowest := slices.Min(r.GetContainerRequests()[0].GetAvailableDeviceIDs())
	return &pluginapi.PreferredAllocationResponse{
		ContainerResponses: []*pluginapi.ContainerPreferredAllocationResponse{{DeviceIDs: []string{lowest}}},
	}, nil
}

func (p *slowPlugin) Allocate(ctx context.Context, r *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	p.asked <- r.GetContainerRequests()[0].GetDevicesIds()[0]
	select {
	case <-p.proceed:
	case <-ctx.Done():
	}
	return &pluginapi.AllocateResponse{ContainerResponses: []*pluginapi.ContainerAllocateResponse{{}}}, nil
}

func (e pluginEnv) startSlowPlugin() *slowPlugin {
	e.T.Helper()
	ctx := e.T.Context()
	dir, err := e.node.Path(ctx, pluginapi.DevicePluginPath)
	e.Must(err)
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", filepath.Join(dir, "card.sock"))
	e.Must(err)
	p, server := &slowPlugin{asked: make(chan string, 2), proceed: make(chan struct{})}, grpc.NewServer()
	pluginapi.RegisterDevicePluginServer(server, p)
	go func() { _ = server.Serve(listener) }()
	e.T.Cleanup(server.Stop)

	kubelet, err := node.Dial(filepath.Join(dir, "kubelet.sock"))
	e.Must(err)
	defer kubelet.Close()
	_, err = pluginapi.NewRegistrationClient(kubelet).Register(ctx,
		&pluginapi.RegisterRequest{Version: pluginapi.Version, Endpoint: "card.sock", ResourceName: slowResource})
	e.Must(err)
	e.waitOffers(slowResource, 2)
	return p
}

// A call of PodResources List between the end of one pod and the end of another's
// Allocate makes the kubelet forget that allocation.
func TestAgentsLeaveAnotherPluginsAllocationAloneSkew(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, "model: T4\ncount: 1\n")
	plugin := e.startSlowPlugin()
	allocated := func() (id string) {
		e.Eventually("an Allocate", func(context.Context) error {
			select {
			case id = <-plugin.asked:
				return nil
			default:
				return errors.New("there is none")
			}
		})
		return id
	}
	ending := e.Run("ending", lab.GPUs(1), func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Args, pod.Spec.TerminationGracePeriodSeconds = []string{"stubborn"}, new(int64(600))
	})
	e.Must(e.Client.Delete(t.Context(), e.Pod("ending")))
	e.WaitEvent("ending", "Killing")

	e.Create(lab.NewPod("first", lab.Limit(slowResource, 1)))
	first := allocated()
	e.Must(e.node.Signal(t.Context(), ending, "KILL"))
	e.Eventually("the kubelet to be done with the pod", func(ctx context.Context) error {
		var pod corev1.Pod
		if err := e.Client.Get(ctx, e.Key("ending"), &pod); err != nil || pod.Status.Phase == corev1.PodFailed {
			return client.IgnoreNotFound(err)
		}
		return errors.New(lab.Describe(&pod))
	})
	e.waitPasses(4)
	close(plugin.proceed)
	e.WaitRunning("first")

	e.Create(lab.NewPod("second", lab.Limit(slowResource, 1)))
	if second := allocated(); second == first {
		t.Errorf("both pods got device %s", first)
	}
}
