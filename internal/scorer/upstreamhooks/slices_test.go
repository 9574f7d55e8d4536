package upstreamhooks

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-base/featuregate"
	configv1 "k8s.io/kube-scheduler/config/v1"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/scorer"
	"github.com/gpupack/gpupack/test/objects"
)

func TestSlicesArePackedOnlyIfNoPluginReadsThem(t *testing.T) {
	disabling := func(name string) configv1.PluginSet {
		return configv1.PluginSet{Disabled: []configv1.Plugin{{Name: name}}}
	}
	withArgs := func(plugin string, args runtime.Object) configv1.KubeSchedulerProfile {
		return configv1.KubeSchedulerProfile{
			PluginConfig: []configv1.PluginConfig{{Name: plugin, Args: runtime.RawExtension{Object: args}}},
		}
	}
	gpus := []configv1.ResourceSpec{{Name: string(schema.ResourceGPU), Weight: 1}}
	for name, test := range map[string]struct {
		profile    configv1.KubeSchedulerProfile
		gates      []featuregate.Feature
		wantPacked bool
	}{
		"defaults": {wantPacked: true},
		"stock profile": {
			profile: configv1.KubeSchedulerProfile{Plugins: &configv1.Plugins{MultiPoint: disabling(scorer.PackName)}},
		},
		"our DRA plugin alone": {
			profile: configv1.KubeSchedulerProfile{Plugins: &configv1.Plugins{PreFilter: disabling(scorer.PackName)}},
		},
		"fit scored by GPUs": {profile: withArgs(names.NodeResourcesFit, &configv1.NodeResourcesFitArgs{
			ScoringStrategy: &configv1.ScoringStrategy{Type: configv1.MostAllocated, Resources: gpus},
		})},
		"balance scored by GPUs": {profile: withArgs(names.NodeResourcesBalancedAllocation,
			&configv1.NodeResourcesBalancedAllocationArgs{Resources: gpus})},
		"devices that take a node's resources": {gates: []featuregate.Feature{features.DRANodeAllocatableResources}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, test.gates...)
			test.profile.SchedulerName = new(schema.SchedulerName)
			h.config.Profiles = []configv1.KubeSchedulerProfile{test.profile}
			h.create(objects.Slices("a", objects.Machine(t, objects.Pairs), false)[0])
			h.sync()
			stored, err := h.handle.SharedDRAManager().ResourceSlices().ListWithDeviceTaintRules()
			h.must(err)
			if packed := stored[0].Spec.Devices[0].Attributes == nil; packed != test.wantPacked {
				t.Errorf("packed is %v, want %v", packed, test.wantPacked)
			}
		})
	}
}

func TestTaintRulesApplyToPackedSlices(t *testing.T) {
	h := newHarness(t)
	slice := objects.Slices("a", objects.Machine(t, objects.Pairs), false)[0]
	taint := resourceapi.DeviceTaint{Key: "example.com/broken", Effect: resourceapi.DeviceTaintEffectNoSchedule}
	h.create(slice, &resourceapi.DeviceTaintRule{
		ObjectMeta: metav1.ObjectMeta{Name: "rule"},
		Spec: resourceapi.DeviceTaintRuleSpec{
			DeviceSelector: &resourceapi.DeviceTaintSelector{Device: &slice.Spec.Devices[2].Name}, Taint: taint,
		},
	})
	h.sync()
	got, err := observedManager{SharedDRAManager: h.handle.SharedDRAManager()}.ResourceSlices().ListWithDeviceTaintRules()
	h.must(err)
	want := slice.DeepCopy()
	want.Spec.Devices[2].Taints = []resourceapi.DeviceTaint{taint}
	if diff := cmp.Diff([]*resourceapi.ResourceSlice{want}, got); diff != "" {
		t.Errorf("upstream's plugin is shown (-want +got):\n%s", diff)
	}
}
