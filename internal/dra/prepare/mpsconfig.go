package prepare

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpupack/gpupack/internal/mps"
)

// MPSConfig configures the strategy MPS. Its limits hold for each process.
type MPSConfig struct {
	// ThreadPercent of 0 sets no limit.
	ThreadPercent int          `json:"defaultActiveThreadPercentage,omitempty"`
	MemoryLimit   *MemoryLimit `json:"defaultPinnedDeviceMemoryLimit,omitempty"`
	// DeviceMemoryLimits outranks MemoryLimit. A key is a UUID, or a position among the devices that have this config.
	DeviceMemoryLimits map[string]MemoryLimit `json:"defaultPerDevicePinnedMemoryLimit,omitempty"`
	MultiUser          bool                   `json:"multiUser,omitempty"`
}

// MemoryLimit is a quantity that is yet to be parsed: one with a huge exponent would take minutes.
type MemoryLimit string

var plainQuantity = regexp.MustCompile(`^[0-9.]{1,30}([A-Za-z]{0,2}|[eE][-+]?[0-9]{1,2})$`)

// UnmarshalJSON accepts a number too, as a Quantity does.
func (l *MemoryLimit) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, (*string)(l)) != nil {
		*l = MemoryLimit(data)
	}
	return nil
}

// mebibytes rounds down, and returns 0 for what is no quantity.
func (l MemoryLimit) mebibytes() int64 {
	if !plainQuantity.MatchString(string(l)) {
		return 0
	}
	quantity, err := resource.ParseQuantity(string(l))
	if err != nil {
		return 0
	}
	const moreThanAnyGPU = 1 << 50
	return int64(min(quantity.AsApproximateFloat64(), moreThanAnyGPU)) / mps.Mebibyte
}

func (l MemoryLimit) validate(path *field.Path) error {
	if l.mebibytes() < 1 {
		return field.Invalid(path, l, "must be a quantity of at least 1Mi")
	}
	return nil
}

func (c *MPSConfig) validate(path *field.Path) error {
	if c == nil {
		return nil
	}
	if c.ThreadPercent < 0 || c.ThreadPercent > mps.AllThreads {
		return field.Invalid(path.Child("defaultActiveThreadPercentage"), c.ThreadPercent,
			validation.InclusiveRangeError(0, mps.AllThreads))
	}
	for _, key := range slices.Sorted(maps.Keys(c.DeviceMemoryLimits)) {
		if err := c.DeviceMemoryLimits[key].validate(path.Child("defaultPerDevicePinnedMemoryLimit").Key(key)); err != nil {
			return err
		}
	}
	if c.MemoryLimit != nil {
		return c.MemoryLimit.validate(path.Child("defaultPinnedDeviceMemoryLimit"))
	}
	return nil
}

// memoryLimits returns the MiB of each of the devices that have this config, where 0 is no limit.
func (c *MPSConfig) memoryLimits(uuids []string) ([]int64, error) {
	limits, unused := make([]int64, len(uuids)), maps.Clone(c.DeviceMemoryLimits)
	for i, uuid := range uuids {
		if c.MemoryLimit != nil {
			limits[i] = c.MemoryLimit.mebibytes()
		}
		for _, key := range []string{strconv.Itoa(i), uuid} {
			if limit, ok := c.DeviceMemoryLimits[key]; ok && key != "" {
				limits[i] = limit.mebibytes()
				delete(unused, key)
			}
		}
	}
	if len(unused) > 0 {
		return limits, field.Invalid(sharingPath.Child("mpsConfig", "defaultPerDevicePinnedMemoryLimit"),
			slices.Min(slices.Collect(maps.Keys(unused))),
			fmt.Sprintf("must be the UUID of an allocated device, or a position from 0 to %d", len(uuids)-1))
	}
	return limits, nil
}
