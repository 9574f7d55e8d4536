package schema

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
)

// ClaimNames returns the names of the claims in a pod's spec, except those not yet created from their templates.
func ClaimNames(pod *corev1.Pod) []string {
	var names []string
	for i := range pod.Spec.ResourceClaims {
		if name, _, err := resourceclaim.Name(pod, &pod.Spec.ResourceClaims[i]); err == nil && name != nil {
			names = append(names, *name)
		}
	}
	return names
}

// AllClaimNames is [ClaimNames] and the claim that a scheduler made for the pod's limits.
func AllClaimNames(pod *corev1.Pod) []string {
	names := ClaimNames(pod)
	if extended := pod.Status.ExtendedResourceClaimStatus; extended != nil {
		names = append(names, extended.ResourceClaimName)
	}
	return names
}
