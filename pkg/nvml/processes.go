package nvml

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// ErrNoProcessList means that the driver does not list this GPU's processes at all.
var ErrNoProcessList = errors.New("the driver does not list this GPU's processes")

// Process is a process that has a context on a GPU.
type Process struct {
	// PID is in the caller's PID namespace.
	PID int
	// MemoryBytes is nil if the driver does not tell.
	MemoryBytes *int64
	// MPSClient is set if it reaches the GPU through an MPS server.
	MPSClient bool
	// GPUInstanceID is the MIG GPU instance that it uses, or gpu.WholeGPU.
	GPUInstanceID int
}

// Memory is how much of a GPU's memory is taken.
type Memory struct {
	// UsedBytes leaves out what the driver reserves, if the driver tells that apart.
	UsedBytes, FreeBytes int64
}

// ProcessList is one reading of who uses a GPU.
type ProcessList struct {
	// Processes is sorted by PID. The driver silently leaves out those that are not in the caller's PID namespace.
	Processes []Process
	// Memory is nil for a GPU that does not report its memory.
	Memory *Memory
}

// maxUnlistedBytes is the most memory that a GPU with no process may have in use. It covers
// what the driver reserves, which drivers before 510 count as used.
const maxUnlistedBytes = 2 << 30

// Hidden reports whether the GPU is in use by processes that the driver does not list.
func (l ProcessList) Hidden() bool {
	return len(l.Processes) == 0 && l.Memory != nil && l.Memory.UsedBytes > maxUnlistedBytes
}

// processQuery is one of NVML's lists of processes.
type processQuery struct {
	list func(gonvml.Device) ([]gonvml.ProcessInfo, gonvml.Return)
	// optional is set for a kind of context that some GPUs cannot have.
	optional, mps bool
}

// findProcessQueries returns the lists that the library has. go-nvml calls the newest version of each.
func findProcessQueries(lib gonvml.Interface) []processQuery {
	has := func(symbol string) bool {
		return slices.ContainsFunc([]string{"_v3", "_v2", ""}, func(version string) bool {
			return lib.Extensions().LookupSymbol(symbol+version) == nil
		})
	}
	if !has("nvmlDeviceGetComputeRunningProcesses") {
		return nil
	}
	queries := []processQuery{{list: gonvml.Device.GetComputeRunningProcesses}}
	if has("nvmlDeviceGetGraphicsRunningProcesses") {
		queries = append(queries, processQuery{list: gonvml.Device.GetGraphicsRunningProcesses, optional: true})
	}
	if has("nvmlDeviceGetMPSComputeRunningProcesses") {
		queries = append(queries, processQuery{list: gonvml.Device.GetMPSComputeRunningProcesses, optional: true, mps: true})
	}
	return queries
}

// Processes lists the compute, graphics and MPS processes of a GPU, with its memory. It returns all of
// them or an error. It never opens NVML and never delays Discover: see [ErrSkipped].
func (c *Client) Processes(ctx context.Context, uuid string) (ProcessList, error) {
	return inBackground(ctx, c, uuid, func(s *session, handle gonvml.Device) (ProcessList, error) {
		processes, err := s.readProcesses(handle)
		if err != nil {
			return ProcessList{}, err
		}
		memory, err := s.readMemory(handle)
		if err != nil {
			return ProcessList{}, err
		}
		return ProcessList{Processes: processes, Memory: memory}, nil
	})
}

func (s *session) readProcesses(handle gonvml.Device) ([]Process, error) {
	if len(s.processQueries) == 0 {
		return nil, ErrNoProcessList
	}
	var processes []Process
	for _, query := range s.processQueries {
		infos, code := query.list(handle)
		unsupported := code == gonvml.ERROR_NOT_SUPPORTED || code == gonvml.ERROR_FUNCTION_NOT_FOUND
		switch {
		case unsupported && !query.optional:
			return nil, ErrNoProcessList
		case !unsupported && code != gonvml.SUCCESS:
			return nil, check("list the GPU's processes", code)
		}
		for _, info := range infos {
			processes = mergeProcess(processes, processOf(info, query.mps))
		}
		if err := s.stillOpen(); err != nil {
			return nil, err
		}
	}
	return processes, nil
}

func processOf(info gonvml.ProcessInfo, mps bool) Process {
	p := Process{PID: int(info.Pid), MPSClient: mps, GPUInstanceID: gpu.WholeGPU}
	// NVML writes "not available" and "no instance" as -1, in unsigned fields.
	if info.UsedGpuMemory <= math.MaxInt64 {
		p.MemoryBytes = new(int64(info.UsedGpuMemory))
	}
	if info.GpuInstanceId != math.MaxUint32 {
		p.GPUInstanceID = int(info.GpuInstanceId)
	}
	return p
}

// mergeProcess adds a process to a sorted list. Each of NVML's lists gives all of a
// process's memory, so the sizes of one that is in several are not added up.
func mergeProcess(processes []Process, p Process) []Process {
	i, found := slices.BinarySearchFunc(processes, p, func(a, b Process) int {
		return cmp.Or(cmp.Compare(a.PID, b.PID), cmp.Compare(a.GPUInstanceID, b.GPUInstanceID))
	})
	if !found {
		return slices.Insert(processes, i, p)
	}
	merged := &processes[i]
	merged.MPSClient = merged.MPSClient || p.MPSClient
	if merged.MemoryBytes == nil || p.MemoryBytes != nil && *p.MemoryBytes > *merged.MemoryBytes {
		merged.MemoryBytes = p.MemoryBytes
	}
	return processes
}

// readMemory returns nil for a GPU that does not report its memory.
func (s *session) readMemory(handle gonvml.Device) (*Memory, error) {
	var used, free uint64
	var code gonvml.Return
	if s.has.reservedMemory {
		var memory gonvml.Memory_v2
		memory, code = handle.GetMemoryInfo_v2()
		used, free = memory.Used, memory.Free
	} else {
		var memory gonvml.Memory
		memory, code = handle.GetMemoryInfo()
		used, free = memory.Used, memory.Free
	}
	if code == gonvml.SUCCESS {
		return &Memory{UsedBytes: int64(used), FreeBytes: int64(free)}, nil
	}
	if unavailable(code) {
		return nil, nil
	}
	return nil, check("read the GPU's memory", code)
}
