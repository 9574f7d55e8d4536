package gfd

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

// HoldBack returns the wanted labels, less any change after which one of the pods would no longer
// match the node: a kubelet that restarts fails such a pod. applied lists the keys of the labels
// that an agent has put on the node. held names, by key, the pods that each change waits for.
func HoldBack(
	node *corev1.Node, applied []string, wanted map[string]string, pods []corev1.Pod,
) (labels map[string]string, held map[string][]string) {
	changed := sets.KeySet(wanted).Insert(applied...).Delete(LabelTimestamp)
	maps.DeleteFunc(changed, func(key string, _ sets.Empty) bool {
		old, had := node.Labels[key]
		value, has := wanted[key]
		return had == has && old == value
	})
	if len(changed) == 0 {
		return wanted, nil
	}
	pods = slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool {
		return !needsProtection(&pod) || !matches(&pod, node.Name, node.Labels)
	})
	// Changes may do no harm together, as when a pod accepts either of two labels.
	all := labelsWith(node.Labels, wanted, changed.UnsortedList()...)
	if len(mismatched(pods, node.Name, all)) == 0 {
		return wanted, nil
	}

	var heldKeys []string
	held = map[string][]string{}
	current := node.Labels
	for _, key := range sets.List(changed) {
		next := labelsWith(current, wanted, key)
		if names := mismatched(pods, node.Name, next); len(names) > 0 {
			held[key], heldKeys = names, append(heldKeys, key)
		} else {
			current = next
		}
	}
	return labelsWith(wanted, node.Labels, heldKeys...), held
}

// needsProtection leaves out a DaemonSet's pod, which is meant to follow the labels
// and would otherwise hold them for ever.
func needsProtection(pod *corev1.Pod) bool {
	controller := metav1.GetControllerOf(pod)
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed &&
		(controller == nil || controller.Kind != "DaemonSet")
}

func matches(pod *corev1.Pod, nodeName string, labels map[string]string) bool {
	// Like the kubelet, this takes a term that cannot be parsed as no match.
	match, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: nodeName, Labels: labels},
	})
	return match
}

func mismatched(pods []corev1.Pod, nodeName string, labels map[string]string) []string {
	var names []string
	for i := range pods {
		if pod := &pods[i]; !matches(pod, nodeName, labels) {
			names = append(names, pod.Namespace+"/"+pod.Name)
		}
	}
	return names
}

// labelsWith returns a copy of base in which the keys are as in source, or absent as there.
func labelsWith(base, source map[string]string, keys ...string) map[string]string {
	labels := map[string]string{}
	maps.Copy(labels, base)
	for _, key := range keys {
		if value, ok := source[key]; ok {
			labels[key] = value
		} else {
			delete(labels, key)
		}
	}
	return labels
}
