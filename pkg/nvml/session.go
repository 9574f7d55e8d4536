package nvml

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/NVIDIA/go-nvlib/pkg/nvlib/device"
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// A session lasts from opening NVML to closing it, and holds what cannot change
// in between.
type session struct {
	backend Backend
	lib     gonvml.Interface
	nvlib   device.Interface
	has     capabilities
	system  system
	watcher *watcher
	links   *linkReader
	closed  atomic.Bool

	activity activityMarks

	needsFabricManager bool
	processQueries     []processQuery

	// Each entry of gpus belongs to that GPU's lane.
	gpus []gpuCache
	// The pollers belong to the holder of the client's semaphore.
	systemPoller poller[system]
	gpuPollers   []poller[reading]
	// commonEdits belongs to the edits lane.
	commonEdits *specs.ContainerEdits
}

// system is what NVML says of the machine as a whole.
type system struct {
	driver gpu.Driver
	count  int
}

// capabilities says which calls the library has. Making one that it lacks would
// kill the process.
type capabilities struct {
	usage usageCalls

	architecture, fields, energy, remappedRows, fabric bool
	nvlink, nvlinkRemoteType, mig                      bool
	memoryCaps                                         bool
	persistence, sram, virtualization                  bool
	reservedMemory                                     bool
}

func findCapabilities(lib gonvml.Interface) capabilities {
	has := func(symbols ...string) bool {
		for _, symbol := range symbols {
			if lib.Extensions().LookupSymbol(symbol) != nil {
				return false
			}
		}
		return true
	}
	return capabilities{
		usage:            findUsageCalls(has),
		architecture:     has("nvmlDeviceGetArchitecture"),
		fields:           has("nvmlDeviceGetFieldValues"),
		energy:           has("nvmlDeviceGetTotalEnergyConsumption"),
		remappedRows:     has("nvmlDeviceGetRemappedRows"),
		fabric:           has("nvmlDeviceGetGpuFabricInfo"),
		nvlink:           has("nvmlDeviceGetNvLinkState"),
		nvlinkRemoteType: has("nvmlDeviceGetNvLinkRemoteDeviceType"),
		persistence:      has("nvmlDeviceGetPersistenceMode"),
		sram:             has("nvmlDeviceGetSramEccErrorStatus"),
		virtualization:   has("nvmlDeviceGetVirtualizationMode"),
		reservedMemory:   has("nvmlDeviceGetMemoryInfo_v2"),
		memoryCaps:       has("nvmlDeviceSetMemoryLimits_v1", "nvmlDeviceGetMemoryLimits_v1"),
		// The other MIG calls came with the first of these, in driver 450.
		mig: has("nvmlDeviceGetMigMode", "nvmlDeviceCreateGpuInstanceWithPlacement"),
	}
}

func newSession(backend Backend) (*session, error) {
	lib, err := backend.Open()
	if err != nil {
		return nil, err
	}
	sys, err := readSystem(lib, func() {})
	if err != nil {
		return nil, errors.Join(err, check("shut down", lib.Shutdown()))
	}
	return &session{
		backend:    backend,
		lib:        lib,
		nvlib:      device.New(lib),
		has:        findCapabilities(lib),
		system:     sys,
		gpus:       make([]gpuCache, sys.count),
		gpuPollers: make([]poller[reading], sys.count),

		activity:           activityMarks{latest: map[string]uint64{}},
		needsFabricManager: backend.NeedsFabricManager(),
		processQueries:     findProcessQueries(lib),
	}, nil
}

// readSystem calls answered between its calls to the driver.
func readSystem(lib gonvml.Interface, answered func()) (system, error) {
	count, code := lib.DeviceGetCount()
	if err := check("count the GPUs", code); err != nil {
		return system{}, err
	}
	if count > gpu.MaxGPUs {
		return system{}, fmt.Errorf("the machine has %d GPUs, and the limit is %d", count, gpu.MaxGPUs)
	}
	answered()
	version, code := lib.SystemGetDriverVersion()
	if err := check("read the driver's version", code); err != nil {
		return system{}, err
	}
	answered()
	sys := system{count: count, driver: gpu.Driver{Version: version}}
	if cuda, code := lib.SystemGetCudaDriverVersion(); code == gonvml.SUCCESS {
		sys.driver.CUDA = gpu.Version{Major: cuda / 1000, Minor: cuda % 1000 / 10}
	}
	return sys, nil
}

// stillOpen is the first thing that a call in a lane checks, since it may have
// waited there while the session was closed.
func (s *session) stillOpen() error {
	if s.closed.Load() {
		return gonvml.ERROR_UNINITIALIZED
	}
	return nil
}

// handle finds a GPU by index, because a search by UUID would touch other GPUs, failed ones too.
func (s *session) handle(index int) (gonvml.Device, error) {
	if err := s.stillOpen(); err != nil {
		return nil, err
	}
	handle, code := s.lib.DeviceGetHandleByIndex(index)
	return handle, check("find the GPU", code)
}
