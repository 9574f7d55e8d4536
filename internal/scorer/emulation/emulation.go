// Package emulation makes the scheduler emulate the cluster's Kubernetes release, and
// turns on the feature gates whose APIs the cluster serves.
package emulation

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
	"k8s.io/client-go/rest"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/compatibility"
	"k8s.io/component-base/featuregate"
	baseversion "k8s.io/component-base/version"
	"k8s.io/klog/v2"
)

const (
	emulatedVersionFlag = "emulated-version"
	featureGatesFlag    = "feature-gates"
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

// unusableAPIs says, by feature gate, why the scheduler cannot list the gate's API.
type unusableAPIs map[featuregate.Feature]error

var gatedAPIs = []gatedAPI{
	{
		"GenericWorkload",
		schema.GroupVersionResource{Group: "scheduling.k8s.io", Version: "v1beta1", Resource: "podgroups"},
		version.MajorMinor(1, 37),
	},
	{
		"DRADeviceTaintRules",
		schema.GroupVersionResource{Group: "resource.k8s.io", Version: "v1", Resource: "devicetaintrules"},
		version.MajorMinor(1, 37),
	},
	{
		"CompositePodGroup",
		schema.GroupVersionResource{Group: "scheduling.k8s.io", Version: "v1alpha3", Resource: "compositepodgroups"},
		nil,
	},
}

// NewestKubernetes is the release whose scheduler is built in.
func NewestKubernetes() *version.Version {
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

// Follower makes the scheduler behave as the cluster's own does, in all that no
// flag has pinned.
type Follower struct {
	cluster *controlPlane
	// pinnedRelease is nil unless a flag names one.
	pinnedRelease *version.Version
	pinnedGates   []featuregate.Feature
	// gatePrefix is how the flags name the component, which must not be mixed.
	gatePrefix string

	// current and unusable are as they were when the scheduler started.
	current  emulation
	unusable unusableAPIs
}

// Follow sets --emulated-version and --feature-gates to match the cluster, except
// where the flags already name a value.
func Follow(ctx context.Context, config *rest.Config, flags *pflag.FlagSet) (*Follower, error) {
	cluster, err := newControlPlane(config)
	if err != nil {
		return nil, err
	}
	f := &Follower{cluster: cluster}
	if err := f.readPins(flags); err != nil {
		return nil, err
	}
	if f.current, f.unusable, err = f.detect(ctx); err != nil {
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

func (f *Follower) readPins(flags *pflag.FlagSet) error {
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

// detect returns what the scheduler would start with now, and why it could not
// read each gated API that it could not.
func (f *Follower) detect(ctx context.Context) (emulation, unusableAPIs, error) {
	servers, unusable, err := f.cluster.probe(ctx)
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

// CheckGates fails if a flag has turned on a gate whose API is unusable. It logs why
// each gate that follows the cluster is off.
func (f *Follower) CheckGates(logger klog.Logger, gates featuregate.FeatureGate) error {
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

// WaitForChange returns when the cluster has changed for good, or ctx has ended.
// Gates cannot be changed in a running scheduler, so it must then start again.
func (f *Follower) WaitForChange(ctx context.Context, interval time.Duration) {
	logger := klog.FromContext(ctx)
	last, inARow := f.current, 0
	// The poll fails only when ctx ends.
	_ = wait.PollUntilContextCancel(ctx, interval, false, func(ctx context.Context) (bool, error) {
		found, _, err := f.detect(ctx)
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
		logger.Info("The cluster has changed; exiting in order to be restarted",
			"from", f.current.String(), "to", found.String())
		return true, nil
	})
}

// oldestToEmulate keeps to Kubernetes' rule that no scheduler is newer than any
// API server.
func oldestToEmulate(servers []*apiversion.Info) (*version.Version, error) {
	oldest := NewestKubernetes()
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
	major, minor := cmp.Or(server.EmulationMajor, server.Major), cmp.Or(server.EmulationMinor, server.Minor)
	cluster, err := version.ParseMajorMinor(major + "." + strings.TrimSuffix(minor, "+"))
	if err != nil {
		return nil, fmt.Errorf("reading the API server's version (set --%s instead): %w", emulatedVersionFlag, err)
	}
	newest := NewestKubernetes()
	if oldest := newest.SubtractMinor(olderMinors); cluster.LessThan(oldest) {
		return nil, fmt.Errorf("the cluster runs Kubernetes %s, and topo-scorer needs %s or later", cluster, oldest)
	}
	if cluster.GreaterThan(newest) {
		return newest, nil
	}
	return cluster, nil
}
