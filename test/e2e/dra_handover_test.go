package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

// watchForDoubleUse fails the test if two of the node's containers ever have one
// GPU, other than as different MIG devices or as shares that fit.
func watchForDoubleUse(e draEnv) (stop func()) {
	ctx, cancel := context.WithCancel(e.T.Context())
	var watching sync.WaitGroup
	watching.Go(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			// A list is not taken at one instant. Only what is in two in a row was
			// all running at once.
			before, _ := e.node.Containers(ctx)
			after, _ := e.node.Containers(ctx)
			together := slices.DeleteFunc(before, func(c lab.Container) bool {
				return !slices.ContainsFunc(after, func(later lab.Container) bool { return later.ID == c.ID })
			})
			if err := doubleUse(together); err != nil {
				e.T.Errorf("%v", err)
				cancel()
			}
		}, 100*time.Millisecond)
	})
	return func() { cancel(); watching.Wait() }
}

func doubleUse(containers []lab.Container) error {
	used, sliced := map[string]float64{}, map[string]bool{}
	for _, c := range containers {
		parts := capabilitiesOf(c)
		for _, index := range c.GPUs {
			if device := fmt.Sprint("GPU ", index); len(capabilitiesOf(c)) > 0 {
				sliced[device] = true
			} else {
				parts = append(parts, device)
			}
		}
		fraction, err := strconv.ParseFloat(c.Env["GPUPACK_MEMORY_FRACTION"], 64)
		if err != nil {
			fraction = 1
		}
		for _, part := range parts {
			used[part] += fraction
		}
	}
	for part, total := range used {
		if total > 1 || sliced[part] {
			return fmt.Errorf("%s is given out more than once: %+v", part, containers)
		}
	}
	return nil
}

func TestDRADoubleUseIsNoticed(t *testing.T) {
	whole := lab.Container{GPUs: []int{0}}
	share := lab.Container{GPUs: []int{0}, Env: map[string]string{"GPUPACK_MEMORY_FRACTION": "0.4"}}
	slice := lab.Container{GPUs: []int{0}, Devices: []string{"/dev/nvidia-caps/nvidia-cap3"}}
	for name, containers := range map[string][]lab.Container{
		"two whole": {whole, whole}, "whole and share": {whole, share}, "three shares": {share, share, share},
		"slice and share": {slice, share}, "one slice twice": {slice, slice},
	} {
		if doubleUse(containers) == nil {
			t.Errorf("%s went unnoticed", name)
		}
	}
}

func (e draEnv) setMode(mode v1alpha1.Mode) {
	e.T.Helper()
	e.Must(e.node.SetLabel(e.T.Context(), schema.LabelMode, string(mode)))
}

func (e draEnv) waitNoSlices() {
	e.T.Helper()
	e.waitDevices("no devices", func(devices map[string]resourceapi.Device) bool { return len(devices) == 0 })
}

func (e draEnv) restartAgents() {
	e.T.Helper()
	e.Must(errors.Join(e.node.RestartAgent(e.T.Context(), lab.DRADriver),
		e.node.RestartAgent(e.T.Context(), lab.DevicePlugin)))
}

func TestModeChangeUnderLoad(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 3\n")
	defer watchForDoubleUse(e)()
	e.submit("whole", draGPU())
	e.submit("share", draShare("30Gi"))
	e.submit("slice", draSlice("3g.40gb"))
	whole, share, slice := e.WaitRunning("whole"), e.WaitRunning("share"), e.WaitRunning("slice")
	// These would start at once if the device plugin offered a GPU too early.
	limits := []string{"limit-0", "limit-1", "limit-2"}
	for _, name := range limits {
		e.Create(lab.NewPod(name, lab.GPUs(1)))
		e.WaitUnschedulable(name)
	}

	t.Log("From DRA to the device plugin")
	e.setMode(v1alpha1.ModeDevicePlugin)
	e.waitCondition(v1alpha1.ModeDRA, false, e.Namespace+"/share")
	e.waitNoSlices()
	e.force("late", fmt.Sprint("gpu-", share.GPUs[0]), "1Gi")
	e.wantGPUs(e.WaitRunning("late"), share.GPUs...)
	e.restartAgents()
	e.wantUndisturbed(whole, share, slice)
	e.remove("whole", "slice", "late")
	e.waitInstances()
	e.waitCondition(v1alpha1.ModeDRA, false, e.Namespace+"/share")
	e.WaitUnschedulable(limits[0])
	e.remove("share")
	var running []lab.Container
	for _, name := range limits {
		running = append(running, e.WaitRunning(name))
	}
	e.waitCondition(v1alpha1.ModeDevicePlugin, true, "")
	// A pod that comes after the handover is refused, and can still end.
	e.force("too-late", "gpu-0", "")
	e.wantRefusal("too-late", "no longer serves")
	e.Must(e.node.RestartAgent(t.Context(), lab.DRADriver))
	e.remove("too-late")
	e.waitNothingLeft()

	t.Log("From the device plugin to DRA")
	claims := []string{"claim-0", "claim-1", "claim-2"}
	for _, name := range claims {
		e.submit(name, draGPU())
	}
	e.setMode(v1alpha1.ModeDRA)
	e.waitCondition(v1alpha1.ModeDevicePlugin, false, "limit-2")
	e.WaitAllocatable(e.node, schema.ResourceGPU, 0)
	e.restartAgents()
	e.wantUndisturbed(running...)
	e.DeletePods(limits[:2]...)
	e.waitCondition(v1alpha1.ModeDevicePlugin, false, "limit-2")
	e.waitNoSlices()
	e.DeletePods(limits[2])
	for _, name := range claims {
		e.waitRetried(name)
	}
	e.waitCondition(v1alpha1.ModeDRA, true, "")
}

func TestModeChangeWithoutTheAPIServer(t *testing.T) {
	cluster := newEnv(t, lab.Need{Cluster: true})
	e := draEnv{nodeEnv{cluster, cluster.DRA[0]}}
	ctx := t.Context()
	last := e.run("last", draSlice("3g.40gb"), func(pod *corev1.Pod) {
		pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	})
	e.setMode(v1alpha1.ModeDevicePlugin)
	e.waitCondition(v1alpha1.ModeDRA, false, e.Namespace+"/last")
	// Another node goes the other way, and its pod outlasts the outage.
	reverse := draEnv{nodeEnv{cluster, cluster.Plugin[0]}}
	holder := e.Run("holder", lab.GPUs(1), lab.OnNode(reverse.node))
	reverse.setMode(v1alpha1.ModeDRA)
	reverse.waitCondition(v1alpha1.ModeDevicePlugin, false, e.Namespace+"/holder")
	pluginServes := func(ctx context.Context) error {
		_, err := e.node.Exec(ctx, "sh", "-c", "ls /var/lib/kubelet/device-plugins/*.sock | grep -v /kubelet.sock")
		return err
	}

	e.Must(e.StopAPIServer(ctx))
	// A kubelet that starts now lists no pods, though their containers run on.
	e.Must(errors.Join(reverse.node.StopKubelet(ctx), reverse.node.StartKubelet(ctx)))
	e.restartAgents()
	e.Eventually("the DRA driver to answer the kubelet again", func(ctx context.Context) error {
		_, err := e.node.Exec(ctx, "grep", "-q", "plugins/gpupack.io/dra.sock", "/proc/"+e.driverPID()+"/net/unix")
		return err
	})
	if pluginServes(ctx) == nil {
		t.Fatal("the device plugin serves while a claim is prepared")
	}
	e.wantUndisturbed(last)

	e.Must(e.node.Signal(ctx, last, "TERM"))
	e.Eventually("the device plugin to take over", pluginServes)
	if got, err := reverse.ownerRecord().Load(); err != nil || got.Owner != v1alpha1.ModeDevicePlugin {
		t.Errorf("while its pod runs, the device plugin's node has the record %+v: %v", got, err)
	}
	e.Must(e.StartAPIServer(ctx))
	e.waitCondition(v1alpha1.ModeDevicePlugin, true, "")
	e.waitNothingLeft()

	reverse.waitCondition(v1alpha1.ModeDevicePlugin, false, e.Namespace+"/holder")
	reverse.wantUndisturbed(holder)
	e.DeletePods("holder")
	reverse.waitCondition(v1alpha1.ModeDRA, true, "")
}

func (e draEnv) ownerRecord() record.File[owner.Record] {
	return record.File[owner.Record]{Path: e.node.DiskPath("/var/lib/kubelet/gpupack/owner.json"), Version: 1}
}

// The record can be older than the pods, as when NVIDIA's plugin has served the
// node since it was written.
func TestDRAWaitsForPluginPodsOnItsOwnNode(t *testing.T) {
	t.Parallel()
	leased := newEnv(t, lab.Need{Plugin: 1})
	e := draEnv{nodeEnv{leased, leased.Plugin[0]}}
	defer watchForDoubleUse(e)()
	e.Run("holder", lab.GPUs(8))
	e.submit("waiting", draGPU())
	e.setMode(v1alpha1.ModeDRA)
	e.waitCondition(v1alpha1.ModeDevicePlugin, false, e.Namespace+"/holder")

	e.Must(e.ownerRecord().Save(owner.Record{Owner: v1alpha1.ModeDRA}))
	e.waitCondition(v1alpha1.ModeDRA, false, e.Namespace+"/holder")
	e.waitNoSlices()
	e.DeletePods("holder")
	e.waitRetried("waiting")
}

func TestDRAPodsCanEndBesideNVIDIAsPlugin(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 1\n")
	e.run("slice", draSlice("3g.40gb"))
	socket, err := e.node.Path(t.Context(), "/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
	e.Must(err)
	rival, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	e.Must(err)
	defer rival.Close()
	e.waitCondition(v1alpha1.ModeDRA, false, "standing back")
	e.waitNoSlices()
	e.remove("slice")

	e.Must(rival.Close())
	e.waitCondition(v1alpha1.ModeDRA, true, "")
	e.waitNothingLeft()
}

func (e draEnv) driverPID() string {
	e.T.Helper()
	driver, err := e.node.Agent(e.T.Context(), lab.DRADriver)
	e.Must(err)
	return filepath.Base(driver.Proc)
}
