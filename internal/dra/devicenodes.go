package dra

import (
	"maps"
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// markMissingDeviceNodes gives a fault to each GPU whose device node the host lacks,
// since no container could be given it. It also lists them, by UUID.
func markMissingDeviceNodes(state *node.State) (*node.State, map[string]*node.Problem) {
	if state.Hardware == nil || state.Machine == nil {
		return state, nil
	}
	changed, missing := *state, map[string]*node.Problem{}
	changed.Faults = health.Faults{}
	maps.Copy(changed.Faults, state.Faults)
	for _, g := range state.Machine.GPUs {
		if g.Lost || state.Config.Hides(g) {
			continue
		}
		if _, err := state.Hardware.DeviceNodes(nvml.Device{GPU: g}); err != nil {
			missing[g.UUID] = &node.Problem{Reason: v1alpha1.FaultDeviceFilesMissing, Message: err.Error()}
			fault := health.Fault{Reason: v1alpha1.FaultDeviceFilesMissing, Message: err.Error()}
			changed.Faults[g.UUID] = append(slices.Clone(state.Faults[g.UUID]), fault)
		}
	}
	return &changed, missing
}

// allDeviceNodesMissing returns a problem only if every GPU lacks its device node. While
// one GPU can be served the agent stays ready, or a rollout would stop at this node.
func allDeviceNodesMissing(state *node.State, missing map[string]*node.Problem) *node.Problem {
	if len(missing) == 0 || slices.ContainsFunc(state.Machine.GPUs, func(g gpu.GPU) bool {
		return !g.Lost && !state.Config.Hides(g) && missing[g.UUID] == nil
	}) {
		return nil
	}
	return missing[slices.Min(slices.Collect(maps.Keys(missing)))]
}
