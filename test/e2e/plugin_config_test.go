package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/scenario"
)

func TestPluginFollowsTheConfigLabel(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, "model: L40S\ncount: 4\ngpus: [{index: 2, model: T4}]\n")
	agent := e.agent()
	whole := e.Run("whole", lab.GPUs(1))

	// Replicas of the GPU that a pod has to itself wait for that pod.
	e.useConfig("time-sliced")
	e.waitOffers(schema.ResourceGPU, 12)
	e.waitEvent(e.node.Name, "GPUWithheld", "HeldUnderOldConfig", e.Namespace+"/whole")
	e.waitLabels(map[string]string{
		"gpu.replicas": "4", "gpu.sharing-strategy": "time-slicing", "gpu.product": "NVIDIA-L40S-SHARED",
	})
	first, second := e.Run("first", lab.GPUs(3)), e.Run("second", lab.GPUs(3))
	if len(first.GPUs) != 3 || slices.Contains(first.GPUs, whole.GPUs[0]) {
		t.Errorf("three replicas are of GPUs %v, want all but %v", first.GPUs, whole.GPUs)
	}
	e.wantGPUs(second, first.GPUs...)
	e.wantUndisturbed(whole)
	e.DeletePods("whole", "first", "second")
	e.waitOffers(schema.ResourceGPU, 16)

	e.useConfig("broken")
	e.waitEvent(e.node.Name, "InvalidConfig", "flags.deviceListStrategy", "flags.plugin.deviceListStrategy")
	e.useConfig("no-such-file")
	e.waitEvent(e.node.Name, "InvalidConfig", `there is no config "no-such-file"`)
	e.waitState("Serving", "keeping the last good config")
	e.wantGPUs(e.Run("still-sliced", lab.GPUs(5)), 0, 1, 2, 3)
	e.DeletePods("still-sliced")

	e.useConfig("partly-shared")
	e.waitOffers("nvidia.com/gpu.shared", 2)
	e.waitOffers("nvidia.com/t4", 1)
	e.waitOffers(schema.ResourceGPU, 1)
	e.wantGPUs(e.Run("shared", lab.Limit("nvidia.com/gpu.shared", 1)), 0)
	e.wantGPUs(e.Run("plain", lab.GPUs(1)), 1)
	e.wantGPUs(e.Run("by-model", lab.Limit("nvidia.com/t4", 1)), 2)
	if hidden := e.gpus()[3]; !hidden.Hidden || hidden.Resource != "" {
		t.Errorf("GPU 3 is published as %+v, want it hidden", hidden)
	}
	e.wantUndisturbed(agent)
}

func TestPluginListsAsManyDevicesAsTheKubeletTakes(t *testing.T) {
	t.Parallel()
	const (
		twoGPUs = "model: T4\ncount: 2\ngpus: [{index: 0, numaNode: 1}, {index: 1, numaNode: 1}]\n"
		most    = 2 * 31_003
	)
	e := newPluginEnv(t, twoGPUs)
	e.useConfig("most-replicas")
	e.waitOffers(schema.ResourceGPU, most)
	e.useConfig("too-many-replicas")
	e.waitState("Serving", "keeping the last good config: sharing.timeSlicing: the replicas make 62008 devices")
	// The kubelet sends every ID back for a preference, which is for different GPUs.
	e.wantGPUs(e.Run("two", lab.GPUs(2)), 0, 1)
	e.DeletePods("two")
}

func TestConfigFileNamesTheDriverRoot(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1})
	scenario.InstallOnStandIn(e, e.Plugin[0], "--set=nvidiaDriverRoot=null,draDriver.enabled=false",
		"--set-literal=config.map.default=flags: {nvidiaDriverRoot: "+scenario.DriverRoot+"}")
	e.WaitAllocatable(e.Plugin[0], schema.ResourceGPU, 2)
	scenario.WantDriver(e, e.Run("gpu", lab.GPUs(1)))
}

func TestPluginDeviceListStrategies(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, "model: T4\ncount: 1\n")
	// Each config is taken together with a change that the kubelet reports.
	switchTo := func(config string) {
		e.useConfig("time-sliced")
		e.waitOffers(schema.ResourceGPU, 4)
		e.useConfig(config)
		e.waitOffers(schema.ResourceGPU, 1)
	}

	switchTo("all-strategies")
	c := e.Run("all", lab.GPUs(1))
	e.wantGPUs(c, 0)
	const mounts = "/var/run/nvidia-container-devices"
	if _, err := os.Stat(filepath.Join(c.Proc, "root", mounts, "0")); err != nil {
		t.Errorf("the mount that names the GPU by index: %v", err)
	}
	e.DeletePods("all")

	switchTo("device-specs")
	c = e.Run("specs", lab.GPUs(1))
	e.wantGPUs(c, 0)
	if got, want := c.Env["NVIDIA_VISIBLE_DEVICES"], e.gpus()[0].UUID; got != want {
		t.Errorf("NVIDIA_VISIBLE_DEVICES = %q, want %q", got, want)
	}
}

func TestPluginFollowsTheMIGLayout(t *testing.T) {
	t.Parallel()
	const a100s = "model: A100-40GB\ncount: 2\n"
	e := newPluginEnv(t, a100s)
	agent := e.agent()
	e.waitLabels(map[string]string{"gpu.product": "NVIDIA-A100-SXM4-40GB", "gpu.count": "2", "mig.capable": "true"})

	e.setMachine(a100s + "gpus: [{index: 0, mig: [3g.20gb, 3g.20gb]}, {index: 1, mig: [3g.20gb, 3g.20gb]}]\n")
	const slice = "nvidia.com/mig-3g.20gb"
	e.waitOffers(slice, 4)
	e.waitOffers(schema.ResourceGPU, 0)
	e.waitLabels(map[string]string{"mig-3g.20gb.count": "4", "mig.strategy": "mixed"})
	first := e.Run("first", lab.Limit(slice, 1))
	second := e.Run("second", lab.Limit(slice, 1))
	e.wantGPUs(second, first.GPUs...)
	if slices.Equal(first.Devices, second.Devices) {
		t.Errorf("both pods have %v, want different slices of one GPU", first.Devices)
	}
	e.DeletePods("first", "second")

	e.useConfig("single")
	e.waitOffers(schema.ResourceGPU, 4)
	e.waitOffers(slice, 0)
	e.waitLabels(map[string]string{
		"gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb", "gpu.count": "4", "mig-3g.20gb.count": "",
	})
	if c := e.Run("single", lab.GPUs(1)); len(c.Devices) != len(first.Devices) {
		t.Errorf("under the strategy single the pod has %v, want a slice like %v", c.Devices, first.Devices)
	}

	e.Must(e.node.SetLabel(t.Context(), "nvidia.com/gpu.count", ""))
	e.Must(e.node.SetLabel(t.Context(), "nvidia.com/gpu.family", "wrong"))
	e.waitLabels(map[string]string{"gpu.count": "4", "gpu.family": "ampere"})
	e.wantUndisturbed(agent)
}
