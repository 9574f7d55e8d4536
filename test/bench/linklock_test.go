package bench

import (
	"path/filepath"
	"testing"
	"time"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/pkg/nvml/sim"
	"github.com/gpupack/gpupack/test/lab"
)

const (
	// linkLockCeiling is the most time, in percent, for which tenants may be made to wait.
	linkLockCeiling = 1.0
	// linkLockWindow takes in 20 of the plugin's checks of a link. They come at a
	// steady pace and are its only periodic reading, so a longer one gives the same.
	linkLockWindow = 2 * time.Minute
)

// BenchmarkPluginLinkLock runs the plugin on 8 GPUs of 18 NVLinks, where each
// link call holds the lock on all GPUs for 30 ms. The simulator keeps the time.
func BenchmarkPluginLinkLock(b *testing.B) {
	const gpus = 8
	start := time.Now()
	plugin, machineFile := startPlugin(b, "{model: H100-80GB, count: 8, latency: {link: 30ms}}", "{}", gpus)
	startup := time.Since(start)
	held := func() time.Duration {
		total, err := sim.LinkLockHeld(filepath.Join(filepath.Dir(machineFile), "gpupack"))
		lab.Require(b, err)
		return total
	}

	atStart, withdrawn := held(), 0
	for b.Loop() {
		for end := time.Now().Add(linkLockWindow); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
			withdrawn = max(withdrawn, gpus-len(plugin.IDs(pluginapi.Healthy)))
		}
	}
	share := 100 * float64(held()-atStart) / float64(b.Elapsed())
	b.ReportMetric(startup.Seconds(), "start-s")
	b.ReportMetric(atStart.Seconds(), "held-at-start-s")
	b.ReportMetric(share, "%held")
	b.ReportMetric(float64(withdrawn), "withdrawn")
	if withdrawn > 0 || share == 0 || share >= linkLockCeiling {
		b.Errorf("%d GPUs were withdrawn and the lock was held %.2f%% of the time, want none and from 0 to %v%%",
			withdrawn, share, linkLockCeiling)
	}
}
