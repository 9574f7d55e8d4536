package scorer

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
	// Shortened, since the API server refuses a long Event.
	policy, err := allocator.ParsePolicy(fmt.Sprintf("%.64s", strings.ToLower(strings.TrimSpace(name))))
	if err != nil {
		return fallback, err
	}
	return policy, nil
}

func warnOfAnnotation(ctx context.Context, handle fwk.Handle, pod *corev1.Pod, annotation string, err error) {
	if err != nil {
		handle.EventRecorder().WithLogger(klog.FromContext(ctx)).Eventf(pod, nil, corev1.EventTypeWarning,
			"InvalidAnnotation", "Read "+annotation, "Ignoring %s: %v", annotation, err)
	}
}

// annotationChanged returns a queueing hint for the update of an object of type T.
func annotationChanged[T any, Object interface {
	*T
	metav1.Object
}](annotation string) fwk.QueueingHintFn {
	return queueIf(func(_ *corev1.Pod, old, current *T) bool {
		return old == nil || current == nil ||
			Object(old).GetAnnotations()[annotation] != Object(current).GetAnnotations()[annotation]
	})
}
