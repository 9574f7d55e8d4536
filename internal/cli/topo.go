package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/cli/topo"
)

type topoOptions struct {
	connection
	format *format
}

func newTopoCommand(kube KubeFlags) *cobra.Command {
	var o topoOptions
	cmd := &cobra.Command{
		Use:   "topo NODE",
		Short: "Show how a node's GPUs are linked, and which sets are free",
		Long: `Topo lists a node's GPUs with their NUMA nodes and holders, the links between
them, and the GPUs that the next pod of each size would get.`,
		Example: "  kubectl gpu topo node-7",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || nodeName(args[0]) == "" {
				return errors.New("name one node, as in: kubectl gpu topo NODE")
			}
			return nil
		},
		RunE: o.run,
		ValidArgsFunction: func(cmd *cobra.Command, given []string, typed string) ([]string, cobra.ShellCompDirective) {
			if len(given) > 0 {
				return completions(nil, typed)
			}
			return completions(o.names(cmd.Context(), nodesResource, ""), typed)
		},
	}
	o.connection, o.format = newConnection(cmd, kube), newFormat(cmd)
	return cmd
}

func (o *topoOptions) run(cmd *cobra.Command, args []string) error {
	client, err := o.client()
	if err != nil {
		return err
	}
	name := nodeName(args[0])
	objects, err := client.Read(cmd.Context(), name)
	if err != nil {
		return err
	}
	c := snapshot.New(objects)
	if err := checkNodes(c, name); err != nil {
		return err
	}
	switch node := c.Node(name); {
	case node.Model.HasGPUs():
		return o.format.print(cmd.OutOrStdout(), topo.New(node, c.Gaps, o.kubectl()))
	case len(c.Gaps) > 0:
		return fmt.Errorf("found no GPUs on node %q, and %s", name, &c.Gaps)
	}
	return fmt.Errorf("node %q has no GPUs", name)
}
