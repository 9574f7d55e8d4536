package gfd

import (
	"maps"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func a100(profiles ...string) gpu.GPU {
	g := gpu.GPU{
		UUID: "GPU-a", Product: "NVIDIA A100-SXM4-40GB",
		MemoryBytes: 40960 << 20, ComputeCapability: gpu.Version{Major: 8},
		PCI: gpu.PCI{Class: gpu.PCIClassCompute}, MIG: gpu.MIG{Capable: true, Enabled: len(profiles) > 0},
	}
	for _, profile := range profiles {
		g.MIG.Instances = append(g.MIG.Instances, gpu.MIGInstance{
			Profile: profile, GPUInstanceSlices: 1, ComputeInstanceSlices: 1,
			Resources: gpu.MIGResources{MemoryBytes: 4864 << 20, Multiprocessors: 14, CopyEngines: 1},
		})
	}
	return g
}

func labelsOf(change func(*config.Config), machineType string, gpus ...gpu.GPU) map[string]string {
	cfg := config.Default()
	change(cfg)
	for i := range gpus {
		gpus[i].Index = i
	}
	short := map[string]string{}
	for key, value := range Labels(&gpu.Machine{Driver: gpu.Driver{Version: "550.107.02",
		CUDA: gpu.Version{Major: 12, Minor: 4}}, GPUs: gpus}, cfg, machineType) {
		short[strings.TrimPrefix(key, "nvidia.com/")] = value
	}
	return short
}

func TestPlainNode(t *testing.T) {
	want := map[string]string{
		"cuda.driver-version.full": "550.107.02", "cuda.driver-version.major": "550",
		"cuda.driver-version.minor": "107", "cuda.driver-version.revision": "02",
		"cuda.driver.major": "550", "cuda.driver.minor": "107", "cuda.driver.rev": "02",
		"cuda.runtime-version.full": "12.4", "cuda.runtime-version.major": "12", "cuda.runtime-version.minor": "4",
		"cuda.runtime.major": "12", "cuda.runtime.minor": "4",
		"gpu.product": "NVIDIA-A100-SXM4-40GB", "gpu.count": "2",
		"gpu.memory": "40960", "gpu.replicas": "1", "gpu.sharing-strategy": "none",
		"gpu.family": "ampere", "gpu.compute.major": "8", "gpu.compute.minor": "0",
		"gpu.machine": "Standard-PC-Q35-ICH9-2009", "gpu.mode": "compute",
		"mig.capable": "true", "mps.capable": "false", "vgpu.present": "false",
	}
	got := labelsOf(func(*config.Config) {}, "Standard PC (Q35 + ICH9, 2009)", a100(), a100())
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("labels (-want +got):\n%s", diff)
	}
}

func TestLabelsFollowTheConfig(t *testing.T) {
	strategy := func(s config.MIGStrategy) func(*config.Config) {
		return func(c *config.Config) { c.Flags.MIGStrategy = s }
	}
	sliced := func(rename bool) func(*config.Config) {
		return func(c *config.Config) {
			c.Sharing.TimeSlicing = config.TimeSlicing{
				RenameByDefault: rename, Resources: []config.SlicedResource{{Name: "gpu", Replicas: 4}},
			}
		}
	}
	t4 := gpu.GPU{UUID: "GPU-t", Product: "Tesla T4", ComputeCapability: gpu.Version{Major: 7, Minor: 5}, Clique: "c.1"}
	thor := gpu.GPU{
		UUID: "GPU-b", Product: "Thor", Architecture: "Blackwell", ComputeCapability: gpu.Version{Major: 11},
	}
	guest := gpu.GPU{UUID: "GPU-v", Product: "L40S-24C", Architecture: "Ada Lovelace", Brand: "Nvidia", Virtual: true}
	passedThrough := gpu.GPU{UUID: "GPU-p", Product: "A10", Brand: "NvidiaVWS"}
	for name, tc := range map[string]struct {
		change func(*config.Config)
		gpus   []gpu.GPU
		want   map[string]string
	}{
		"shared": {
			sliced(false), []gpu.GPU{t4}, map[string]string{
				"gpu.product": "Tesla-T4-SHARED", "gpu.count": "1",
				"gpu.replicas": "4", "gpu.sharing-strategy": "time-slicing",
			},
		},
		"renamed": {
			sliced(true), []gpu.GPU{t4}, map[string]string{
				"gpu.product": "Tesla-T4", "gpu.replicas": "4", "gpu.clique": "c.1", "gpu.machine": "unknown",
			},
		},
		"models": {
			strategy(config.MIGNone), []gpu.GPU{a100(), t4, t4},
			map[string]string{"gpu.product": "Tesla-T4", "gpu.count": "2", "gpu.family": "turing"},
		},
		"named family": {
			strategy(config.MIGNone), []gpu.GPU{thor}, map[string]string{"gpu.family": "blackwell"},
		},
		"family of two words": {
			strategy(config.MIGNone), []gpu.GPU{guest}, map[string]string{"gpu.family": "ada-lovelace"},
		},
		"vGPU": {strategy(config.MIGNone), []gpu.GPU{guest}, map[string]string{"vgpu.present": "true"}},
		"passthrough": {
			strategy(config.MIGNone), []gpu.GPU{passedThrough}, map[string]string{"vgpu.present": "false"},
		},
		"hidden": {
			func(c *config.Config) { c.Hide = []config.DeviceRef{"0"} },
			[]gpu.GPU{a100(), a100()}, map[string]string{"gpu.count": "1"},
		},
		"single": {strategy(config.MIGSingle), []gpu.GPU{a100("1g.5gb", "1g.5gb"), a100("1g.5gb")}, map[string]string{
			"mig.strategy": "single", "gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb",
			"gpu.count": "3", "gpu.replicas": "1", "gpu.memory": "4864", "gpu.slices.gi": "1",
		}},
		"single, not uniform": {strategy(config.MIGSingle), []gpu.GPU{a100("1g.5gb"), a100()}, map[string]string{
			"gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-INVALID", "gpu.count": "0",
			"gpu.memory": "0", "gpu.replicas": "0", "gpu.sharing-strategy": "",
		}},
		"mixed": {strategy(config.MIGMixed), []gpu.GPU{a100("1g.5gb", "1g.5gb", "1g.5gb+me")}, map[string]string{
			"mig.strategy": "mixed", "gpu.count": "1", "gpu.replicas": "0",
			"mig-1g.5gb.count": "2", "mig-1g.5gb.multiprocessors": "14",
			"mig-1g.5gb.me.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb.me", "mig-1g.5gb.me.engines.copy": "1",
		}},
	} {
		t.Run(name, func(t *testing.T) {
			got := labelsOf(tc.change, "", tc.gpus...)
			maps.DeleteFunc(got, func(key, _ string) bool { _, wanted := tc.want[key]; return !wanted })
			if diff := cmp.Diff(tc.want, got); diff != "" {
				t.Errorf("labels (-want +got):\n%s", diff)
			}
		})
	}
}

func FuzzAnyTextIsALabelValue(f *testing.F) {
	f.Add(" (To be filled by O.E.M.) ")
	f.Add(strings.Repeat("long näme ", 20))
	f.Fuzz(func(t *testing.T, text string) {
		if problems := validation.IsValidLabelValue(clean(text)); len(problems) > 0 {
			t.Errorf("%q: %v", clean(text), problems)
		}
	})
}
