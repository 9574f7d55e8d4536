package prepare

import (
	"errors"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	sigsjson "sigs.k8s.io/json"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// These are the names in NVIDIA's opaque config.
const (
	configVersion = "resource.nvidia.com/v1beta1"
	kindGPU       = "GpuConfig"
	kindMIG       = "MigDeviceConfig"
	kindVFIO      = "VfioDeviceConfig"

	strategyTimeSlicing = "TimeSlicing"
	strategyMPS         = "MPS"
)

var configPath = field.NewPath("status", "allocation", "devices", "config")

// Config is the validated opaque config that applies to a grant. Checkpoints store
// it, so that a preparer can undo or repeat its work without the API server.
type Config struct {
	Sharing *Sharing `json:"sharing,omitempty"`
}

// Sharing says how the containers of a claim share a device.
type Sharing struct {
	Strategy    string       `json:"strategy"`
	TimeSlicing *TimeSlicing `json:"timeSlicingConfig,omitempty"`
	MPS         *MPSConfig   `json:"mpsConfig,omitempty"`
}

// TimeSlicing configures the strategy of that name.
type TimeSlicing struct {
	Interval nvml.TimeSlice `json:"interval,omitempty"`
}

func (t *TimeSlicing) interval() nvml.TimeSlice {
	if t == nil || t.Interval == "" {
		return nvml.TimeSliceDefault
	}
	return t.Interval
}

// opaqueConfig is a GpuConfig or a MigDeviceConfig, as a claim has it.
type opaqueConfig struct {
	metav1.TypeMeta `json:",inline"`
	Config          `json:",inline"`
}

// configFor returns the config of one allocated device, or nil if it has none. It fails
// if an entry is malformed, or if the one that applies asks for something unsupported.
func configFor(
	entries []resourceapi.DeviceAllocationConfiguration, request string, kind catalog.Kind,
) (*Config, error) {
	wantKind := kindMIG
	if kind == catalog.WholeGPU {
		wantKind = kindGPU
	}
	var (
		chosen     *Config
		chosenPath *field.Path
		fromClaim  bool
	)
	for i := range entries {
		entry := &entries[i]
		if entry.Opaque == nil || entry.Opaque.Driver != schema.DriverName || !appliesTo(entry, request) {
			continue
		}
		path := configPath.Index(i).Child("opaque", "parameters")
		config, err := decodeConfig(entry.Opaque.Parameters.Raw, path)
		if err != nil {
			return nil, err
		}
		inClaim := entry.Source == resourceapi.AllocationConfigSourceClaim
		if config.Kind != wantKind {
			if len(entry.Requests) > 0 && inClaim {
				return nil, field.Invalid(path.Child("kind"), config.Kind,
					fmt.Sprintf("request %q got a device that takes a %s", request, wantKind))
			}
			continue
		}
		// The last entry wins, and any of the claim's wins over the class's.
		if inClaim || !fromClaim {
			chosen, chosenPath, fromClaim = &config.Config, path, inClaim
		}
	}
	if chosen != nil {
		if err := chosen.Sharing.validate(chosenPath.Child("sharing")); err != nil {
			return nil, err
		}
	}
	return chosen, nil
}

func appliesTo(entry *resourceapi.DeviceAllocationConfiguration, request string) bool {
	return len(entry.Requests) == 0 ||
		slices.Contains(entry.Requests, request) ||
		slices.Contains(entry.Requests, resourceclaim.BaseRequestRef(request))
}

func decodeConfig(raw []byte, path *field.Path) (*opaqueConfig, error) {
	var config opaqueConfig
	unknownFields, err := sigsjson.UnmarshalStrict(raw, &config)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", path, err)
	case config.APIVersion != configVersion:
		return nil, field.NotSupported(path.Child("apiVersion"), config.APIVersion, []string{configVersion})
	case config.Kind == kindVFIO:
		return nil, field.Invalid(path.Child("kind"), config.Kind, "VFIO passthrough is not supported")
	case config.Kind != kindGPU && config.Kind != kindMIG:
		return nil, field.NotSupported(path.Child("kind"), config.Kind, []string{kindGPU, kindMIG})
	case len(unknownFields) > 0:
		return nil, fmt.Errorf("%s: %w", path, errors.Join(unknownFields...))
	}
	return &config, nil
}

func (s *Sharing) validate(path *field.Path) error {
	switch {
	case s == nil:
		return nil
	case s.Strategy != strategyTimeSlicing && s.Strategy != strategyMPS:
		return field.NotSupported(path.Child("strategy"), s.Strategy, []string{strategyTimeSlicing, strategyMPS})
	case s.Strategy != strategyMPS && s.MPS != nil:
		return field.Forbidden(path.Child("mpsConfig"), "it is for the strategy MPS")
	case !slices.Contains(nvml.TimeSlices, s.TimeSlicing.interval()):
		return field.NotSupported(path.Child("timeSlicingConfig", "interval"), s.TimeSlicing.Interval, nvml.TimeSlices)
	case s.Strategy != strategyTimeSlicing && s.TimeSlicing.interval() != nvml.TimeSliceDefault:
		return field.Forbidden(path.Child("timeSlicingConfig"), "it is for the strategy TimeSlicing")
	}
	return s.MPS.validate(path.Child("mpsConfig"))
}
