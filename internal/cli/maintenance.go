package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/maintenance"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
)

const (
	agentTimeout = time.Minute
	drainTimeout = 10 * time.Minute
)

const howToNameGPUs = `

Name GPUs by index, as "kubectl gpu topo NODE" shows them, or by UUID, with
spaces or commas between. 0-3 is a range.`

var gpuNodesResource = v1alpha1.GroupVersion.WithResource(string(snapshot.GPUNodes))

func newCordonCommand(kube KubeFlags) *cobra.Command {
	return newGPUsCommand(kube, agentTimeout, (*maintenance.Node).Cordon, &cobra.Command{
		Use:   "cordon",
		Short: "Keep new pods off some of a node's GPUs",
		Long: `Cordon keeps new pods off GPUs, with their MIG devices, shares and replicas.
Running pods are left alone. It waits until the node's agent has withdrawn them.`,
		Example: "  kubectl gpu cordon node-7 2,3",
	})
}

func newUncordonCommand(kube KubeFlags) *cobra.Command {
	return newGPUsCommand(kube, agentTimeout, (*maintenance.Node).Uncordon, &cobra.Command{
		Use:   "uncordon",
		Short: "Let new pods have cordoned GPUs again",
		Long: `Uncordon undoes cordon and drain. A GPU that has a fault stays withdrawn. It also
removes from the GPUNode's spec a UUID that the node does not have.`,
		Example: "  kubectl gpu uncordon node-7 --all",
	})
}

func newClearCommand(kube KubeFlags) *cobra.Command {
	return newGPUsCommand(kube, agentTimeout, (*maintenance.Node).Clear, &cobra.Command{
		Use:   "clear",
		Short: "Forget the faults of some GPUs, and uncordon them",
		Long: `Clear returns GPUs to service after a repair: it has the node's agent forget their
faults, and also uncordons them. A GPU that was taken out is forgotten. It fails
if the agent finds a fault again.`,
		Example: "  kubectl gpu clear node-7 3",
	})
}

func newDrainCommand(kube KubeFlags) *cobra.Command {
	var yes, force bool
	drain := func(node *maintenance.Node, ctx context.Context, gpus maintenance.Selection) error {
		if yes {
			return node.Drain(ctx, gpus, force)
		}
		return node.PlanDrain(ctx, gpus, force)
	}
	cmd := newGPUsCommand(kube, drainTimeout, drain, &cobra.Command{
		Use:   "drain",
		Short: "Cordon some of a node's GPUs, and evict the pods that hold them",
		Long: `Drain prints what it would do. With --yes it cordons GPUs, evicts the pods that
hold any part of them, and waits until they have gone. The pods of other GPUs
stay. It waits for disruption budgets, never evicts a pod that has opted out, and
fails if any holder stays.`,
		Example: "  kubectl gpu drain node-7 3\n  kubectl gpu drain node-7 3 --yes",
	})
	cmd.Flags().BoolVar(&yes, "yes", false, "carry out the plan")
	cmd.Flags().BoolVar(&force, "force", false, "also evict the pods that no controller would replace")
	return cmd
}

func newReleaseDriverCommand(kube KubeFlags) *cobra.Command {
	var (
		o    nodeOptions
		undo bool
	)
	cmd := &cobra.Command{
		Use:   "release-driver NODE",
		Short: "Have a node's agent let go of the driver, for a GPU reset",
		Long: `Release-driver has the node's agent close NVML, which would block a GPU reset, a
change of MIG mode or a driver upgrade. Running pods are left alone, but the node
takes no new GPU pods until you run it again with --undo.`,
		Example: "  kubectl gpu release-driver node-7\n  kubectl gpu release-driver node-7 --undo",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || nodeName(args[0]) == "" {
				return errors.New("name one node and no GPU, as in: kubectl gpu release-driver NODE")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if undo {
				return o.run(cmd, args[0], (*maintenance.Node).TakeDriverBack)
			}
			return o.run(cmd, args[0], (*maintenance.Node).ReleaseDriver)
		},
	}
	o.bind(cmd, kube, agentTimeout)
	cmd.Flags().BoolVar(&undo, "undo", false, "have the agent take the driver back")
	return cmd
}

// gpusAction is a method of a node that takes some of its GPUs.
type gpusAction func(*maintenance.Node, context.Context, maintenance.Selection) error

// newGPUsCommand completes a command of the form NODE GPU...
func newGPUsCommand(kube KubeFlags, timeout time.Duration, act gpusAction, cmd *cobra.Command) *cobra.Command {
	var (
		o    nodeOptions
		gpus maintenance.Selection
	)
	cmd.Use += " NODE (GPU... | --all)"
	cmd.Long += howToNameGPUs
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 || nodeName(args[0]) == "" {
			return fmt.Errorf("name a node and its GPUs, as in: kubectl gpu %s NODE 0", cmd.Name())
		}
		gpus.Names = strings.FieldsFunc(strings.Join(args[1:], " "), func(r rune) bool {
			return r == ',' || unicode.IsSpace(r)
		})
		switch {
		case gpus.All && len(gpus.Names) > 0:
			return errors.New("name some GPUs or give --all, but not both")
		case !gpus.All && len(gpus.Names) == 0:
			return fmt.Errorf("name the GPUs of %q by index or UUID, or give --all", args[0])
		}
		return o.run(cmd, args[0], func(node *maintenance.Node, ctx context.Context) error {
			return act(node, ctx, gpus)
		})
	}
	o.bind(cmd, kube, timeout)
	cmd.Flags().BoolVar(&gpus.All, "all", false, "every GPU of the node")
	return cmd
}

// nodeOptions is what the commands that change a node have in common.
type nodeOptions struct {
	connection
	timeout time.Duration
}

func (o *nodeOptions) bind(cmd *cobra.Command, kube KubeFlags, timeout time.Duration) {
	o.connection = newConnection(cmd, kube)
	cmd.Flags().DurationVar(&o.timeout, "timeout", timeout, "how long to wait before giving up; 0 means forever")
	cmd.ValidArgsFunction = func(cmd *cobra.Command, given []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(given) > 0 {
			return completions(nil, typed)
		}
		return completions(o.names(cmd.Context(), gpuNodesResource, ""), typed)
	}
}

func (o *nodeOptions) run(cmd *cobra.Command, name string, act func(*maintenance.Node, context.Context) error) error {
	if o.timeout < 0 {
		return fmt.Errorf("--timeout is %s, and must not be negative", o.timeout)
	}
	client, err := o.client()
	if err != nil {
		return err
	}
	ctx, cancel := watchtools.ContextWithOptionalTimeout(cmd.Context(), o.timeout)
	defer cancel()
	operator := &maintenance.Operator{
		Client: client, Kubectl: o.kubectl(), Out: cmd.OutOrStdout(), ErrOut: cmd.ErrOrStderr(),
	}
	node, err := operator.Node(ctx, nodeName(name))
	if err != nil {
		return err
	}
	return act(node, ctx)
}
