package nvml_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

func startProcess(t *testing.T) *os.Process {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sleep", "3600")
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return cmd.Process
}

func (n *node) processes(uuid string) nvml.ProcessList {
	n.t.Helper()
	list, err := n.Processes(n.t.Context(), uuid)
	must(n.t, err)
	return list
}

func TestProcesses(t *testing.T) {
	t.Parallel()
	for settings, want := range map[string]nvml.Process{
		"memoryMiB: 100":                         {MemoryBytes: new(int64(100 << 20))},
		"memoryMiB: 100, type: graphics":         {MemoryBytes: new(int64(100 << 20))},
		"memoryMiB: 100, type: compute+graphics": {MemoryBytes: new(int64(100 << 20))},
		"memoryMiB: 100, type: mps":              {MemoryBytes: new(int64(100 << 20)), MPSClient: true},
		"memoryMiB: 100, sizeWithheld: true":     {},
	} {
		n := newNode(t, h100s(fmt.Sprintf("processes: [{pid: %d, %s}]", os.Getpid(), settings)))
		machine := n.discover()
		g := machine.GPUs[1]
		want.PID, want.GPUInstanceID = os.Getpid(), gpu.WholeGPU
		equal(t, settings, nvml.ProcessList{
			Processes: []nvml.Process{want},
			Memory:    &nvml.Memory{UsedBytes: 100 << 20, FreeBytes: g.MemoryBytes - g.ReservedBytes - 100<<20},
		}, n.processes(g.UUID))
		equal(t, "another GPU's", nil, n.processes(machine.GPUs[0].UUID).Processes)
	}
}

func TestProcessOnMIGDevice(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s(fmt.Sprintf("mig: [3g.40gb, 1g.10gb], processes: [{pid: %d, instance: 1}]", os.Getpid())))
	g := n.discover().GPUs[1]
	p := n.processes(g.UUID).Processes[0]
	equal(t, "instance", g.MIG.Instances[1].GPUInstanceID, p.GPUInstanceID)
	equal(t, "a size of 0", new(int64(0)), p.MemoryBytes)
}

func TestProcessThatEndsFreesItsMemory(t *testing.T) {
	t.Parallel()
	child := startProcess(t)
	n := newNode(t, h100s(fmt.Sprintf("processes: [{pid: %d, memoryMiB: 4096}]", child.Pid)))
	uuid := n.discover().GPUs[1].UUID
	equal(t, "used", 4<<30, n.processes(uuid).Memory.UsedBytes)
	must(t, child.Kill())
	eventually(t, "the zombie is gone from the GPU", func() bool {
		list := n.processes(uuid)
		return len(list.Processes) == 0 && list.Memory.UsedBytes == 0 && !list.Hidden()
	})
}

func TestProcessesOutsideThePIDNamespace(t *testing.T) {
	t.Parallel()
	n, proc := newNode(t, h100s("processes: [{pid: 7, memoryMiB: 4096}]")), t.TempDir()
	for name, status := range map[string]string{"7": "State:\tS\nThreads:\t1\n", "self": "NSpid:\t9\t1\n"} {
		dir := filepath.Join(proc, name)
		must(t, os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "status"), []byte(status), 0o600))
	}
	backend, err := sim.New(sim.Options{File: filepath.Join(n.dir, "machine.yaml"), ProcRoot: proc})
	must(t, err)
	n = n.processOn(backend)
	equal(t, "hidden", true, n.processes(n.discover().GPUs[1].UUID).Hidden())
}

func TestProcessesThatCannotBeRead(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s(""))
	uuid := n.discover().GPUs[1].UUID
	read := func() error {
		_, err := n.Processes(t.Context(), uuid)
		return err
	}
	n.edit(h100s("processListFails: true"))
	equal(t, "a failed call is an error", true, read() != nil)
	equal(t, "and no fault", true, fresh(n.discover(), 1))

	n.edit(h100s("unsupported: [processes]"))
	n.discover()
	equal(t, "unsupported", true, errors.Is(read(), nvml.ErrNoProcessList))

	n.edit(h100s("unsupported: [memory]"))
	n.discover()
	equal(t, "memory that is not reported", nil, n.processes(uuid).Memory)

	must(t, n.Close())
	equal(t, "while NVML is closed", true, errors.Is(read(), nvml.ErrSkipped))
}

func TestProcessesOfHungGPUAreSkipped(t *testing.T) {
	t.Parallel()
	n, machine := withShortTimeouts(t, h100s(""))
	n.edit(h100s("hung: true"))
	for range 2 {
		_, err := n.Processes(t.Context(), machine.GPUs[1].UUID)
		equal(t, "skipped", true, errors.Is(err, nvml.ErrSkipped))
	}
	for _, index := range []int{0, 1} {
		eventually(t, "a GPU that answers is read", func() bool {
			n.discover()
			_, err := n.Processes(t.Context(), machine.GPUs[index].UUID)
			return err == nil
		})
		n.edit(h100s(""))
	}
}
