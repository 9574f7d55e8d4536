package lab

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

func (n *Node) stateDir() string { return n.DiskPath(filepath.Join(n.kubeletRoot(), "gpupack")) }

// ChangedSettings returns, by UUID, the settings of the node's GPUs that are not the defaults, such as
// "EXCLUSIVE_PROCESS" and "Long". It reads the simulated hardware, and no record of the agents'.
func (n *Node) ChangedSettings() (map[string][]string, error) {
	return sim.ChangedSettings(n.stateDir())
}

// MPSDaemons returns what the node's supervisors last said of each daemon. Its PID is the node's.
func (n *Node) MPSDaemons() []mps.Status {
	return slices.Concat(
		mps.NewRequests(n.stateDir(), v1alpha1.ModeDevicePlugin).Statuses(),
		mps.NewRequests(n.stateDir(), v1alpha1.ModeDRA).Statuses())
}

// CheckSharingUndone returns an error while the node has an MPS daemon, or a GPU with changed settings.
func (n *Node) CheckSharingUndone() error {
	settings, err := n.ChangedSettings()
	if len(settings) > 0 {
		err = errors.Join(err, fmt.Errorf("the GPUs of %s have the settings %v", n.Name, settings))
	}
	for _, daemon := range n.MPSDaemons() {
		err = errors.Join(err, fmt.Errorf("%s has the MPS daemon %s", n.Name, daemon.Request.Name))
	}
	return err
}

// MPSCommand sends a command, as [sim.MPSCommand] has them, to the daemon that the container's processes would find.
func (c *Container) MPSCommand(command string) (string, error) {
	if c.Env[mps.EnvPipeDirectory] == "" {
		return "", fmt.Errorf("%s/%s has no %s", c.Pod, c.Name, mps.EnvPipeDirectory)
	}
	reply, err := sim.MPSCommand(filepath.Join(c.Proc, "root", c.Env[mps.EnvPipeDirectory]), command)
	return strings.TrimSpace(reply), err
}
