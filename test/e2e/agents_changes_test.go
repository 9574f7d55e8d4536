package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

func admitted(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodFailed && len(pod.Status.ContainerStatuses) > 0
}

// needsConfigMap keeps a pod from starting until the ConfigMap exists.
func needsConfigMap(name string) lab.PodOption {
	return func(pod *corev1.Pod) {
		source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: name}}
		pod.Spec.Volumes = []corev1.Volume{{Name: name, VolumeSource: corev1.VolumeSource{ConfigMap: source}}}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: name, MountPath: "/" + name}}
	}
}

// A scheduler may have chosen the node just before its GPUNode said no.
func TestPodBeingBoundOutlivesAWithdrawal(t *testing.T) {
	t.Parallel()
	leased := newPluginEnv(t, "model: T4\ncount: 1\n")
	cordon := fmt.Sprintf(`{"gpus": [{"uuid": %q, "cordoned": true}]}`, leased.gpus()[0].UUID)
	for _, tc := range []struct {
		name   string
		change func(pluginEnv)
	}{
		{"cordon", func(e pluginEnv) { e.setSpec(cordon) }},
		{"release", func(e pluginEnv) { e.setSpec(`{"releaseDriver": true}`) }},
		{"rename", func(e pluginEnv) { e.useConfig("partly-shared") }},
		{"drain", func(e pluginEnv) { draEnv{e.nodeEnv}.setMode(v1alpha1.ModeDRA) }},
		{"stop", func(e pluginEnv) { e.Must(e.node.Signal(e.T.Context(), e.agent(), "TERM")) }},
	} {
		t.Run(tc.name, func(t *testing.T) {
			e := pluginEnv{nodeEnv{leased.With(t), leased.node}, t}
			defer func() {
				e.setSpec("null")
				e.useConfig("")
				draEnv{e.nodeEnv}.setMode("")
				e.DeletePods(tc.name)
				e.waitOffers(schema.ResourceGPU, 1)
				e.Must(e.node.WaitOffered(t.Context()))
			}()
			agent := e.agent()
			tc.change(e)
			e.WaitGPUNode(e.node, "no GPU on offer", func(n *v1alpha1.GPUNode) bool {
				g := n.Status.GPUs[0]
				return !meta.IsStatusConditionTrue(n.Status.Conditions, v1alpha1.ConditionReady) ||
					g.Fault != nil || g.Resource != string(schema.ResourceGPU) || !agent.Running()
			})
			e.Create(lab.NewPod(tc.name, lab.GPUs(1), func(pod *corev1.Pod) { pod.Spec.NodeName = e.node.Name }))
			e.WaitPod(tc.name, "admitted", admitted)
			e.waitOffers(schema.ResourceGPU, 0)
		})
	}
}

// The kubelet's watch can lag for many seconds after the API server's restart.
func TestWithdrawalWaitsForALateKubelet(t *testing.T) {
	t.Parallel()
	e := newRestartablePluginEnv(t, "model: T4\ncount: 1\n")
	e.Must(e.node.PauseKubelet(t.Context()))
	resume := func() { e.Must(e.node.ResumeKubelet(t.Context())) }
	defer resume()
	e.Create(lab.NewPod("bound", lab.GPUs(1), func(pod *corev1.Pod) { pod.Spec.NodeName = e.node.Name }))
	e.setSpec(fmt.Sprintf(`{"gpus": [{"uuid": %q, "cordoned": true}]}`, e.gpus()[0].UUID))
	e.WaitGPUNode(e.node, "the end of the notice", func(n *v1alpha1.GPUNode) bool {
		ready := meta.FindStatusCondition(n.Status.Conditions, v1alpha1.ConditionReady)
		return n.Status.GPUs[0].Fault != nil || strings.Contains(ready.Message, "admit")
	})
	resume()
	e.WaitPod("bound", "admitted", admitted)
	e.waitOffers(schema.ResourceGPU, 0)
}

func TestConfigChangeSparesRunningPods(t *testing.T) {
	t.Parallel()
	e := newRestartablePluginEnv(t, "model: L40S\ncount: 3\n")
	e.waitLabels(map[string]string{"gpu.product": "NVIDIA-L40S"})
	picky := e.Run("picky", lab.GPUs(1), func(pod *corev1.Pod) {
		pod.Spec.NodeSelector = map[string]string{"nvidia.com/gpu.product": "NVIDIA-L40S"}
	})
	// Its init container never ends.
	e.Create(lab.NewPod("initializing", lab.GPUs(1), func(pod *corev1.Pod) {
		pod.Spec.InitContainers = pod.Spec.Containers
		pod.Spec.Containers = []corev1.Container{{Name: "later", Image: lab.WorkloadImage}}
	}))
	e.WaitPod("initializing", "initializing", func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(pod.Status.InitContainerStatuses, func(s corev1.ContainerStatus) bool {
			return s.State.Running != nil
		})
	})

	e.useConfig("time-sliced")
	e.waitOffers(schema.ResourceGPU, 4)
	e.waitEvent(e.node.Name, "GPUWithheld", "HeldUnderOldConfig", e.Namespace+"/initializing")
	e.waitLabels(map[string]string{"gpu.replicas": "4", "gpu.product": "NVIDIA-L40S"})
	e.Must(e.node.RestartKubelet(t.Context()))
	e.Run("next")

	e.setSpec(fmt.Sprintf(`{"gpus": [{"uuid": %q, "cordoned": true}]}`, "GPU-"+e.Namespace))
	e.Eventually("an Event on the Node and one on the GPUNode", func(ctx context.Context) error {
		var events corev1.EventList
		err := e.Client.List(ctx, &events,
			client.MatchingFields{"involvedObject.name": e.node.Name, "reason": "UnknownGPU"})
		for _, kind := range []string{"Node", "GPUNode"} {
			isOnKind := func(event corev1.Event) bool { return event.InvolvedObject.Kind == kind }
			if !slices.ContainsFunc(events.Items, isOnKind) {
				return errors.Join(err, errors.New("there is none on the "+kind))
			}
		}
		return nil
	})

	if pod := e.Pod("picky"); pod.Status.Phase != corev1.PodRunning {
		t.Fatalf("after a restart of the kubelet, the pod that requires the old label is %s", lab.Describe(pod))
	}
	e.wantUndisturbed(picky)
	e.waitEvent(e.node.Name, "LabelHeldBack", "nvidia.com/gpu.product", e.Namespace+"/picky")
	e.DeletePods("picky")
	e.waitLabels(map[string]string{"gpu.product": "NVIDIA-L40S-SHARED"})
}

func TestDrainingDriverWaitsForBoundPods(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: T4\ncount: 1\n")
	// The kubelet prepares no claim until the pod's volumes are there.
	e.submit("slow", draGPU(), needsConfigMap("late"))
	e.WaitPod("slow", "bound", func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
	e.setMode(v1alpha1.ModeDevicePlugin)
	e.waitNoSlices()
	gpuNode := e.WaitGPUNode(e.node, "waiting for the pod", func(n *v1alpha1.GPUNode) bool {
		ready := meta.FindStatusCondition(n.Status.Conditions, v1alpha1.ConditionReady)
		return n.Status.Mode != v1alpha1.ModeDRA || strings.Contains(ready.Message, "pod "+e.Namespace+"/slow")
	})
	if gpuNode.Status.Mode != v1alpha1.ModeDRA {
		t.Fatal("the node was handed over with a bound pod yet to be prepared")
	}
	e.Create(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "late"}})
	e.wantGPUs(e.WaitRunning("slow"), 0)
	e.setMode(v1alpha1.ModeDRA)
	e.waitCondition(v1alpha1.ModeDRA, true, "")
}

func TestClaimPodEndsOnATaintedNode(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: T4\ncount: 1\n")
	driver, err := e.node.Agent(t.Context(), lab.DRADriver)
	e.Must(err)
	e.run("slow", draGPU(), func(pod *corev1.Pod) {
		// It outlasts a driver that is evicted with it.
		pod.Spec.Containers[0].Args, pod.Spec.TerminationGracePeriodSeconds = []string{"stubborn"}, new(int64(6))
	})
	setTaints := func(ctx context.Context, taints ...corev1.Taint) error {
		return e.node.Update(ctx, func(node *corev1.Node) { node.Spec.Taints = taints })
	}
	e.Must(setTaints(t.Context(), corev1.Taint{Key: "maintenance", Effect: corev1.TaintEffectNoExecute}))
	defer func() { e.Must(setTaints(t.Context())) }()
	e.Eventually("the pod to go", func(ctx context.Context) error {
		var pod corev1.Pod
		if err := e.Client.Get(ctx, e.Key("slow"), &pod); err != nil {
			return client.IgnoreNotFound(err)
		}
		if !driver.Running() {
			return lab.Abort(errors.New("the driver, without which it cannot, has gone first"))
		}
		return errors.New("it is " + lab.Describe(&pod))
	})
}
