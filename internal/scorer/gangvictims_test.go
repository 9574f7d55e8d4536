package scorer

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func priority(value int32) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.Priority = &value }
}

func protected(pod *corev1.Pod) { pod.Labels = map[string]string{protectedLabel: "yes"} }

func terminating(pod *corev1.Pod) { pod.DeletionTimestamp = &metav1.Time{Time: startOfTest} }

func stuck(pod *corev1.Pod) { pod.DeletionTimestamp = &metav1.Time{Time: startOfTest.Add(-time.Hour)} }

type fakeGang struct{ fwk.PodGroupInfo }

func (fakeGang) GetUnscheduledPods() []*corev1.Pod { return []*corev1.Pod{newPod("preemptor")} }

// startDryRun does what upstream's preemption does before it places a gang that outranks all pods.
func (h *harness) startDryRun() {
	h.t.Helper()
	if _, status := h.pack.PodGroupPostFilter(h.t.Context(), nil, fakeGang{}, nil); status.Code() != fwk.Unschedulable {
		h.t.Fatalf("PodGroupPostFilter returned %v, so upstream's preemption would not run", status)
	}
	for _, node := range h.handle.snapshot.nodes {
		h.info(node.Node().Name).pods = nil
	}
}

func TestPreemptingGangTakesTheCheapestVictims(t *testing.T) {
	victim := func(gpus int, options ...lab.PodOption) *corev1.Pod {
		return newPod("", append(options, lab.GPUs(gpus))...)
	}
	type pods = []*corev1.Pod
	// By name, node a would win. In each case the pod of 4 GPUs costs less on b.
	for name, test := range map[string]struct{ a, b pods }{
		"a budget before priority": {pods{victim(8, protected)}, pods{victim(8, priority(5))}},
		"priority before pods":     {pods{victim(8, priority(5))}, pods{victim(2), victim(2), victim(2), victim(2)}},
		"pods before GPUs":         {pods{victim(2), victim(2), victim(2), victim(2)}, pods{victim(8)}},
		"GPUs":                     {pods{victim(8)}, pods{victim(4), victim(2), victim(2)}},
		"a reprieved pod is free":  {pods{victim(8)}, pods{victim(4, protected, priority(9))}},
		"so is a terminating one":  {pods{victim(8)}, pods{victim(8, terminating, priority(9))}},
		"a stuck one is dearest":   {pods{victim(8, stuck)}, pods{victim(8, priority(9))}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			for node, running := range map[string]pods{"a": test.a, "b": test.b} {
				h.addPluginNode(node, objects.Switched)
				for i, pod := range running {
					pod.Name = fmt.Sprint(node, i)
					pod.UID = types.UID(pod.Name)
					h.bind(pod, node)
				}
			}
			h.startDryRun()
			pod := h.addGang(newPod("high", lab.GPUs(4)))[0]
			h.wantWinners(pod, "b")

			h.plugins.BeforeNextPod(t.Context())
			h.wantWinners(pod, "a")
		})
	}
}

func TestPodGroupThatIsEvictedWholeIsPaidForOnce(t *testing.T) {
	h := newHarness(t)
	h.addRacks()
	whole := objects.Gang("whole", 2)
	whole.Spec.DisruptionMode = &schedulingv1beta1.DisruptionMode{All: &schedulingv1beta1.AllDisruptionMode{}}
	h.handle.snapshot.groups["whole"] = whole
	member := func(pod *corev1.Pod) {
		pod.Spec.SchedulingGroup = &corev1.PodSchedulingGroup{PodGroupName: &whole.Name}
	}
	h.bind(newPod("member-a", lab.GPUs(8), member), "a")
	h.bind(newPod("single", lab.GPUs(8)), "b")
	h.bind(newPod("member-c", lab.GPUs(8), member), "c")
	h.startDryRun()

	// The single pod is cheaper than the group, until a pod of the gang has evicted the group anyway.
	pods := h.addGang(workers(2, lab.GPUs(8))...)
	h.wantWinners(pods[0], "b")
	h.bind(pods[0], "a")
	h.wantWinners(pods[1], "c")
}

func TestPreemptingGangTakesTheCheapestDomainAsAWhole(t *testing.T) {
	h := newHarness(t)
	// The cheapest node is in the dearer rack.
	for node, cost := range map[string]int32{"x1": 0, "x2": 9, "y1": 5, "y2": 5} {
		h.addPluginNode(node, objects.Switched, labelRack, node[:1])
		h.bind(newPod("on-"+node, lab.GPUs(8), priority(cost)), node)
	}
	h.startDryRun()
	pods := h.addGang(workers(2, lab.GPUs(8), withinRack)...)
	h.wantPlaced(pods[0], "y1")
	h.wantPlaced(pods[1], "y2")
}

func TestSmallPodLeavesTheCheapNodeToTheLargeOne(t *testing.T) {
	h := newHarness(t)
	h.addRacks()
	h.bind(newPod("on-a", lab.GPUs(8)), "a")
	h.bind(newPod("stays", lab.GPUs(7), priority(9)), "b")
	h.bind(newPod("on-b", lab.GPUs(1), priority(1)), "b")
	h.bind(newPod("on-c", lab.GPUs(8), priority(9)), "c")
	h.startDryRun()
	pods := h.addGang(newPod("launcher", lab.GPUs(1)), newPod("worker", lab.GPUs(8)))
	h.wantPlaced(pods[0], "b")
	h.wantPlaced(pods[1], "a")
}
