package defrag

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestPodsThatStayAlikeAreNamedOnce(t *testing.T) {
	stays := func(name, reason string) StayingPod {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Spec: corev1.PodSpec{NodeName: "a"}}
		return StayingPod{pod, reason}
	}
	err := staysError(stays("p", "1"), stays("q", "2"), stays("r", "1"), stays("s", "3"), stays("t", "4"))
	const want = "ns/p stays on a, since 1 (and 1 more like it); ns/q stays on a, since 2; ns/s stays on a, since 3; " +
		"and 1 more cannot move"
	if err.Error() != want {
		t.Errorf("the error is %q, want %q", err, want)
	}
}
