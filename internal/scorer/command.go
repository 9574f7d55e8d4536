package scorer

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/tools/cache"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/cli/globalflag"
	"k8s.io/component-base/compatibility"
	"k8s.io/component-base/logs"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/term"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/cmd/kube-scheduler/app"
	"k8s.io/kubernetes/cmd/kube-scheduler/app/options"

	"github.com/gpupack/gpupack/internal/recovery"
	"github.com/gpupack/gpupack/internal/version"
)

const commandName = "topo-scorer"

// NewCommand returns the topo-scorer command, which has kube-scheduler's flags.
func NewCommand() *cobra.Command {
	registerDefaults()
	opts, recoveryOpts := options.NewOptions(), recovery.NewOptions()
	recoveryOpts.AddFlags(opts.Flags.FlagSet("recovery"))
	checkInterval := opts.Flags.FlagSet("misc").Duration(checkIntervalFlag, time.Minute,
		"How often to check the cluster's release and APIs. The program exits, to be restarted, once they have changed. 0 means never.")
	cmd := &cobra.Command{
		Use: commandName,
		Long: `topo-scorer is kube-scheduler with plugins that pack GPU pods tightly and give
them well-linked GPUs. It schedules the pods whose schedulerName is "gpupack",
and takes kube-scheduler's flags and config file.`,
		Version: fmt.Sprintf("%s (Kubernetes %s)", version.String(), newestKubernetes()),
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if *checkInterval < 0 {
				return fmt.Errorf("--%s is %s, and must not be negative", checkIntervalFlag, *checkInterval)
			}
			ctx, stop := context.WithCancel(server.SetupSignalContext())
			defer stop()
			cluster, err := configure(ctx, opts, cmd.Flags())
			if err != nil {
				return err
			}
			if *checkInterval > 0 {
				go func() {
					// As at a signal, the scheduler then releases its lease.
					defer stop()
					cluster.awaitChange(ctx, *checkInterval)
				}()
			}
			return run(ctx, opts, recoveryOpts)
		},
	}

	global := opts.Flags.FlagSet("global")
	global.Bool("version", false, "Print the version and exit.")
	globalflag.AddGlobalFlags(global, cmd.Name(), logs.SkipLoggingConfigurationFlags())
	for _, flags := range opts.Flags.FlagSets {
		cmd.Flags().AddFlagSet(flags)
	}
	columns, _, _ := term.TerminalSize(cmd.OutOrStdout()) // Zero when it is no terminal.
	cliflag.SetUsageAndHelpFunc(cmd, *opts.Flags, columns)
	return cmd
}

// configure settles the release to emulate, the feature gates and the logging.
func configure(ctx context.Context, opts *options.Options, flags *pflag.FlagSet) (*follower, error) {
	config, err := clientConfig(opts)
	if err != nil {
		return nil, err
	}
	plane, err := newControlPlane(config)
	if err != nil {
		return nil, err
	}
	cluster, err := followCluster(ctx, plane, flags)
	if err != nil {
		return nil, err
	}
	globals := opts.ComponentGlobalsRegistry
	if err := globals.Set(); err != nil {
		return nil, err
	}
	gates := globals.FeatureGateFor(compatibility.DefaultKubeComponent)
	if err := logsapi.ValidateAndApply(opts.Logs, gates); err != nil {
		return nil, err
	}
	logger := klog.FromContext(ctx)
	logger.Info("Starting topo-scorer", "version", version.String(),
		"emulatedKubernetes", globals.EffectiveVersionFor(compatibility.DefaultKubeComponent).EmulationVersion().String())
	globals.AddMetrics()
	return cluster, cluster.checkGates(logger, gates)
}

func run(ctx context.Context, opts *options.Options, recoveryOpts *recovery.Options) error {
	var err error
	if opts.InformerName, err = cache.NewInformerName(commandName); err != nil {
		return err
	}
	ours := &plugins{metrics: legacyregistry.Registerer(), allocations: newAllocationIndex()}
	config, scheduler, err := app.Setup(ctx, opts, ours.register)
	if err != nil {
		return err
	}
	ours.allocations.follow(scheduler)
	wrapProfiles(scheduler)
	controller, err := recovery.NewController(recoveryOpts, config.KubeConfig, config.InformerFactory, ours.metrics)
	if err != nil {
		return err
	}
	ours.followLeadership(scheduler, func() { go controller.Run(ctx) })
	// Without leader election, Run reports even a signal as an error.
	if err := app.Run(ctx, config, scheduler); ctx.Err() == nil {
		return err
	}
	return nil
}
