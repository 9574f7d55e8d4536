package defrag

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpupack/gpupack/internal/workload"
)

// A place is proved for a pod like the victim. This file has the rules by which a pod stays because
// its replacement would not be like it.

// whyReplacementDiffers is for a pod of a ReplicaSet, StatefulSet or ReplicationController.
func (w *world) whyReplacementDiffers(pod *corev1.Pod, ref *metav1.OwnerReference) string {
	owner := w.Objects.Replicator(ref.Kind, pod.Namespace, ref.Name)
	if owner == nil || owner.GetUID() != ref.UID {
		return "its " + ref.Kind + " cannot be read"
	}
	var template *corev1.PodTemplateSpec
	hasNewerRevision := false
	switch owner := owner.(type) {
	case *appsv1.ReplicaSet:
		template = &owner.Spec.Template
	case *corev1.ReplicationController:
		template = owner.Spec.Template
	case *appsv1.StatefulSet:
		template = &owner.Spec.Template
		hasNewerRevision = owner.Status.ObservedGeneration < owner.Generation ||
			owner.Status.UpdateRevision != pod.Labels[appsv1.StatefulSetRevisionLabel]
	}
	switch {
	case template == nil || owner.GetDeletionTimestamp() != nil:
		return "its " + ref.Kind + " makes no more pods"
	case template.Spec.NodeName != "":
		return reasonNamesNode
	case hasNewerRevision || !needsNoMore(&template.Spec, &pod.Spec) ||
		workload.HasShare(&pod.Spec) && !workload.HasKAIRequestsOf(pod, template):
		return "its " + ref.Kind + " would replace it with a different pod"
	}
	return ""
}

// whyNewClaimsDiffer looks for a ResourceClaimTemplate that has been deleted, or made anew with another spec.
func (w *world) whyNewClaimsDiffer(r *resident) string {
	for i := range r.pod.Spec.ResourceClaims {
		ref := &r.pod.Spec.ResourceClaims[i]
		name, _, _ := resourceclaim.Name(r.pod, ref) // Nil if the pod has no such claim.
		if name == nil || ref.ResourceClaimTemplateName == nil {
			continue
		}
		template := w.Objects.ClaimTemplate(r.pod.Namespace, *ref.ResourceClaimTemplateName)
		switch claim := w.Resolver.Claim(r.pod.Namespace, *name); {
		case template == nil:
			return "its ResourceClaimTemplate " + *ref.ResourceClaimTemplateName + " is gone, or cannot be read"
		case claim != nil && !equality.Semantic.DeepDerivative(&template.Spec.Spec, &claim.Spec):
			return "its ResourceClaimTemplate " + template.Name + " has changed"
		}
	}
	return ""
}

// needsNoMore reports whether a pod has all of a template's needs, as it does unless the template was
// edited or the pod resized. It may have more, since admission adds defaults and sidecars.
func needsNoMore(template, pod *corev1.PodSpec) bool {
	isIn := equality.Semantic.DeepDerivative
	return isIn(template.NodeSelector, pod.NodeSelector) && isIn(template.Affinity, pod.Affinity) &&
		isIn(template.TopologySpreadConstraints, pod.TopologySpreadConstraints) &&
		isIn(template.ResourceClaims, pod.ResourceClaims) && isIn(template.Resources, pod.Resources) &&
		isIn(template.PriorityClassName, pod.PriorityClassName) &&
		containersNeedNoMore(template.InitContainers, pod.InitContainers, pod) &&
		containersNeedNoMore(template.Containers, pod.Containers, pod)
}

func containersNeedNoMore(template, pod []corev1.Container, spec *corev1.PodSpec) bool {
	for i := range template {
		at := slices.IndexFunc(pod, func(c corev1.Container) bool { return c.Name == template[i].Name })
		if at < 0 {
			return false
		}
		wanted, has := &template[i].Resources, &pod[at].Resources
		share, hasShare := workload.ShareOf(spec, &pod[at])
		if hasShare && !share.Covers(wanted.Limits) ||
			exceeds(wanted.Requests, has.Requests, hasShare) || exceeds(wanted.Limits, has.Limits, hasShare) {
			return false
		}
	}
	return true
}

// exceeds leaves out the limits that admission has turned into a share.
func exceeds(wanted, has corev1.ResourceList, hasShare bool) bool {
	for name, quantity := range wanted {
		if quantity.Cmp(has[name]) > 0 && (!hasShare || !workload.IsHAMiLimit(name)) {
			return true
		}
	}
	return false
}
