package upstreamhooks

import (
	"context"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler/framework/preemption"

	"github.com/gpupack/gpupack/internal/scorer"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// fixedPreemptor allows some victims, and prefers one node.
type fixedPreemptor struct {
	*harness
	mayEvict func(*corev1.Pod) bool
	node     string
}

func (p fixedPreemptor) ChooseVictims(
	_ context.Context, node fwk.NodeInfo, _ []*policyv1.PodDisruptionBudget, dryRun scorer.DryRun,
) ([]*corev1.Pod, *fwk.Status) {
	// A dry run must leave nothing behind for the next.
	_, _ = dryRun(func(*corev1.Pod) bool { return true })
	victims, status := dryRun(p.mayEvict)
	for _, victim := range victims {
		p.log("victim %s on %s", victim.Name, node.Node().Name)
	}
	return victims, status
}

func (p fixedPreemptor) CheapestNode() string { return p.node }

func (h *harness) exists(pod string) bool {
	_, err := h.client.CoreV1().Pods(namespace).Get(h.ctx, pod, metav1.GetOptions{})
	return err == nil
}

// Upstream would take the lowest priority from a sample of 100 nodes.
func TestPreemptorChoosesTheVictimsAndTheNodeAmongAllNodes(t *testing.T) {
	const nodes = 130
	h := newHarness(t)
	h.preemptor = fixedPreemptor{h, func(pod *corev1.Pod) bool { return pod.Name != "lowest" }, "chosen"}
	for i := range nodes {
		name := fmt.Sprint("node-", i)
		h.create(objects.Node(name, 1), newPod(name, lab.GPUs(1), objects.BoundTo(name)))
	}
	h.create(objects.Node("chosen", 2), newPod("urgent", lab.GPUs(1), atPriority(9)),
		newPod("lowest", lab.GPUs(1), objects.BoundTo("chosen")),
		newPod("dearest", lab.GPUs(1), objects.BoundTo("chosen"), atPriority(5)))
	h.start()
	if node := h.waitBound("urgent"); node != "chosen" || h.exists("dearest") || !h.exists("lowest") {
		t.Errorf("the pod went to %s, want it in the place of the pod dearest", node)
	}
	if tried := len(h.logged(startsWith("victim"))); tried < nodes+1 {
		t.Errorf("victims were found on %d nodes, want all %d", tried, nodes+1)
	}
}

// The victims end by themselves during the attempt. The evictions then last until the queue has gated the pod.
func TestPreemptorIsRetriedIfItsVictimsHaveGoneAlready(t *testing.T) {
	for name, gang := range map[string]bool{"a pod": false, "a gang": true} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, features.GenericWorkload)
			h.create(objects.Node("a", 2),
				newPod("first", lab.GPUs(1), objects.BoundTo("a")), newPod("second", lab.GPUs(1), objects.BoundTo("a")))
			if urgent := newPod("urgent", lab.GPUs(2), atPriority(9)); gang {
				h.createGang(9, urgent)
			} else {
				h.create(urgent)
			}
			attempting, attempt := context.WithCancel(h.ctx)
			evicting, evict := context.WithCancel(h.ctx)
			h.onPreFilter = func([]fwk.NodeInfo) { <-attempting.Done() }
			h.sync()
			executor := defaultPreemptionOf(h.sched.Profiles["gpupack"]).Executor
			preemptPod := executor.PreemptPod
			executor.PreemptPod = func(
				ctx context.Context, c preemption.Candidate, by preemption.ExecutorPreemptor, victim *corev1.Pod, plugin string,
			) (bool, error) {
				<-evicting.Done()
				return preemptPod(ctx, c, by, victim, plugin)
			}
			h.run()

			h.waitForCall("attempt urgent beside 2 pods")
			h.must(h.client.Tracker().Delete(podResource, namespace, "first"))
			h.must(h.client.Tracker().Delete(podResource, namespace, "second"))
			h.create(newPod("after-the-deletions", objects.BoundTo("a")))
			h.waitFor("the deletions", func() bool {
				info := h.hooks.LatestNodeInfo("a")
				return len(info.GetPods()) == 1 && info.GetPods()[0].GetPod().Name == "after-the-deletions"
			})
			attempt()
			h.waitFor("the pod to be gated", func() bool { return len(h.sched.SchedulingQueue.UnschedulablePods()) == 1 })
			evict()
			h.waitBound("urgent")
		})
	}
}

func TestPreemptorsDryRunSparesARunningPodBeforeATerminatingOne(t *testing.T) {
	h := newHarness(t)
	h.preemptor = fixedPreemptor{h, func(*corev1.Pod) bool { return true }, "a"}
	leaving := newPod("leaving", lab.GPUs(1), objects.BoundTo("a"), atPriority(5))
	leaving.DeletionTimestamp = new(metav1.Now())
	h.create(objects.Node("a", 2), leaving, newPod("running", lab.GPUs(1), objects.BoundTo("a")),
		newPod("urgent", lab.GPUs(1), atPriority(9)))
	h.start()
	h.wantFirstCalls([]string{"victim"}, "victim leaving on a")
}

// The filters tell a nominated pod from the node's own by its lack of a node.
func TestFiltersSeeANomineeWithoutANodeAndThenTheNodeAlone(t *testing.T) {
	h := newHarness(t)
	h.onFilter = func(pod *corev1.Pod, node fwk.NodeInfo) {
		for _, other := range node.GetPods() {
			h.log("%s beside %s on %q", pod.Name, other.GetPod().Name, other.GetPod().Spec.NodeName)
		}
	}
	nominee := newPod("nominee", atPriority(1), lab.Limit("example.com/absent", 1))
	nominee.Spec.PreemptionPolicy, nominee.Status.NominatedNodeName = new(corev1.PreemptNever), "a"
	h.create(objects.Node("a", 0), newPod("bound", objects.BoundTo("a")), nominee, newPod("pod"))
	h.start()
	h.waitBound("pod")
	h.wantFirstCalls(
		[]string{"pod beside"},
		`pod beside bound on "a"`,
		`pod beside nominee on ""`,
		`pod beside bound on "a"`,
	)
}

// GPUPack takes Unreserve for the start of the reprieve, and allocates the pods' claims again in it.
func TestGangPreemptionUnreservesBeforeItFiltersAndReservesForAVictim(t *testing.T) {
	h := newHarness(t, features.GenericWorkload)
	h.onFilter = func(_ *corev1.Pod, node fwk.NodeInfo) { h.log("dry filter beside %d", len(node.GetPods())) }
	h.onReserve = func(call string) { h.log("dry %s", call) }
	h.create(
		objects.Node("a", 1),
		newPod("victim", lab.GPUs(1), objects.BoundTo("a")),
		newPod("spared", objects.BoundTo("a")),
	)
	h.createGang(10, newPod("high", lab.GPUs(1)))
	h.start()
	h.wantFirstCalls([]string{"dry"},
		"dry filter beside 0", "dry reserve", "dry unreserve", "dry filter beside 1", "dry reserve", "dry unreserve")
	if h.waitBound("high"); h.exists("victim") || !h.exists("spared") {
		t.Error("the victim was spared, or the other pod was not")
	}
}
