package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	resourceapi "k8s.io/api/resource/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

func draConfig(kind, fields string) string {
	return ", config: [{opaque: {driver: gpu.nvidia.com, parameters: {apiVersion: resource.nvidia.com/v1beta1, kind: " +
		kind + ", " + fields + "}}}]"
}

func TestDRAPrepareIsTheLastGuard(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 3\n")
	onGPU := func(index int) string { return draSelect(fmt.Sprint("gpu.index == ", index)) }
	owner, sharer := e.run("owner", draGPU(onGPU(0))), e.run("sharer", draShare("60Gi", onGPU(1)))

	small := draShare("1Gi", onGPU(2))
	e.submit("mps", small+draConfig("GpuConfig", "sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 0}}"))
	e.submit("interval",
		small+draConfig("GpuConfig", "sharing: {strategy: TimeSlicing, timeSlicingConfig: {interval: Long}}"))
	e.submit("vfio", small+draConfig("VfioDeviceConfig", "iommu: {}"))
	e.submit("typo", small+draConfig("GpuConfig", "shareing: {}"))
	good := e.run("good", small)
	// These come last: a scheduler allocates nothing from a pool with an overdrawn counter.
	e.force("second-user", "gpu-0", "")
	e.force("past-capacity", "gpu-1", "30Gi")
	e.force("slice-of-shared", "gpu-1-mig-1g10gb-19-0", "")
	refusals := map[string]string{
		"second-user":     "exclusive",
		"past-capacity":   "a share of 30Gi is more than",
		"slice-of-shared": "overlaps gpu-1",
		"mps":             `defaultPinnedDeviceMemoryLimit: Invalid value: "0"`,
		"interval":        `timeSlicingConfig.interval: Invalid value: "Long": it holds for a whole GPU`,
		"vfio":            "VFIO passthrough is not supported",
		"typo":            `unknown field "shareing"`,
	}
	for name, want := range refusals {
		e.wantRefusal(name, want)
	}
	e.wantUndisturbed(owner, sharer, good)

	// A forced deletion frees the claim while its container still runs, and within a
	// minute the kubelet unprepares it.
	defer watchForDoubleUse(e)()
	release := e.forceDeleteStuck(owner)
	e.WaitEvent(e.node.Name, "UnprepareDelayed")
	e.force("third-user", "gpu-0", "")
	e.wantRefusal("third-user", "exclusive")
	e.wantUndisturbed(owner)
	e.remove("third-user")
	release()
	e.wantGPUs(e.waitRetried("second-user"), 0)

	e.remove(append(slices.Collect(maps.Keys(refusals)), "sharer", "good")...)
	e.waitNothingLeft()
}

func TestDRARecovers(t *testing.T) {
	t.Parallel()
	leased := newEnv(t, lab.Need{DRA: 1, Restart: true, Machine: "model: H100-80GB\ncount: 2\n"})
	e := draEnv{nodeEnv{leased, leased.DRA[0]}}
	ctx := t.Context()
	slice, share := e.run("slice", draSlice("3g.40gb")), e.run("share", draShare("60Gi"))
	instances := e.waitInstances("0:3g.40gb")
	checkpoint := func(name string) string {
		return e.node.DiskPath(filepath.Join(draStateDir, "claims", string(e.claim(name).UID)+".json"))
	}

	t.Log("Damaged checkpoints")
	e.Must(os.WriteFile(checkpoint("slice"), []byte(`{"version": 1, "da`), 0o600))
	e.Must(os.Remove(checkpoint("share")))
	e.Must(e.node.RestartAgent(ctx, lab.DRADriver))
	driver, err := e.node.Agent(ctx, lab.DRADriver)
	e.Must(err)
	e.WaitEvent(e.node.Name, "CheckpointDamaged")
	e.WaitEvent(e.node.Name, "CheckpointRebuilt")
	e.force("rival", "gpu-1", "30Gi")
	e.wantRefusal("rival", "more than")
	e.remove("rival")
	if diff := cmp.Diff(instances, e.waitInstances("0:3g.40gb")); diff != "" {
		t.Errorf("instances (-before +after):\n%s", diff)
	}

	t.Log("A full disk")
	limitFiles := func(size string) {
		_, err := e.node.Exec(ctx, "prlimit", "--pid", filepath.Base(driver.Proc), "--fsize="+size+":")
		e.Must(err)
	}
	limitFiles("0")
	e.submit("squeezed", draSlice("1g.10gb"))
	e.wantRefusal("squeezed", "write the checkpoint")
	limitFiles("unlimited")
	e.waitRetried("squeezed")

	t.Log("A new kubelet")
	e.Must(e.node.RestartKubelet(ctx))
	e.submit("later", draShare("10Gi"))
	e.wantGPUs(e.waitRetried("later"), 1)
	e.wantUndisturbed(slice, share, driver)

	t.Log("A reboot, and an orphan from before it")
	e.Must(e.node.PowerOff(ctx))
	const orphan = `{"version": 1, "data": {"namespace": "gone", "name": "orphan", "uid": "orphan", "bootID": "old",
		"grants": [{"request": "gpu", "device": "gpu-1", "kind": "gpu", "gpu": "GPU-1", "memoryBytes": 1}]}}`
	e.Must(os.WriteFile(e.node.DiskPath(draStateDir+"/claims/orphan.json"), []byte(orphan), 0o600))
	e.Must(e.node.PowerOn(ctx))
	again := e.waitRetried("slice")
	if again.ID == slice.ID || !slices.Equal(again.GPUs, slice.GPUs) || len(capabilitiesOf(again)) != 2 {
		t.Errorf("before the reboot the pod had %v, and now %v", slice.Devices, again.Devices)
	}
	if diff := cmp.Diff(share.Env, e.waitRetried("share").Env); diff != "" {
		t.Errorf("the share (-before +after):\n%s", diff)
	}
	e.WaitEvent(e.node.Name, "OrphanReleased")
	e.remove("slice", "share", "squeezed", "later")
	e.waitNothingLeft()
}

func TestDRAKilledUnderLoad(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 8\n")
	defer watchForDoubleUse(e)()
	random := rand.New(rand.NewPCG(4, 0))
	shapes := []string{draSlice("1g.10gb"), draSlice("2g.20gb"), draSlice("3g.40gb"), draShare("30Gi"), draGPU()}
	var old []string
	for round := range 3 {
		var fresh []string
		for i := range 3 {
			fresh = append(fresh, fmt.Sprintf("job-%d-%d", round, i))
			e.submit(fresh[i], shapes[random.IntN(len(shapes))])
		}
		for _, name := range old {
			e.Must(e.Client.Delete(t.Context(), e.Pod(name)))
		}
		// The kill comes while the round's calls are under way.
		e.Eventually("the first checkpoint of the round", func(context.Context) error {
			_, err := os.Stat(e.node.DiskPath(fmt.Sprintf("%s/claims/%s.json", draStateDir, e.claim(fresh[0]).UID)))
			return errors.Join(err, e.nudge(t.Context(), fresh[0]))
		})
		e.Must(e.node.RestartAgent(t.Context(), lab.DRADriver))
		for _, name := range fresh {
			if c := e.waitRetried(name); len(c.GPUs) != 1 {
				t.Errorf("%s has GPUs %v", name, c.GPUs)
			}
		}
		old = fresh
	}
	e.remove(old...)
	e.waitNothingLeft()
}

// Turning the switches off is also a rolling update under running pods.
func TestDRAChartSwitches(t *testing.T) {
	cluster := newEnv(t, lab.Need{Cluster: true})
	e := draEnv{nodeEnv{cluster, cluster.DRA[0]}}
	slice, share := e.run("slice", draSlice("3g.40gb")), e.run("share", draShare("30Gi"))
	instances := e.waitInstances("0:3g.40gb")

	e.Upgrade("draDriver: {dynamicMIG: false, memoryShares: false, extendedResources: false}")
	e.waitDevices("the seven unsliced GPUs, exclusive", func(devices map[string]resourceapi.Device) bool {
		return len(devices) == 7 && devices["gpu-1"].AllowMultipleAllocations == nil
	})
	e.wantUndisturbed(slice, share)
	if diff := cmp.Diff(instances, e.waitInstances("0:3g.40gb")); diff != "" {
		t.Errorf("instances (-before +after):\n%s", diff)
	}
	var class resourceapi.DeviceClass
	e.Must(e.Client.Get(t.Context(), client.ObjectKey{Name: schema.ClassGPU}, &class))
	if name := class.Spec.ExtendedResourceName; name != nil {
		t.Errorf("the class still serves %s", *name)
	}

	// The new instance of the driver undoes what the old one did.
	e.remove("slice", "share")
	e.waitNothingLeft()
	e.waitDevices("all GPUs", func(devices map[string]resourceapi.Device) bool { return len(devices) == 8 })
}
