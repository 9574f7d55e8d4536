package bench

import (
	"testing"

	"github.com/gpupack/gpupack/test/apicluster"
)

const configWithStockProfile = `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
profiles:
- schedulerName: gpupack
- schedulerName: stock
  plugins: {multiPoint: {disabled: [{name: GPUPack}]}}
`

// BenchmarkSchedulerMemory measures the peak on nodes with dynamic MIG, also under the settings that raise it.
func BenchmarkSchedulerMemory(b *testing.B) {
	c := startCluster(b, migNodes, selectorNodes)
	measure := func(name string, scheduler apicluster.Scheduler) (peakMiB float64) {
		b.Run(name, func(b *testing.B) {
			t := c.startTurn(b, scheduler, c.typicalPod(0))
			t.cpuPerPod("pod", selectorPods, func(i int) gpuPod { return c.typicalPod(i) })
			peakMiB = t.end()
		})
		return peakMiB
	}
	stock := measure("stock", apicluster.Scheduler{Stock: true})
	if ours := measure("gpupack", apicluster.Scheduler{}); stock > 0 && ours > stock {
		b.Errorf("the peak is %.0f MiB, want at most stock's %.0f", ours, stock)
	}
	measure("unstreamed-lists", apicluster.Scheduler{Flags: []string{"--feature-gates=WatchListClient=false"}})
	measure("stock-profile", apicluster.Scheduler{Config: configWithStockProfile})
}
