package scorer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1validation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	configv1 "k8s.io/kube-scheduler/config/v1"
	"sigs.k8s.io/json"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

const (
	// These are the name and default weight of the plugin that GPUPackDynamicResources replaces.
	upstreamDRAName   = "DynamicResources"
	upstreamDRAWeight = 2
	upstreamFitName   = "NodeResourcesFit"
	// labelRack is in common use. Kubernetes defines no label for racks.
	labelRack       = "topology.kubernetes.io/rack"
	maxDomainLabels = 8
)

// SetDefaults enables gpupack's plugins and names its scheduler, where the config does not say otherwise.
func SetDefaults(config *configv1.KubeSchedulerConfiguration) {
	// Upstream's default would compete for the lease of the cluster's own scheduler.
	config.LeaderElection.ResourceName = cmp.Or(config.LeaderElection.ResourceName, schema.SchedulerName)
	if len(config.Profiles) == 0 {
		config.Profiles = make([]configv1.KubeSchedulerProfile, 1)
	}
	if len(config.Profiles) == 1 && config.Profiles[0].SchedulerName == nil {
		config.Profiles[0].SchedulerName = new(schema.SchedulerName)
	}
	for i := range config.Profiles {
		profile := &config.Profiles[i]
		if profile.Plugins == nil {
			profile.Plugins = &configv1.Plugins{}
		}
		enablePlugins(profile.Plugins)
		if listed(profile.Plugins.MultiPoint.Enabled, PackName) {
			ignoreShareLimits(profile)
		}
	}
}

// ignoreShareLimits keeps NodeResourcesFit from looking for a share's limits on nodes, which have none. GPUPack
// refuses a pod that has such a limit and no claim for it.
func ignoreShareLimits(profile *configv1.KubeSchedulerProfile) {
	i := slices.IndexFunc(profile.PluginConfig, func(c configv1.PluginConfig) bool { return c.Name == upstreamFitName })
	if i < 0 {
		i = len(profile.PluginConfig)
		profile.PluginConfig = append(profile.PluginConfig, configv1.PluginConfig{Name: upstreamFitName})
	}
	config := &profile.PluginConfig[i].Args
	if config.Object == nil {
		args := &configv1.NodeResourcesFitArgs{}
		args.SetGroupVersionKind(configv1.SchemeGroupVersion.WithKind(upstreamFitName + "Args"))
		config.Object = args
	}
	args, ok := config.Object.(*configv1.NodeResourcesFitArgs)
	for _, name := range []corev1.ResourceName{schema.ResourceGPUMemory, schema.ResourceGPUCompute} {
		if ok && !slices.Contains(args.IgnoredResources, string(name)) {
			args.IgnoredResources = append(args.IgnoredResources, string(name))
		}
	}
}

// enablePlugins adds gpupack's plugins to a profile that has not disabled them.
func enablePlugins(plugins *configv1.Plugins) {
	all := &plugins.MultiPoint
	if listed(all.Disabled, PackName) || listed(all.Disabled, "*") {
		return
	}
	all.Enabled = withPlugin(all.Enabled, configv1.Plugin{Name: PackName})
	if !listed(all.Disabled, JobsName) {
		all.Enabled = withPlugin(all.Enabled, configv1.Plugin{Name: JobsName})
	}
	dra := configv1.Plugin{Name: DynamicResourcesName}
	all.Enabled = withPlugin(all.Enabled, configv1.Plugin{Name: dra.Name, Weight: new(int32(upstreamDRAWeight))})
	all.Disabled = withPlugin(all.Disabled, configv1.Plugin{Name: upstreamDRAName})
	// Freeing a pod's own idle claims comes before preempting other pods.
	plugins.PostFilter.Enabled = withPlugin(plugins.PostFilter.Enabled, dra)
	plugins.PodGroupPostFilter.Enabled = withPlugin(plugins.PodGroupPostFilter.Enabled, dra)
	// GPUPack has to see the nodes before preemption empties them.
	plugins.PodGroupPostFilter.Enabled = withPlugin(plugins.PodGroupPostFilter.Enabled, configv1.Plugin{Name: PackName})
}

func listed(plugins []configv1.Plugin, name string) bool {
	return slices.ContainsFunc(plugins, func(p configv1.Plugin) bool { return p.Name == name })
}

func withPlugin(plugins []configv1.Plugin, plugin configv1.Plugin) []configv1.Plugin {
	if listed(plugins, plugin.Name) {
		return plugins
	}
	return append(plugins, plugin)
}

// settings is GPUPackArgs, checked and defaulted.
type settings struct {
	policy allocator.Policy
	// domainLabels starts with the label of NVLink cliques.
	domainLabels []string
}

func parseArgs(object runtime.Object) (settings, error) {
	parsed := settings{
		policy:       allocator.BestFit,
		domainLabels: []string{schema.LabelClique, labelRack, corev1.LabelTopologyZone},
	}
	if object == nil {
		return parsed, nil
	}
	var args v1alpha1.GPUPackArgs
	if err := decodeArgs(object, &args); err != nil {
		return settings{}, err
	}
	path := field.NewPath("args")
	var faults field.ErrorList
	if want := v1alpha1.GroupVersion.String(); args.APIVersion != want {
		faults = append(faults, field.NotSupported(path.Child("apiVersion"), args.APIVersion, []string{want}))
	}
	if args.Kind != v1alpha1.KindGPUPackArgs {
		faults = append(faults, field.NotSupported(path.Child("kind"), args.Kind, []string{v1alpha1.KindGPUPackArgs}))
	}
	if args.Policy != "" {
		var err error
		if parsed.policy, err = allocator.ParsePolicy(args.Policy); err != nil {
			faults = append(faults, field.Invalid(path.Child("policy"), field.OmitValueType{}, err.Error()))
		}
	}
	if args.DomainLabels != nil {
		parsed.domainLabels = append([]string{schema.LabelClique}, args.DomainLabels...)
		faults = append(faults, validateDomainLabels(args.DomainLabels, path.Child("domainLabels"))...)
	}
	return parsed, faults.ToAggregate()
}

func validateDomainLabels(keys []string, path *field.Path) field.ErrorList {
	if len(keys) > maxDomainLabels {
		return field.ErrorList{field.TooMany(path, len(keys), maxDomainLabels)}
	}
	var faults field.ErrorList
	for i, key := range keys {
		faults = append(faults, metav1validation.ValidateLabelName(key, path.Index(i))...)
		if key == schema.LabelClique || key == corev1.LabelHostname {
			faults = append(faults, field.Invalid(path.Index(i), key, "nodes and cliques always come first: leave it out"))
		} else if slices.Contains(keys[:i], key) {
			faults = append(faults, field.Duplicate(path.Index(i), key))
		}
	}
	return faults
}

// decodeArgs refuses unknown and repeated fields, which the framework's own
// decoder lets through.
func decodeArgs[T any](object runtime.Object, into *T) error {
	raw, ok := object.(*runtime.Unknown)
	if !ok {
		return fmt.Errorf("args: unexpected type %T", object)
	}
	faults, err := json.UnmarshalStrict(raw.Raw, into)
	if err = errors.Join(append(faults, err)...); err != nil {
		return fmt.Errorf("args: %w", err)
	}
	return nil
}
