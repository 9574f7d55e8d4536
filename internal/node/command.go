package node

import (
	"context"
	"os/signal"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/version"
)

// Program is what differs between the device plugin and the DRA driver.
type Program struct {
	Name, Short string
	// Mode is the value of the node label under which it owns the node.
	Mode v1alpha1.Mode
	// AddFlags, which may be nil, adds the service's own flags.
	AddFlags   func(*pflag.FlagSet)
	NewService func(Environment) (Service, error)
}

// Environment is what a service is given at the start.
type Environment struct {
	NodeName string
	// Pod is the agent's own pod, or zero if its flags do not name it.
	Pod         types.NamespacedName
	KubeletRoot string
	CDIRoot     string
	// StateDir exists, and is shared by both agents.
	StateDir string
	// RESTConfig is nil if the agent runs without a cluster.
	RESTConfig *rest.Config
	Events     record.EventRecorder
	// Node is the subject of Events about the node.
	Node *corev1.ObjectReference
	// Clock is the agent's one clock. A service reads the time and starts its timers by it.
	Clock clock.WithTickerAndDelayedExecution
	// Wake asks for a Sync soon. It does not block.
	Wake func()
	// BootID returns a value that changes at each reboot. It works once Sync has
	// been called with a role other than Standby.
	BootID func() (string, error)
	// Measure counts and times the kubelet's calls, for the metrics.
	Measure grpc.UnaryServerInterceptor
	// Metrics takes the service's own metrics.
	Metrics prometheus.Registerer
	// Holders tells, at any moment, which pods hold GPUs.
	Holders *holders.Tracker
	// APIPods returns the node's pods from a cache, and whether that is filled.
	APIPods func(context.Context) (pods []corev1.Pod, known bool)
}

// NewCommand returns an agent's command line.
func NewCommand(program Program) *cobra.Command {
	var opts options
	logging := logsapi.NewLoggingConfiguration()
	cmd := &cobra.Command{
		Use:     program.Name,
		Short:   program.Short,
		Version: version.String(),
		Args:    cobra.NoArgs,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			cmd.SilenceUsage = true
			return opts.complete(cmd.Flags())
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := startLogging(logging); err != nil {
				return err
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
			defer stop()
			// NVIDIA's config sidecar sends SIGHUP for a reload. The agent rereads its config without it.
			signal.Ignore(syscall.SIGHUP)
			klog.FromContext(ctx).Info("Starting", "program", program.Name,
				"version", version.String(), "node", opts.nodeName)
			return run(ctx, &program, &opts, clock.RealClock{})
		},
	}
	cmd.CompletionOptions.DisableDefaultCmd = true
	opts.addFlags(cmd.PersistentFlags())
	logsapi.AddFlags(logging, cmd.Flags())
	if program.AddFlags != nil {
		program.AddFlags(cmd.Flags())
	}
	cmd.AddCommand(&cobra.Command{
		Use:   "inspect",
		Short: "Print this machine's GPUs as a machine file for --simulate",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			description, err := inspect(cmd.Context(), &opts)
			if err == nil {
				_, err = cmd.OutOrStdout().Write(description)
			}
			return err
		},
	})
	cmd.AddCommand(newSupervisorCommand(&opts))
	return cmd
}

func startLogging(logging *logsapi.LoggingConfiguration) error {
	gates := featuregate.NewFeatureGate()
	utilruntime.Must(logsapi.AddFeatureGates(gates))
	if err := logsapi.ValidateAndApply(logging, gates); err != nil {
		return err
	}
	ctrllog.SetLogger(klog.Background())
	return nil
}
