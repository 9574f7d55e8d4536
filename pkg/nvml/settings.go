package nvml

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// ComputeMode says how many processes may have a context on a GPU. A reboot sets it back.
type ComputeMode string

// The compute modes, as nvidia-smi spells them.
const (
	ComputeDefault          ComputeMode = "DEFAULT"
	ComputeProhibited       ComputeMode = "PROHIBITED"
	ComputeExclusiveProcess ComputeMode = "EXCLUSIVE_PROCESS"
)

var computeModes = map[ComputeMode]gonvml.ComputeMode{
	ComputeDefault:          gonvml.COMPUTEMODE_DEFAULT,
	ComputeProhibited:       gonvml.COMPUTEMODE_PROHIBITED,
	ComputeExclusiveProcess: gonvml.COMPUTEMODE_EXCLUSIVE_PROCESS,
}

// Known reports whether the mode is one of the constants.
func (m ComputeMode) Known() bool {
	_, known := computeModes[m]
	return known
}

// TimeSlice is how long a GPU runs one process before it turns to the next. A reboot sets it back.
type TimeSlice string

// TimeSliceDefault is what a GPU starts with.
const TimeSliceDefault TimeSlice = "Default"

// TimeSlices lists every time slice, each at the number that nvidia-smi has for it.
var TimeSlices = []TimeSlice{TimeSliceDefault, "Short", "Medium", "Long"}

// timeSliceRow matches a GPU's row in the table of "nvidia-smi compute-policy --list".
var timeSliceRow = regexp.MustCompile(`(?m)^\|\s*\d+\s+Timeslice\s+(\S+)`)

// ComputeMode reads a GPU's compute mode.
func (c *Client) ComputeMode(ctx context.Context, uuid string) (ComputeMode, error) {
	mode, err := withGPU(ctx, c, uuid, func(p *probe) (ComputeMode, error) {
		if p.lib.Extensions().LookupSymbol("nvmlDeviceGetComputeMode") != nil {
			return "", gonvml.ERROR_FUNCTION_NOT_FOUND
		}
		value, code := p.handle.GetComputeMode()
		if code != gonvml.SUCCESS {
			return "", code
		}
		for mode, known := range computeModes {
			if known == value {
				return mode, nil
			}
		}
		return "", fmt.Errorf("unknown mode %d", value)
	})
	if err != nil {
		return "", fmt.Errorf("read the compute mode of %s: %w", uuid, err)
	}
	return mode, nil
}

// SetComputeMode changes a GPU's compute mode, which takes root.
func (c *Client) SetComputeMode(ctx context.Context, uuid string, mode ComputeMode) error {
	_, err := withGPU(ctx, c, uuid, func(p *probe) (none struct{}, err error) {
		switch {
		case !mode.Known():
			return none, errors.New("there is no such mode")
		case p.lib.Extensions().LookupSymbol("nvmlDeviceSetComputeMode") != nil:
			return none, gonvml.ERROR_FUNCTION_NOT_FOUND
		}
		return none, check("set the mode", p.handle.SetComputeMode(computeModes[mode]))
	})
	if err != nil {
		return fmt.Errorf("change the compute mode of %s to %s: %w", uuid, mode, err)
	}
	return nil
}

// TimeSlice reads a GPU's time slice.
func (c *Client) TimeSlice(ctx context.Context, uuid string) (TimeSlice, error) {
	table, err := c.computePolicy(ctx, uuid, "--list")
	if err != nil {
		return "", fmt.Errorf("read the time slice of %s: %w", uuid, err)
	}
	rows := timeSliceRow.FindAllStringSubmatch(table, -1)
	if len(rows) != 1 || !slices.Contains(TimeSlices, TimeSlice(rows[0][1])) {
		return "", fmt.Errorf("read the time slice of %s: %s printed %q", uuid, ProgramSMI, table)
	}
	return TimeSlice(rows[0][1]), nil
}

// SetTimeSlice changes a GPU's time slice, which takes root.
func (c *Client) SetTimeSlice(ctx context.Context, uuid string, slice TimeSlice) error {
	number := slices.Index(TimeSlices, slice)
	if number < 0 {
		return fmt.Errorf("unknown time slice %q", slice)
	}
	if _, err := c.computePolicy(ctx, uuid, "--set-timeslice", strconv.Itoa(number)); err != nil {
		return fmt.Errorf("change the time slice of %s to %s: %w", uuid, slice, err)
	}
	return nil
}

// computePolicy runs in the GPU's lane, because a process that is stuck in the driver cannot be killed.
func (c *Client) computePolicy(ctx context.Context, uuid string, args ...string) (string, error) {
	return withGPU(ctx, c, uuid, func(*probe) (string, error) {
		ctx, cancel := context.WithTimeout(ctx, changeLimit)
		defer cancel()
		cmd, err := c.Command(ctx, ProgramSMI, append([]string{"compute-policy", "-i", uuid}, args...)...)
		if err != nil {
			return "", err
		}
		return Output(cmd)
	})
}
