package sim

import gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

// GetMemoryInfo counts reserved memory as used, as the driver does.
func (d device) GetMemoryInfo() (gonvml.Memory, gonvml.Return) {
	memory, code := d.GetMemoryInfo_v2()
	return gonvml.Memory{Total: memory.Total, Free: memory.Free, Used: memory.Used + memory.Reserved}, code
}

func (d device) GetMemoryInfo_v2() (gonvml.Memory_v2, gonvml.Return) { //nolint:revive // NVML's name.
	return ask(d, func(v view) (gonvml.Memory_v2, gonvml.Return) {
		total, reserved := uint64(v.model.MemoryMiB)*mebibyte, uint64(v.model.ReservedMiB)*mebibyte
		var used uint64
		for _, p := range d.liveProcesses(v) {
			used = min(used+uint64(p.MemoryMiB)*mebibyte, total-reserved)
		}
		memory := gonvml.Memory_v2{Total: total, Reserved: reserved, Used: used, Free: total - reserved - used}
		return supported(memory, total > 0 && !v.lacks(noMemory))
	})
}
