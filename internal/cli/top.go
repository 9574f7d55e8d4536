package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/cli/top"
)

var (
	// onChange is the pace of --watch.
	onChange = snapshot.Pace{Interval: time.Second}
	// byTheClock is for use and idle time, which change without an event. Each frame of --usage asks every agent.
	byTheClock = snapshot.Pace{Interval: 10 * time.Second, Always: true}
)

type topOptions struct {
	connection
	format               *format
	selector             string
	watch, allNamespaces bool
	usage, idle          bool
}

func newTopCommand(kube KubeFlags) *cobra.Command {
	var o topOptions
	cmd := &cobra.Command{
		Use:   "top [NODE...]",
		Short: "Show what each GPU is doing, and who holds it",
		Long: `Top draws each node's GPUs, and lists who holds them, those that are sick or
stranded, the nodes on hold, the recent moves, the totals by namespace, and the
largest pod that would fit now. On a large cluster it draws one character for
each node.

With --usage it also asks the nodes' agents how busy the GPUs are. With --idle
it lists only the pods that hold GPUs without using them.`,
		Example: `  # The whole cluster, kept up to date
  kubectl gpu top --watch

  # One node, or those with a label
  kubectl gpu top node-7
  kubectl gpu top -l topology.kubernetes.io/zone=a

  # Only one namespace's pods
  kubectl gpu top -n team-a

  # Use beside allocation
  kubectl gpu top --usage

  # Idle holders, and the GPU-hours that they have wasted
  kubectl gpu top --idle`,
		RunE: o.run,
		ValidArgsFunction: func(cmd *cobra.Command, given []string, typed string) ([]string, cobra.ShellCompDirective) {
			names := o.names(cmd.Context(), nodesResource, "")
			return completions(slices.DeleteFunc(names, func(name string) bool {
				return slices.Contains(given, name)
			}), typed)
		},
	}
	o.connection, o.format = newConnection(cmd, kube), newFormat(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&o.selector, "selector", "l", "", "show only the nodes that match this label `query`")
	flags.BoolVarP(&o.watch, "watch", "w", false, "show it again after each change")
	flags.BoolVarP(&o.allNamespaces, "all-namespaces", "A", false, "list all namespaces' pods, as without -n")
	flags.BoolVar(&o.usage, "usage", false, "show use beside allocation, by node, GPU and pod")
	flags.BoolVar(&o.idle, "idle", false, "list idle holders, and the GPU-hours they have wasted")
	cmd.MarkFlagsMutuallyExclusive("usage", "idle")
	return cmd
}

func (o *topOptions) run(cmd *cobra.Command, nodes []string) error {
	selector, err := labels.Parse(o.selector)
	if err != nil {
		return fmt.Errorf("--selector: %w", err)
	}
	options := top.Options{Selector: selector, Kubectl: o.kubectl(), Now: time.Now()}
	for _, node := range nodes {
		options.Nodes = append(options.Nodes, nodeName(node))
	}
	if !o.allNamespaces {
		options.Namespace = o.given("namespace")
	}
	client, err := o.client()
	if err != nil {
		return err
	}
	out := cmd.OutOrStdout()
	if o.watch {
		frames := frameWriter{out: out, format: o.format}
		pace := onChange
		if o.usage || o.idle {
			pace = byTheClock
		}
		return client.Watch(cmd.Context(), pace, func(objects *snapshot.Objects) error {
			c := snapshot.New(objects)
			// Only the first frame checks the names, so that a node may be deleted during the watch.
			if err := o.check(c, options); err != nil && frames.last == "" {
				return err
			}
			options.Now = time.Now()
			return frames.show(o.report(cmd.Context(), client, c, options))
		})
	}
	objects, err := client.Read(cmd.Context(), "")
	if err != nil {
		return err
	}
	c := snapshot.New(objects)
	if err := o.check(c, options); err != nil {
		return err
	}
	return o.format.print(out, o.report(cmd.Context(), client, c, options))
}

// check fails where an empty answer would be a wrong one.
func (o *topOptions) check(c *snapshot.Cluster, options top.Options) error {
	switch {
	case o.idle && c.Gaps.Has(snapshot.GPUNodes):
		return errors.New("--idle needs the GPUNodes: " + c.Gaps.String())
	case o.idle && o.selector != "" && c.Gaps.Has(snapshot.Nodes):
		return errors.New("--selector needs the nodes' labels: " + c.Gaps.String())
	}
	return checkNodes(c, options.Nodes...)
}

func (o *topOptions) report(ctx context.Context, client *snapshot.Client, c *snapshot.Cluster, options top.Options) answer {
	if o.idle {
		return top.NewIdle(c, options)
	}
	report := top.New(c, options)
	if o.usage {
		client.ReadUsage(ctx, report.Shown())
	}
	return report
}

// nodeName accepts a name as `kubectl get -o name` prints it.
func nodeName(arg string) string { return arg[strings.LastIndex(arg, "/")+1:] }

// checkNodes fails if nodes cannot be seen at all, or a named one is not there.
func checkNodes(c *snapshot.Cluster, names ...string) error {
	if c.Gaps.Has(snapshot.Nodes) && len(c.Nodes) == 0 {
		return errors.New("cannot see any node: " + c.Gaps.String())
	}
	for _, name := range names {
		if c.Node(name) == nil {
			return fmt.Errorf("node %q not found", name)
		}
	}
	return nil
}
