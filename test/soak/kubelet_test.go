package soak

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// These tests show what is the kubelet's doing, and so is counted and no violation.

func (b *bed) wantCounts(want check.Counts) {
	b.T.Helper()
	b.Eventually(fmt.Sprintf("the counts %+v", want), func(context.Context) error {
		if got := b.checker.Counts(); got != want {
			return fmt.Errorf("they are %+v", got)
		}
		return nil
	})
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
	b.wantCounts(check.Counts{Ran: 1, FailedAfterReboot: 1})
}

func TestKubeletRestartEndsPodWithInitGPUs(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{Plugin: 1})
	b.run(jobOf("with-init", "limit-init"))
	plain := b.run(jobOf("plain", "limit-1"))
	b.restartKubeletBeforePlugin()
	b.wantCounts(check.Counts{Ran: 2, FailedAfterRestart: 1})
	b.resumePlugin()
	if !plain.Running() {
		t.Error("the pod without an init container has ended too")
	}
}

func TestKubeletRestartEndsPodBesideStrandedLimit(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{DRA: 1})
	b.Must(b.node.signal(t.Context(), lab.DRADriver, "STOP"))
	b.load.submit(jobOf("stranded", "limit-1"))
	b.Eventually("the pod to be bound", func(context.Context) error {
		if !b.load.hasDRALimitOn(b.node.Name) {
			return errors.New("it is not")
		}
		return nil
	})
	b.setMode(b.node, v1alpha1.ModeDevicePlugin)
	b.Must(b.node.RestartAgent(t.Context(), lab.DRADriver))
	b.WaitAllocatable(b.node.Node, schema.ResourceGPU, wholeGPUs)
	// The kubelet admits the older pod first, and tells their ages in seconds.
	time.Sleep(time.Until(b.Pod("stranded-a").CreationTimestamp.Add(time.Second)))
	b.run(jobOf("later", "limit-2"))

	b.restartKubeletBeforePlugin()
	b.wantCounts(check.Counts{Ran: 1, FailedAfterRestart: 1})
	b.resumePlugin()
}
