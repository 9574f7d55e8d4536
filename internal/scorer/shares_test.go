package scorer

import (
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	configv1 "k8s.io/kube-scheduler/config/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestAShareWithoutItsClaimFitsNowhere(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("node", objects.Pairs)
	for field, option := range map[string]lab.PodOption{
		"gpupack.io/gpu-memory": lab.GPUMemory("1Gi"), "gpu-fraction": lab.Annotated("gpu-fraction", "0.5"),
	} {
		if got := h.try(newPod("pod", lab.Packed, option)).reasons[""]; !strings.Contains(got, field) {
			t.Errorf("a pod with %s is refused because %q", field, got)
		}
	}
}

func TestShareLimitsAreIgnoredOnlyBesideGPUPack(t *testing.T) {
	own := &configv1.NodeResourcesFitArgs{IgnoredResources: []string{"example.com/own"}}
	config := &configv1.KubeSchedulerConfiguration{Profiles: []configv1.KubeSchedulerProfile{
		{PluginConfig: []configv1.PluginConfig{{Name: upstreamFitName, Args: runtime.RawExtension{Object: own}}}},
		{Plugins: &configv1.Plugins{MultiPoint: configv1.PluginSet{Disabled: []configv1.Plugin{{Name: PackName}}}}},
	}}
	SetDefaults(config)
	SetDefaults(config)
	want := []string{"example.com/own", string(schema.ResourceGPUMemory), string(schema.ResourceGPUCompute)}
	if !slices.Equal(own.IgnoredResources, want) {
		t.Errorf("got %q, want %q", own.IgnoredResources, want)
	}
	if got := config.Profiles[1].PluginConfig; len(got) > 0 {
		t.Errorf("a profile without GPUPack got %+v", got)
	}
}
