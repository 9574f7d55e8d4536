package recovery

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

func TestAHealthyNodeCostsNothing(t *testing.T) {
	w := newWorld(t, v1alpha1.ModeDRA)
	w.setReady(metav1.ConditionTrue, "Serving")
	w.hold(w.addRunningClaimPod("running", "gpu-0", ""), 0, "running")
	w.addClaimPod("starting", "gpu-1", "")
	w.run(time.Hour)
	requeueAt := w.controller.reconcile(t.Context(), nodeName)
	calls := len(w.client.Actions()) + len(w.dynamicClient.Actions())
	if calls > 0 || !requeueAt.IsZero() || len(w.controller.states) > 0 {
		t.Errorf("it made %d calls, requeues at %v and keeps the state %v", calls, requeueAt, w.controller.states)
	}
}

func TestNodeCondition(t *testing.T) {
	w := newWorld(t, v1alpha1.ModeDevicePlugin)
	w.node.Status.Conditions = w.node.Status.Conditions[:1]
	w.must(w.client.Tracker().Add(w.node))
	step := func(duration time.Duration, status corev1.ConditionStatus, message string) corev1.NodeCondition {
		t.Helper()
		w.run(duration)
		var err error
		w.node, err = w.client.CoreV1().Nodes().Get(t.Context(), nodeName, metav1.GetOptions{})
		w.must(err)
		got := nodeCondition(w.node, conditionGPUFailed)
		if got.Status != status || got.Message != message ||
			nodeCondition(w.node, corev1.NodeReady).Status != corev1.ConditionTrue {
			t.Fatalf("the node has %v, want GPUFailed %q with %q", w.node.Status.Conditions, status, message)
		}
		return got
	}

	w.gpuNode.Status.Agent = nil
	step(time.Second, "", "")
	w.kill(2)
	first := step(time.Second, corev1.ConditionTrue, "Failed: GPU 2 (XID 79)")
	w.gpuNode.Status.GPUs[3].Fault = &v1alpha1.Fault{Reason: "Lost", Fatal: true}
	second := step(time.Second, corev1.ConditionTrue, "Failed: GPU 2 (XID 79), GPU 3 (Lost)")
	if !second.LastTransitionTime.Equal(&first.LastTransitionTime) {
		t.Errorf("a new message moved the transition from %v to %v",
			first.LastTransitionTime, second.LastTransitionTime)
	}
	w.gpuNode.Status.GPUs[2].Fault, w.gpuNode.Status.GPUs[3].Fault = nil, &v1alpha1.Fault{Reason: "Cordoned"}
	step(time.Second, corev1.ConditionFalse, "No GPU has a fatal fault")

	w.kill(0)
	step(time.Second, corev1.ConditionTrue, "Failed: GPU 0 (XID 79)")
	w.gpuNode = nil
	step(conditionRemovalDelay-time.Second, corev1.ConditionTrue, "Failed: GPU 0 (XID 79)")
	step(time.Second, "", "")
}

func TestAnAbsentAgentIsMarked(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*world)
		want   bool
	}{
		"running":          {func(*world) {}, false},
		"gone":             {func(w *world) { w.agent = nil }, true},
		"restarted":        {func(w *world) { w.agent.Status.ContainerStatuses[0].ContainerID = "second" }, true},
		"on a silent node": {func(w *world) { w.node.Status.Conditions[0].Status = corev1.ConditionUnknown }, true},
		"nameless":         {func(w *world) { w.agent, w.gpuNode.Status.Agent = nil, nil }, false},
		"not ready anyway": {func(w *world) { w.agent = nil; w.setReady(metav1.ConditionFalse, "Draining") }, false},
	} {
		t.Run(name, func(t *testing.T) {
			w := newServingWorld(t)
			test.change(w)
			w.run(agentGoneDelay - time.Second)
			if len(w.dynamicClient.Actions()) > 0 {
				t.Fatal("it was marked at once")
			}
			w.run(time.Second)
			raw, err := w.controller.gpuNodes.Get(t.Context(), nodeName, metav1.GetOptions{})
			w.must(err)
			var got v1alpha1.GPUNode
			w.must(runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, &got))
			ready := meta.FindStatusCondition(got.Status.Conditions, v1alpha1.ConditionReady)
			marked := ready.Reason == v1alpha1.ReasonAgentNotRunning && got.Status.Summary.Free == 0
			if marked != test.want || len(got.Status.Conditions) != 2 {
				t.Errorf("it has %v and %+v", got.Status.Conditions, got.Status.Summary)
			}
		})
	}
}

func newServingWorld(t *testing.T) *world {
	t.Helper()
	w := newWorld(t, v1alpha1.ModeDevicePlugin)
	w.setReady(metav1.ConditionTrue, "Serving")
	w.gpuNode.ResourceVersion, w.gpuNode.Status.Summary.Free = "1", 4
	w.must(w.dynamicClient.Tracker().Add(toUnstructured(t, w.gpuNode)))
	return w
}

func TestALiveAgentIsNotFought(t *testing.T) {
	w := newServingWorld(t)
	w.node.Status.Conditions[0].Status = corev1.ConditionUnknown
	// The agent undoes each mark within a second.
	for range time.Hour / time.Second {
		marks := len(w.dynamicClient.Actions())
		w.run(time.Second)
		if len(w.dynamicClient.Actions()) > marks {
			w.setReady(metav1.ConditionFalse, v1alpha1.ReasonAgentNotRunning)
			w.run(0)
			w.setReady(metav1.ConditionTrue, "Serving")
		}
	}
	if marks := len(w.dynamicClient.Actions()); marks < 2 || marks > 10 {
		t.Errorf("it was marked %d times in an hour", marks)
	}
}

func TestAbandonedClaims(t *testing.T) {
	type claim = resourceapi.ResourceClaim
	for name, test := range map[string]struct {
		change func(*world, *claim)
		want   bool
	}{
		"abandoned": {func(*world, *claim) {}, true},
		"reserved": {
			func(_ *world, c *claim) { c.Status.ReservedFor = make([]resourceapi.ResourceClaimConsumerReference, 1) },
			false,
		},
		"allocated by hand": {func(_ *world, c *claim) { c.Finalizers = nil }, false},
		"a pod's own": {func(_ *world, c *claim) {
			c.OwnerReferences = []metav1.OwnerReference{{Kind: "Pod", Controller: new(true)}}
		}, false},
		"another driver's": {
			func(_ *world, c *claim) { c.Status.Allocation.Devices.Results[0].Driver = "other" }, false,
		},
		"still prepared": {func(w *world, c *claim) { w.hold(&corev1.Pod{}, 0, c.Name) }, false},
		"a bound pod's":  {func(w *world, _ *claim) { w.pods[0].Spec.NodeName = nodeName }, false},
		"being bound afresh": {
			func(w *world, c *claim) { w.run(cacheLagDelay - time.Second); c.ResourceVersion = "2" }, false,
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, v1alpha1.ModeDRA)
			pod, _ := w.addClaimPod("named", "gpu-0", "")
			c := w.claims[0]
			pod.Spec.NodeName = ""
			c.Finalizers = []string{"example.com/keep", resourceapi.Finalizer}
			c.Status.ReservedFor = nil
			w.must(w.client.Tracker().Add(c))
			test.change(w, c)
			w.run(start.Add(cacheLagDelay).Sub(w.clock.Now()))

			got, err := w.client.ResourceV1().ResourceClaims(namespace).Get(t.Context(), c.Name, metav1.GetOptions{})
			w.must(err)
			if freed := got.Status.Allocation == nil; freed != test.want || freed && len(got.Finalizers) != 1 {
				t.Errorf("it has %v and %v", got.Status.Allocation, got.Finalizers)
			}
		})
	}
}

func TestOldKubeletsOfDRANodesListZeroGPUs(t *testing.T) {
	for name, test := range map[string]struct {
		mode    v1alpha1.Mode
		label   string
		kubelet string
		// had and want are the Node's allocatable GPUs, and empty if it lists none.
		had, want string
	}{
		"served by DRA":        {v1alpha1.ModeDRA, "", "v1.35.4", "", "0"},
		"labelled for DRA":     {"", "dra", "v1.34.3", "", "0"},
		"a new kubelet":        {v1alpha1.ModeDRA, "dra", "v1.36.0", "", ""},
		"a plugin's node":      {v1alpha1.ModeDevicePlugin, "", "v1.35.4", "", ""},
		"a plugin's last GPUs": {v1alpha1.ModeDevicePlugin, "dra", "v1.35.4", "4", "4"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, test.mode)
			w.node.Labels[schema.LabelMode], w.node.Status.NodeInfo.KubeletVersion = test.label, test.kubelet
			delete(w.node.Status.Allocatable, schema.ResourceGPU)
			if test.had != "" {
				w.node.Status.Allocatable[schema.ResourceGPU] = resource.MustParse(test.had)
			}
			w.must(w.client.Tracker().Add(w.node))
			w.run(time.Second)
			node, err := w.client.CoreV1().Nodes().Get(t.Context(), nodeName, metav1.GetOptions{})
			w.must(err)
			got := ""
			if count, listed := node.Status.Allocatable[schema.ResourceGPU]; listed {
				got = count.String()
			}
			if got != test.want {
				t.Errorf("the Node lists %q GPUs, want %q", got, test.want)
			}
		})
	}
}
