package node

import (
	"context"
	"errors"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

// inspect describes the node's GPUs as a machine file. It only reads, so it
// can run beside an agent and without root.
func inspect(ctx context.Context, opts *options) (description []byte, err error) {
	cfg, err := inspectionConfig(opts.configs)
	if err != nil {
		return nil, err
	}
	backend, err := newBackend(ctx, opts, "", hostOptions(opts, cfg))
	if err != nil {
		return nil, err
	}
	client := nvml.New(backend)
	defer func() { err = errors.Join(err, client.Close()) }()
	machine, err := client.Discover(ctx)
	if err != nil {
		return nil, err
	}
	return sim.Describe(machine)
}

// inspectionConfig falls back to the flags alone if only the node's label could choose a config file.
func inspectionConfig(configs *config.Source) (*config.Config, error) {
	if cfg, err := configs.Load(""); err == nil {
		return cfg, nil
	}
	return configs.WithoutFile()
}
