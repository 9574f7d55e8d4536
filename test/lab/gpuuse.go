package lab

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// GPUProcess is a real process of a node, and what the simulator reports it to use of a GPU.
// The fields are the keys of docs/simulation.md.
type GPUProcess struct {
	// PID comes from [Container.PID] or [Env.StartHostProcess].
	PID          int    `yaml:"pid"`
	MemoryMiB    int    `yaml:"memoryMiB"`
	Utilization  int    `yaml:"utilization,omitempty"`
	Type         string `yaml:"type,omitempty"`
	Instance     *int   `yaml:"instance,omitempty"`
	SizeWithheld bool   `yaml:"sizeWithheld,omitempty"`
	Unlisted     bool   `yaml:"unlisted,omitempty"`
}

// PID returns the node's ID of the container's first process.
func (c *Container) PID() int {
	pid, _ := strconv.Atoi(filepath.Base(c.Proc))
	return pid
}

// machineText is a machine file, of which only the processes are understood.
type machineText struct {
	GPUs []gpuText            `yaml:"gpus"`
	Rest map[string]yaml.Node `yaml:",inline"`
}

type gpuText struct {
	Index     int                  `yaml:"index"`
	Processes []GPUProcess         `yaml:"processes,omitempty"`
	Rest      map[string]yaml.Node `yaml:",inline"`
}

// SetGPUProcesses replaces the processes that use the GPU with the given index, and keeps
// the rest of the machine file. A process stops using the GPU when it ends.
func (n *Node) SetGPUProcesses(index int, processes ...GPUProcess) error {
	text, err := n.Machine()
	if err != nil {
		return err
	}
	var machine machineText
	if err := yaml.Unmarshal([]byte(text), &machine); err != nil {
		return fmt.Errorf("the machine file of %s: %w", n.Name, err)
	}
	i := slices.IndexFunc(machine.GPUs, func(g gpuText) bool { return g.Index == index })
	if i < 0 {
		i, machine.GPUs = len(machine.GPUs), append(machine.GPUs, gpuText{Index: index})
	}
	machine.GPUs[i].Processes = processes
	edited, err := yaml.Marshal(machine)
	if err != nil {
		return err
	}
	return n.SetMachine(string(edited))
}

// StartHostProcess starts an idle process on a node, in no pod, and returns its PID there. It ends with the test.
func (e *Env) StartHostProcess(n *Node) int {
	e.T.Helper()
	output, err := n.Exec(e.T.Context(), "sh", "-c", "sleep 3600 >/dev/null 2>&1 & echo $!")
	e.Must(err)
	pid, err := strconv.Atoi(strings.TrimSpace(output))
	e.Must(err)
	e.T.Cleanup(func() {
		// After a reboot the PID may be another process's.
		_, _ = n.Exec(context.Background(), "sh", "-c", `grep -qx sleep "/proc/$0/comm" && kill "$0"`, strconv.Itoa(pid))
	})
	return pid
}
