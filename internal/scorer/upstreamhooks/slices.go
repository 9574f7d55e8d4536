package upstreamhooks

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/informers"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/apis/config"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"
	schedulerutil "k8s.io/kubernetes/pkg/scheduler/util"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/scorer"
)

// PackSlices has the scheduler store the GPU driver's slices packed, unless some plugin reads
// their devices from the scheduler's own list. It must be called before the informers are started.
func PackSlices(
	logger klog.Logger, sched *scheduler.Scheduler, profiles []config.KubeSchedulerProfile,
	factory informers.SharedInformerFactory,
) error {
	if !utilfeature.DefaultFeatureGate.Enabled(features.DynamicResourceAllocation) {
		return nil
	}
	for i := range profiles {
		name := profiles[i].SchedulerName
		if plugin := sliceReader(sched.Profiles[name].ListPlugins(), profiles[i].PluginConfig); plugin != "" {
			logger.Info("Keeping ResourceSlices in full, which takes more memory, since a plugin reads them all",
				"profile", name, "plugin", plugin)
			return nil
		}
	}
	return factory.Resource().V1().ResourceSlices().Informer().SetTransform(informer.PackGPUSlices)
}

// sliceReader names a plugin of a profile that reads devices from the scheduler's list of slices, or is "".
func sliceReader(plugins *config.Plugins, args []config.PluginConfig) string {
	position := func(name string) int {
		return slices.IndexFunc(plugins.PreFilter.Enabled, func(p config.Plugin) bool { return p.Name == name })
	}
	if position(names.DynamicResources) >= 0 {
		return names.DynamicResources
	}
	if dra, pack := position(scorer.DynamicResourcesName), position(scorer.PackName); dra >= 0 {
		// Ours is shown only the slices that it needs if GPUPack has run before it.
		if pack < 0 || pack > dra || utilfeature.DefaultFeatureGate.Enabled(features.DRANodeAllocatableResources) {
			return scorer.DynamicResourcesName
		}
	}
	for _, plugin := range args {
		if slices.ContainsFunc(scoredResources(&plugin), mayBeServedByDRA) {
			return plugin.Name
		}
	}
	return ""
}

// scoredResources returns the resources by which a plugin scores. It counts devices for those that DRA serves.
func scoredResources(plugin *config.PluginConfig) []config.ResourceSpec {
	switch args := plugin.Args.(type) {
	case *config.NodeResourcesFitArgs:
		return ptr.Deref(args.ScoringStrategy, config.ScoringStrategy{}).Resources
	case *config.NodeResourcesBalancedAllocationArgs:
		return args.Resources
	default:
		return nil
	}
}

func mayBeServedByDRA(resource config.ResourceSpec) bool {
	return schedulerutil.IsDRAExtendedResourceName(corev1.ResourceName(resource.Name))
}

// ResourceSlices keeps upstream's DRA plugin from ever seeing a packed slice.
func (m observedManager) ResourceSlices() fwk.ResourceSliceLister {
	return expandingLister{m.SharedDRAManager.ResourceSlices()}
}

type expandingLister struct{ stored fwk.ResourceSliceLister }

func (l expandingLister) ListWithDeviceTaintRules() ([]*resourceapi.ResourceSlice, error) {
	stored, err := l.stored.ListWithDeviceTaintRules()
	expanded := make([]*resourceapi.ResourceSlice, len(stored))
	for i, slice := range stored {
		expanded[i] = compact.Unpack(slice)
	}
	return expanded, err
}
