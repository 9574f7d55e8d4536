package nvml

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// addPCIDevice lays a device out as sysfs does.
func addPCIDevice(t *testing.T, sys, path, vendor, class, numaNode string) {
	t.Helper()
	dir, bus := filepath.Join(sys, "devices", path), filepath.Join(sys, "bus/pci/devices")
	errs := []error{
		os.MkdirAll(dir, 0o755), os.MkdirAll(bus, 0o755),
		os.Symlink("../../../devices/"+path, filepath.Join(bus, filepath.Base(path))),
	}
	for name, value := range map[string]string{"vendor": vendor, "class": class, "numa_node": numaNode} {
		errs = append(errs, os.WriteFile(filepath.Join(dir, name), []byte(value+"\n"), 0o600))
	}
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func TestLocate(t *testing.T) {
	t.Parallel()
	h := &host{sys: t.TempDir()}
	addPCIDevice(t, h.sys, "pci0000:64/0000:64:00.0/0000:65:00.0", nvidiaVendorID, "0x030200", "1")
	addPCIDevice(t, h.sys, "LNXSYSTM:00/pci0001:00/0001:00:00.0", nvidiaVendorID, "0x030000", "-1")
	for _, want := range []struct {
		pci      gpu.PCI
		numaNode int
	}{
		{gpu.PCI{Address: "0000:65:00.0", Root: "pci0000:64", Class: gpu.PCIClassCompute}, 1},
		{gpu.PCI{Address: "0001:00:00.0", Class: gpu.PCIClassGraphics}, gpu.NoNUMANode},
		{gpu.PCI{Address: "0000:99:00.0"}, gpu.NoNUMANode},
	} {
		if pci, numaNode := h.Locate(want.pci.Address); pci != want.pci || numaNode != want.numaNode {
			t.Errorf("got %+v on NUMA node %d, want %+v", pci, numaNode, want)
		}
	}
}

func TestHasGPUs(t *testing.T) {
	t.Parallel()
	h := &host{sys: t.TempDir(), HostOptions: HostOptions{DriverRoot: t.TempDir()}}
	if !h.HasGPUs() {
		t.Error("false when the bus cannot be read")
	}
	addPCIDevice(t, h.sys, "pci0000:00/0000:00:02.0", "0x8086", "0x030000", "0")
	addPCIDevice(t, h.sys, "pci0000:00/0000:00:03.0", nvidiaVendorID, "0x068000", "0")
	if h.HasGPUs() {
		t.Error("true for another vendor's display and an NVIDIA bridge")
	}
	addPCIDevice(t, h.sys, "pci0000:00/0000:00:04.0", nvidiaVendorID, "0x030200", "0")
	if !h.HasGPUs() {
		t.Error("false for an NVIDIA GPU")
	}
}

func TestNeedsFabricManager(t *testing.T) {
	t.Parallel()
	h := &host{sys: t.TempDir(), proc: t.TempDir()}
	addPCIDevice(t, h.sys, "pci0000:00/0000:00:02.0", "0x8086", "0x068000", "0")
	addPCIDevice(t, h.sys, "pci0000:00/0000:00:03.0", nvidiaVendorID, "0x030200", "0")
	if h.NeedsFabricManager() {
		t.Error("true for another vendor's bridge and an NVIDIA GPU")
	}
	addPCIDevice(t, h.sys, "pci0000:00/0000:00:04.0", nvidiaVendorID, "0x068000", "0")
	if !h.NeedsFabricManager() {
		t.Error("false for an NVSwitch")
	}
	params := filepath.Join(h.proc, "driver/nvidia/params")
	if err := errors.Join(os.MkdirAll(filepath.Dir(params), 0o755),
		os.WriteFile(params, []byte("NvLinkDisable: 1\n"), 0o600)); err != nil {
		t.Fatal(err)
	}
	if h.NeedsFabricManager() {
		t.Error("true with NVLink turned off")
	}
}
