package node

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/gfd"
	"github.com/gpupack/gpupack/internal/node/publish"
)

// labels returns the labels to keep on the Node, or nil to leave them as they are.
func (a *agent) labels(ctx context.Context, state *State, report *Report) map[string]string {
	wanted := a.wantedLabels(state)
	if len(wanted) > 0 && report.NeedsMPS {
		wanted[gfd.LabelMPSCapable] = "true"
	}
	pods, known := a.apiPods(ctx)
	if wanted == nil || state.Node == nil || !known {
		return nil
	}
	labels, held := gfd.HoldBack(state.Node, publish.AppliedLabels(state.Node), wanted, pods)
	var errs []error
	for _, key := range slices.Sorted(maps.Keys(held)) {
		errs = append(errs,
			fmt.Errorf("label %s is out of date, and stays so until the pods that require it have ended: %s",
				key, summarize(held[key])))
	}
	a.events.warn(ctx, "LabelHeldBack", errors.Join(errs...))
	return labels
}

// wantedLabels returns the labels that describe the hardware, or nil if the Node's should stay as they are.
func (a *agent) wantedLabels(state *State) map[string]string {
	switch {
	case state.Role == Standby:
		return nil
	case !a.opts.labelNode:
		return map[string]string{}
	case state.Hardware == nil:
		return nil
	}
	cfg := *state.Config
	if a.mode == v1alpha1.ModeDRA {
		// MIG strategy and sharing shape only the device plugin's resources, so a DRA node's labels ignore them.
		cfg.Flags.MIGStrategy, cfg.Sharing = config.MIGNone, config.Sharing{}
	}
	machineType := state.Hardware.MachineType()
	if file := cfg.Flags.GFD.MachineTypeFile; file != "" {
		content, _ := os.ReadFile(file) // The label then says "unknown".
		machineType = string(content)
	}
	return gfd.Labels(state.Machine, &cfg, strings.TrimSpace(machineType))
}
