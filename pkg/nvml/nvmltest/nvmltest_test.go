package nvmltest_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/nvmltest"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func discover(t *testing.T, backend nvml.Backend) *gpu.Machine {
	t.Helper()
	client := nvml.New(backend)
	machine, err := client.Discover(t.Context())
	must(t, err, client.Close())
	return machine
}

func TestTimedSeesCallsAndChangesNoAnswer(t *testing.T) {
	file := filepath.Join(t.TempDir(), "machine.yaml")
	must(t, os.WriteFile(file, []byte("{model: A100-40GB, count: 3, gpus: [{index: 1, mig: [3g.20gb]}]}"), 0o600))
	backend, err := sim.New(sim.Options{File: file})
	must(t, err)
	timed := nvmltest.NewTimed(backend)
	if diff := cmp.Diff(discover(t, backend), discover(t, timed)); diff != "" {
		t.Errorf("(-plain +timed):\n%s", diff)
	}

	timings := timed.Take()
	for _, call := range []string{
		"Init", "DeviceGetCount", "Device.GetNvLinkState", "Device.GetTopologyCommonAncestor", "GpuInstance.GetInfo",
	} {
		i := slices.IndexFunc(timings, func(timing nvmltest.Timing) bool { return timing.Call == call })
		if i < 0 {
			t.Errorf("%s is not among %v", call, timings)
		} else if got := timings[i]; got.Count == 0 || got.Median > got.Longest || got.Longest > got.Total {
			t.Errorf("%+v does not add up", got)
		}
	}
	if again := timed.Take(); len(again) > 0 {
		t.Errorf("%v were given twice", again)
	}
}

// opened is a backend with a library of the test's.
type opened struct {
	nvml.Backend

	lib gonvml.Interface
}

func (o opened) Open() (gonvml.Interface, error) { return o.lib, nil }

func TestCheckIdle(t *testing.T) {
	running := func(code gonvml.Return, processes ...gonvml.ProcessInfo) *mock.Device {
		return &mock.Device{
			GetComputeRunningProcessesFunc: func() ([]gonvml.ProcessInfo, gonvml.Return) { return processes, code },
			GetMemoryInfoFunc: func() (gonvml.Memory, gonvml.Return) {
				return gonvml.Memory{Total: 100, Used: 3}, gonvml.SUCCESS
			},
		}
	}
	idle, busy := running(gonvml.SUCCESS), running(gonvml.SUCCESS, gonvml.ProcessInfo{Pid: 7})
	hidden := running(gonvml.SUCCESS)
	hidden.GetMemoryInfoFunc = func() (gonvml.Memory, gonvml.Return) {
		return gonvml.Memory{Total: 100, Used: 50}, gonvml.SUCCESS
	}
	sliced := running(gonvml.ERROR_NO_PERMISSION)
	sliced.GetMigDeviceHandleByIndexFunc = func(i int) (gonvml.Device, gonvml.Return) {
		return []gonvml.Device{idle, busy}[i], gonvml.SUCCESS
	}
	backend := opened{lib: &mock.Interface{
		ShutdownFunc: func() gonvml.Return { return gonvml.SUCCESS },
		DeviceGetHandleByIndexFunc: func(i int) (gonvml.Device, gonvml.Return) {
			return []gonvml.Device{idle, busy, sliced, hidden}[i], gonvml.SUCCESS
		},
	}}
	for name, test := range map[string]struct {
		device nvml.Device
		want   error
	}{
		"an idle GPU":      {nvml.Device{}, nil},
		"a busy GPU":       {nvml.Device{GPU: gpu.GPU{Index: 1}}, nvml.ErrInUse},
		"a hidden job":     {nvml.Device{GPU: gpu.GPU{Index: 3}}, nvml.ErrInUse},
		"no answer":        {nvml.Device{GPU: gpu.GPU{Index: 2}}, gonvml.ERROR_NO_PERMISSION},
		"an idle instance": {nvml.Device{GPU: gpu.GPU{Index: 2}, MIG: &gpu.MIGInstance{}}, nil},
		"a busy instance":  {nvml.Device{GPU: gpu.GPU{Index: 2}, MIG: &gpu.MIGInstance{Index: 1}}, nvml.ErrInUse},
	} {
		if err := nvmltest.CheckIdle(backend, test.device); !errors.Is(err, test.want) {
			t.Errorf("%s: got %v, want %v", name, err, test.want)
		}
	}
}
