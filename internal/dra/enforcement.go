package dra

import (
	"context"
	"os"
	"path/filepath"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/memorycap"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// refreshCaps finds out which GPUs the NVIDIA driver can cap. The last answer stands while the driver is away.
func (s *service) refreshCaps(ctx context.Context, state *node.State) {
	if s.opts.enforcement == watchdog.Report || state.Hardware == nil || state.Runtime == nil || state.Machine == nil {
		return
	}
	s.caps = s.prober.Refresh(ctx, memorycap.Node{
		Hook: memorycap.Hook{
			Program:    filepath.Join(s.env.StateDir, "bin", "dra-driver"),
			DriverRoot: state.Config.Flags.DriverRoot, CgroupRoot: s.opts.cgroupRoot,
		},
		Machine: state.Machine, HasCall: state.Hardware.HasMemoryCaps(), Command: state.Runtime.Command,
	})
}

func installSelf(path string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return node.CopyProgram(self, path)
}

// enforcementLevels returns what would hold a new share of each GPU to its size, by UUID. The machine may be nil.
func (s *service) enforcementLevels(machine *gpu.Machine) map[string]v1alpha1.Enforcement {
	if machine == nil {
		return nil
	}
	levels := map[string]v1alpha1.Enforcement{}
	for i := range machine.GPUs {
		uuid := machine.GPUs[i].UUID
		switch capped, _ := s.caps.Works(uuid); { // No share is prepared while that is unknown.
		case capped:
			levels[uuid] = v1alpha1.EnforcementDriver
		case s.watchdog.Enforces(uuid):
			levels[uuid] = v1alpha1.EnforcementWatchdog
		default:
			levels[uuid] = v1alpha1.EnforcementNone
		}
	}
	return levels
}
