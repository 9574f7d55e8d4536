// Package config holds the node agents' settings: the config file of NVIDIA's
// device plugin, the keys that gpupack adds to it, and the flags and
// environment variables that override it.
package config

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Version is the only version of the config file.
const Version = "v1"

// Config is the content of a config file.
type Config struct {
	Version   string    `yaml:"version"`
	Flags     Flags     `yaml:"flags"`
	Resources Resources `yaml:"resources"`
	Sharing   Sharing   `yaml:"sharing"`
	IMEX      IMEX      `yaml:"imex"`

	// Hide lists the GPUs that Kubernetes is not offered.
	Hide   []DeviceRef `yaml:"hide"`
	Health Health      `yaml:"health"`

	// HostRoot is where the host's / is mounted, if it is. No file can set it.
	HostRoot string `yaml:"-"`
}

// Flags holds the settings that have a command-line flag too.
type Flags struct {
	MIGStrategy       MIGStrategy `yaml:"migStrategy"`
	FailOnInitError   bool        `yaml:"failOnInitError"`
	DriverRoot        string      `yaml:"nvidiaDriverRoot"`
	DevRoot           string      `yaml:"nvidiaDevRoot"`
	GDRCopy           bool        `yaml:"gdrcopyEnabled"`
	GDS               bool        `yaml:"gdsEnabled"`
	MOFED             bool        `yaml:"mofedEnabled"`
	DiscoveryStrategy string      `yaml:"deviceDiscoveryStrategy"`
	Plugin            Plugin      `yaml:"plugin"`
	GFD               GFD         `yaml:"gfd"`
	MPSRoot           string      `yaml:"mpsRoot"`

	// UseNodeFeatureAPI has no effect. NVIDIA's charts set it whether or not it is used.
	UseNodeFeatureAPI bool `yaml:"useNodeFeatureAPI"`
}

// MIGStrategy is how MIG devices are offered.
type MIGStrategy string

// The MIG strategies.
const (
	MIGNone   MIGStrategy = "none"
	MIGSingle MIGStrategy = "single"
	MIGMixed  MIGStrategy = "mixed"
)

// Plugin says how devices are handed to containers.
type Plugin struct {
	PassDeviceSpecs     bool                  `yaml:"passDeviceSpecs"`
	ListStrategies      ListStrategies        `yaml:"deviceListStrategy"`
	IDStrategy          IDStrategy            `yaml:"deviceIDStrategy"`
	CDIAnnotationPrefix string                `yaml:"cdiAnnotationPrefix"`
	HookPath            string                `yaml:"nvidiaCTKPath"`
	ContainerDriverRoot string                `yaml:"containerDriverRoot"`
	SharedPolicy        v1alpha1.SharedPolicy `yaml:"sharedDevicesAllocationPolicy"`
}

// ListStrategy is a way of telling the container runtime which devices to add.
type ListStrategy string

// The device list strategies.
const (
	ListEnvVar         ListStrategy = "envvar"
	ListVolumeMounts   ListStrategy = "volume-mounts"
	ListCDIAnnotations ListStrategy = "cdi-annotations"
	ListCDICRI         ListStrategy = "cdi-cri"
)

// ListStrategies is written as one strategy or as a list of them.
type ListStrategies []ListStrategy

// Has reports whether any of the given strategies is on.
func (l ListStrategies) Has(strategies ...ListStrategy) bool {
	return slices.ContainsFunc(l, func(s ListStrategy) bool { return slices.Contains(strategies, s) })
}

// UnmarshalYAML implements [yaml.Unmarshaler].
func (l *ListStrategies) UnmarshalYAML(node *yaml.Node) error {
	words, err := unmarshalWords[ListStrategy](node)
	*l = words
	return err
}

// IDStrategy is how devices are named to the container runtime.
type IDStrategy string

// The device ID strategies.
const (
	IDUUID  IDStrategy = "uuid"
	IDIndex IDStrategy = "index"
)

// GFD holds GPU Feature Discovery's settings.
type GFD struct {
	NoTimestamp     bool   `yaml:"noTimestamp"`
	MachineTypeFile string `yaml:"machineTypeFile"`
	Oneshot         bool   `yaml:"oneshot"`

	// Labels are written to the Node as soon as they change, so these have no
	// effect.
	SleepInterval string `yaml:"sleepInterval"`
	OutputFile    string `yaml:"outputFile"`
}

// Resources names resources by GPU model and by MIG profile. The first pattern
// that matches wins.
type Resources struct {
	GPUs []NamedPattern `yaml:"gpus"`
	MIG  []NamedPattern `yaml:"mig"`
}

// NamedPattern gives a resource name to the devices that match a pattern.
type NamedPattern struct {
	Pattern Pattern      `yaml:"pattern"`
	Name    ResourceName `yaml:"name"`
}

// Sharing says which devices are offered more than once.
type Sharing struct {
	TimeSlicing TimeSlicing `yaml:"timeSlicing"`
	// MPS outranks TimeSlicing, as with NVIDIA's plugin.
	MPS *MPS `yaml:"mps"`
}

// TimeSlicing offers devices as several replicas each.
type TimeSlicing struct {
	RenameByDefault            bool             `yaml:"renameByDefault"`
	FailRequestsGreaterThanOne bool             `yaml:"failRequestsGreaterThanOne"`
	Resources                  []SlicedResource `yaml:"resources"`
}

// SlicedResource shares some or all devices of a resource.
type SlicedResource struct {
	Name    ResourceName   `yaml:"name"`
	Rename  ResourceName   `yaml:"rename"`
	Devices DeviceSelector `yaml:"devices"`
	// Replicas of 1 leaves the devices unshared.
	Replicas int `yaml:"replicas"`
}

// IMEX lists the channels through which GPUs of different nodes share memory.
type IMEX struct {
	// ChannelIDs are given to every GPU container. The list is empty or [0].
	ChannelIDs []int `yaml:"channelIDs"`
	// Required makes a channel that the node lacks an error. Otherwise it is
	// left out.
	Required bool `yaml:"required"`
}

// Health overrides what counts as a fault.
type Health struct {
	// Ignore lists XIDs that do not withdraw a GPU.
	Ignore XIDSet `yaml:"ignoreXIDs"`
	// Fault lists XIDs that withdraw a GPU. It outranks Ignore.
	Fault XIDSet `yaml:"faultXIDs"`
	// RecurrenceLimit is how many times a GPU may become unhealthy in a day before
	// it stays withdrawn. Zero is no limit.
	RecurrenceLimit int `yaml:"recurrenceLimit"`
}

// Default returns NVIDIA's defaults, and ours for the keys that we add.
func Default() *Config {
	return &Config{
		Version: Version,
		Flags: Flags{
			MIGStrategy:       MIGNone,
			FailOnInitError:   true,
			DriverRoot:        "/",
			DiscoveryStrategy: "auto",
			MPSRoot:           "/run/nvidia/mps",
			Plugin: Plugin{
				ListStrategies:      ListStrategies{ListEnvVar},
				IDStrategy:          IDUUID,
				CDIAnnotationPrefix: "cdi.k8s.io/",
				HookPath:            "/usr/bin/nvidia-ctk",
				ContainerDriverRoot: "/driver-root",
				SharedPolicy:        v1alpha1.SharedDistributed,
			},
		},
		Health: Health{RecurrenceLimit: 3},
	}
}

// Hides reports whether the GPU is kept from Kubernetes: because the config lists it, or
// because it only drives a DGX Station's screen. NVIDIA's plugin leaves that card out too.
func (c *Config) Hides(g gpu.GPU) bool {
	return strings.TrimPrefix(g.Product, "NVIDIA ") == "DGX Display" || anyNames(c.Hide, g, nil)
}
