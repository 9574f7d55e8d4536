package nvml_test

import (
	"testing"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

const switchedA100s = "model: A100-80GB\ncount: 4\n"

// awaitingFabric lists the GPUs that wait for the fabric manager.
func awaitingFabric(m *gpu.Machine) (indexes []int) {
	for _, g := range m.GPUs {
		if g.Vitals.FabricPending {
			indexes = append(indexes, g.Index)
		}
	}
	return indexes
}

func TestGPUsBeforeHopperShowTheirFabricByTheirLinks(t *testing.T) {
	t.Parallel()
	const bridgedA100s = "model: A100-80GB\nnvswitch: false\ntopology: |\n  GPU0 GPU1\n  GPU0 X NV12\n  GPU1 NV12 X\n"
	const oneCutOff = "gpus: [{index: 1, deadLinks: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]}]"
	for name, tc := range map[string]struct {
		machine string
		want    []int
	}{
		"a fabric manager":   {switchedA100s, nil},
		"none":               {switchedA100s + "driver: fabric-pending", []int{0, 1, 2, 3}},
		"none, and MIG mode": {switchedA100s + "driver: fabric-pending\ngpus: [{index: 1, mig: []}]", []int{0, 2, 3}},
		"one GPU left alone": {switchedA100s + oneCutOff, nil},
		"a dead bridge":      {bridgedA100s + oneCutOff, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			equal(t, "GPUs that wait", tc.want, awaitingFabric(newNode(t, tc.machine).discover()))
		})
	}
}

func TestALateFabricManagerIsNoticedBeforeHopper(t *testing.T) {
	t.Parallel()
	n := newNode(t, switchedA100s+"driver: fabric-pending")
	n.SetSampleInterval(20 * time.Millisecond)
	equal(t, "GPUs that wait", []int{0, 1, 2, 3}, awaitingFabric(n.discover()))
	n.edit(switchedA100s)
	n.await("none waits", func(m *gpu.Machine) bool { return len(awaitingFabric(m)) == 0 })
}

func TestLinksToAnUnknownEndAreUp(t *testing.T) {
	t.Parallel()
	for _, code := range []gonvml.Return{gonvml.ERROR_NOT_SUPPORTED, gonvml.ERROR_UNKNOWN} {
		n := newNode(t, switchedA100s)
		backend := &interceptor{Backend: n.backend()}
		backend.remoteTypeCode.Store(int32(code))
		n = n.processOn(backend)
		n.SetSampleInterval(time.Hour)
		machine := n.discover()
		equal(t, "GPUs that wait", nil, awaitingFabric(machine))
		equal(t, "NVLinks", 0, machine.Topology[0][1].NVLinks)
		backend.remoteTypeCode.Store(int32(gonvml.SUCCESS))
		n.edit(switchedA100s + "gpus: [{index: 0, xids: [145]}, {index: 1, xids: [145]}]")
		n.awaitNVLinks(12)
	}
}

func TestNoGPUWaitsForLinksThatCannotBeRead(t *testing.T) {
	t.Parallel()
	for name, machine := range map[string]string{
		"a hung GPU": switchedA100s + "gpus: [{index: 1, hung: true}]",
		"one GPU": switchedA100s + "gpus: [{index: 1, removed: true}, {index: 2, removed: true}, {index: " +
			"3, removed: true}]",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, switchedA100s+"driver: fabric-pending")
			equal(t, "GPUs that wait", []int{0, 1, 2, 3}, awaitingFabric(n.discover()))
			must(t, n.Close())
			n.edit(machine)
			heir := n.process()
			heir.RestoreLinks(n.Links())
			heir.SetPollWait(shortWait)
			heir.SetSilenceLimit(shortWait)
			heir.await("a GPU is served", func(m *gpu.Machine) bool {
				return fresh(m, 0) && len(awaitingFabric(m)) == 0
			})
		})
	}
}

func TestNoCliqueAfterAFabricError(t *testing.T) {
	t.Parallel()
	equal(t, "clique", "", newNode(t, h100s("")+"clique: rack\ndriver: fabric-failed").discover().GPUs[1].Clique)
}
