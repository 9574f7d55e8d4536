package gfd

import (
	"maps"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestHoldBack(t *testing.T) {
	type labels = map[string]string
	selecting := func(selector labels) corev1.Pod { return corev1.Pod{Spec: corev1.PodSpec{NodeSelector: selector}} }
	requiring := func(key string, operator corev1.NodeSelectorOperator, values ...string) corev1.Pod {
		term := corev1.NodeSelectorTerm{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: key, Operator: operator, Values: values}},
		}
		return corev1.Pod{Spec: corev1.PodSpec{Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{term},
			},
		}}}}
	}
	ended, daemon := selecting(labels{"product": "T4"}), selecting(labels{"product": "T4"})
	ended.Status.Phase = corev1.PodSucceeded
	daemon.OwnerReferences = []metav1.OwnerReference{{Kind: "DaemonSet", Controller: new(true)}}

	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: labels{"product": "T4", "mig": "1", "zone": "a"}}}
	wanted := labels{"product": "T4-SHARED", "replicas": "4"}
	for name, tc := range map[string]struct {
		pod  corev1.Pod
		want labels
		held []string
	}{
		"a change": {
			selecting(labels{"product": "T4", "zone": "a"}),
			labels{"product": "T4", "replicas": "4"}, []string{"product"},
		},
		"a removal": {
			requiring("mig", corev1.NodeSelectorOpExists),
			labels{"product": "T4-SHARED", "replicas": "4", "mig": "1"}, []string{"mig"},
		},
		"an addition": {
			requiring("replicas", corev1.NodeSelectorOpDoesNotExist),
			labels{"product": "T4-SHARED"}, []string{"replicas"},
		},
		"either value will do": {requiring("product", corev1.NodeSelectorOpIn, "T4", "T4-SHARED"), wanted, nil},
		"another's label":      {selecting(labels{"zone": "a"}), wanted, nil},
		"no match already":     {selecting(labels{"product": "T4", "zone": "b"}), wanted, nil},
		"an ended pod":         {ended, wanted, nil},
		"a DaemonSet's pod":    {daemon, wanted, nil},
	} {
		t.Run(name, func(t *testing.T) {
			got, held := HoldBack(node, []string{"product", "mig"}, wanted, []corev1.Pod{tc.pod})
			if diff := cmp.Diff(tc.want, got) + cmp.Diff(tc.held, slices.Sorted(maps.Keys(held))); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}
