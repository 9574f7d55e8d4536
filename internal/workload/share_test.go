package workload_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/test/lab"
)

func TestParseShare(t *testing.T) {
	for name, want := range map[string]workload.Share{
		"gpupack-share-10240mi":   {Count: 1, MemoryBytes: 10 << 30},
		"gpupack-share-250000ppm": {Count: 1, Millionths: 250000},
		"gpupack-share-whole-x2-compute30-numa-on77": {
			Count: 2, Millionths: workload.WholeGPU, ComputePercent: 30, OneNUMANode: true, Selection: "77",
		},
	} {
		want.Template = name
		if got, ok := workload.ParseShare(name); !ok || got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
	for _, name := range []string{
		"share-10240mi", "gpupack-share-0mi", "gpupack-share-1mi-x0", "gpupack-share-1mi-trial", "gpupack-share-99999999999999mi",
	} {
		if got, ok := workload.ParseShare(name); ok {
			t.Errorf("%s was read as %+v", name, got)
		}
	}
}

func TestShareCoversLimits(t *testing.T) {
	for _, test := range []struct {
		share, limits string
		want          bool
	}{
		{"2048mi", "gpupack.io/gpu-memory: 2Gi", true},
		{"2048mi", "gpupack.io/gpu-memory: 3Gi", false},
		{"2048mi", "gpupack.io/gpu-memory: 2Gi, gpupack.io/gpu-compute: 1", false},
		{"2048mi-x2", "nvidia.com/gpu: 2, nvidia.com/gpumem: 2048", true},
		{"2048mi", "nvidia.com/gpu: 2, nvidia.com/gpumem: 1024", false},
		{"2048mi", "nvidia.com/gpumem: 2049", false},
		{"2048mi", "nvidia.com/gpumem: 2048, nvidia.com/gpucores: 10", false},
		{"2048mi", "nvidia.com/gpu: 1", false},
		{"500000ppm", "nvidia.com/gpumem-percentage: 50", true},
		{"500000ppm", "nvidia.com/gpumem-percentage: 51", false},
		{"500000ppm", "cpu: 1", true},
		{"whole", "nvidia.com/gpu: 1, nvidia.com/gpumem: 2048, nvidia.com/gpucores: 100", true},
	} {
		var limits corev1.ResourceList
		if err := yaml.Unmarshal([]byte("{"+test.limits+"}"), &limits); err != nil {
			t.Fatal(err)
		}
		if share, _ := workload.ParseShare("gpupack-share-" + test.share); share.Covers(limits) != test.want {
			t.Errorf("%s covers %s: want %t", test.share, test.limits, test.want)
		}
	}
}

func TestAShareNeedsItsClaim(t *testing.T) {
	memory, fraction := lab.GPUMemory("10Gi"), lab.Annotated("gpu-fraction", "0.5")
	claim := lab.ClaimTemplate("gpupack-share-10240mi")
	unused := func(pod *corev1.Pod) { pod.Spec.Containers[0].Resources.Claims = nil }
	for name, test := range map[string]struct {
		pod  *corev1.Pod
		want string
	}{
		"admitted":                  {lab.NewPod("", memory, claim), "<nil>"},
		"no claim":                  {lab.NewPod("", memory), "limit gpupack.io/gpu-memory"},
		"some other claim":          {lab.NewPod("", memory, lab.ClaimTemplate("nic")), "limit gpupack.io/gpu-memory"},
		"another container's claim": {lab.NewPod("", memory, claim, unused), "limit gpupack.io/gpu-memory"},
		"a fraction":                {lab.NewPod("", fraction, lab.Packed), "annotation gpu-fraction"},
		"an admitted fraction":      {lab.NewPod("", fraction, lab.Packed, claim), "<nil>"},
		"KAI's own pod":             {lab.NewPod("", fraction), "<nil>"},
	} {
		if got := fmt.Sprint(workload.CheckShares(test.pod)); !strings.Contains(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
		if extended := workload.RequestsOf(test.pod).Extended; len(extended) > 0 {
			t.Errorf("%s: it takes %v of its node", name, extended)
		}
	}
}
