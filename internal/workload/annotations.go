package workload

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

// ParseLinks reads a pod's gpupack.io/links annotation.
func ParseLinks(pod *corev1.Pod) (nvlink bool, err error) {
	value, set := pod.Annotations[schema.AnnotationLinks]
	if set && !strings.EqualFold(strings.TrimSpace(value), schema.LinksNVLink) {
		return false, fmt.Errorf("unknown value %.64q: want %s", value, schema.LinksNVLink)
	}
	return set, nil
}

// NeedsNVLink is [ParseLinks] for callers that do not report errors. An invalid value asks for nothing.
func NeedsNVLink(pod *corev1.Pod) bool {
	nvlink, _ := ParseLinks(pod)
	return nvlink
}

// ParseWithin returns the node label that the first gpupack.io/within annotation
// among the objects names, or "" if none has one.
func ParseWithin(objects ...metav1.Object) (string, error) {
	for _, object := range objects {
		value, set := object.GetAnnotations()[schema.AnnotationWithin]
		if !set {
			continue
		}
		key := strings.TrimSpace(value)
		if len(content.IsLabelKey(key)) > 0 {
			return "", fmt.Errorf("%.64q is no label key: want one such as %s or %s",
				value, schema.LabelClique, corev1.LabelTopologyZone)
		}
		return key, nil
	}
	return "", nil
}

// SameWithin reports whether two objects agree in their own gpupack.io/within.
func SameWithin(a, b metav1.Object) bool {
	return a.GetAnnotations()[schema.AnnotationWithin] == b.GetAnnotations()[schema.AnnotationWithin]
}
