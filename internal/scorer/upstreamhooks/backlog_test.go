package upstreamhooks

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"

	"github.com/gpupack/gpupack/internal/scorer"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// waitUnschedulable returns the pod's message once that has the text.
func (h *harness) waitUnschedulable(name, text string) string {
	h.t.Helper()
	var message string
	h.waitFor(name+" to be unschedulable because of "+text, func() bool {
		// The scheduler's own copy, so that its next attempt sees the condition.
		pod, err := h.handle.SharedInformerFactory().Core().V1().Pods().Lister().Pods(namespace).Get(name)
		if err != nil || unschedulableCondition(pod) == nil {
			return false
		}
		message = unschedulableCondition(pod).Message
		return strings.Contains(message, text)
	})
	return message
}

func (h *harness) deletePod(name string) {
	h.t.Helper()
	h.must(h.client.Tracker().Delete(podResource, namespace, name))
}

func atPriority(priority int32) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.Priority = &priority }
}

func TestNodeFilterOutlivesTheCycleAndSeesTheLatestNode(t *testing.T) {
	h := newHarness(t)
	filters := make(chan scorer.NodeFilter, 10)
	h.screen = func(filter scorer.NodeFilter) *scorer.Screening {
		filters <- filter
		return nil
	}
	selected := map[string]string{"pool": "a"}
	for name, edit := range map[string]func(*corev1.NodeSpec, map[string]string){
		"cordoned": func(spec *corev1.NodeSpec, _ map[string]string) { spec.Unschedulable = true },
		"tainted": func(spec *corev1.NodeSpec, _ map[string]string) {
			spec.Taints = []corev1.Taint{{Key: "a", Effect: corev1.TaintEffectNoSchedule}}
		},
		"other": func(_ *corev1.NodeSpec, labels map[string]string) { labels["pool"] = "b" },
		"full":  func(*corev1.NodeSpec, map[string]string) {},
	} {
		node := objects.Node(name, 1)
		node.Labels["pool"] = selected["pool"]
		edit(&node.Spec, node.Labels)
		h.create(node)
	}
	h.create(newPod("holder", lab.GPUs(1), objects.BoundTo("full")))
	h.create(newPod(backlogged, lab.GPUs(1), func(pod *corev1.Pod) { pod.Spec.NodeSelector = selected }))
	h.start()
	filter := <-filters
	h.waitUnschedulable(backlogged, "")
	for node, want := range map[string]string{
		"cordoned": names.NodeUnschedulable, "tainted": names.TaintToleration,
		"other": names.NodeAffinity, "full": names.NodeResourcesFit,
	} {
		if status := filter(h.hooks.LatestNodeInfo(node)); !status.IsRejected() || status.Plugin() != want {
			t.Errorf("node %s gets %v from %q, want a rejection from %s", node, status, status.Plugin(), want)
		}
	}

	h.deletePod("holder")
	h.waitForCall("event AssignedPodDelete")
	if status := filter(h.hooks.LatestNodeInfo("full")); !status.IsSuccess() {
		t.Errorf("at the event of its pod's deletion, the node gets %v", status)
	}
	if calls := h.logged(startsWith("filter")); len(calls) > 0 {
		t.Errorf("other filters were run too: %q", calls)
	}
}

func TestScreenedPodGetsUpstreamsMessageAndPreemptsOnlyWhereTold(t *testing.T) {
	messages := map[bool]string{}
	for _, screens := range []bool{false, true} {
		h := newHarness(t)
		if screens {
			h.screen = func(filter scorer.NodeFilter) *scorer.Screening {
				status := filter(h.hooks.LatestNodeInfo("a"))
				return &scorer.Screening{
					Open: sets.New("small"), Rejections: []scorer.Rejection{{Status: status, Nodes: 2}},
					Preemptible: map[string]*fwk.Status{"b": status},
				}
			}
		}
		small := objects.Node("small", 0)
		small.Status.Allocatable[corev1.ResourcePods] = objects.Count(0)
		h.create(objects.Node("a", 1), objects.Node("b", 1), small)
		h.create(newPod("cheap", lab.GPUs(1), objects.BoundTo("a")))
		h.create(newPod("dear", lab.GPUs(1), objects.BoundTo("b"), atPriority(1)))
		h.create(newPod("waiting", lab.GPUs(1)))
		h.start()
		messages[screens], _, _ = strings.Cut(h.waitUnschedulable("waiting", ""), "preemption:")

		h.create(newPod("urgent", lab.GPUs(1), atPriority(2)))
		want := map[bool]string{false: "cheap", true: "dear"}[screens]
		h.waitFor("the eviction of "+want, func() bool {
			_, err := h.client.CoreV1().Pods(namespace).Get(h.ctx, want, metav1.GetOptions{})
			return err != nil
		})
	}
	if diff := cmp.Diff(messages[false], messages[true]); diff != "" {
		t.Errorf("message (-upstream +screened):\n%s", diff)
	}
}

// The queue asks the hints of these plugins about the events that came during the attempt.
func TestScreenedPodIsRejectedByThePluginsOfItsVerdicts(t *testing.T) {
	h := newHarness(t)
	h.screen = func(filter scorer.NodeFilter) *scorer.Screening {
		rejection := scorer.Rejection{Status: filter(h.hooks.LatestNodeInfo("a")), Nodes: 1}
		return &scorer.Screening{Open: sets.New[string](), Rejections: []scorer.Rejection{rejection}}
	}
	h.create(objects.Node("a", 1), newPod(backlogged, lab.GPUs(9)))
	h.start()
	h.waitUnschedulable(backlogged, "")
	info, queued := h.sched.SchedulingQueue.GetPod(backlogged, namespace, nil)
	if !queued || !info.UnschedulablePlugins.Has(names.NodeResourcesFit) {
		t.Errorf("the queue has %+v, want the pod as rejected by %s", info, names.NodeResourcesFit)
	}
}

func TestNominationOfAPodThatWasUnschedulableIsWritten(t *testing.T) {
	h := newHarness(t)
	h.create(objects.Node("a", 2), newPod("preemptor", lab.GPUs(2), atPriority(1)),
		newPod("low", lab.GPUs(1), objects.BoundTo("a")), newPod("high", lab.GPUs(1), objects.BoundTo("a"), atPriority(2)))
	h.start()
	h.waitUnschedulable("preemptor", "")
	h.deletePod("high")
	h.waitBound("preemptor")
	if !slices.ContainsFunc(h.client.Actions(), func(action clienttesting.Action) bool {
		patch, ok := action.(clienttesting.PatchAction)
		return ok && strings.Contains(string(patch.GetPatch()), `"nominatedNodeName":"a"`)
	}) {
		t.Error("the pod was bound without ever showing its nominated node")
	}
}

func TestVictimPriorityIsTheOneThatPreemptionGoesBy(t *testing.T) {
	h := newHarness(t, features.GenericWorkload)
	member, alone := newPod("member", lab.GPUs(1), objects.BoundTo("a")), newPod("alone", atPriority(7))
	member.Spec.SchedulingGroup, member.Spec.Priority = &corev1.PodSchedulingGroup{PodGroupName: new("gang")}, new(int32(9))
	h.createGang(5)
	h.create(objects.Node("a", 1), member, newPod("preemptor", lab.GPUs(1), atPriority(6)))
	h.sync()
	if ofMember, ofAlone := h.hooks.VictimPriority(member), h.hooks.VictimPriority(alone); ofMember != 5 || ofAlone != 7 {
		t.Errorf("the priorities are %d and %d, want the group's 5 and the pod's 7", ofMember, ofAlone)
	}
	h.run()
	h.waitBound("preemptor")
}

func TestEventsLeaveTheBacklogWaitingUntilItIsActivated(t *testing.T) {
	h := newHarness(t)
	pod := newPod(backlogged, lab.GPUs(1), atPriority(1))
	h.create(objects.Node("a", 0), pod, newPod("higher", lab.GPUs(9), atPriority(2)), newPod("lower", lab.GPUs(1)))
	h.start()
	h.waitUnschedulable("lower", "")
	// The backlog's pod would have come first.
	h.create(objects.Node("b", 1))
	h.waitBound("lower")
	h.waitUnschedulable("higher", "")

	before := len(h.logged(startsWith("attempt")))
	h.hooks.ActivateByPriority(klog.Logger{}, map[string]*corev1.Pod{string(pod.UID): pod})
	h.waitForCall("attempt " + backlogged + " beside 1 pods")
	want := []string{"attempt higher beside 1 pods", "attempt " + backlogged + " beside 1 pods"}
	if got := h.logged(startsWith("attempt"))[before:]; len(got) < 2 || !slices.Equal(got[:2], want) {
		t.Errorf("the next attempts were %q, want %q", got, want)
	}
}

// The pod's whole failure falls between the backlog's turn at the event and the queue's.
func TestEventReachesAPodThatJoinsTheBacklogMeanwhile(t *testing.T) {
	h := newHarness(t)
	observed, failed := make(chan struct{}), make(chan struct{})
	await := func(done chan struct{}) {
		select {
		case <-done:
		case <-h.ctx.Done():
		}
	}
	h.onPreFilter = func([]fwk.NodeInfo) { await(observed) }
	h.onEvent = func(event fwk.ClusterEvent) func(*corev1.Pod) bool {
		if event.Resource == fwk.AssignedPod && event.ActionType == fwk.Delete {
			close(observed)
			await(failed)
		}
		return func(*corev1.Pod) bool { return false }
	}
	h.create(objects.Node("a", 1), newPod("holder", lab.GPUs(1), objects.BoundTo("a")), newPod(backlogged, lab.GPUs(1)))
	h.start()
	h.waitForCall("attempt " + backlogged + " beside 1 pods")
	h.deletePod("holder")
	h.waitUnschedulable(backlogged, "")
	close(failed)
	h.waitBound(backlogged)
}

func TestOnlyTheFirstFailureIsWrittenByUpstream(t *testing.T) {
	h := newHarness(t)
	pod := newPod("pod", lab.GPUs(9))
	h.create(objects.Node("a", 1), pod)
	h.start()
	h.waitUnschedulable("pod", "0/1 nodes")
	h.create(objects.Node("b", 1))
	h.waitFor("the node", func() bool { return h.hooks.LatestNodeInfo("b") != nil })
	h.hooks.ActivateByPriority(klog.Logger{}, map[string]*corev1.Pod{string(pod.UID): pod})
	h.waitUnschedulable("pod", "0/2 nodes")

	var guarded []bool
	for _, action := range h.client.Actions() {
		if patch, ok := action.(clienttesting.PatchAction); ok && patch.GetResource() == podResource {
			guarded = append(guarded, strings.Contains(string(patch.GetPatch()), `"resourceVersion"`))
		}
	}
	if want := []bool{false, true}; !slices.Equal(guarded, want) {
		t.Errorf("of the pod's patches, those with its version are %v, want %v", guarded, want)
	}
}
