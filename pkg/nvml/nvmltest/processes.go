package nvmltest

import (
	"fmt"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/nvml"
)

// CheckIdle returns an error unless NVML shows the device to be free of jobs.
func CheckIdle(backend nvml.Backend, device nvml.Device) error {
	lib, err := backend.Open()
	if err != nil {
		return err
	}
	defer lib.Shutdown() //nolint:errcheck // It has no bearing on the answer.
	handle, code := lib.DeviceGetHandleByIndex(device.GPU.Index)
	if code == gonvml.SUCCESS && device.MIG != nil {
		handle, code = handle.GetMigDeviceHandleByIndex(device.MIG.Index)
	}
	if code != gonvml.SUCCESS {
		return fmt.Errorf("find the device: %w", code)
	}
	processes, code := handle.GetComputeRunningProcesses()
	if code != gonvml.SUCCESS {
		return fmt.Errorf("list the device's processes: %w", code)
	}
	if len(processes) > 0 {
		return fmt.Errorf("%w by process %d", nvml.ErrInUse, processes[0].Pid)
	}
	// From a container, other containers' processes may be hidden, but their memory is
	// not. The driver itself uses a few percent, and some GPUs report no memory.
	if memory, code := handle.GetMemoryInfo(); code == gonvml.SUCCESS && memory.Used > memory.Total/10 {
		return fmt.Errorf("%w: %d MiB of its memory are taken", nvml.ErrInUse, memory.Used>>20)
	}
	return nil
}
