package lab

import (
	"context"

	"github.com/gpupack/gpupack/test/lab/internal/machine"
)

// StartTool runs one of the lab's tools on the node, outside any pod, until
// StopTool or a reboot. Its log is NAME.log in [Node.LogDir].
func (n *Node) StartTool(ctx context.Context, name string, args ...string) error {
	return n.machine().Start(ctx, machine.Service{
		Name: name, Log: "/var/log/" + name + ".log", Args: append([]string{nodeTools + "/" + name}, args...),
	})
}

// StopTool kills what StartTool started, if that still runs.
func (n *Node) StopTool(ctx context.Context, name string) error { return n.machine().Stop(ctx, name) }
