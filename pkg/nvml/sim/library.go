package sim

import (
	"fmt"
	"slices"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// library is NVML, from one Open to its Shutdown. Like the handles that it
// gives out, it has only the calls that package nvml makes.
type library struct {
	gonvml.Interface
	sim        *simulator
	generation int
	old        bool
	// detach ends the library's use of the GPUs.
	detach func()
	// closed is guarded by the simulator's lock.
	closed bool
}

// newerSymbols are those that the old driver lacks.
var newerSymbols = []string{
	"nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetTemperatureV",
	"nvmlDeviceGetGpuFabricInfo", "nvmlDeviceGetAddressingMode", "nvmlDeviceGetSramEccErrorStatus",
}

// status says whether the library still has a driver under it.
func (l *library) status() gonvml.Return {
	if l.closed || l.generation != l.sim.generation {
		return gonvml.ERROR_UNINITIALIZED
	}
	return gonvml.SUCCESS
}

// snapshot returns the machine as it is now.
func (l *library) snapshot() (*machine, gonvml.Return) {
	l.sim.mu.Lock()
	defer l.sim.mu.Unlock()
	l.refresh()
	return l.sim.machine, l.status()
}

// askSystem answers a call about the machine as a whole.
func (l *library) askSystem() (*machine, gonvml.Return) {
	l.sim.mu.Lock()
	defer l.sim.mu.Unlock()
	l.refresh()
	l.delay(func(m *machine) time.Duration { return m.latency.system })
	return l.sim.machine, l.status()
}

func (l *library) refresh() {
	if !l.closed {
		_ = l.sim.refresh() // OnError has been told, and the last state stays.
	}
}

// slots lists the GPUs that the driver counts.
func (m *machine) slots() []int {
	var slots []int
	for slot, c := range m.cards {
		if !c.removed {
			slots = append(slots, slot)
		}
	}
	return slots
}

func (l *library) Shutdown() gonvml.Return {
	l.sim.mu.Lock()
	defer l.sim.mu.Unlock()
	l.closed = true
	l.detach()
	return gonvml.SUCCESS
}

func (l *library) Extensions() gonvml.ExtendedInterface { return l }

func (l *library) LookupSymbol(name string) error {
	if l.old && slices.Contains(newerSymbols, name) {
		return fmt.Errorf("symbol %q not found", name)
	}
	return nil
}

func (l *library) SystemGetDriverVersion() (string, gonvml.Return) {
	m, code := l.askSystem()
	return m.driverVersion, code
}

func (l *library) SystemGetCudaDriverVersion() (int, gonvml.Return) {
	m, code := l.askSystem()
	return m.cuda.Major*1000 + m.cuda.Minor*10, code
}

func (l *library) DeviceGetCount() (int, gonvml.Return) {
	m, code := l.askSystem()
	return len(m.slots()), code
}

func (l *library) DeviceGetHandleByIndex(index int) (gonvml.Device, gonvml.Return) {
	m, code := l.snapshot()
	slots := m.slots()
	switch {
	case code != gonvml.SUCCESS:
		return nil, code
	case index < 0 || index >= len(slots):
		return nil, gonvml.ERROR_INVALID_ARGUMENT
	case m.conditions[slots[index]].Lost:
		return nil, gonvml.ERROR_GPU_IS_LOST
	}
	return device{lib: l, slot: slots[index]}, gonvml.SUCCESS
}

func (l *library) DeviceGetHandleByUUID(uuid string) (gonvml.Device, gonvml.Return) {
	l.sim.mu.Lock()
	defer l.sim.mu.Unlock()
	if code := l.status(); code != gonvml.SUCCESS {
		return nil, code
	}
	for _, slot := range l.sim.machine.slots() {
		d, c := device{lib: l, slot: slot}, l.sim.machine.cards[slot]
		if c.uuid == uuid {
			return d, gonvml.SUCCESS
		}
		_, compute := l.sim.state.GPUs[c.uuid].find(func(c computeInstance) bool { return c.UUID == uuid })
		if compute != nil {
			return migDevice{parent: d, uuid: uuid}, gonvml.SUCCESS
		}
	}
	return nil, gonvml.ERROR_NOT_FOUND
}
