package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/objects"
)

// allocatedCosts is the CPU time for a pod with no GPU and for one with a share.
type allocatedCosts struct{ noGPU, share time.Duration }

// BenchmarkSchedulerAllocatedClaims measures how the cost of a pod grows with the claims that others hold.
func BenchmarkSchedulerAllocatedClaims(b *testing.B) {
	const nodes = 1000
	c := startCluster(b, draNodes, nodes)
	var few *allocatedCosts
	allocated := 0
	for _, claims := range []int{1000, 10000} {
		b.Run(fmt.Sprint(claims), func(b *testing.B) {
			// The shares are spread evenly over the nodes, two to a GPU.
			createPods(c.For(b), makePods(claims-allocated, func(i int) gpuPod {
				i += allocated
				pod := c.typicalPod(i, objects.BoundTo(nodeName(i%nodes)))
				pod.devices, pod.memory = []string{fmt.Sprint("gpu-", i/nodes/2)}, "30Gi"
				return pod
			})...)
			allocated = claims

			b.Run("stock", func(b *testing.B) { measureAllocated(b, c, apicluster.Scheduler{Stock: true}) })
			b.Run("gpupack", func(b *testing.B) {
				costs := measureAllocated(b, c, apicluster.Scheduler{})
				if few == nil {
					few = &costs
					return
				}
				wantAtMost(b, ratio(costs.noGPU, few.noGPU), 1.3, "x-1000/no-gpu-pod")
				wantAtMost(b, ratio(costs.share, few.share), 1.3, "x-1000/share-pod")
			})
		})
	}
}

func measureAllocated(b *testing.B, c *gpuCluster, scheduler apicluster.Scheduler) allocatedCosts {
	b.Helper()
	t := c.startTurn(b, scheduler, c.typicalPod(0))
	defer t.end()
	return allocatedCosts{
		noGPU: t.cpuPerPod("no-gpu-pod", 1000, func(int) gpuPod { return c.newPod() }),
		// Each adds a claim, so there are fewer.
		share: t.cpuPerPod("share-pod", 500, func(i int) gpuPod { return c.typicalPod(i) }),
	}
}
