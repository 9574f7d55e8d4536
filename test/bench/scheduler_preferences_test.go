package bench

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
)

// BenchmarkSchedulerPreferences measures the cost of pods that need nodes to be scored.
func BenchmarkSchedulerPreferences(b *testing.B) {
	for _, size := range []struct {
		kind  nodeKind
		nodes int
	}{{pluginNodes, 1000}, {draNodes, 1000}, {migNodes, 300}} {
		b.Run(string(size.kind), func(b *testing.B) {
			c := startCluster(b, size.kind, size.nodes)
			b.Run("affinity", func(b *testing.B) { comparePreference(b, c, preferFirstZone) })
			b.Run("spread", func(b *testing.B) { comparePreference(b, c, spreadOverZones) })
		})
	}
}

func preferFirstZone(pod *corev1.Pod) {
	inZone := corev1.NodeSelectorRequirement{
		Key: corev1.LabelTopologyZone, Operator: corev1.NodeSelectorOpIn, Values: []string{zoneName(0)},
	}
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
			Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{inZone}},
		}},
	}}
}

func spreadOverZones(pod *corev1.Pod) {
	pod.Labels = map[string]string{"app": "spread"}
	pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{
		MaxSkew: 1, TopologyKey: corev1.LabelTopologyZone, WhenUnsatisfiable: corev1.ScheduleAnyway,
		LabelSelector: &metav1.LabelSelector{MatchLabels: pod.Labels},
	}}
}

func comparePreference(b *testing.B, c *gpuCluster, preference lab.PodOption) {
	b.Helper()
	compare(b, func(b *testing.B, scheduler apicluster.Scheduler) time.Duration {
		b.Helper()
		t := c.startTurn(b, scheduler, c.typicalPod(0, preference))
		defer t.end()
		cost := t.cpuPerPod("pod", 500, func(i int) gpuPod { return c.typicalPod(i, preference) })
		reportFirstZone(t, c.nodes)
		return cost
	}, func(b *testing.B, ours, stock time.Duration) {
		b.Helper()
		wantAtMost(b, ratio(ours, stock), 1, "x-stock-cpu")
	})
}

// reportFirstZone shows whether the preference was heeded: the first zone gets all pods, or a quarter.
func reportFirstZone(t *turn, nodes int) {
	t.b.Helper()
	zoneOf := map[string]string{}
	for i := range nodes {
		zoneOf[nodeName(i)] = zoneName(i)
	}
	inZone := 0
	for _, pod := range t.pods {
		if zoneOf[t.watcher.Outcome(pod.Name).Node] == zoneName(0) {
			inZone++
		}
	}
	report(t.b, 100*float64(inZone)/float64(len(t.pods)), "%first-zone")
}
