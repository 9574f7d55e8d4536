package scorer

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

const (
	allocatedAnew        = "; it is allocated anew when its other pods have ended"
	reasonClaimWithdrawn = "the pod's claim is allocated a GPU that is withdrawn" + allocatedAnew
	reasonClaimUnusable  = "the pod's claim is allocated a GPU on which another of its pods could not start" + allocatedAnew
)

// joinRefusal says why a pod must not join a claim that is allocated already, or is
// empty. Kubernetes checks devices only when it allocates them, so each replacement of
// such a claim's pods would keep it on the same useless GPU.
func (p *packPlugin) joinRefusal(pod *corev1.Pod) string {
	pods := p.handle.SharedInformerFactory().Core().V1().Pods().Lister().Pods(pod.Namespace)
	evicted := func(consumer resourceapi.ResourceClaimConsumerReference) bool {
		other, err := pods.Get(consumer.Name)
		return err == nil && other.UID == consumer.UID && wasEvictedUnstarted(other)
	}
	for claim, result := range cluster.AllocatedGPUs(pod, p.view.claims()) {
		switch e := p.view.byName[result.Pool]; {
		case e != nil && e.host.Node.IsWithdrawn(result):
			p.view.reports.retryOnChange(e, pod)
			return reasonClaimWithdrawn
		case slices.ContainsFunc(claim.Status.ReservedFor, evicted):
			return reasonClaimUnusable
		}
	}
	return ""
}

// claimLeftEvent wakes a pod when a claim loses its allocation, or when one that it names loses a pod.
var claimLeftEvent = fwk.ClusterEventWithHint{
	Event: fwk.ClusterEvent{Resource: fwk.ResourceClaim, ActionType: fwk.Update | fwk.Delete},
	QueueingHintFn: queueIf(func(pod *corev1.Pod, old, claim *resourceapi.ResourceClaim) bool {
		lostPod := old != nil && claim != nil && len(claim.Status.ReservedFor) < len(old.Status.ReservedFor)
		return lostPod && namesClaim(pod, claim) || freedDevices(pod, old, claim)
	}),
}
