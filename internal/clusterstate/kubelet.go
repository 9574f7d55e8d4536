package clusterstate

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"
)

// draLimitsSince is the first release whose kubelet has DRAExtendedResource by default.
var draLimitsSince = version.MajorMinor(1, 36)

// KubeletPredatesDRALimits reports whether the node's kubelet, unless it was given the gate,
// ignores the claim that a scheduler makes for a pod's limits.
func KubeletPredatesDRALimits(node *corev1.Node) bool {
	kubelet, err := version.ParseGeneric(node.Status.NodeInfo.KubeletVersion)
	return err == nil && kubelet.LessThan(draLimitsSince)
}
