package node

import (
	"cmp"
	"context"

	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

func hostOptions(opts *options, cfg *config.Config) nvml.HostOptions {
	driverRoot, devRoot := cfg.LocalRoots()
	return nvml.HostOptions{
		Library:          opts.nvmlLibrary,
		DriverRoot:       driverRoot,
		HostDriverRoot:   cfg.Flags.DriverRoot,
		HostDevRoot:      cfg.Flags.DevRoot,
		DevRoot:          cmp.Or(opts.containerDevRoot, devRoot),
		HookPath:         cfg.Flags.Plugin.HookPath,
		CDIFeatureFlags:  opts.cdiFeatureFlags,
		CDIDisabledHooks: opts.cdiDisabledHooks,
	}
}

func newBackend(ctx context.Context, opts *options, stateDir string, host nvml.HostOptions) (nvml.Backend, error) {
	if opts.simulate == "" {
		return nvml.NewHost(host), nil
	}
	onError := func(err error) { klog.FromContext(ctx).Error(err, "Keeping the last good machine file") }
	return sim.New(sim.Options{
		File: opts.simulate, StateDir: stateDir, NodeName: opts.nodeName, ProcRoot: opts.procRoot, OnError: onError,
	})
}
