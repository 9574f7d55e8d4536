package scorer

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/util/wait"
	apiversion "k8s.io/apimachinery/pkg/version"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/compatibility"
	"k8s.io/component-base/featuregate"
	baseversion "k8s.io/component-base/version"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/features"
)

const (
	emulatedVersionFlag = "emulated-version"
	featureGatesFlag    = "feature-gates"
	checkIntervalFlag   = "cluster-check-interval"
	// olderMinors is how far back a Kubernetes component can emulate.
	olderMinors = 3
	// confirmations is how many checks in a row must find the same change.
	confirmations = 3
)

// gatedAPI is a resource that the scheduler reads if a feature gate is on. It
// would wait forever for one that it cannot list.
type gatedAPI struct {
	gate     featuregate.Feature
	resource schema.GroupVersionResource
	// followedSince is the release from which the gate follows the cluster. It is
	// nil for an alpha gate, which only a flag turns on.
	followedSince *version.Version
}

var gatedAPIs = []gatedAPI{
	{
		features.GenericWorkload,
		schema.GroupVersionResource{Group: "scheduling.k8s.io", Version: "v1beta1", Resource: "podgroups"},
		version.MajorMinor(1, 37),
	},
	{
		features.DRADeviceTaintRules,
		schema.GroupVersionResource{Group: "resource.k8s.io", Version: "v1", Resource: "devicetaintrules"},
		version.MajorMinor(1, 37),
	},
	{
		features.CompositePodGroup,
		schema.GroupVersionResource{Group: "scheduling.k8s.io", Version: "v1alpha3", Resource: "compositepodgroups"},
		nil,
	},
}

// newestKubernetes is the release whose scheduler is built in.
func newestKubernetes() *version.Version {
	return version.MustParse(baseversion.DefaultKubeBinaryVersion)
}

// emulation is the release and the feature gates with which the scheduler runs.
type emulation struct {
	release *version.Version
	// gates has only those that follow the cluster.
	gates map[featuregate.Feature]bool
}

func (e emulation) equal(other emulation) bool {
	return e.release.EqualTo(other.release) && maps.Equal(e.gates, other.gates)
}

func (e emulation) String() string { return fmt.Sprintf("Kubernetes %s with %v", e.release, e.gates) }

// follower makes the scheduler behave as the cluster's own does, in all that no
// flag has pinned.
type follower struct {
	cluster *controlPlane
	// pinnedRelease is nil unless a flag names one.
	pinnedRelease *version.Version
	pinnedGates   []featuregate.Feature
	// gatePrefix is how the flags name the component, which must not be mixed.
	gatePrefix string

	// current is what the scheduler started with, and unusable why each gate's API was.
	current  emulation
	unusable map[featuregate.Feature]error
}

// followCluster adds to the flags what the cluster calls for.
func followCluster(ctx context.Context, cluster *controlPlane, flags *pflag.FlagSet) (*follower, error) {
	f := &follower{cluster: cluster}
	if err := f.readPins(flags); err != nil {
		return nil, err
	}
	var err error
	if f.current, f.unusable, err = f.look(ctx); err != nil {
		return nil, err
	}
	for gate, on := range f.current.gates {
		if err := flags.Set(featureGatesFlag, fmt.Sprintf("%s%s=%t", f.gatePrefix, gate, on)); err != nil {
			return nil, err
		}
	}
	if f.pinnedRelease != nil {
		return f, nil
	}
	return f, flags.Set(emulatedVersionFlag, f.current.release.String())
}

func (f *follower) readPins(flags *pflag.FlagSet) error {
	releases, err := flags.GetStringSlice(emulatedVersionFlag)
	if err != nil {
		return err
	}
	for _, text := range releases {
		// A component's name may come first. The scheduler refuses any but its own later.
		if f.pinnedRelease, err = version.ParseMajorMinor(text[strings.Index(text, "=")+1:]); err != nil {
			return fmt.Errorf("--%s: %w", emulatedVersionFlag, err)
		}
	}
	gates, ok := flags.Lookup(featureGatesFlag).Value.(*cliflag.ColonSeparatedMultimapStringString)
	if !ok {
		return fmt.Errorf("--%s has an unexpected type", featureGatesFlag)
	}
	for component, settings := range *gates.Multimap {
		if component == compatibility.DefaultKubeComponent {
			f.gatePrefix = component + ":"
		}
		for _, setting := range settings {
			name, _, _ := strings.Cut(setting, "=")
			f.pinnedGates = append(f.pinnedGates, featuregate.Feature(strings.TrimSpace(name)))
		}
	}
	return nil
}

// look returns what the scheduler would start with now, and why it could not
// read each gated API that it could not.
func (f *follower) look(ctx context.Context) (emulation, map[featuregate.Feature]error, error) {
	servers, unusable, err := f.cluster.survey(ctx)
	if err != nil {
		return emulation{}, nil, err
	}
	e := emulation{release: f.pinnedRelease, gates: map[featuregate.Feature]bool{}}
	if e.release == nil {
		if e.release, err = oldestToEmulate(servers); err != nil {
			return emulation{}, nil, err
		}
	}
	for _, api := range gatedAPIs {
		if api.followedSince != nil && e.release.AtLeast(api.followedSince) && !slices.Contains(f.pinnedGates, api.gate) {
			e.gates[api.gate] = unusable[api.gate] == nil
		}
	}
	return e, unusable, nil
}

// checkGates refuses a gate that a flag has turned on in vain, and logs why any
// that follows the cluster is off.
func (f *follower) checkGates(logger klog.Logger, gates featuregate.FeatureGate) error {
	for _, api := range gatedAPIs {
		reason := f.unusable[api.gate]
		_, follows := f.current.gates[api.gate]
		switch {
		case reason == nil:
		case gates.Enabled(api.gate):
			return fmt.Errorf("the flags turn on the feature gate %s, but %w", api.gate, reason)
		case follows:
			logger.Info("A feature gate is off", "gate", api.gate, "reason", reason.Error())
		}
	}
	return nil
}

// awaitChange returns when the cluster has changed for good, or ctx has ended.
// Gates cannot be changed in a running scheduler, so it must then start again.
func (f *follower) awaitChange(ctx context.Context, interval time.Duration) {
	logger := klog.FromContext(ctx)
	last, inARow := f.current, 0
	_ = wait.PollUntilContextCancel(ctx, interval, false, func(ctx context.Context) (bool, error) { // It fails only with ctx.
		found, _, err := f.look(ctx)
		if err != nil {
			logger.V(2).Info("Cannot check the cluster's release and APIs", "err", err)
			return false, nil
		}
		if !found.equal(last) {
			last, inARow = found, 0
		}
		inARow++
		if found.equal(f.current) || inARow < confirmations {
			return false, nil
		}
		logger.Info("The cluster has changed; exiting in order to be restarted", "from", f.current.String(), "to", found.String())
		return true, nil
	})
}

// oldestToEmulate keeps to Kubernetes' rule that no scheduler is newer than any
// API server.
func oldestToEmulate(servers []*apiversion.Info) (*version.Version, error) {
	oldest := newestKubernetes()
	for _, server := range servers {
		release, err := versionToEmulate(server)
		if err != nil {
			return nil, err
		}
		if release.LessThan(oldest) {
			oldest = release
		}
	}
	return oldest, nil
}

func versionToEmulate(server *apiversion.Info) (*version.Version, error) {
	// An API server can itself emulate an older release, and managed ones
	// report a minor such as "34+".
	text := cmp.Or(server.EmulationMajor, server.Major) + "." + strings.TrimSuffix(cmp.Or(server.EmulationMinor, server.Minor), "+")
	cluster, err := version.ParseMajorMinor(text)
	if err != nil {
		return nil, fmt.Errorf("reading the API server's version (set --%s instead): %w", emulatedVersionFlag, err)
	}
	newest := newestKubernetes()
	if oldest := newest.SubtractMinor(olderMinors); cluster.LessThan(oldest) {
		return nil, fmt.Errorf("the cluster runs Kubernetes %s, and %s needs %s or later", cluster, commandName, oldest)
	}
	if cluster.GreaterThan(newest) {
		return newest, nil
	}
	return cluster, nil
}
