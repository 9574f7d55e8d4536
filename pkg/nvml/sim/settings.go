package sim

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/spf13/pflag"

	"github.com/gpupack/gpupack/pkg/nvml"
)

var computeModeNames = map[gonvml.ComputeMode]nvml.ComputeMode{
	gonvml.COMPUTEMODE_DEFAULT:           nvml.ComputeDefault,
	gonvml.COMPUTEMODE_PROHIBITED:        nvml.ComputeProhibited,
	gonvml.COMPUTEMODE_EXCLUSIVE_PROCESS: nvml.ComputeExclusiveProcess,
}

func (d device) GetComputeMode() (gonvml.ComputeMode, gonvml.Return) {
	return ask(d, func(v view) (gonvml.ComputeMode, gonvml.Return) { return v.state.ComputeMode, gonvml.SUCCESS })
}

func (d device) SetComputeMode(mode gonvml.ComputeMode) gonvml.Return {
	return mutate(d, func(v view, _ *state) gonvml.Return {
		if computeModeNames[mode] == "" {
			return gonvml.ERROR_INVALID_ARGUMENT
		}
		v.state.ComputeMode = mode
		return gonvml.SUCCESS
	})
}

// ChangedSettings returns, by UUID, the settings of a node's simulated GPUs that are not the defaults, such as
// "EXCLUSIVE_PROCESS" and "Long". Unlike a client, it does not use the GPUs.
func ChangedSettings(stateDir string) (map[string][]string, error) {
	var current state
	stored, err := (&store{dir: stateDir}).read()
	if err == nil && stored != nil {
		err = json.Unmarshal(stored, &current)
	}
	changed := map[string][]string{}
	for uuid, g := range current.GPUs {
		if mode := computeModeNames[g.ComputeMode]; mode != nvml.ComputeDefault {
			changed[uuid] = append(changed[uuid], string(mode))
		}
		if g.TimeSlice != 0 {
			changed[uuid] = append(changed[uuid], string(nvml.TimeSlices[g.TimeSlice]))
		}
	}
	return changed, err
}

const timeSliceTable = `+-------------------------------------+
| GPU compute policies:               |
| GPU     Name           Value        |
|=====================================|
| %3d   Timeslice       %-13s |
+-------------------------------------+
`

// runSMI stands in for "nvidia-smi compute-policy" on one GPU, which is named by its UUID.
func (s *simulator) runSMI(args []string) error {
	flags := pflag.NewFlagSet(string(nvml.ProgramSMI), pflag.ContinueOnError)
	uuid, list := flags.StringP("id", "i", "", ""), flags.BoolP("list", "l", false, "")
	number := flags.Int("set-timeslice", -1, "")
	if err := flags.Parse(args); err != nil {
		return err
	}
	sets := *number >= 0 && *number < len(nvml.TimeSlices)
	if !slices.Equal(flags.Args(), []string{"compute-policy"}) || *list == sets {
		return errors.New("want compute-policy, with --list or with --set-timeslice and a number from 0 to 3")
	}
	lib, err := s.Open()
	if err != nil {
		return err
	}
	defer func() { _ = lib.Shutdown() }()
	handle, _ := lib.DeviceGetHandleByUUID(*uuid)
	d, found := handle.(device)
	if !found {
		return fmt.Errorf("no GPU has the UUID %q", *uuid)
	}
	code := mutate(d, func(v view, _ *state) gonvml.Return {
		if sets {
			v.state.TimeSlice = *number
		} else {
			fmt.Printf(timeSliceTable, slices.Index(v.machine.slots(), d.slot), nvml.TimeSlices[v.state.TimeSlice])
		}
		return gonvml.SUCCESS
	})
	if code != gonvml.SUCCESS {
		return code
	}
	return nil
}
