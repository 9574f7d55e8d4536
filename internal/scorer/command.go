package scorer

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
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
	cmd := &cobra.Command{
		Use: commandName,
		Long: `topo-scorer is kube-scheduler with plugins that pack GPU pods tightly and give
them well-linked GPUs. It schedules the pods whose schedulerName is "gpupack",
and takes kube-scheduler's flags and config file.`,
		Version: fmt.Sprintf("%s (Kubernetes %s)", version.String(), newestKubernetes()),
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := followCluster(opts, cmd.Flags()); err != nil {
				return err
			}
			return run(server.SetupSignalContext(), opts, recoveryOpts)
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

func run(ctx context.Context, opts *options.Options, recoveryOpts *recovery.Options) error {
	globals := opts.ComponentGlobalsRegistry
	if err := globals.Set(); err != nil {
		return err
	}
	if err := logsapi.ValidateAndApply(opts.Logs, globals.FeatureGateFor(compatibility.DefaultKubeComponent)); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Starting topo-scorer", "version", version.String(),
		"emulatedKubernetes", globals.EffectiveVersionFor(compatibility.DefaultKubeComponent).EmulationVersion().String())
	globals.AddMetrics()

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
