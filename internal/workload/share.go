package workload

import (
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/schema"
)

// WholeGPU is the Millionths of a share that has all of its GPU's memory.
const WholeGPU = 1_000_000

// Share is what a container asks for with gpupack.io/gpu-memory, or in HAMi's or KAI's words. The chart's
// admission policy writes it into the name of a ResourceClaimTemplate.
type Share struct {
	// Template is that name.
	Template string
	// Count is the number of GPUs. The amounts below are of each.
	Count int64
	// Either MemoryBytes is set, or Millionths of the GPU's memory.
	MemoryBytes, Millionths int64
	ComputePercent          int64
	// OneNUMANode is set if the GPUs must be on the same NUMA node.
	OneNUMANode bool
	// Selection is a checksum of the pod's annotations that choose among GPUs, or "" if it has none.
	Selection string
}

// shareName matches the names that templates/shares/_request.tpl in the chart builds.
var shareName = regexp.MustCompile(`^` + schema.ShareTemplatePrefix +
	`(?:([1-9]\d{0,7})mi|([1-9]\d{0,5})ppm|whole)(?:-x([1-9]\d?))?(?:-compute([1-9]\d{0,2}))?(-numa)?(?:-on(\d+))?$`)

// ParseShare reads a template's name, such as gpupack-share-10240mi-compute30. It returns false for any other template.
func ParseShare(template string) (Share, bool) {
	parts := shareName.FindStringSubmatch(template)
	if parts == nil {
		return Share{}, false
	}
	number := func(i int) int64 {
		n, _ := strconv.ParseInt(parts[i], 10, 64) // An absent part is 0.
		return n
	}
	s := Share{
		Template: template, MemoryBytes: number(1) * schema.ShareStep, Millionths: number(2), Count: max(number(3), 1),
		ComputePercent: number(4), OneNUMANode: parts[5] != "", Selection: parts[6],
	}
	if s.MemoryBytes == 0 && s.Millionths == 0 {
		s.Millionths = WholeGPU
	}
	return s, true
}

// Shares yields a pod's shares, each with its entry in spec.resourceClaims.
func Shares(spec *corev1.PodSpec) iter.Seq2[*corev1.PodResourceClaim, Share] {
	return func(yield func(*corev1.PodResourceClaim, Share) bool) {
		for i := range spec.ResourceClaims {
			claim := &spec.ResourceClaims[i]
			if share, ok := ParseShare(ptr.Deref(claim.ResourceClaimTemplateName, "")); ok && !yield(claim, share) {
				return
			}
		}
	}
}

// HasShare reports whether admission has given the pod a claim for a share.
func HasShare(spec *corev1.PodSpec) bool {
	for range Shares(spec) {
		return true
	}
	return false
}

// ShareOf returns the share that admission has given one of a pod's containers.
func ShareOf(spec *corev1.PodSpec, container *corev1.Container) (Share, bool) {
	for claim, share := range Shares(spec) {
		if slices.Contains(container.Resources.Claims, corev1.ResourceClaim{Name: claim.Name}) {
			return share, true
		}
	}
	return Share{}, false
}

// Covers reports whether the share gives all that a container's limits ask of GPUs, in gpupack's words or HAMi's.
func (s Share) Covers(limits corev1.ResourceList) bool {
	within := func(name corev1.ResourceName, most int64) bool {
		return limits.Name(name, resource.DecimalSI).CmpInt64(most) <= 0
	}
	if !within(schema.ResourceGPU, s.Count) || !within(schema.ResourceGPUMemory, s.Count*s.MemoryBytes) ||
		!within(schema.ResourceGPUCompute, s.Count*s.ComputePercent) {
		return false
	}
	_, hasBytes := limits[schema.ResourceHAMiMemory]
	_, hasPercent := limits[schema.ResourceHAMiMemoryPercent]
	switch {
	case s.Millionths == WholeGPU:
		return true
	case !within(schema.ResourceHAMiCores, s.ComputePercent):
		return false
	case hasBytes:
		return within(schema.ResourceHAMiMemory, s.MemoryBytes/schema.ShareStep)
	case hasPercent:
		return within(schema.ResourceHAMiMemoryPercent, s.Millionths*100/WholeGPU)
	}
	// HAMi gives all of a GPU's memory unless it is told an amount.
	return within(schema.ResourceGPU, 0) && within(schema.ResourceHAMiCores, 0)
}

// IsShareLimit reports whether a resource is one of the two that only a claim can serve.
func IsShareLimit(name corev1.ResourceName) bool {
	return name == schema.ResourceGPUMemory || name == schema.ResourceGPUCompute
}

// IsHAMiLimit reports whether admission removes a limit from a container that it gives a share.
func IsHAMiLimit(name corev1.ResourceName) bool {
	return name == schema.ResourceGPU || name == schema.ResourceHAMiMemory ||
		name == schema.ResourceHAMiMemoryPercent || name == schema.ResourceHAMiCores
}

// UnclaimedShareError is about a pod that asks for a share and has no claim for it, because no admission policy was
// in force when it was created. A kubelet would start it without a GPU.
type UnclaimedShareError struct {
	// Field names the limit or annotation.
	Field string
}

func (e *UnclaimedShareError) Error() string {
	return fmt.Sprintf("no admission policy gave the pod a claim for its %s, so it would run without a GPU", e.Field)
}

// CheckShares returns an [UnclaimedShareError] unless the pod has a claim for each share that it asks for.
func CheckShares(pod *corev1.Pod) error {
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			for _, name := range []corev1.ResourceName{schema.ResourceGPUMemory, schema.ResourceGPUCompute} {
				if _, asks := containers[i].Resources.Limits[name]; !asks {
					continue
				}
				if _, claimed := ShareOf(&pod.Spec, &containers[i]); !claimed {
					return &UnclaimedShareError{"limit " + string(name)}
				}
			}
		}
	}
	if pod.Spec.SchedulerName != schema.SchedulerName {
		return nil // KAI may still serve its own pods.
	}
	var keys []string
	for key := range pod.Annotations {
		if isKAIRequest(key) {
			keys = append(keys, key)
		}
	}
	if len(keys) > 0 && !HasShare(&pod.Spec) {
		return &UnclaimedShareError{"annotation " + slices.Min(keys)}
	}
	return nil
}

// HasKAIRequest reports whether a pod asks for a share with KAI's annotations, of whichever scheduler.
func HasKAIRequest(pod *corev1.Pod) bool {
	for key := range pod.Annotations {
		if isKAIRequest(key) {
			return true
		}
	}
	return false
}

// HasKAIRequestsOf reports whether a pod asks with KAI's annotations for all that a pod template does.
func HasKAIRequestsOf(pod *corev1.Pod, template *corev1.PodTemplateSpec) bool {
	for key, value := range template.Annotations {
		if (isKAIRequest(key) || strings.HasPrefix(key, schema.AnnotationKAIFraction+"-")) && pod.Annotations[key] != value {
			return false
		}
	}
	return true
}

func isKAIRequest(annotation string) bool {
	return annotation == schema.AnnotationKAIFraction || annotation == schema.AnnotationKAIMemory ||
		strings.HasPrefix(annotation, schema.AnnotationKAIContainerPrefix) && strings.Contains(annotation, ".gpu-memory.")
}
