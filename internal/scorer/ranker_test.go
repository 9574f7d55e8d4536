package scorer

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestPolicyChoosesTheNode(t *testing.T) {
	spread := lab.Annotated(schema.AnnotationPolicy, " Spread")
	for name, test := range map[string]struct {
		pod  *corev1.Pod
		want []string
	}{
		"the fullest that fits":      {newPod("pod", lab.GPUs(2)), []string{"two-free"}},
		"the next fullest":           {newPod("pod", lab.GPUs(3)), []string{"five-free"}},
		"the first of equals":        {newPod("pod", lab.GPUs(6)), []string{"idle-a"}},
		"spread":                     {newPod("pod", lab.GPUs(1), spread), []string{"idle-a"}},
		"no GPUs, and ties are left": {newPod("pod"), []string{"cpu-a", "cpu-b"}},
		"too large":                  {newPod("pod", lab.GPUs(9), needsNVLink), nil},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			for _, name := range []string{"idle-b", "idle-a", "five-free", "two-free"} {
				h.addPluginNode(name, objects.Switched)
			}
			h.setNode(objects.Node("cpu-b", 0))
			h.setNode(objects.Node("cpu-a", 0))
			h.bind(newPod("three", lab.GPUs(3)), "five-free")
			h.bind(newPod("six", lab.GPUs(6)), "two-free")
			h.wantWinners(test.pod, test.want...)
		})
	}
}

func TestOnlyGPUPodsNeedAllNodes(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Switched)
	for gpus, want := range []bool{false, true} {
		if got := RankerOf(h.try(newPod("pod", lab.GPUs(gpus))).state).NeedsAllNodes(); got != want {
			t.Errorf("a pod with %d GPUs needs all nodes: %t, want %t", gpus, got, want)
		}
	}
	if RankerOf(&fakeState{}) != nil {
		t.Error("a cycle without GPUPack has a Ranker")
	}
}

func TestInvalidAnnotationsAreIgnoredWithAnEvent(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Switched)
	h.wantWinners(newPod("pod", lab.GPUs(1), lab.Annotated(schema.AnnotationPolicy, "tight"),
		lab.Annotated(schema.AnnotationLinks, "pcie"), lab.Annotated(schema.AnnotationWithin, labelRack)), "a")
	var want []string
	for _, annotation := range []string{schema.AnnotationPolicy, schema.AnnotationLinks, schema.AnnotationWithin} {
		want = append(want, "InvalidAnnotation: Read "+annotation)
	}
	if got := h.handle.recorder.actions; !slices.Equal(got, want) {
		t.Errorf("the Events are %q, want %q", got, want)
	}
}

func TestSecondReplicaTakesAnotherNodeButNoIdleOne(t *testing.T) {
	h := newHarness(t)
	for _, name := range []string{"a", "b", "idle"} {
		h.addPluginNode(name, objects.Switched)
	}
	replica := func(name string) *corev1.Pod { return newPod(name, lab.GPUs(1), replicaOf("web")) }
	h.bind(newPod("other-a", lab.GPUs(4)), "a")
	h.wantPlaced(replica("first"), "a")
	h.wantWinners(replica("second"), "a")
	h.bind(newPod("other-b", lab.GPUs(1)), "b")
	h.wantPlaced(replica("second"), "b")
	h.wantPlaced(replica("third"), "a")
}

func TestReplicasKeepOffEachOthersGPUWhileTheirClaimsArePending(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	pending := h.addClaim("first", objects.Share("10Gi")).DeepCopy()
	objects.Allocate(pending, h.bind(newPod("first", lab.Claim("first"), replicaOf("web")), "a"), "gpu-2", "10Gi")
	pending.Status.ReservedFor = nil
	h.plugins.DRAObserver().AllocationPending(pending)

	h.addClaim("next", objects.Share("10Gi"))
	h.wantPlaced(newPod("unrelated", lab.Claim("next")), "a")
	if got := h.dra.used.devices()[0]; got != "gpu-2" {
		t.Errorf("an unrelated share is steered to %s, want gpu-2", got)
	}
	h.wantPlaced(newPod("second", lab.Claim("next"), replicaOf("web")), "a")
	if got := h.dra.used.devices()[0]; got == "gpu-2" {
		t.Error("the second replica is steered to the GPU of the first")
	}
}

func TestNodeThatFailedAPodRanksLastForAWhile(t *testing.T) {
	evicted := []corev1.PodCondition{
		{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: reasonEvictionAPI},
	}
	for name, test := range map[string]struct {
		status  corev1.PodStatus
		deleted bool
		want    string
	}{
		"refused by the kubelet": {deleted: true, want: "b"},
		"evicted while pending":  {status: corev1.PodStatus{Phase: corev1.PodPending, Conditions: evicted}, want: "b"},
		"evicted while running":  {status: corev1.PodStatus{Phase: corev1.PodRunning, Conditions: evicted}, want: "a"},
		"finished":               {status: corev1.PodStatus{StartTime: &metav1.Time{}}, deleted: true, want: "a"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", objects.Switched)
			h.addPluginNode("b", objects.Switched)
			failed := newPod("failed", lab.GPUs(1), replicaOf("web"), objects.BoundTo("a"))
			failed.Status = test.status
			if test.deleted {
				h.plugins.watcher.podChanged(failed, nil)
			} else {
				h.plugins.watcher.podChanged(failed, failed)
			}
			h.clock.Step(startFailureTTL)
			h.wantWinners(newPod("replacement", lab.GPUs(1), replicaOf("web")), test.want)
			h.wantWinners(newPod("unrelated", lab.GPUs(1), replicaOf("db")), "a")
			h.clock.Step(time.Second)
			h.wantWinners(newPod("replacement", lab.GPUs(1), replicaOf("web")), "a")
		})
	}
}

func TestLookaheadRecoversTheMixFromRunningPods(t *testing.T) {
	h := newHarness(t)
	for _, name := range []string{"four-free", "five-free", "full"} {
		h.addPluginNode(name, objects.Switched)
	}
	h.bind(newPod("three", lab.GPUs(3)), "five-free")
	for i, node := range []string{"four-free", "full", "full"} {
		h.bind(newPod(fmt.Sprint("four-", i), lab.GPUs(4)), node)
	}
	// Most pods take four GPUs, and best fit would leave room for only one more of them.
	h.wantWinners(newPod("pod", lab.GPUs(1), lab.Annotated(schema.AnnotationPolicy, "lookahead")), "five-free")
	h.wantWinners(newPod("pod", lab.GPUs(1)), "four-free")
}
