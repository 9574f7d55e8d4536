package nvml

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi/transform/root"
	"tags.cncf.io/container-device-interface/specs-go"
)

// flagEnableSandboxUtils is our own feature flag. The toolkit ignores it.
const flagEnableSandboxUtils = "enable-nvsandboxutils"

// unownedLibrary is an open library for the toolkit, whose Init and Shutdown do nothing.
type unownedLibrary struct{ gonvml.Interface }

func (unownedLibrary) Init() gonvml.Return     { return gonvml.SUCCESS }
func (unownedLibrary) Shutdown() gonvml.Return { return gonvml.SUCCESS }

// indexedLibrary answers a lookup by UUID with one device that was found by index. The
// toolkit looks devices up by UUID, which NVML refuses for all of them while any GPU is lost.
type indexedLibrary struct {
	gonvml.Interface
	device Device
}

func (l indexedLibrary) DeviceGetHandleByUUID(uuid string) (gonvml.Device, gonvml.Return) {
	handle, code := l.DeviceGetHandleByIndex(l.device.GPU.Index)
	if code == gonvml.SUCCESS && l.device.MIG != nil && uuid == l.device.MIG.UUID {
		handle, code = handle.GetMigDeviceHandleByIndex(l.device.MIG.Index)
	}
	if code == gonvml.SUCCESS {
		if found, _ := handle.GetUUID(); found == uuid {
			return handle, code
		}
	}
	return l.Interface.DeviceGetHandleByUUID(uuid)
}

func (h *host) toolkit(lib gonvml.Interface, mode nvcdi.Mode) (nvcdi.Interface, error) {
	return nvcdi.New(
		nvcdi.WithMode(mode),
		nvcdi.WithNvmlLib(unownedLibrary{lib}),
		nvcdi.WithLogger(toolkitLog{}),
		nvcdi.WithDriverRoot(h.DriverRoot),
		nvcdi.WithDevRoot(h.devRoot()),
		nvcdi.WithNVIDIACDIHookPath(h.HookPath),
		nvcdi.WithLibrarySearchPaths(h.librarySearchPaths()),
		nvcdi.WithFeatureFlags(h.featureFlags()...),
		nvcdi.WithDisabledHooks(h.CDIDisabledHooks...),
	)
}

// featureFlags keeps libnvidia-sandboxutils out of this process. The toolkit would
// start and stop it several times for each device, some drivers' copies crash or
// name the wrong nodes, and NVML tells all that is needed.
func (h *host) featureFlags() []string {
	if slices.Contains(h.CDIFeatureFlags, flagEnableSandboxUtils) {
		return h.CDIFeatureFlags
	}
	return append(slices.Clone(h.CDIFeatureFlags), string(nvcdi.FeatureDisableNvsandboxUtils))
}

func (h *host) CommonEdits(lib gonvml.Interface) (specs.ContainerEdits, error) {
	// The stamp comes first, so that a change during the search leads to another.
	h.searched = h.driverStamp()
	edits, err := h.searchDriver(lib)
	if err != nil {
		// An upgrade explains the failure better than the file that was missed.
		return edits, cmp.Or(h.CheckLibrary(), err)
	}
	return edits, nil
}

func (h *host) searchDriver(lib gonvml.Interface) (specs.ContainerEdits, error) {
	if err := h.ensureControlNodes(); err != nil {
		return specs.ContainerEdits{}, err
	}
	toolkit, err := h.toolkit(lib, nvcdi.ModeNvml)
	if err != nil {
		return specs.ContainerEdits{}, err
	}
	edits, err := toolkit.GetCommonEdits()
	if err != nil {
		return specs.ContainerEdits{}, err
	}
	// The toolkit succeeds if it finds any library, but CUDA programs need libcuda.
	isCUDA := func(m *specs.Mount) bool { return strings.HasPrefix(filepath.Base(m.HostPath), "libcuda.so.") }
	if !slices.ContainsFunc(edits.Mounts, isCUDA) {
		return specs.ContainerEdits{},
			fmt.Errorf("libcuda.so of the loaded driver's version is not under %s", h.HostDriverRoot)
	}
	return h.forHost(*edits.ContainerEdits, requiredControlNodes)
}

func (h *host) DeviceEdits(lib gonvml.Interface, device Device) (specs.ContainerEdits, error) {
	paths, err := h.ensureDeviceNodes(device)
	if err != nil {
		return specs.ContainerEdits{}, err
	}
	return h.deviceEdits(indexedLibrary{lib, device}, nvcdi.ModeNvml, device.UUID(), paths)
}

func (h *host) FeatureEdits(lib gonvml.Interface, feature Feature) (specs.ContainerEdits, error) {
	return h.deviceEdits(lib, nvcdi.Mode(feature), "all", nil)
}

func (h *host) deviceEdits(
	lib gonvml.Interface, mode nvcdi.Mode, id string, required []string,
) (specs.ContainerEdits, error) {
	toolkit, err := h.toolkit(lib, mode)
	if err != nil {
		return specs.ContainerEdits{}, err
	}
	devices, err := toolkit.GetDeviceSpecsByID(id)
	if err != nil {
		return specs.ContainerEdits{}, err
	}
	if len(devices) != 1 {
		return specs.ContainerEdits{}, fmt.Errorf("NVIDIA's toolkit found %d devices, not one", len(devices))
	}
	return h.forHost(devices[0].ContainerEdits, required)
}

// forHost turns this process's paths into the host's. It fails if a required
// node is missing, which the toolkit would only warn of.
func (h *host) forHost(edits specs.ContainerEdits, required []string) (specs.ContainerEdits, error) {
	for _, path := range required {
		if !slices.ContainsFunc(edits.DeviceNodes, func(n *specs.DeviceNode) bool { return n.Path == path }) {
			return specs.ContainerEdits{}, fmt.Errorf("NVIDIA's toolkit did not find the device node %s", path)
		}
	}
	spec := specs.Spec{ContainerEdits: edits}
	toHost := root.New(root.WithRoot(h.DriverRoot), root.WithTargetRoot(h.HostDriverRoot))
	if err := toHost.Transform(&spec); err != nil {
		return specs.ContainerEdits{}, err
	}
	for _, node := range spec.ContainerEdits.DeviceNodes {
		node.HostPath = filepath.Join(h.HostDevRoot, node.Path)
	}
	return spec.ContainerEdits, nil
}
