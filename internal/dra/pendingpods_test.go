package dra

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/gpupack/gpupack/internal/schema"
)

func TestOnlyPendingPodsWithOurGPUsDelayAHandover(t *testing.T) {
	claim := func(name, driver string) *resourceapi.ResourceClaim {
		c := &resourceapi.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}}
		c.Status.Allocation = &resourceapi.AllocationResult{}
		result := resourceapi.DeviceRequestAllocationResult{Driver: driver, Pool: "node"}
		c.Status.Allocation.Devices.Results = append(c.Status.Allocation.Devices.Results, result)
		return c
	}
	pod := func(name string, phase corev1.PodPhase, claims ...string) corev1.Pod {
		p := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name)}}
		p.Status.Phase = phase
		for _, claim := range claims {
			p.Spec.ResourceClaims = append(p.Spec.ResourceClaims,
				corev1.PodResourceClaim{Name: claim, ResourceClaimName: &claim})
		}
		return p
	}
	limit := pod("limit", corev1.PodPending)
	limit.Status.ExtendedResourceClaimStatus = &corev1.PodExtendedResourceClaimStatus{ResourceClaimName: "gpu"}
	pods := []corev1.Pod{
		pod("both", corev1.PodPending, "card", "gpu"), limit, pod("card", corev1.PodPending, "card", "gone"),
		pod("plain", corev1.PodPending), pod("ended", corev1.PodFailed, "gpu"),
	}
	answered := make(chan struct{})
	client := fake.NewClientset(claim("gpu", schema.DriverName), claim("card", "example.com"))
	pending := newPendingPods(client, "node", func() { close(answered) })

	got, want := pending.names(t.Context(), pods), []string{"pod ns/both", "pod ns/limit", "pod ns/card"}
	if !slices.Equal(got, want) {
		t.Errorf("before the answer: got %q, want %q", got, want)
	}
	<-answered
	got, want = pending.names(t.Context(), pods), []string{"pod ns/both", "pod ns/limit"}
	if !slices.Equal(got, want) {
		t.Errorf("after it: got %q, want %q", got, want)
	}
}
