package node

import (
	"context"
	"os"

	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

func hostOptions(opts *options, cfg *config.Config) nvml.HostOptions {
	driverRoot := cfg.Flags.Plugin.ContainerDriverRoot
	if _, err := os.Stat(driverRoot); err != nil {
		// Outside a pod nothing is mounted, and the host's path is ours.
		driverRoot = cfg.Flags.DriverRoot
	}
	return nvml.HostOptions{
		Library:          opts.nvmlLibrary,
		DriverRoot:       driverRoot,
		HostDriverRoot:   cfg.Flags.DriverRoot,
		HostDevRoot:      cfg.Flags.DevRoot,
		DevRoot:          opts.containerDevRoot,
		HookPath:         cfg.Flags.Plugin.HookPath,
		CDIFeatureFlags:  opts.cdiFeatureFlags,
		CDIDisabledHooks: opts.cdiDisabledHooks,
	}
}

func newBackend(ctx context.Context, opts *options, stateDir string, host nvml.HostOptions) (nvml.Backend, error) {
	if opts.simulate == "" {
		return nvml.NewHost(host), nil
	}
	return sim.New(sim.Options{File: opts.simulate, StateDir: stateDir, NodeName: opts.nodeName, OnError: func(err error) {
		klog.FromContext(ctx).Error(err, "Keeping the last good machine file")
	}})
}
