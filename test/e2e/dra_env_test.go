package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const draStateDir = "/var/lib/kubelet/gpupack/dra"

// draEnv is a test's share of the lab, with one DRA node. Most pods have one
// claim, of the same name.
type draEnv struct{ nodeEnv }

func newDRAEnv(t *testing.T, machine string) draEnv {
	t.Helper()
	e := newEnv(t, lab.Need{DRA: 1, Machine: machine})
	return draEnv{nodeEnv{e, e.DRA[0]}}
}

// draRequest is the YAML of a request for one device of a class, with more
// fields of "exactly" if any are given.
func draRequest(name, class string, fields ...string) string {
	return fmt.Sprintf("{name: %s, exactly: {%s}}", name, strings.Join(append(fields, "deviceClassName: "+class), ", "))
}

// draSelect is the "selectors" field for CEL in which "gpu." is NVIDIA's domain.
func draSelect(expression string) string {
	return fmt.Sprintf("selectors: [{cel: {expression: %q}}]",
		"cel.bind(gpu, device.attributes['gpu.nvidia.com'], "+expression+")")
}

func draGPU(fields ...string) string {
	return "requests: [" + draRequest("gpu", schema.ClassGPU, fields...) + "]"
}

func draShare(memory string, fields ...string) string {
	return draGPU(append(fields, "capacity: {requests: {memory: "+memory+"}}")...)
}

func draSlice(profile string) string {
	return "requests: [" + draRequest("gpu", schema.ClassMIG, draSelect("gpu.profile == '"+profile+"'")) + "]"
}

// submit creates a claim, with the given fields of spec.devices, and its pod.
func (e draEnv) submit(name, devices string, options ...lab.PodOption) {
	e.T.Helper()
	e.Create(e.Decode(fmt.Sprintf("{apiVersion: resource.k8s.io/v1, kind: ResourceClaim, metadata: {name: %s}, "+
		"spec: {devices: {%s}}}", name, devices))...)
	e.Create(lab.NewPod(name, append(options, lab.Claim(name), lab.OnNode(e.node))...))
}

func (e draEnv) run(name, devices string, options ...lab.PodOption) lab.Container {
	e.T.Helper()
	e.submit(name, devices, options...)
	return e.WaitRunning(name)
}

// force does what a faulty scheduler would: it gives a new pod the named device,
// or that much of its memory, whoever has it.
func (e draEnv) force(name, device, memory string) {
	e.T.Helper()
	ctx := e.T.Context()
	devices := draGPU()
	if memory != "" {
		devices = draShare(memory)
	}
	e.submit(name, devices, func(pod *corev1.Pod) { pod.Spec.SchedulerName = "nobody" })
	pod := e.Pod(name)
	pod.Spec.NodeName = e.node.Name
	e.Must(retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		claim := e.claim(name)
		objects.Allocate(claim, pod, device, memory)
		return e.Client.Status().Update(ctx, claim)
	}))
	binding := &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Target: corev1.ObjectReference{Kind: "Node", Name: e.node.Name},
	}
	e.Must(e.Kube.CoreV1().Pods(e.Namespace).Bind(ctx, binding, metav1.CreateOptions{}))
}

func (e draEnv) claim(name string) *resourceapi.ResourceClaim {
	e.T.Helper()
	claim := &resourceapi.ResourceClaim{}
	e.Must(e.Client.Get(e.T.Context(), e.Key(name), claim))
	return claim
}

// remove deletes pods and their claims.
func (e draEnv) remove(names ...string) {
	e.T.Helper()
	for _, name := range names {
		e.Must(e.Client.Delete(e.T.Context(), e.claim(name)))
	}
	e.DeletePods(names...)
}

// nudge makes the kubelet try a pod again within a second. Left alone, it waits
// a minute after a failed Prepare.
func (e draEnv) nudge(ctx context.Context, name string) error {
	patch := fmt.Sprintf(`{"metadata": {"annotations": {"nudged": "%d"}}}`, time.Now().Unix())
	_, err := e.Kube.CoreV1().Pods(e.Namespace).Patch(ctx, name,
		types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	return err
}

// waitRetried is WaitRunning for a pod whose Prepare may have failed.
func (e draEnv) waitRetried(name string) lab.Container {
	e.T.Helper()
	var found lab.Container
	e.Eventually("pod "+name+" to start", func(ctx context.Context) error {
		containers, err := e.node.Containers(ctx)
		for _, found = range containers {
			if found.Namespace == e.Namespace && found.Pod == name {
				return nil
			}
		}
		return errors.Join(errors.New("it has no container"), err, e.nudge(ctx, name))
	})
	return found
}

func (e draEnv) wantRefusal(name, want string) {
	e.T.Helper()
	e.Eventually(fmt.Sprintf("claim %s to be refused with %q", name, want), func(ctx context.Context) error {
		var events corev1.EventList
		err := e.Client.List(ctx, &events, client.InNamespace(e.Namespace),
			client.MatchingFields{
				"involvedObject.kind": "ResourceClaim", "involvedObject.name": name, "reason": "PrepareFailed",
			})
		var messages []string
		for _, event := range events.Items {
			if strings.Contains(event.Message, want) {
				return nil
			}
			messages = append(messages, event.Message)
		}
		return errors.Join(fmt.Errorf("its Events say %q", messages), err, e.nudge(ctx, name))
	})
	if phase := e.Pod(name).Status.Phase; phase != corev1.PodPending {
		e.T.Errorf("pod %s was refused, but is %s", name, phase)
	}
}

// waitDevices waits until the node's published devices, by name, meet a condition.
func (e draEnv) waitDevices(what string, condition func(map[string]resourceapi.Device) bool) {
	e.T.Helper()
	e.Eventually(what, func(ctx context.Context) error {
		published, err := e.node.Slices(ctx)
		devices := map[string]resourceapi.Device{}
		for _, slice := range published {
			if slice.Spec.Pool != published[0].Spec.Pool ||
				slice.Spec.Pool.ResourceSliceCount != int64(len(published)) {
				return errors.New("the pool is incomplete")
			}
			for _, device := range slice.Spec.Devices {
				devices[device.Name] = device
			}
		}
		if err == nil && !condition(devices) {
			err = fmt.Errorf("there are %d devices", len(devices))
		}
		return err
	})
}

// waitInstances waits for exactly the given MIG instances, such as "0:3g.40gb",
// and returns their UUIDs. No other GPU may be in MIG mode.
func (e draEnv) waitInstances(want ...string) map[string]string {
	e.T.Helper()
	var uuids map[string]string
	e.Eventually(fmt.Sprint("MIG instances ", want), func(ctx context.Context) error {
		gpuNode, err := e.node.GPUNode(ctx)
		var got []string
		uuids = map[string]string{}
		for _, g := range gpuNode.Status.GPUs {
			for _, device := range g.MIGDevices {
				got = append(got, fmt.Sprintf("%d:%s", g.Index, device.Profile))
				uuids[got[len(got)-1]] = device.UUID
			}
			if g.MIGEnabled && len(g.MIGDevices) == 0 {
				got = append(got, fmt.Sprintf("%d:empty", g.Index))
			}
		}
		if err == nil && !cmp.Equal(want, got, cmpopts.SortSlices(strings.Compare), cmpopts.EquateEmpty()) {
			err = fmt.Errorf("there are %v", got)
		}
		return err
	})
	return uuids
}

// waitNothingLeft waits until the driver has no checkpoint, marker or CDI spec,
// and only the given MIG instances exist.
func (e draEnv) waitNothingLeft(fixedInstances ...string) {
	e.T.Helper()
	e.Eventually("the driver to leave no file", func(ctx context.Context) error {
		root, err := e.node.Path(ctx, "/")
		for _, pattern := range []string{
			draStateDir + "/claims/*.json", draStateDir + "/claims/.*", draStateDir + "/mig/*/*", "/run/cdi/*claim*",
		} {
			if files, _ := fs.Glob(os.DirFS(root), pattern[1:]); len(files) > 0 {
				return fmt.Errorf("there are %v", files)
			}
		}
		return err
	})
	e.waitInstances(fixedInstances...)
}

// waitCondition waits until GPUNode names a mode, and its Ready message has a text.
func (e draEnv) waitCondition(mode v1alpha1.Mode, ready bool, text string) {
	e.T.Helper()
	e.WaitGPUNode(e.node, fmt.Sprintf("mode %s, ready %t and %q", mode, ready, text), func(n *v1alpha1.GPUNode) bool {
		c := meta.FindStatusCondition(n.Status.Conditions, v1alpha1.ConditionReady)
		return n.Status.Mode == mode && c != nil &&
			(c.Status == metav1.ConditionTrue) == ready && strings.Contains(c.Message, text)
	})
}

// capabilitiesOf lists the nodes that tell one MIG device from another.
func capabilitiesOf(c lab.Container) []string {
	return slices.DeleteFunc(slices.Clone(c.Devices), func(d string) bool {
		return !strings.HasPrefix(d, "/dev/nvidia-caps/")
	})
}
