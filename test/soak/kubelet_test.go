package soak

import (
	"testing"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// These tests show what is the kubelet's doing, and so is counted and no violation.

func (b *bed) wantFailed(fault check.Fault) {
	b.T.Helper()
	b.waitCounts("a pod that failed after "+string(fault), func(c check.Counts) bool { return c.Failed[fault] > 0 })
}

// restartKubeletBeforePlugin has the kubelet admit its pods again while it knows
// of no GPUs. On the first restart it may still read the old count from its Node.
func (b *bed) restartKubeletBeforePlugin() {
	b.T.Helper()
	b.Must(b.node.signal(b.T.Context(), lab.DevicePlugin, "STOP"))
	b.restartKubelet(b.node, 0)
	b.WaitAllocatable(b.node.Node, schema.ResourceGPU, 0)
	b.restartKubelet(b.node, 0)
}

func (b *bed) resumePlugin() {
	b.T.Helper()
	b.Must(b.node.signal(b.T.Context(), lab.DevicePlugin, "CONT"))
	b.WaitAllocatable(b.node.Node, schema.ResourceGPU, wholeGPUs)
}

func TestKubeletFailsPodsAfterReboot(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{Plugin: 1})
	b.run(jobOf("before", "limit-4"))
	b.reboot(b.node, 0)
	b.wantFailed(check.Reboot)
}

func TestKubeletRestartEndsPodWithInitGPUs(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{Plugin: 1})
	b.run(jobOf("with-init", "limit-init"))
	plain := b.run(jobOf("plain", "limit-1"))
	b.restartKubeletBeforePlugin()
	b.wantFailed(check.KubeletKill)
	b.resumePlugin()
	if !plain.Running() {
		t.Error("the pod without an init container has ended too")
	}
}
