package nvml

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	nvidiaVendorID      = "0x10de"
	pciClassDisplay     = "0x03"
	pciClassOtherBridge = "0x0680"
)

// HostOptions says where the driver is. The zero value suits a process that
// runs on the host, with the driver installed in the usual places.
type HostOptions struct {
	// Library is the NVML library's file. By default it is sought under
	// DriverRoot, and then by the dynamic loader.
	Library string
	// DriverRoot is the root of the driver's files, as this process sees it.
	DriverRoot string
	// HostDriverRoot is the same directory as the host sees it.
	HostDriverRoot string
	// HostDevRoot is the host's directory that holds dev. It defaults to
	// HostDriverRoot.
	HostDevRoot string
	// DevRoot is the same directory as this process sees it. It defaults to
	// DriverRoot if that is the one, and else to this process's own root.
	DevRoot string
	// HookPath is the host's path of nvidia-cdi-hook or nvidia-ctk.
	HookPath string
	// LibraryLinks is a folder for links to the driver's libraries, through which MPS servers find them.
	LibraryLinks string
	// CDIFeatureFlags and CDIDisabledHooks are those of NVIDIA's toolkit. The flag
	// disable-nvsandboxutils is implied unless there is enable-nvsandboxutils.
	CDIFeatureFlags  []string
	CDIDisabledHooks []string
}

// host is the backend of real hardware.
type host struct {
	HostOptions
	// sys and proc are where those file systems are mounted.
	sys, proc string

	// searched is the driverStamp at the last search for the driver's files. It belongs to the client's edits lane.
	searched string
	// capabilityMinors holds the rows of the driver's fixed table that were needed
	// so far. It has thousands, too many to read at each poll.
	capabilityMinors struct {
		sync.Mutex
		byName map[string]uint32
	}
}

// NewHost returns the backend of this machine's driver, which need not be
// installed yet.
func NewHost(options HostOptions) Backend {
	options.DriverRoot = filepath.Clean(cmp.Or(options.DriverRoot, "/"))
	options.HostDriverRoot = filepath.Clean(cmp.Or(options.HostDriverRoot, "/"))
	options.HostDevRoot = filepath.Clean(cmp.Or(options.HostDevRoot, options.HostDriverRoot))
	options.HookPath = cmp.Or(options.HookPath, "/usr/bin/nvidia-cdi-hook")
	return &host{HostOptions: options, sys: "/sys", proc: "/proc"}
}

func (h *host) BootID() (string, error) {
	id, err := os.ReadFile(filepath.Join(h.proc, "sys/kernel/random/boot_id"))
	if err != nil {
		return "", fmt.Errorf("read the boot ID: %w", err)
	}
	return strings.TrimSpace(string(id)), nil
}

func (h *host) MachineType() string {
	return readAttribute(h.sys, "class/dmi/id/product_name")
}

func (h *host) HasGPUs() bool {
	found, known := h.hasPCIDevice(pciClassDisplay)
	// A GPU that is not on the bus, as under WSL, still has a driver.
	return found || !known || h.findLibrary() != libraryName
}

// NeedsFabricManager finds an NVSwitch as the driver does. A virtual machine whose
// host manages the fabric has none on its bus.
func (h *host) NeedsFabricManager() bool {
	found, _ := h.hasPCIDevice(pciClassOtherBridge)
	return found && h.moduleParameter("NvLinkDisable", 0) == 0
}

// hasPCIDevice looks for a device of NVIDIA's by the start of its class.
func (h *host) hasPCIDevice(class string) (found, known bool) {
	dir := filepath.Join(h.sys, "bus/pci/devices")
	devices, _ := os.ReadDir(dir)
	return slices.ContainsFunc(devices, func(device os.DirEntry) bool {
		path := filepath.Join(dir, device.Name())
		return readAttribute(path, "vendor") == nvidiaVendorID && strings.HasPrefix(readAttribute(path, "class"), class)
	}), len(devices) > 0
}

// moduleParameter returns a number that the kernel module was loaded with.
func (h *host) moduleParameter(name string, otherwise uint32) uint32 {
	if value, err := lookUpNumber(filepath.Join(h.proc, "driver/nvidia/params"), name+":"); err == nil {
		return value
	}
	return otherwise
}

func (h *host) Locate(address string) (pci gpu.PCI, numaNode int) {
	pci = gpu.PCI{Address: address}
	dir := filepath.Join(h.sys, "bus/pci/devices", address)
	if target, err := os.Readlink(dir); err == nil {
		// The link leads to devices/<root complex>/<bridges>/<address>.
		_, below, _ := strings.Cut(target, "/devices/")
		if root, _, _ := strings.Cut(below, "/"); strings.HasPrefix(root, "pci") {
			pci.Root = root
		}
	}
	switch class := readAttribute(dir, "class"); {
	case strings.HasPrefix(class, "0x0302"):
		pci.Class = gpu.PCIClassCompute
	case strings.HasPrefix(class, "0x0300"):
		pci.Class = gpu.PCIClassGraphics
	}
	numaNode, err := strconv.Atoi(readAttribute(dir, "numa_node"))
	if err != nil || numaNode < 0 {
		numaNode = gpu.NoNUMANode
	}
	return pci, numaNode
}

// readAttribute returns "" for an attribute that the machine does not have.
func readAttribute(dir, name string) string {
	value, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(value))
}

// toolkitLog logs for NVIDIA's toolkit at debug levels, because that warns of
// every optional file that a driver lacks.
type toolkitLog struct{}

func (toolkitLog) Errorf(format string, args ...any)   { klog.V(2).Infof(format, args...) }
func (toolkitLog) Warningf(format string, args ...any) { klog.V(4).Infof(format, args...) }
func (toolkitLog) Infof(format string, args ...any)    { klog.V(5).Infof(format, args...) }
func (toolkitLog) Debugf(format string, args ...any)   { klog.V(6).Infof(format, args...) }
func (toolkitLog) Tracef(format string, args ...any)   { klog.V(7).Infof(format, args...) }
