package dra

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/dra/memorycap"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/node"
)

// NewCommand returns the command line of dra-driver.
func NewCommand() *cobra.Command {
	var opts options
	cmd := node.NewCommand(node.Program{
		Name:       "dra-driver",
		Short:      "Serve ResourceClaims for whole, shared and MIG GPUs",
		Mode:       v1alpha1.ModeDRA,
		AddFlags:   opts.addFlags,
		NewService: opts.newService,
	})
	cmd.AddCommand(memorycap.NewCommand())
	return cmd
}

type options struct {
	enforcement  watchdog.Policy
	cgroupRoot   string
	dynamicMIG   bool
	memoryShares bool
	mps          bool
	shareMode    catalog.ShareMode
}

func (o *options) addFlags(fs *pflag.FlagSet) {
	fs.BoolVar(&o.dynamicMIG, "dynamic-mig", false,
		"Offer every MIG profile at every placement, and make instances as claims need them.")
	config.BindEnv(fs, "dynamic-mig", "DYNAMIC_MIG")
	o.enforcement = watchdog.Protect
	fs.Var(&o.enforcement, "enforcement", "When the watchdog kills the processes of a claim that stays over its memory share: "+
		"if they take what another was promised (protect), always (strict) or never (report).")
	config.BindEnv(fs, "enforcement", "ENFORCEMENT")
	fs.StringVar(&o.cgroupRoot, "cgroup-root", memorycap.DefaultCgroupRoot,
		"Where the node mounts cgroup v2, which the NVIDIA driver needs to cap a container's GPU memory.")
	config.BindEnv(fs, "cgroup-root", "CGROUP_ROOT")
	fs.BoolVar(&o.memoryShares, "memory-shares", true,
		"Let several claims share a GPU, each with a part of its memory.")
	config.BindEnv(fs, "memory-shares", "MEMORY_SHARES")
	fs.BoolVar(&o.mps, "mps", false,
		"Run claims under MPS if they have that strategy or a part of a GPU's compute. It needs an mps-supervisor on the node.")
	fs.Var(&o.shareMode, "consumable-shares", "What a claim that names no amount gets of a GPU: "+
		"all of it (memory), one of N equal shares (a number), or a share with no limit (unlimited).")
	config.BindEnv(fs, "consumable-shares", "CONSUMABLE_SHARES")
}
