// Package config holds the node agents' settings: the config file of NVIDIA's
// device plugin, the keys that gpupack adds to it, and the flags and
// environment variables that override it.
package config

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Version is the only version of the config file.
const Version = "v1"

// Config is the content of a config file.
type Config struct {
	Version   string    `json:"version"`
	Flags     Flags     `json:"flags"`
	Resources Resources `json:"resources"`
	Sharing   Sharing   `json:"sharing"`
	IMEX      IMEX      `json:"imex"`

	// Hide lists the GPUs that Kubernetes is not offered.
	Hide   []DeviceRef `json:"hide"`
	Health Health      `json:"health"`
}

// Flags holds the settings that have a command-line flag too.
type Flags struct {
	MIGStrategy       MIGStrategy `json:"migStrategy"`
	FailOnInitError   bool        `json:"failOnInitError"`
	DriverRoot        string      `json:"nvidiaDriverRoot"`
	DevRoot           string      `json:"nvidiaDevRoot"`
	GDRCopy           bool        `json:"gdrcopyEnabled"`
	GDS               bool        `json:"gdsEnabled"`
	MOFED             bool        `json:"mofedEnabled"`
	DiscoveryStrategy string      `json:"deviceDiscoveryStrategy"`
	Plugin            Plugin      `json:"plugin"`
	GFD               GFD         `json:"gfd"`

	// NVIDIA's charts set these whether or not they are used. They have no
	// effect here.
	MPSRoot           string `json:"mpsRoot"`
	UseNodeFeatureAPI bool   `json:"useNodeFeatureAPI"`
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
	PassDeviceSpecs     bool                  `json:"passDeviceSpecs"`
	ListStrategies      ListStrategies        `json:"deviceListStrategy"`
	IDStrategy          IDStrategy            `json:"deviceIDStrategy"`
	CDIAnnotationPrefix string                `json:"cdiAnnotationPrefix"`
	HookPath            string                `json:"nvidiaCTKPath"`
	ContainerDriverRoot string                `json:"containerDriverRoot"`
	SharedPolicy        v1alpha1.SharedPolicy `json:"sharedDevicesAllocationPolicy"`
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

// UnmarshalJSON implements [json.Unmarshaler].
func (l *ListStrategies) UnmarshalJSON(data []byte) error {
	words, err := unmarshalWords[ListStrategy](data)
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
	NoTimestamp     bool   `json:"noTimestamp"`
	MachineTypeFile string `json:"machineTypeFile"`
	Oneshot         bool   `json:"oneshot"`

	// Labels are written to the Node as soon as they change, so these have no
	// effect.
	SleepInterval json.RawMessage `json:"sleepInterval"`
	OutputFile    string          `json:"outputFile"`
}

// Resources names resources by GPU model and by MIG profile. The first pattern
// that matches wins.
type Resources struct {
	GPUs []NamedPattern `json:"gpus"`
	MIG  []NamedPattern `json:"mig"`
}

// NamedPattern gives a resource name to the devices that match a pattern.
type NamedPattern struct {
	Pattern Pattern      `json:"pattern"`
	Name    ResourceName `json:"name"`
}

// Sharing says which devices are offered more than once.
type Sharing struct {
	TimeSlicing TimeSlicing `json:"timeSlicing"`
	// MPS is read only so that it can be refused by name.
	MPS *TimeSlicing `json:"mps"`
}

// TimeSlicing offers devices as several replicas each.
type TimeSlicing struct {
	RenameByDefault            bool             `json:"renameByDefault"`
	FailRequestsGreaterThanOne bool             `json:"failRequestsGreaterThanOne"`
	Resources                  []SlicedResource `json:"resources"`
}

// SlicedResource shares some or all devices of a resource.
type SlicedResource struct {
	Name     ResourceName   `json:"name"`
	Rename   ResourceName   `json:"rename"`
	Devices  DeviceSelector `json:"devices"`
	Replicas int            `json:"replicas"`
}

// IMEX lists the channels through which GPUs of different nodes share memory.
type IMEX struct {
	// ChannelIDs are given to every GPU container. The list is empty or [0].
	ChannelIDs []int `json:"channelIDs"`
	// Required makes a channel that the node lacks an error. Otherwise it is
	// left out.
	Required bool `json:"required"`
}

// Health overrides what counts as a fault.
type Health struct {
	// Ignore lists XIDs that cost nothing.
	Ignore XIDSet `json:"ignoreXIDs"`
	// Fault lists XIDs that withdraw a GPU. It outranks Ignore.
	Fault XIDSet `json:"faultXIDs"`
	// RecurrenceLimit is how many times a GPU may fall sick in a day before it
	// stays out. Zero is no limit.
	RecurrenceLimit int `json:"recurrenceLimit"`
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

// Hides reports whether the GPU is kept from Kubernetes. So is the card that
// only drives a DGX Station's screen, which NVIDIA's plugin leaves out too.
func (c *Config) Hides(g gpu.GPU) bool {
	return strings.TrimPrefix(g.Product, "NVIDIA ") == "DGX Display" ||
		slices.ContainsFunc(c.Hide, func(ref DeviceRef) bool { return ref.Names(g, nil) })
}
