package scorer

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// podPolicy returns the policy that a pod names, or else the fallback.
func podPolicy(pod *corev1.Pod, fallback allocator.Policy) (allocator.Policy, error) {
	name, set := pod.Annotations[schema.AnnotationPolicy]
	if !set {
		return fallback, nil
	}
	// The value is shortened, since the API server refuses a long Event.
	policy, err := allocator.ParsePolicy(fmt.Sprintf("%.64s", strings.ToLower(strings.TrimSpace(name))))
	if err != nil {
		return fallback, err
	}
	return policy, nil
}

// warnOfAnnotation records an Event on the pod, unless err is nil.
func warnOfAnnotation(ctx context.Context, handle fwk.Handle, pod *corev1.Pod, annotation string, err error) {
	if err != nil {
		handle.EventRecorder().WithLogger(klog.FromContext(ctx)).Eventf(pod, nil, corev1.EventTypeWarning,
			"InvalidAnnotation", "Read "+annotation, "Ignoring %s: %v", annotation, err)
	}
}
