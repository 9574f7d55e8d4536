package scorer

import (
	"maps"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// wantGauges compares the cluster's gauges, by the ends of their names.
func (h *harness) wantGauges(want map[string]float64) {
	h.t.Helper()
	families, err := h.metrics.Gather()
	h.must(err)
	got := map[string]float64{}
	for _, family := range families {
		name, ours := strings.CutPrefix(family.GetName(), "gpupack_scheduler_")
		if gauge := family.GetMetric()[0].GetGauge(); ours && gauge != nil {
			got[name] = gauge.GetValue()
		}
	}
	if !maps.Equal(got, want) {
		h.t.Errorf("the gauges are %v, want %v", got, want)
	}
}

func TestOnlyTheLeaderCountsTheCluster(t *testing.T) {
	h := newStandby(t)
	for _, name := range []string{"idle", "little-cpu", "faulty", "cordoned"} {
		h.addPluginNode(name, objects.Pairs)
	}
	h.addDRANode("dra", objects.Pairs)
	h.bindWithClaim("share", "dra", "gpu-0", "10Gi", cpus(15))
	h.bind(newPod("greedy", lab.GPUs(1), cpus(48)), "little-cpu")
	h.setGPUNode("faulty", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0, 1))
	cordoned := h.info("cordoned").node.DeepCopy()
	cordoned.Spec.Unschedulable = true
	h.setNode(cordoned)

	unschedulable := func(pod *corev1.Pod) {
		pod.Status.Conditions = []corev1.PodCondition{{
			Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable,
			LastTransitionTime: metav1.NewTime(h.clock.Now()),
		}}
	}
	h.addPod(newPod("no-gpus", unschedulable))
	h.clock.Step(time.Minute)
	h.addPod(newPod("limit", lab.GPUs(8), unschedulable))
	h.clock.Step(time.Minute)
	h.addPod(newPod("claim", lab.Claim("claim"), unschedulable))
	h.addPod(newPod("untried", lab.GPUs(1)))
	h.clock.Step(time.Second)

	h.wantGauges(nil)
	h.plugins.BeforeNextPod(t.Context())
	// A GPU typically takes 15 CPUs, so those left on little-cpu serve one of its three.
	h.wantGauges(map[string]float64{
		"free_gpus": 4 + 3 + 2 + 3, "stranded_gpus": 2, "free_nodes": 1, "pending_pods": 2, "longest_pending_seconds": 61,
	})
}
