package deviceplugin

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
)

func TestLastResortYieldsOnlyToAPodThatMayNeedNVLink(t *testing.T) {
	t.Parallel()
	arriving := func(options ...lab.PodOption) []corev1.Pod {
		pod := lab.NewPod("new", append(options, lab.GPUs(2))...)
		pod.Status.Phase = corev1.PodPending
		return []corev1.Pod{*pod}
	}
	for name, tc := range map[string]struct {
		pods        []corev1.Pod
		known, want bool
	}{
		"any pair":               {pods: arriving(), known: true},
		"a linked pair":          {arriving(lab.Annotated(schema.AnnotationLinks, schema.LinksNVLink)), true, true},
		"a pod not yet heard of": {known: true, want: true},
		"no cluster":             {},
	} {
		s := &server{resource: gpuResource, apiPods: func(context.Context) ([]corev1.Pod, bool) { return tc.pods, tc.known }}
		want := allocator.LastResort{GPUs: allocator.SetOf(1), NeedsNVLink: tc.want}
		if got := s.lastResort(t.Context(), &catalog{usedOutside: want.GPUs}, nil); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

func TestWaitsForADeletedPodRatherThanTakeALastResort(t *testing.T) {
	gpus := []allocator.Device{{GPU: 0, Instance: allocator.WholeGPU}, {GPU: 1, Instance: allocator.WholeGPU}}
	c := &catalog{usedOutside: allocator.SetOf(0)}
	preference := allocator.Preference{Size: 1, LastResort: allocator.LastResort{GPUs: c.usedOutside}}
	if got := c.choose(preference, gpus[:1], gpus[1:]); allocator.GPUsOf(got) != allocator.SetOf(1) {
		t.Errorf("got %v, want GPU 1, which the scheduler counts as free", got)
	}
}
