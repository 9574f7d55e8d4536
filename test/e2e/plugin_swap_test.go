package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/standin"
)

// TestSwapFromNVIDIAsPlugin runs NVIDIA's own device plugin on the stand-in
// library, and ours on simulated GPUs with the same UUIDs.
func TestSwapFromNVIDIAsPlugin(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, fmt.Sprintf("model: A100-40GB\ncount: 2\ngpus: [{index: 0, uuid: %s}, {index: 1, uuid: %s}]\n",
		standin.GPU0, standin.GPU1))
	agent := e.agent()
	stop := e.startNVIDIAsPlugin()
	e.waitState("NVIDIAAgentServing", "nvidia-gpu.sock")
	e.waitOffers(schema.ResourceGPU, 2)
	old := e.Run("old", lab.GPUs(1))
	taken := slices.Index([]string{standin.GPU0, standin.GPU1}, old.Env["NVIDIA_VISIBLE_DEVICES"])
	if taken < 0 {
		t.Fatalf("the pod has the variables %v, so NVIDIA's plugin did not serve it", old.Env)
	}

	// Its pod holds the node while it does not listen, as in a rollout.
	e.Run("nvidias", func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Name = "nvidia-device-plugin-ctr"
		pod.Spec.Volumes = []corev1.Volume{{Name: "sockets", VolumeSource: corev1.VolumeSource{
			HostPath: &corev1.HostPathVolumeSource{Path: "/var/lib/kubelet/device-plugins"},
		}}}
	})
	stop()
	e.waitState("NVIDIAAgentServing", "from pod "+e.Namespace+"/nvidias")
	e.DeletePods("nvidias")
	e.runDocumented("migrating.md", "# Move a node", "NODE="+e.node.Name)
	e.waitState("Serving", "serving 2 of 2 GPUs")
	e.waitHolder(taken, "old")
	e.waitOffers(schema.ResourceGPU, 2)
	e.wantGPUs(e.Run("new", lab.GPUs(1)), 1-taken)
	e.wantUndisturbed(agent, old)
}

// startNVIDIAsPlugin runs it on the node until stop, or the end of the test.
func (e pluginEnv) startNVIDIAsPlugin() (stop func()) {
	e.T.Helper()
	const driverRoot = "/run/stand-in"
	ctx := context.WithoutCancel(e.T.Context())
	path, err := e.node.Path(ctx, driverRoot)
	e.Must(err)
	e.Must(standin.Root(path).Install(ctx, standin.Options{}))
	e.Must(standin.Root(path).LoadModule(standin.Version))
	const name = "nvidia-device-plugin"
	stop = func() { e.Must(e.node.StopTool(ctx, name)) }
	e.T.Cleanup(func() {
		stop()
		e.Must(os.RemoveAll(path))
	})
	e.Must(e.node.StartTool(ctx, name, "--driver-root-ctr-path="+driverRoot, "--device-discovery-strategy=nvml"))
	return stop
}
