package nvml_test

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

func TestUsage(t *testing.T) {
	t.Parallel()
	const mib, total, reserved = uint64(1 << 20), 81559, 480
	working := fmt.Sprintf("powerWatts: 650, temperatureCelsius: 85, throttledBy: [heat, power-brake], "+
		"processes: [{pid: %d, memoryMiB: 1000, utilization: 80}]", os.Getpid())
	for name, tc := range map[string]struct {
		machine string
		change  func(*nvml.Usage)
	}{
		"a working GPU": {h100s(working), func(*nvml.Usage) {}},
		"an old driver": {h100s(working) + "driver: old\n", func(u *nvml.Usage) {
			u.MemoryUsedBytes, u.MemoryReservedBytes = new((1000+reserved)*mib), nil
		}},
		"MIG mode": {h100s(working + ", mig: [7g.80gb]"), func(u *nvml.Usage) {
			u.Utilization, u.MemoryUtilization, u.Active = nil, nil, nil
		}},
		"missing readings": {h100s(working + ", unsupported: [memory, power, process-utilization]"), func(u *nvml.Usage) {
			u.MemoryUsedBytes, u.MemoryFreeBytes, u.MemoryReservedBytes, u.MemoryTotalBytes = nil, nil, nil, nil
			u.PowerMilliwatts, u.Active = nil, nil
		}},
		"an idle GPU": {h100s("powerWatts: 650, temperatureCelsius: 85"), func(u *nvml.Usage) {
			u.Utilization, u.MemoryUtilization, u.Active = new(uint32), new(uint32), map[int]uint32{}
			u.MemoryUsedBytes, u.MemoryFreeBytes, u.SMClockMHz = new(uint64), new((total-reserved)*mib), new(uint32(1980))
			u.Throttled = map[nvml.ThrottleReason]bool{"power": false, "heat": false, "power-brake": false, "hardware": false}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			want := nvml.Usage{
				Utilization: new(uint32(80)), MemoryUtilization: new(uint32(40)),
				MemoryUsedBytes: new(1000 * mib), MemoryFreeBytes: new((total - reserved - 1000) * mib),
				MemoryReservedBytes: new(reserved * mib), MemoryTotalBytes: new(total * mib),
				PowerMilliwatts: new(uint32(650_000)), EnergyMillijoules: new(uint64(1 << 40)),
				TemperatureCelsius: new(int32(85)), SMClockMHz: new(uint32(990)), MemoryClockMHz: new(uint32(2619)),
				Throttled: map[nvml.ThrottleReason]bool{"power": false, "heat": true, "power-brake": true, "hardware": true},
				Active:    map[int]uint32{os.Getpid(): 80},
			}
			tc.change(&want)
			n := newNode(t, tc.machine)
			got, err := n.Usage(t.Context(), n.discover().GPUs[1].UUID)
			must(t, err)
			equal(t, "usage", want, got)
		})
	}
}

func TestUsageSkipsWhatCannotBeRead(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("lost: false"))
	gpus := n.discover().GPUs
	wantSkipped := func(what string, g gpu.GPU) {
		t.Helper()
		if _, err := n.Usage(t.Context(), g.UUID); !errors.Is(err, nvml.ErrSkipped) {
			t.Errorf("%s: got %v, want it skipped", what, err)
		}
	}
	n.edit(h100s("lost: true"))
	n.discover()
	wantSkipped("a lost GPU", gpus[1])
	_, err := n.Usage(t.Context(), gpus[0].UUID)
	must(t, err, n.Close())
	wantSkipped("with NVML closed", gpus[0])
}

// activityBackend answers GetProcessUtilization with a function, and all else as the simulator does.
type activityBackend struct {
	nvml.Backend
	answer func(since uint64) []gonvml.ProcessUtilizationSample
}

type activityLibrary struct {
	gonvml.Interface
	backend *activityBackend
}

type activityDevice struct {
	gonvml.Device
	backend *activityBackend
}

func (b *activityBackend) Open() (gonvml.Interface, error) {
	lib, err := b.Backend.Open()
	return activityLibrary{lib, b}, err
}

func (l activityLibrary) DeviceGetHandleByIndex(index int) (gonvml.Device, gonvml.Return) {
	handle, code := l.Interface.DeviceGetHandleByIndex(index)
	return activityDevice{handle, l.backend}, code
}

func (d activityDevice) GetProcessUtilization(since uint64) ([]gonvml.ProcessUtilizationSample, gonvml.Return) {
	return d.backend.answer(since), gonvml.SUCCESS
}

func TestUsageOfProcesses(t *testing.T) {
	t.Parallel()
	type samples = []gonvml.ProcessUtilizationSample
	n := newNode(t, "model: T4\ncount: 1\n")
	backend := &activityBackend{Backend: n.backend()}
	n = n.processOn(backend)
	uuid := n.discover().GPUs[0].UUID
	active := func(answer func(uint64) samples) map[int]uint32 {
		backend.answer = answer
		usage, err := n.Usage(t.Context(), uuid)
		must(t, err)
		return usage.Active
	}

	equal(t, "among entries that are not valid", map[int]uint32{1: 30, 2: 0}, active(func(uint64) samples {
		return samples{
			{Pid: 1, TimeStamp: 7, SmUtil: 30}, {Pid: 1, TimeStamp: 5, SmUtil: 10}, {Pid: 2, TimeStamp: 6, EncUtil: 50},
			{Pid: 3, TimeStamp: 6}, {TimeStamp: 8, SmUtil: 1}, {Pid: 4, TimeStamp: 9, SmUtil: 1 << 30},
		}
	}))
	equal(t, "when go-nvml overruns its buffer", nil, active(func(since uint64) samples {
		return make(samples, 1)[:since]
	}))
	equal(t, "with none", map[int]uint32{}, active(func(since uint64) samples {
		equal(t, "the time of the last sample", 7, since)
		return nil
	}))

	entered, release := make(chan struct{}), make(chan struct{})
	var reading sync.WaitGroup
	reading.Go(func() { active(func(uint64) samples { close(entered); <-release; return nil }) })
	<-entered
	if g := n.discover().GPUs[0]; g.Stale || g.Lost {
		t.Errorf("a reading of usage that hangs has made the GPU stale or lost: %+v", g)
	}
	close(release)
	reading.Wait()
}
