package recovery

import (
	"testing"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/objects"
)

// The agent's last status has a dead GPU, which may have been repaired since.
func TestALastStatusCountsUntilAnotherAgentServes(t *testing.T) {
	leave := func(w *world) {
		w.kill(0)
		w.agent = nil
		w.setReady(metav1.ConditionFalse, v1alpha1.ReasonStopping)
		w.gpuNode.Status.Conditions[1].LastTransitionTime = metav1.NewTime(start)
		w.node.Status.Conditions[0].LastHeartbeatTime = metav1.NewTime(start.Add(time.Minute))
	}
	runScenarios(t, v1alpha1.ModeDevicePlugin, map[string]scenario{
		"no plugin": {
			want: evicts("pod FailedGPU 20s"), setup: func(w *world) { running(w.addPluginPod("pod", 0)); leave(w) },
		},
		"another plugin": {setup: func(w *world) {
			running(w.addPluginPod("pod", 0))
			leave(w)
			w.node.Status.Allocatable[schema.ResourceGPU] = objects.Count(4)
		}},
	})
	runScenarios(t, v1alpha1.ModeDRA, map[string]scenario{
		"our slices": {
			want:  evicts("pod FailedGPU 20s"),
			setup: func(w *world) { w.addRunningClaimPod("pod", "gpu-0", ""); leave(w) },
		},
		"NVIDIA's slices": {setup: func(w *world) {
			w.addRunningClaimPod("pod", "gpu-0", "")
			leave(w)
			for _, slice := range w.slices {
				for _, device := range slice.Spec.Devices {
					delete(device.Attributes, schema.AttributeIndex)
				}
			}
		}},
		"a drain": {setup: func(w *world) {
			w.addClaimPod("mounting", "gpu-0", "")
			w.slices = nil
			w.setReady(metav1.ConditionFalse, v1alpha1.ReasonDraining)
		}},
	})
}

func TestAWaitingPodsClaimIsFreedOnlyIfItCouldNotStart(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*world)
		freed  bool
	}{
		"a healthy GPU":   {func(*world) {}, false},
		"a withdrawn GPU": {func(w *world) { w.taint("gpu-0") }, true},
		"no agent":        {func(w *world) { w.setReady(metav1.ConditionFalse, v1alpha1.ReasonAgentNotRunning) }, true},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, v1alpha1.ModeDRA)
			pod, _ := w.addClaimPod("waiting", "gpu-0", "")
			pod.Spec.NodeName, w.claims[0].Finalizers = "", []string{resourceapi.Finalizer}
			w.must(w.client.Tracker().Add(w.claims[0]))
			test.change(w)
			w.run(time.Minute)
			claim, err := w.client.ResourceV1().ResourceClaims(namespace).Get(t.Context(),
				"waiting", metav1.GetOptions{})
			w.must(err)
			if freed := claim.Status.Allocation == nil && claim.Status.ReservedFor == nil; freed != test.freed {
				t.Errorf("freed is %t", freed)
			}
		})
	}
}
