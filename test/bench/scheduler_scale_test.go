package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/gpupack/gpupack/test/apicluster"
)

const (
	// mostGrowth bounds the cost of a pod over that on the smallest cluster.
	mostGrowth   = 1.5
	mostScaleMiB = 600
)

// BenchmarkSchedulerScale measures how the cost of a pod, and memory, grow with the cluster.
func BenchmarkSchedulerScale(b *testing.B) {
	for _, kind := range []nodeKind{pluginNodes, draNodes} {
		b.Run(string(kind), func(b *testing.B) {
			c := startCluster(b, kind, 0)
			var smallest time.Duration
			for _, nodes := range []int{500, 1000, 2000, 5000} {
				b.Run(fmt.Sprint(nodes), func(b *testing.B) {
					c.growTo(b, nodes)
					b.Run("stock", func(b *testing.B) { measureScale(b, c, apicluster.Scheduler{Stock: true}) })
					b.Run("gpupack", func(b *testing.B) {
						cost := measureScale(b, c, apicluster.Scheduler{})
						if smallest == 0 {
							smallest = cost
						}
						wantAtMost(b, ratio(cost, smallest), mostGrowth, "x-smallest")
					})
				})
			}
		})
	}
}

func measureScale(b *testing.B, c *gpuCluster, scheduler apicluster.Scheduler) time.Duration {
	b.Helper()
	t := c.startTurn(b, scheduler, c.typicalPod(0))
	cost := t.cpuPerPod("pod", 1000, func(i int) gpuPod { return c.typicalPod(i) })
	if peak := t.end(); !scheduler.Stock {
		wantAtMost(b, peak, mostScaleMiB, "peak-MiB")
	}
	return cost
}
