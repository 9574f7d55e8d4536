package sim

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

func writeFile(t *testing.T, content string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "machine.yaml")
	if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func discover(t *testing.T, nodeName, content string) *gpu.Machine {
	t.Helper()
	backend, err := New(Options{File: writeFile(t, content), NodeName: nodeName})
	if err != nil {
		t.Fatalf("%v\n%s", err, content)
	}
	client := nvml.New(backend)
	t.Cleanup(func() {
		if err := client.Close(); err != nil {
			t.Error(err)
		}
	})
	machine, err := client.Discover(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return machine
}

// checkRoundTrip reads the description back on another node.
func checkRoundTrip(t *testing.T, want *gpu.Machine) string {
	t.Helper()
	text, err := Describe(want)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, discover(t, "elsewhere", string(text))); diff != "" {
		t.Errorf("read back (-want +got):\n%s\n%s", diff, text)
	}
	return string(text)
}

func TestDescribeReadsBack(t *testing.T) {
	for name, content := range map[string]string{
		"no GPUs":        "count: 0",
		"one GPU":        "{model: H200, count: 1}",
		"two, by switch": "{model: B200, count: 2, clique: rack-a}",
		"most GPUs":      "{model: A100-40GB, count: 64}",
		"old driver":     "{model: A100-80GB, count: 2, driver: old, gpus: [{index: 1, mig: [7g.80gb]}]}",
		"fabric pending": "{model: H100-80GB, count: 4, driver: fabric-pending}",
		"mixed models": "{model: H100-80GB, count: 6, gpus: [{index: 0, model: T4}, {index: " +
			"4, model: GB10}]}",
		"MIG": "{model: H100-80GB, count: 2, gpus: [{index: 0, mig: []}, {index: 1, mig: " +
			"[1g.10gb+me, 1c.3g.40gb, 2g.20gb, 2c.3g.40gb]}]}",
		"faults": "{model: H100-80GB, count: 8, gpus: [{index: 1, uncorrectableECC: " +
			"3, rowRemapFailed: true, recovery: reboot, deadLinks: [4]}]}",
		"lost at start": "{model: T4, count: 3, gpus: [{index: 0, lost: true, minor: 1}, {index: " +
			"1, minor: 0}]}",
		"all lost":    "{model: T4, count: 1, gpus: [{index: 0, lost: true}]}",
		"removed":     "{model: A10, count: 3, gpus: [{index: 0, removed: true}]}",
		"unsupported": "{model: A30, count: 2, gpus: [{index: 0, unsupported: [memory, mig, recovery]}]}",
		"no MIG profiles": "{model: H100-80GB, count: 2, clique: rack-a, gpus: [{index: 0, unsupported: " +
			"[mig-profiles]}, {index: 1, unsupported: [mig-profiles], mig: []}]}",
		"no profiles, new model": "{model: m, count: 1, models: [{name: m, product: GB300}], gpus: [{index: " +
			"0, unsupported: [mig-profiles], mig: []}]}",
		"guest": "{model: A10, count: 1, persistenceMode: false, gpus: [{index: 0, vgpu: " +
			"true, sramThresholdExceeded: true, recovery: recover-imex-domain}]}",
		"no affinity": `{model: L40S, count: 2, ` +
			`gpus: [{index: 0, numaNode: -1, pcieRoot: "", pciAddress: "10000:E1:00.0"}]}`,
		"hidden PCIe": "model: A30\ntopology: |\n  GPU0 GPU1\n  GPU0 X NV4\n  GPU1 NV4 X\npcie: |\n" +
			"  GPU0 GPU1\n  GPU0 X PIX\n  GPU1 PIX X\n",
		"odd product": `{model: m, count: 1, models: [{name: m, product: "t4: \"#1\"\n"}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			checkRoundTrip(t, discover(t, "node", content))
		})
	}
}

// NVIDIA's mock of NVML has a MIG mode and no profiles, whatever its version.
func TestMissingProfilesAreNoOldDriver(t *testing.T) {
	machine := discover(t, "node", "{model: H100-80GB, count: 2, clique: rack-a}")
	for i := range machine.GPUs {
		machine.GPUs[i].MIG.Profiles = nil
	}
	if text := checkRoundTrip(t, machine); strings.Contains(text, "driver: old") {
		t.Errorf("driver 580 is described as old:\n%s", text)
	}
}

func TestBuiltInModels(t *testing.T) {
	for _, m := range catalog() {
		t.Run(m.Name, func(t *testing.T) {
			t.Parallel()
			// The description names the model only if discovery finds every fact of
			// the catalogue again, the profiles' names included.
			text := checkRoundTrip(t, discover(t, "node", "{count: 8, model: "+m.Name+"}"))
			if !strings.HasPrefix(text, "model: "+m.Name+"\n") || strings.Contains(text, "models:") {
				t.Errorf("the description does not use the built-in model:\n%s", text)
			}
		})
	}
}

func TestDocumentedFiles(t *testing.T) {
	page, err := os.ReadFile("../../../docs/simulation.md")
	if err != nil {
		t.Fatal(err)
	}
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	if len(examples) == 0 {
		t.Fatal("the page has no examples")
	}
	for _, example := range examples {
		t.Log(checkRoundTrip(t, discover(t, "node", example[1])))
	}
}
