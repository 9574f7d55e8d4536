package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/dynamic-resource-allocation/resourceslice"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

const (
	computeDomainDriver = "compute-domain.nvidia.com"
	channelClass        = "compute-domain-default-channel.nvidia.com"
	channelPath         = "/dev/nvidia-caps-imex-channels/channel0"
	channelKind         = "k8s.compute-domain.nvidia.com/claim"
)

// computeDomainPod has what could make the pod of NVIDIA's DRA driver pass for a
// rival when its chart has resources.gpus.enabled off.
const computeDomainPod = `
apiVersion: v1
kind: Pod
metadata: {name: kubelet-plugin-%[1]s}
spec:
  nodeName: %[1]s
  containers:
  - name: compute-domains
    image: dra-driver-nvidia-gpu
    volumeMounts:
    - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
  volumes:
  - {name: plugins-registry, hostPath: {path: /var/lib/kubelet/plugins_registry}}
`

func TestServesBesideComputeDomains(t *testing.T) {
	e := newEnv(t, lab.Need{Cluster: true})
	e.Create(e.Decode(fmt.Sprintf(`{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: %s},
  spec: {selectors: [{cel: {expression: "device.driver == '%s'"}}]}}`, channelClass, computeDomainDriver))...)
	channel := draRequest("channel", channelClass)

	for name, tc := range map[string]struct {
		node     *lab.Node
		agent    string
		requests string
		options  []lab.PodOption
	}{
		"dra": {e.DRA[0], lab.DRADriver, channel + ", " + draRequest("gpu", schema.ClassGPU), nil},
		// With extendedResources on, the stock scheduler cannot bind this one.
		"plugin": {e.Plugin[0], lab.DevicePlugin, channel, []lab.PodOption{lab.GPUs(1), lab.Packed}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := draEnv{nodeEnv{e.With(t), tc.node}}
			e.Create(e.Decode(fmt.Sprintf(computeDomainPod, e.node.Name))...)
			e.WaitRunning("kubelet-plugin-" + e.node.Name)
			defer startChannelDriver(e.nodeEnv)()

			e.submit(name, "requests: ["+tc.requests+"]", append(tc.options, lab.Packed)...)
			defer e.remove(name) // While its driver is still there to unprepare the claim.
			c := e.WaitRunning(name)
			if len(c.GPUs) != 1 || !slices.Contains(c.Devices, channelPath) {
				t.Fatalf("the pod has %v, want one GPU and %s", c.Devices, channelPath)
			}
			waitServingWithHolder(e.nodeEnv, c)

			// An agent that starts tidies up the node, and must leave the other driver's things alone.
			e.Must(e.node.RestartAgent(t.Context(), tc.agent))
			e.DeletePods(name)
			e.Create(lab.NewPod(name, append(tc.options, lab.Claim(name), lab.OnNode(e.node))...))
			c = e.WaitRunning(name)
			if len(c.GPUs) != 1 || !slices.Contains(c.Devices, channelPath) {
				t.Fatalf("after the agent's restart a pod has %v, want one GPU and %s", c.Devices, channelPath)
			}
			waitServingWithHolder(e.nodeEnv, c)
		})
	}
}

// waitServingWithHolder waits for a report that is both Ready and new enough to
// name the container's pod, so the agent has seen the pods before it too.
func waitServingWithHolder(e nodeEnv, c lab.Container) {
	e.T.Helper()
	e.WaitGPUNode(e.node, "Ready, with "+c.Pod+" on its GPU", func(n *v1alpha1.GPUNode) bool {
		return meta.IsStatusConditionTrue(n.Status.Conditions, v1alpha1.ConditionReady) &&
			slices.ContainsFunc(n.Status.GPUs[c.GPUs[0]].Holders, func(h v1alpha1.Holder) bool {
				return h.UID == c.PodUID
			})
	})
}

// channelDriver is a kubelet plugin with the name of NVIDIA's driver for
// ComputeDomains. It has one IMEX channel, which leads to /dev/null.
type channelDriver struct {
	t    lab.T
	node string
}

// startChannelDriver serves a node's kubelet from the test's process.
func startChannelDriver(e nodeEnv) (stop func()) {
	e.T.Helper()
	ctx := e.T.Context()
	root, err := e.node.Path(ctx, "/")
	e.Must(err)
	spec := filepath.Join(root, "run/cdi/compute-domain.yaml")
	pluginDir := filepath.Join(root, kubeletplugin.KubeletPluginsDir, computeDomainDriver)
	e.Must(errors.Join(os.MkdirAll(pluginDir, 0o750), os.WriteFile(spec, fmt.Appendf(nil,
		`{cdiVersion: 0.5.0, kind: %s, `+
			`devices: [{name: channel-0, containerEdits: {deviceNodes: [{path: %s, hostPath: /dev/null}]}}]}`,
		channelKind, channelPath), 0o644)))

	// The kubelet is told the paths that it sees, which we reach below root.
	listen := func(_ context.Context, path string) (net.Listener, error) {
		return net.Listen("unix", filepath.Join(root, path))
	}
	helper, err := kubeletplugin.Start(ctx, channelDriver{e.T, e.node.Name},
		kubeletplugin.DriverName(computeDomainDriver),
		kubeletplugin.NodeName(e.node.Name),
		kubeletplugin.KubeClient(e.Kube),
		kubeletplugin.RegistrarListener(listen),
		kubeletplugin.PluginListener(listen),
		kubeletplugin.HealthService(false))
	e.Must(err)
	e.Eventually("the kubelet to register "+computeDomainDriver, func(context.Context) error {
		if status := helper.RegistrationStatus(); !status.GetPluginRegistered() {
			return fmt.Errorf("the status is %v", status)
		}
		return nil
	})
	e.Must(helper.PublishResources(ctx, resourceslice.DriverResources{Pools: map[string]resourceslice.Pool{
		e.node.Name: {Slices: []resourceslice.Slice{{Devices: []resourceapi.Device{{Name: "channel-0"}}}}},
	}}))
	return func() {
		helper.Stop()
		own := client.MatchingFields{
			resourceapi.ResourceSliceSelectorDriver:   computeDomainDriver,
			resourceapi.ResourceSliceSelectorNodeName: e.node.Name,
		}
		e.Must(errors.Join(os.Remove(spec), os.RemoveAll(pluginDir),
			e.Client.DeleteAllOf(ctx, &resourceapi.ResourceSlice{}, own)))
	}
}

func (d channelDriver) PrepareResourceClaims(
	_ context.Context, claims []*resourceapi.ResourceClaim,
) (map[types.UID]kubeletplugin.PrepareResult, error) {
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		results[claim.UID] = kubeletplugin.PrepareResult{Devices: []kubeletplugin.Device{
			{
				Requests: []string{"channel"}, PoolName: d.node, DeviceName: "channel-0",
				CDIDeviceIDs: []string{channelKind + "=channel-0"},
			},
		}}
	}
	return results, nil
}

func (channelDriver) UnprepareResourceClaims(
	_ context.Context, claims []kubeletplugin.NamespacedObject,
) (map[types.UID]error, error) {
	results := map[types.UID]error{}
	for _, claim := range claims {
		results[claim.UID] = nil
	}
	return results, nil
}

func (d channelDriver) HandleError(_ context.Context, err error, message string) {
	d.t.Logf("%s on %s: %s: %v", computeDomainDriver, d.node, message, err)
}

func (channelDriver) WatchHealthStatus(context.Context, chan<- kubeletplugin.DeviceHealthReport) error {
	return errors.ErrUnsupported
}
