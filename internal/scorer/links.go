package scorer

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/workload"
)

// waitingForNVLinkIndex names an index of the pod informer, and is its only key.
const waitingForNVLinkIndex = "gpupack-waiting-for-nvlink"

func indexWaitingForNVLink(object any) ([]string, error) {
	if pod := informer.As[corev1.Pod](object); pod != nil && pod.Spec.NodeName == "" && workload.NeedsNVLink(pod) {
		return []string{waitingForNVLinkIndex}, nil
	}
	return nil, nil
}

// podsWithNewLinkedSet returns the waiting pods for which a node may now have an NVLinked
// set that they have not been tried on. Activating a pod skips its back-off, so the others
// must be left waiting.
//
// If the kubelet has given a pod other GPUs than predicted, the scheduler has taken
// other sets for free than the old status shows.
func podsWithNewLinkedSet(waiting []any, old, status *clusterstate.AgentStatus, mispredicted bool) podsByUID {
	allSetsAreNew := mispredicted || !status.OffersAlike(old)
	hasNewSet := map[int]bool{}
	pods := podsByUID{}
	for _, object := range waiting {
		pod := informer.As[corev1.Pod](object)
		// A pod with claims needs at least a pair.
		size := max(workload.LongRunningGPUCount(pod), 2)
		if _, known := hasNewSet[size]; !known {
			hasNewSet[size] = status.MayHaveNVLinked(size) && (allSetsAreNew || !old.MayHaveNVLinked(size))
		}
		if hasNewSet[size] {
			pods[string(pod.UID)] = pod
		}
	}
	return pods
}
