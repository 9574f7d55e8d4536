package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// apiNodes is a real API server whose nodes are only objects.
type apiNodes struct {
	*apicluster.Cluster
	t *testing.T
}

func (c apiNodes) addPluginNodes(machineFile string, names ...string) {
	machine := objects.Machine(c.t, machineFile)
	var list []client.Object
	for _, name := range names {
		list = append(list, objects.Node(name, len(machine.GPUs)),
			objects.GPUNode(name, machine, v1alpha1.ModeDevicePlugin))
	}
	c.Create(list...)
}

func (c apiNodes) addDRANodes(machineFile string, names ...string) {
	machine := objects.Machine(c.t, machineFile)
	for _, name := range names {
		c.Create(objects.Node(name, 0), objects.GPUNode(name, machine, v1alpha1.ModeDRA))
		c.Create(apicluster.AsObjects(objects.Slices(name, machine, false))...)
	}
}

// addWhileRunning adds a node and waits until the scheduler has seen it.
func (c apiNodes) addWhileRunning(node *corev1.Node) {
	c.Create(node)
	c.Create(lab.NewPod("probe", lab.Packed, func(pod *corev1.Pod) { pod.Spec.NodeSelector = node.Labels }))
	c.WaitBound("probe")
}

// occupy binds a pod named after the node, and the count of its GPUs.
func (c apiNodes) occupy(node string, gpus int, options ...lab.PodOption) {
	c.Create(lab.NewPod(fmt.Sprint(node, "-", gpus), append(options, lab.GPUs(gpus), objects.BoundTo(node))...))
}

// want places a pod and leaves it.
func (c apiNodes) want(node, pod string, options ...lab.PodOption) {
	c.t.Helper()
	if got := c.Place(lab.NewPod(pod, append(options, lab.Packed)...)); got.Node != node {
		c.t.Fatalf("pod %s went to %q, want %q %s", pod, got.Node, node, got.Reason)
	}
}

func (c apiNodes) wantPending(reason, pod string, options ...lab.PodOption) {
	c.t.Helper()
	got := c.Place(lab.NewPod(pod, append(options, lab.Packed)...))
	if got.Node != "" || !strings.Contains(got.Reason, reason) {
		c.t.Fatalf("pod %s went to %q because %q, want it pending because %q", pod, got.Node, got.Reason, reason)
	}
}

func (c apiNodes) wantDevices(claim string, want ...string) {
	c.t.Helper()
	got, err := c.Kube.ResourceV1().ResourceClaims(apicluster.Namespace).Get(c.t.Context(), claim, metav1.GetOptions{})
	c.Must(err)
	var devices []string
	for _, result := range got.Status.Allocation.Devices.Results {
		devices = append(devices, result.Pool+"/"+result.Device)
	}
	if !slices.Equal(devices, want) {
		c.t.Errorf("claim %s has %v, want %v", claim, devices, want)
	}
}

func (c apiNodes) patchGPUNode(name, patch string) {
	c.t.Helper()
	gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: name}}
	c.Must(c.Client.Status().Patch(c.t.Context(), gpuNode, client.RawPatch(types.JSONPatchType, []byte(patch))))
}

func numbered(prefix string, count int) []string {
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("%s-%03d", prefix, i)
	}
	return names
}
