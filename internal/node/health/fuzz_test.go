package health_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Whatever the record holds, a new fault withdraws its GPU.
func FuzzRecord(f *testing.F) {
	f.Add(`{"version": 1, "data": {"bootID": "boot", "gpus": [{"uuid": "GPU-a", "ecc": 2, "resetAsked": true,
		"onsets": ["2026-01-01T00:00:00Z"],
		"faults": [{"reason": "XID", "xid": 79, "firstSlice": 4, "slices": 4}]}, {"uuid": "GPU-b", "index": 1}]}}`)
	f.Add(`{"version": 1, "data": {"gpus": [null, {}, {"uuid": "GPU-a", "faults": [{}]},
		{"uuid": "GPU-a", "index": -1}]}}`)
	f.Add(`{"version": 1, "da`)
	f.Fuzz(func(t *testing.T, content string) {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "health.json"), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		evaluation, _ := health.NewTracker(dir).Evaluate(&health.Observation{
			Machine:   &gpu.Machine{GPUs: []gpu.GPU{{UUID: "GPU-a"}, {Index: 1, Lost: true}}},
			BootID:    "boot",
			Events:    []gpu.Event{{Kind: gpu.EventXID, UUID: "GPU-a", XID: 79, GPUInstanceID: gpu.WholeGPU}},
			Overrides: &config.Default().Health,
			ResetMark: func(string) uint64 { return 0 },
			Now:       time.Date(2026, 1, 1, 1, 0, 0, 0, time.UTC),
		})
		if evaluation.Faults.OfSlices("GPU-a", gpu.Placement{Size: 1}) == nil {
			t.Errorf("XID 79 left the faults %+v", evaluation.Faults)
		}
	})
}
