package scorer

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
)

// checkAllocatedClaims rejects a pod whose claim is already allocated a GPU that cannot
// work. Kubernetes checks devices only when it allocates them, so each replacement of the
// claim's pods would keep the claim on that GPU.
func (p *packPlugin) checkAllocatedClaims(c *cycle) *fwk.Status {
	failedToStart := func(consumer resourceapi.ResourceClaimConsumerReference) bool {
		other, err := p.pods.Pods(c.pod.Namespace).Get(consumer.Name)
		return err == nil && other.UID == consumer.UID && wasEvictedUnstarted(other)
	}
	for claim := range placement.ClaimsOf(c.pod, p.planner.objects) {
		for result := range clusterstate.GPUResults(claim) {
			switch n := c.node(result.Pool); {
			case n != nil && n.IsWithdrawn(result):
				p.planner.watcher.retryOnChange(n.Node, c.pod)
				return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonClaimWithdrawn)
			case slices.ContainsFunc(claim.Status.ReservedFor, failedToStart):
				return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonClaimUnusable)
			}
		}
	}
	return nil
}
