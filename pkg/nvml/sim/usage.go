package sim

import (
	"cmp"
	"maps"
	"slices"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Further values of the unsupported key.
const (
	noUtilization        = "utilization"
	noProcessUtilization = "process-utilization"
	noPower              = "power"
)

// A simulated GPU's power and temperature rise with its utilisation. The figures are those of no real model.
const (
	idleWatts, wattsPerPercent     = 60, 3
	idleCelsius, percentPerCelsius = 30, 2

	smClockMHz, throttledSMClockMHz, memoryClockMHz = 1980, 990, 2619

	maxWatts, maxCelsius = 10000, 200
)

var throttleBits = map[string]uint64{
	"power":       gonvml.ClocksEventReasonSwPowerCap,
	"heat":        gonvml.ClocksEventReasonSwThermalSlowdown,
	"power-brake": gonvml.ClocksThrottleReasonHwPowerBrakeSlowdown | gonvml.ClocksThrottleReasonHwSlowdown,
	"hardware":    gonvml.ClocksThrottleReasonHwSlowdown,
}

// load is the GPU keys that say what it is doing.
type load struct {
	Utilization        *whole   `yaml:"utilization,omitempty"`
	PowerWatts         *whole   `yaml:"powerWatts,omitempty"`
	TemperatureCelsius *whole   `yaml:"temperatureCelsius,omitempty"`
	ThrottledBy        []string `yaml:"throttledBy,omitempty,flow"`
}

func (l *load) validate(path string, errs *fieldErrors) {
	within := func(key string, value *whole, most whole) {
		errs.require(value == nil || *value >= 0 && *value <= most, path+"."+key, "must be from 0 to %d", most)
	}
	within("utilization", l.Utilization, 100)
	within("powerWatts", l.PowerWatts, maxWatts)
	within("temperatureCelsius", l.TemperatureCelsius, maxCelsius)
	for i := range l.ThrottledBy {
		errs.choose(path+".throttledBy", &l.ThrottledBy[i], slices.Sorted(maps.Keys(throttleBits)))
	}
}

func (d device) utilization(v view) whole {
	var sum whole
	for _, p := range d.liveProcesses(v) {
		sum += p.Utilization
	}
	return *cmp.Or(v.Load.Utilization, new(min(sum, 100)))
}

func (d device) GetUtilizationRates() (gonvml.Utilization, gonvml.Return) {
	return ask(d, func(v view) (gonvml.Utilization, gonvml.Return) {
		percent := uint32(d.utilization(v))
		return supported(gonvml.Utilization{Gpu: percent, Memory: percent / 2}, !v.state.Enabled && !v.lacks(noUtilization))
	})
}

// GetProcessUtilization has a new sample of each active process whenever it is asked.
func (d device) GetProcessUtilization(lastSeen uint64) ([]gonvml.ProcessUtilizationSample, gonvml.Return) {
	return ask(d, func(v view) (samples []gonvml.ProcessUtilizationSample, _ gonvml.Return) {
		if v.state.Enabled || v.lacks(noUtilization) || v.lacks(noProcessUtilization) {
			return nil, gonvml.ERROR_NOT_SUPPORTED
		}
		now := uint64(time.Now().UnixMicro())
		for _, p := range d.visibleProcesses(v) {
			if percent := uint32(p.Utilization); percent > 0 && now > lastSeen {
				samples = append(samples, gonvml.ProcessUtilizationSample{
					Pid: uint32(p.PID), TimeStamp: now, SmUtil: percent, MemUtil: percent / 2,
				})
			}
		}
		if len(samples) == 0 {
			return nil, gonvml.ERROR_NOT_FOUND
		}
		return samples, gonvml.SUCCESS
	})
}

func (d device) GetPowerUsage() (uint32, gonvml.Return) {
	return ask(d, func(v view) (uint32, gonvml.Return) {
		watts := cmp.Or(v.Load.PowerWatts, new(idleWatts+wattsPerPercent*d.utilization(v)))
		return supported(uint32(*watts)*1000, !v.lacks(noPower))
	})
}

func (d device) GetTemperature(sensor gonvml.TemperatureSensors) (uint32, gonvml.Return) {
	return ask(d, func(v view) (uint32, gonvml.Return) {
		if sensor != gonvml.TEMPERATURE_GPU {
			return 0, gonvml.ERROR_INVALID_ARGUMENT
		}
		celsius := cmp.Or(v.Load.TemperatureCelsius, new(idleCelsius+d.utilization(v)/percentPerCelsius))
		return uint32(*celsius), gonvml.SUCCESS
	})
}

func (d device) GetClockInfo(clock gonvml.ClockType) (uint32, gonvml.Return) {
	return ask(d, func(v view) (uint32, gonvml.Return) {
		if clock == gonvml.CLOCK_SM && len(v.Load.ThrottledBy) > 0 {
			return throttledSMClockMHz, gonvml.SUCCESS
		}
		if clock == gonvml.CLOCK_SM {
			return smClockMHz, gonvml.SUCCESS
		}
		return supported[uint32](memoryClockMHz, clock == gonvml.CLOCK_MEM)
	})
}

func (d device) GetCurrentClocksEventReasons() (uint64, gonvml.Return) {
	if d.lib.old {
		panic("the old driver has no nvmlDeviceGetCurrentClocksEventReasons") // A real process would die too.
	}
	return d.GetCurrentClocksThrottleReasons()
}

func (d device) GetCurrentClocksThrottleReasons() (uint64, gonvml.Return) {
	return ask(d, func(v view) (reasons uint64, _ gonvml.Return) {
		if d.utilization(v) == 0 {
			reasons = gonvml.ClocksEventReasonGpuIdle
		}
		for _, name := range v.Load.ThrottledBy {
			reasons |= throttleBits[name]
		}
		return reasons, gonvml.SUCCESS
	})
}
