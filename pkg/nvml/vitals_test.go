package nvml_test

import (
	"testing"

	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestVitals(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		machine string
		want    gpu.Vitals
	}{
		"fabric pending":              {h100s("") + "driver: fabric-pending", gpu.Vitals{FabricPending: true}},
		"fabric pending, in MIG mode": {h100s("mig: []") + "driver: fabric-pending", gpu.Vitals{}},
		"fabric manager's error":      {h100s("") + "driver: fabric-failed", gpu.Vitals{}},
		"instances hide remapping": {
			h100s("mig: [7g.80gb], rowRemapFailed: true"), gpu.Vitals{RowRemapUnread: true},
		},
		"SRAM threshold": {h100s("sramThresholdExceeded: true"), gpu.Vitals{SRAMThresholdExceeded: true}},
		"IMEX domain": {
			h100s("recovery: recover-imex-domain"), gpu.Vitals{Recovery: gpu.RecoveryIMEXDomain},
		},
		"no persistence mode": {h100s("") + "persistenceMode: false", gpu.Vitals{NoPersistence: true}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tc.want.Recovery = max(tc.want.Recovery, gpu.RecoveryNone)
			equal(t, "vitals", tc.want, newNode(t, tc.machine).discover().GPUs[1].Vitals)
		})
	}
}

func TestGraphicsProfileOfThreeSlices(t *testing.T) {
	t.Parallel()
	g := newNode(t, `
model: m
count: 1
gpus: [{index: 0, mig: [3g.72gb+gfx]}]
models:
- name: m
  product: NVIDIA RTX PRO
  memoryMiB: 97887
  migProfiles:
  - {name: 3g.72gb+gfx, id: 7, max: 1, size: 3, starts: [0], memoryMiB: 72960, multiprocessors: 138}
  - {name: 4g.96gb, id: 0, max: 1, size: 4, starts: [0], memoryMiB: 97280, multiprocessors: 188}
`).discover().GPUs[0]
	equal(t, "instances", []string{"3g.72gb+gfx@0"}, layout(g))
}
