package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

const visibleDevices = "NVIDIA_VISIBLE_DEVICES"

func withVariable(name, value string) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Env = append(pod.Spec.Containers[0].Env, corev1.EnvVar{Name: name, Value: value})
	}
}

// askingFor names a CDI device wherever a pod's author can.
func askingFor(device string) lab.PodOption {
	return func(pod *corev1.Pod) {
		withVariable(visibleDevices, device)(pod)
		lab.Annotated("cdi.k8s.io/extra", device)(pod)
	}
}

func wantOnlyGPUs(t *testing.T, c lab.Container, want ...int) {
	t.Helper()
	if !slices.Equal(c.GPUs, want) || len(want) == 0 && len(c.Devices) > 0 {
		t.Errorf("%s has %v, want GPUs %v", c.Pod, c.Devices, want)
	}
	// NVIDIA's runtime, if the node has it, reads this after CDI has been applied.
	if got := c.Env[visibleDevices]; len(want) > 0 && got != "void" {
		t.Errorf("%s has %s=%s, want void", c.Pod, visibleDevices, got)
	}
}

func TestPodGetsOnlyThePluginGPUsItWasGiven(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1, Machine: "model: T4\ncount: 2\n"})
	neighbour := e.Run("neighbour", lab.GPUs(1))
	theirs := askingFor(fmt.Sprint("k8s.device-plugin.nvidia.com/gpu=", neighbour.GPUs[0]))
	e.Create(lab.NewPod("with-a-gpu", lab.GPUs(1), theirs),
		lab.NewPod("without", theirs), lab.NewPod("all", withVariable(visibleDevices, "all")))
	wantOnlyGPUs(t, e.WaitRunning("with-a-gpu"), 1-neighbour.GPUs[0])
	wantOnlyGPUs(t, e.WaitRunning("without"))
	wantOnlyGPUs(t, e.WaitRunning("all"))
}

func TestPodGetsOnlyWhatItsClaimWasGiven(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: T4\ncount: 2\n")
	neighbour := e.run("neighbour", draGPU())
	free, neighbourUID := 1-neighbour.GPUs[0], string(e.claim("neighbour").UID)
	theirs := askingFor("gpupack.io/claim=" + neighbourUID + "-0")
	e.submit("with-a-share", draShare("1Gi"), theirs, withVariable("GPUPACK_MEMORY_FRACTION", "1"))
	e.Create(lab.NewPod("without", theirs))

	// Its names are the neighbour's file and CDI name, and it asks for their UID.
	request := draRequest(neighbourUID+"-0", schema.ClassGPU, "capacity: {requests: {memory: 1Gi}}")
	e.Create(e.Decode(fmt.Sprintf(`{apiVersion: resource.k8s.io/v1, kind: ResourceClaim,
		metadata: {name: %[1]s.json, uid: %[1]s}, spec: {devices: {requests: [%s]}}}`, neighbourUID, request))...)
	e.Create(lab.NewPod("namesake", lab.Claim("gpu"), func(pod *corev1.Pod) {
		pod.Spec.ResourceClaims[0].ResourceClaimName = new(neighbourUID + ".json")
	}))

	refusals := map[string]string{
		"mounts":      "containerEdits: {mounts: [{hostPath: /var/lib/gpupack-lab, containerPath: /host}]}",
		"uuid":        "uuid: GPU-00000000-0000-0000-0000-000000000000",
		"in-a-string": "sharing: {strategy: ../../cdi}",
	}
	for name, fields := range refusals {
		e.submit(name, draShare("1Gi")+draConfig("GpuConfig", fields))
	}

	share, namesake := e.WaitRunning("with-a-share"), e.WaitRunning("namesake")
	wantOnlyGPUs(t, share, free)
	wantOnlyGPUs(t, namesake, free)
	wantOnlyGPUs(t, e.WaitRunning("without"))
	if diff := cmp.Diff(namesake.Env, share.Env); diff != "" {
		t.Errorf("a pod's own variables changed what it is told (-plain +with its own):\n%s", diff)
	}
	if diff := cmp.Diff(e.mountPoints(neighbour), e.mountPoints(namesake)); diff != "" {
		t.Errorf("mounts (-neighbour +namesake):\n%s", diff)
	}
	for name := range refusals {
		e.wantRefusal(name, "opaque.parameters")
	}

	// No file is named after anything that a tenant chose.
	var want []string
	for _, name := range []string{"neighbour", "with-a-share", neighbourUID + ".json"} {
		want = append(want, string(e.claim(name).UID)+".json")
	}
	slices.Sort(want)
	got, err := fs.Glob(os.DirFS(e.node.DiskPath(draStateDir+"/claims")), "*.json")
	e.Must(err)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("checkpoints (-want +got):\n%s", diff)
	}
	e.DeletePods("namesake")
	_, err = os.Stat(e.node.DiskPath(draStateDir + "/claims/" + neighbourUID + ".json"))
	e.Must(err)
	e.wantUndisturbed(neighbour)
}

func (e draEnv) mountPoints(c lab.Container) []string {
	e.T.Helper()
	table, err := os.ReadFile(filepath.Join(c.Proc, "mounts"))
	e.Must(err)
	var points []string
	for row := range strings.Lines(string(table)) {
		points = append(points, strings.Fields(row)[1])
	}
	slices.Sort(points)
	return points
}
