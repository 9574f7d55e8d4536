package node

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/version"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// mpsHost tells the supervisor, which reads no config, where the config puts things.
func mpsHost(opts *options, cfg *config.Config) mps.Host {
	host := hostOptions(opts, cfg)
	return mps.Host{Root: cfg.Flags.MPSRoot, DriverRoot: host.DriverRoot, DevRoot: cmp.Or(host.DevRoot, host.DriverRoot)}
}

func newSupervisor(ctx context.Context, opts *options) *mps.Supervisor {
	return &mps.Supervisor{
		StateDir: opts.stateDir(),
		NewDriver: func(host mps.Host) (mps.Driver, error) {
			backend, err := newBackend(ctx, opts, opts.stateDir(), nvml.HostOptions{
				Library: opts.nvmlLibrary, DriverRoot: host.DriverRoot, LibraryLinks: filepath.Join(host.Root, "lib"),
			})
			if err != nil {
				return nil, err
			}
			return nvml.New(backend), nil
		},
	}
}

// superviseInProcess runs the MPS daemons of an agent that has no cluster, and so no pod to run them. They end with it.
func superviseInProcess(ctx context.Context, opts *options) {
	supervisor := newSupervisor(ctx, opts)
	supervisor.Mount = opts.simulate == ""
	supervisor.Run(ctx)
}

func newSupervisorCommand(opts *options) *cobra.Command {
	logging := logsapi.NewLoggingConfiguration()
	cmd := &cobra.Command{
		Use:   "mps-supervisor",
		Short: "Run the MPS daemons that this node's agents ask for, and after SIGTERM until their containers have ended",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := startLogging(logging); err != nil {
				return err
			}
			if _, err := os.Stat(filepath.Join(opts.procRoot, "1", "mountinfo")); err != nil {
				return fmt.Errorf("--proc-root: %w", err)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
			defer stop()
			logger := klog.FromContext(ctx)
			logger.Info("Starting", "program", cmd.Name(), "version", version.String(), "node", opts.nodeName)
			defer context.AfterFunc(ctx, func() { logger.Info("Stopping, once no container uses this process's daemons") })()
			supervisor := newSupervisor(ctx, opts)
			supervisor.Mount, supervisor.ProcRoot = true, opts.procRoot
			supervisor.Run(ctx)
			return nil
		},
	}
	logsapi.AddFlags(logging, cmd.Flags())
	return cmd
}
