package scorer

import (
	"fmt"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestRejectedPodIsRequeuedWhenItsNodeChanges(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*harness)
		want   []string
	}{
		"the GPU recovers": {func(h *harness) {
			h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin)
		}, []string{"pod"}},
		"a heartbeat": {func(h *harness) { h.setNode(h.info("a").node.DeepCopy()) }, []string{"pod"}},
		"the GPUNode is deleted": {func(h *harness) {
			h.plugins.watcher.gpuNodeChanged(&informer.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, nil)
		}, []string{"pod"}},
		"only a holder changes": {func(h *harness) {
			h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0), heldBy("other", 1))
		}, nil},
		"another node": {func(h *harness) { h.setNode(objects.Node("b", 0)) }, nil},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", objects.Pairs)
			h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0))
			h.wantReasons(newPod("pod", lab.GPUs(4)), map[string]string{"a": reasonUnhealthy})
			h.wantActivated()
			test.change(h)
			h.wantActivated(test.want...)
		})
	}
}

func TestRejectedPodIsRequeuedWhenItsAgentReturns(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	h.plugins.watcher.podChanged(agentPod("a"), nil)
	pod := newPod("pod", lab.GPUs(1))
	h.wantReasons(pod, map[string]string{"a": reasonUnserved})
	h.plugins.watcher.podChanged(nil, agentPod("a"))
	h.wantActivated("pod")
	h.wantWinners(pod, "a")
}

func TestChangeBetweenPreFilterAndFilterIsNotMissed(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0))
	pod, state := newPod("pod", lab.GPUs(4)), &fakeState{}
	_, status := h.pack.PreFilter(t.Context(), state, pod, h.handle.snapshot.nodes)
	h.must(status.AsError())
	h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin)
	if status := h.pack.Filter(t.Context(), state, pod, h.info("a")); !status.IsRejected() {
		t.Fatalf("Filter returned %v, want a rejection by the cycle's snapshot", status)
	}
	h.wantActivated("pod")
}

func TestOnlyANewLinkedSetWakesPods(t *testing.T) {
	for name, test := range map[string]struct {
		before, after []int
		want          []string
	}{
		"a small pod comes": {before: []int{0}, after: []int{0, 1}},
		"a small pod goes":  {before: []int{0, 1}, after: []int{0}},
		"the last one goes": {before: []int{0}, want: []string{"eight"}},
		"a pair comes free": {before: []int{0, 1, 2, 3, 4, 5, 6}, after: []int{0, 1}, want: []string{"claim"}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPod(newPod("eight", lab.GPUs(8), needsNVLink))
			h.addPod(newPod("claim", lab.Claim("claim"), needsNVLink))
			h.addPod(newPod("any-links", lab.GPUs(8)))
			h.addPluginNode("a", objects.Switched)
			h.wantActivated("claim", "eight")
			h.setGPUNode("a", objects.Switched, v1alpha1.ModeDevicePlugin, heldBy("holder", test.before...))
			h.wantActivated()
			h.setGPUNode("a", objects.Switched, v1alpha1.ModeDevicePlugin, heldBy("holder", test.after...))
			h.wantActivated(test.want...)
		})
	}
}

func TestWrongPredictionIsCountedAndWakesPods(t *testing.T) {
	for result, test := range map[string]struct {
		gpus []int
		want []string
	}{
		resultHit:    {gpus: []int{1, 3}},
		resultMissed: {gpus: []int{0, 2}, want: []string{"waiting"}},
	} {
		t.Run(result, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", objects.OneBridge)
			h.wantPlaced(newPod("pair", lab.GPUs(2)), "a")
			h.addPod(newPod("waiting", lab.GPUs(2), needsNVLink))
			before := testutil.ToFloat64(predictionResults.WithLabelValues(result))
			h.setGPUNode("a", objects.OneBridge, v1alpha1.ModeDevicePlugin, heldBy("pair", test.gpus...))
			if counted := testutil.ToFloat64(predictionResults.WithLabelValues(result)) - before; counted != 1 {
				t.Errorf("it was counted %v times, want once", counted)
			}
			h.wantActivated(test.want...)
		})
	}
}

func TestStandbyWakesNoPods(t *testing.T) {
	h := newStandby(t)
	h.addPod(newPod("waiting", lab.GPUs(2), needsNVLink))
	h.addPluginNode("a", objects.Switched)
	h.wantActivated()
}

// Under -race, this checks that events, scrapes and cycles can overlap.
func TestCyclesRunBesideEventsAndScrapes(t *testing.T) {
	h := newHarness(t)
	for i := range parallelFrom {
		h.addPluginNode(fmt.Sprintf("node-%02d", i), objects.Pairs)
	}
	var others sync.WaitGroup
	defer others.Wait()
	others.Go(func() {
		for i := range 20 {
			h.plugins.watcher.podChanged(agentPod("node-09"), nil)
			h.plugins.watcher.podChanged(nil, agentPod("node-09"))
			h.plugins.DRAObserver().SliceChanged(nil, objects.NICSlice(fmt.Sprintf("node-%02d", i)))
			if _, err := h.metrics.Gather(); err != nil {
				t.Error(err)
			}
		}
	})
	for i := range 8 {
		h.wantPlaced(newPod(fmt.Sprint("pod-", i), lab.GPUs(4), cpus(i+1)), fmt.Sprintf("node-%02d", i))
	}
}
