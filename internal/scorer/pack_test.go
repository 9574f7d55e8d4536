package scorer

import (
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestFilterBelievesTheGPUNode(t *testing.T) {
	notReady := func(status *v1alpha1.GPUNodeStatus) {
		status.Conditions = []metav1.Condition{
			{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: "Stopping"},
		}
	}
	h := newHarness(t)
	for _, name := range []string{"healthy", "one-fault", "two-faults", "not-ready", "agent-gone"} {
		h.addPluginNode(name, objects.Pairs)
	}
	h.setGPUNode("one-fault", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0))
	h.setGPUNode("two-faults", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0, 1))
	h.setGPUNode("not-ready", objects.Pairs, v1alpha1.ModeDevicePlugin, notReady)
	h.plugins.watcher.podChanged(agentPod("agent-gone"), nil)

	h.wantReasons(newPod("three", lab.GPUs(3)), map[string]string{
		"two-faults": reasonUnhealthy, "not-ready": reasonUnserved, "agent-gone": reasonUnserved,
	})
	h.wantReasons(newPod("no-gpus"), nil)
}

func TestFilterRequiresNVLinkAndSeesPreemptionsCopyOfANode(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("linked", objects.OneBridge)
	h.addPluginNode("taken", objects.OneBridge)
	h.setNode(objects.Node("unknown-links", 4))
	h.bind(newPod("holder", lab.GPUs(1)), "taken")
	h.setGPUNode("taken", objects.OneBridge, v1alpha1.ModeDevicePlugin, heldBy("holder", 1))

	h.wantReasons(newPod("any-pair", lab.GPUs(2)), nil)
	pod := newPod("linked-pair", lab.GPUs(2), needsNVLink)
	h.wantReasons(pod, map[string]string{"taken": reasonUnlinked, "unknown-links": reasonUnlinked})

	state := h.try(pod).state
	if code := h.pack.Filter(t.Context(), state, pod, h.info("taken")).Code(); code != fwk.Unschedulable {
		t.Errorf("the node gets the code %v, so preemption would not try it", code)
	}
	if status := h.pack.Filter(t.Context(), state, pod, &fakeNodeInfo{node: h.info("taken").node}); !status.IsSuccess() {
		t.Errorf("without its pod the node gets %v, want success", status)
	}
}

func TestFilterKeepsAStaleClaimToDRANodes(t *testing.T) {
	h := newHarness(t)
	h.handle.dra.classes.resource = schema.ResourceGPU
	h.addPluginNode("plugin", objects.Pairs)
	h.addDRANode("dra", objects.Pairs)
	pod := newPod("pod", lab.GPUs(1))
	pod.Status.ExtendedResourceClaimStatus = &corev1.PodExtendedResourceClaimStatus{
		RequestMappings: []corev1.ContainerExtendedResourceRequest{{ResourceName: string(schema.ResourceGPU)}},
	}
	h.wantReasons(pod, map[string]string{"plugin": reasonStaleClaim})
}

func TestPodDoesNotJoinAClaimOnAUselessGPU(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.bindWithClaim("shared", "a", "gpu-0", "")
	joiner := newPod("joiner", lab.Claim("shared"))
	h.wantWinners(joiner, "a")

	evicted := newPod("shared", objects.BoundTo("a"))
	evicted.Status = corev1.PodStatus{Phase: corev1.PodPending, Conditions: []corev1.PodCondition{
		{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: reasonEvictionAPI},
	}}
	h.addPod(evicted)
	h.wantReasons(joiner, map[string]string{"": reasonClaimUnusable})

	for _, slice := range objects.Slices("a", objects.Machine(t, objects.Pairs), false) {
		for i := range slice.Spec.Devices {
			slice.Spec.Devices[i].Taints = []resourceapi.DeviceTaint{
				{Key: "dead", Effect: resourceapi.DeviceTaintEffectNoSchedule},
			}
		}
		h.plugins.DRAObserver().SliceChanged(slice, slice)
	}
	h.wantReasons(joiner, map[string]string{"": reasonClaimWithdrawn})
}

func TestBindingWaitsForEarlierPodsOnlyWhereLinksDependOnIt(t *testing.T) {
	for name, test := range map[string]struct {
		machine string
		second  lab.PodOption
		waits   bool
	}{
		"uneven links":  {objects.Pairs, needsNVLink, true},
		"even links":    {objects.Switched, needsNVLink, false},
		"no need of it": {objects.Pairs, func(*corev1.Pod) {}, false},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", test.machine)
			h.wantPlaced(newPod("first", lab.GPUs(1)), "a")
			second := newPod("second", lab.GPUs(2), test.second)
			state := h.wantPlaced(second, "a").state
			if _, status := h.pack.PreBindPreFlight(t.Context(), state, second, "a"); status.IsSkip() == test.waits {
				t.Errorf("PreBindPreFlight returned %v, want it to wait: %t", status, test.waits)
			}
		})
	}
}

func TestWaitForEarlierPodsEndsAtAdmissionOrTimeout(t *testing.T) {
	for name, admitted := range map[string]bool{"admitted": true, "never admitted": false} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := newHarness(t)
				h.addPluginNode("a", objects.Pairs)
				first, second := h.bind(newPod("first", lab.GPUs(1)), "a"), newPod("second", lab.GPUs(2), needsNVLink)
				state := h.wantPlaced(second, "a").state
				result := make(chan *fwk.Status, 1)
				go func() { result <- h.pack.PreBind(t.Context(), state, second, "a") }()
				synctest.Wait()
				if len(result) > 0 {
					t.Fatal("PreBind returned before the first pod was admitted")
				}
				if admitted {
					first = first.DeepCopy()
					first.Status.StartTime = &metav1.Time{}
					h.addPod(first)
					h.clock.Step(admissionPollInterval)
				} else {
					h.clock.Step(admissionTimeout)
				}
				h.must((<-result).AsError())
			})
		})
	}
}
