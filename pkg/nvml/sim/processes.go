package sim

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// The values of a process's type key.
const (
	processCompute  = "compute"
	processGraphics = "graphics"
	processBoth     = "compute+graphics"
	processMPS      = "mps"
)

const (
	maxProcesses = 256
	// maxPID is the kernel's PID_MAX_LIMIT.
	maxPID = 1 << 22
	// maxProcessMiB keeps sums far from overflowing.
	maxProcessMiB = 1 << 30
)

// process is a real process of the node, and what it is said to use of a GPU.
type process struct {
	PID       whole `yaml:"pid"`
	MemoryMiB whole `yaml:"memoryMiB,omitempty"`
	// Utilization is in percent.
	Utilization whole  `yaml:"utilization,omitempty"`
	Type        string `yaml:"type,omitempty"`
	// Instance is the index of a MIG device.
	Instance     *whole `yaml:"instance,omitempty"`
	SizeWithheld bool   `yaml:"sizeWithheld,omitempty"`
	Unlisted     bool   `yaml:"unlisted,omitempty"`
}

func (b *builder) checkProcesses(path string, processes []process) {
	b.require(len(processes) <= maxProcesses, path+".processes", "has more than %d entries", maxProcesses)
	listed := map[whole]bool{}
	for i := range processes {
		p, path := &processes[i], fmt.Sprintf("%s.processes[%d]", path, i)
		b.require(p.PID > 0 && p.PID <= maxPID, path+".pid", "must be from 1 to %d", maxPID)
		b.require(!listed[p.PID], path+".pid", "%d is listed twice", p.PID)
		b.require(p.MemoryMiB >= 0 && p.MemoryMiB <= maxProcessMiB, path+".memoryMiB", "must be from 0 to %d", maxProcessMiB)
		b.require(p.Utilization >= 0 && p.Utilization <= 100, path+".utilization", "must be from 0 to 100")
		b.require(p.Instance == nil || *p.Instance >= 0, path+".instance", "must not be negative")
		b.choose(path+".type", &p.Type, []string{processCompute, processGraphics, processBoth, processMPS})
		p.Type, listed[p.PID] = cmp.Or(p.Type, processCompute), true
	}
}

var (
	// ended matches the status of a process that has exited, and has not been reaped yet.
	ended = regexp.MustCompile(`(?ms)^State:\s+[ZX].*^Threads:\s+[01]$`)
	// nested matches the status of a process in a PID namespace below that of the /proc which shows it.
	nested = regexp.MustCompile(`(?m)^NSpid:\t\d+\t`)
)

func (s *simulator) processStatus(pid string) ([]byte, error) {
	return os.ReadFile(filepath.Join(cmp.Or(s.options.ProcRoot, "/proc"), pid, "status"))
}

// liveProcesses returns those of a GPU's processes that still run, and so hold memory.
func (d device) liveProcesses(v view) []process {
	return slices.DeleteFunc(slices.Clone(v.Processes), func(p process) bool {
		status, err := d.lib.sim.processStatus(strconv.Itoa(int(p.PID)))
		return err != nil || ended.Match(status)
	})
}

// visibleProcesses returns the live processes that the driver would show this caller.
// One with a PID namespace of its own sees none of the node's, and gets no error.
func (d device) visibleProcesses(v view) []process {
	if len(v.Processes) == 0 {
		return nil
	}
	if self, err := d.lib.sim.processStatus("self"); err != nil || nested.Match(self) {
		return nil
	}
	return slices.DeleteFunc(d.liveProcesses(v), func(p process) bool { return p.Unlisted })
}

func (d device) listProcesses(types ...string) ([]gonvml.ProcessInfo, gonvml.Return) {
	return ask(d, func(v view) ([]gonvml.ProcessInfo, gonvml.Return) {
		if v.ProcessListFails {
			return nil, gonvml.ERROR_UNKNOWN
		}
		var infos []gonvml.ProcessInfo
		for _, p := range d.visibleProcesses(v) {
			if slices.Contains(types, p.Type) {
				infos = append(infos, p.info(v.state))
			}
		}
		return supported(infos, !v.lacks(noProcesses))
	})
}

func (p process) info(g *gpuState) gonvml.ProcessInfo {
	info := gonvml.ProcessInfo{
		Pid: uint32(p.PID), UsedGpuMemory: uint64(p.MemoryMiB) * mebibyte,
		GpuInstanceId: math.MaxUint32, ComputeInstanceId: math.MaxUint32,
	}
	if p.SizeWithheld {
		info.UsedGpuMemory = math.MaxUint64 // NVML_VALUE_NOT_AVAILABLE
	}
	instance, compute := g.find(func(c computeInstance) bool { return p.Instance != nil && c.Index == int(*p.Instance) })
	if instance != nil {
		info.GpuInstanceId, info.ComputeInstanceId = uint32(instance.ID), uint32(compute.ID)
	}
	return info
}

func (d device) GetComputeRunningProcesses() ([]gonvml.ProcessInfo, gonvml.Return) {
	return d.listProcesses(processCompute, processBoth)
}

func (d device) GetGraphicsRunningProcesses() ([]gonvml.ProcessInfo, gonvml.Return) {
	return d.listProcesses(processGraphics, processBoth)
}

func (d device) GetMPSComputeRunningProcesses() ([]gonvml.ProcessInfo, gonvml.Return) {
	return d.listProcesses(processMPS)
}
