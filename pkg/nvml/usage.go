package nvml

import (
	"context"
	"sync"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Usage is what a GPU is doing. A reading that failed, or that the GPU lacks, is nil.
type Usage struct {
	// Utilization is the percentage of the last second or less in which a kernel ran, and
	// MemoryUtilization that in which memory was read or written. A GPU in MIG mode has neither.
	Utilization, MemoryUtilization *uint32
	// MemoryUsedBytes includes what the driver reserves if MemoryReservedBytes is nil.
	MemoryUsedBytes, MemoryFreeBytes, MemoryReservedBytes, MemoryTotalBytes *uint64

	PowerMilliwatts *uint32
	// EnergyMillijoules counts from when the driver started the GPU.
	EnergyMillijoules          *uint64
	TemperatureCelsius         *int32
	SMClockMHz, MemoryClockMHz *uint32
	// Throttled has an entry for every reason.
	Throttled map[ThrottleReason]bool

	// Active has, by PID, the processes that the GPU has worked for since the last reading, and the
	// percentage of the time in which their kernels ran. That is 0 for one that only encodes or
	// decodes video. A process may have ended since. The map is empty, and not nil, if none was active.
	Active map[int]uint32
}

// ThrottleReason is a cause of lowered clocks that costs a job speed.
type ThrottleReason string

// The values of ThrottleReason.
const (
	// ThrottlePower is the GPU's power limit.
	ThrottlePower ThrottleReason = "power"
	ThrottleHeat  ThrottleReason = "heat"
	// ThrottlePowerBrake is a signal from the machine, such as from its power supply.
	ThrottlePowerBrake ThrottleReason = "power-brake"
	// ThrottleHardware is the GPU's emergency slowdown, which can come with heat or the power brake.
	ThrottleHardware ThrottleReason = "hardware"
)

// throttleBits leaves out the reasons that are no loss, such as idleness, or that an operator has set.
var throttleBits = map[ThrottleReason]uint64{
	ThrottlePower:      gonvml.ClocksEventReasonSwPowerCap,
	ThrottleHeat:       gonvml.ClocksEventReasonSwThermalSlowdown | gonvml.ClocksThrottleReasonHwThermalSlowdown,
	ThrottlePowerBrake: gonvml.ClocksThrottleReasonHwPowerBrakeSlowdown,
	ThrottleHardware:   gonvml.ClocksThrottleReasonHwSlowdown,
}

// usageCalls is the part of capabilities that concerns Usage.
type usageCalls struct {
	utilization, processUtilization, power, clocks bool
	temperature, temperatureV                      bool
	eventReasons, throttleReasons                  bool
}

func findUsageCalls(has func(symbols ...string) bool) usageCalls {
	return usageCalls{
		utilization:        has("nvmlDeviceGetUtilizationRates"),
		processUtilization: has("nvmlDeviceGetProcessUtilization"),
		power:              has("nvmlDeviceGetPowerUsage"),
		clocks:             has("nvmlDeviceGetClockInfo"),
		temperature:        has("nvmlDeviceGetTemperature"),
		temperatureV:       has("nvmlDeviceGetTemperatureV"),
		eventReasons:       has("nvmlDeviceGetCurrentClocksEventReasons"),
		throttleReasons:    has("nvmlDeviceGetCurrentClocksThrottleReasons"),
	}
}

// Usage reads what a GPU is doing. It never opens NVML and never delays Discover: see [ErrSkipped].
func (c *Client) Usage(ctx context.Context, uuid string) (Usage, error) {
	return inBackground(ctx, c, uuid, func(s *session, handle gonvml.Device) (Usage, error) {
		m := meter{session: s, uuid: uuid, handle: handle, deadline: time.Now().Add(c.timing.stall)}
		return m.read()
	})
}

// activityMarks has, by GPU, the time of the latest sample of a process that has been read, in microseconds.
type activityMarks struct {
	mutex  sync.Mutex
	latest map[string]uint64
}

func (a *activityMarks) get(uuid string) uint64 {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	// After the clock has been set back, no sample would be later than the mark.
	if a.latest[uuid] > uint64(time.Now().UnixMicro()) {
		delete(a.latest, uuid)
	}
	return a.latest[uuid]
}

func (a *activityMarks) advance(uuid string, to uint64) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	a.latest[uuid] = max(a.latest[uuid], to)
}

// A meter is a series of calls that read one GPU's usage, in its background lane.
type meter struct {
	*session
	uuid     string
	handle   gonvml.Device
	deadline time.Time
	usage    Usage
}

func (m *meter) read() (Usage, error) {
	for _, step := range []func(){
		m.readUtilization, m.readMemoryUse, m.readPower, m.readEnergy, m.readTemperature,
		m.readClocks, m.readThrottling, m.readActive,
	} {
		if err := m.stillOpen(); err != nil {
			return Usage{}, err
		}
		// The caller has given up by now, and further calls would only load a slow GPU.
		if time.Now().After(m.deadline) {
			return Usage{}, errHung
		}
		step()
	}
	return m.usage, nil
}

// optional returns nil for the value of a call that failed.
func optional[T any](value T, code gonvml.Return) *T {
	if code != gonvml.SUCCESS {
		return nil
	}
	return &value
}

func (m *meter) readUtilization() {
	if m.has.usage.utilization {
		rates, code := m.handle.GetUtilizationRates()
		m.usage.Utilization, m.usage.MemoryUtilization = optional(rates.Gpu, code), optional(rates.Memory, code)
	}
}

func (m *meter) readMemoryUse() {
	u := &m.usage
	if m.has.reservedMemory {
		if memory := optional(m.handle.GetMemoryInfo_v2()); memory != nil {
			u.MemoryUsedBytes, u.MemoryFreeBytes, u.MemoryTotalBytes = &memory.Used, &memory.Free, &memory.Total
			u.MemoryReservedBytes = &memory.Reserved
		}
	} else if memory := optional(m.handle.GetMemoryInfo()); memory != nil {
		u.MemoryUsedBytes, u.MemoryFreeBytes, u.MemoryTotalBytes = &memory.Used, &memory.Free, &memory.Total
	}
}

func (m *meter) readPower() {
	if m.has.usage.power {
		m.usage.PowerMilliwatts = optional(m.handle.GetPowerUsage())
	}
}

func (m *meter) readEnergy() {
	if m.has.energy {
		m.usage.EnergyMillijoules = optional(m.handle.GetTotalEnergyConsumption())
	}
}

// readTemperature prefers the deprecated call. go-nvml's newer one leads straight
// into C, so the simulator cannot answer it.
func (m *meter) readTemperature() {
	if m.has.usage.temperature {
		celsius, code := m.handle.GetTemperature(gonvml.TEMPERATURE_GPU)
		if code != gonvml.ERROR_DEPRECATED {
			m.usage.TemperatureCelsius = optional(int32(celsius), code)
			return
		}
	}
	if m.has.usage.temperatureV {
		temperature, code := m.handle.GetTemperatureV().V1()
		m.usage.TemperatureCelsius = optional(temperature.Temperature, code)
	}
}

func (m *meter) readClocks() {
	if m.has.usage.clocks {
		m.usage.SMClockMHz = optional(m.handle.GetClockInfo(gonvml.CLOCK_SM))
		m.usage.MemoryClockMHz = optional(m.handle.GetClockInfo(gonvml.CLOCK_MEM))
	}
}

func (m *meter) readThrottling() {
	var reasons *uint64
	switch {
	case m.has.usage.eventReasons:
		reasons = optional(m.handle.GetCurrentClocksEventReasons())
	case m.has.usage.throttleReasons:
		reasons = optional(m.handle.GetCurrentClocksThrottleReasons())
	}
	if reasons != nil {
		m.usage.Throttled = map[ThrottleReason]bool{}
		for reason, bits := range throttleBits {
			m.usage.Throttled[reason] = *reasons&bits != 0
		}
	}
}

func (m *meter) readActive() {
	if !m.has.usage.processUtilization {
		return
	}
	samples, code := processUtilization(m.handle, m.activity.get(m.uuid))
	if code != gonvml.SUCCESS && code != gonvml.ERROR_NOT_FOUND {
		return
	}
	m.usage.Active = map[int]uint32{}
	for _, sample := range samples {
		// Drivers have been seen to fill the rest of the buffer with entries of no process, or of impossible values.
		if sample.Pid == 0 || sample.SmUtil > 100 {
			continue
		}
		m.activity.advance(m.uuid, sample.TimeStamp)
		if pid := int(sample.Pid); max(sample.SmUtil, sample.MemUtil, sample.EncUtil, sample.DecUtil) > 0 {
			m.usage.Active[pid] = max(m.usage.Active[pid], sample.SmUtil)
		}
	}
}

// processUtilization guards against go-nvml, which asks for the number of samples and then for the
// samples, and slices past the end of its buffer if that number has grown in between.
func processUtilization(handle gonvml.Device, since uint64) (_ []gonvml.ProcessUtilizationSample, code gonvml.Return) {
	defer func() {
		if recover() != nil {
			code = gonvml.ERROR_INSUFFICIENT_SIZE
		}
	}()
	return handle.GetProcessUtilization(since)
}
