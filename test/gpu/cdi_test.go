package gpu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

func commonEdits(t *testing.T, client *nvml.Client) specs.ContainerEdits {
	t.Helper()
	if _, err := os.Stat(filepath.Join(*driverRoot, "dev/nvidia-uvm")); err != nil {
		t.Skipf("this test would have to load nvidia-uvm; run `nvidia-modprobe -u -c 0` first: %v", err)
	}
	common, err := client.CommonEdits(t.Context())
	must(t, err)
	return common
}

func devicesOf(machine *gpu.Machine) []nvml.Device {
	var devices []nvml.Device
	for _, g := range machine.GPUs {
		devices = append(devices, nvml.Device{GPU: g})
		for _, instance := range g.MIG.Instances {
			devices = append(devices, nvml.Device{GPU: g, MIG: &instance})
		}
	}
	return devices
}

// TestCDISpec resolves each device as a container runtime would.
func TestCDISpec(t *testing.T) {
	client, machine := hardware(t)
	common := commonEdits(t, client)
	spec := &specs.Spec{Version: specs.CurrentVersion, Kind: "gpupack.io/test", ContainerEdits: common}
	devices := devicesOf(machine)
	for _, device := range devices {
		edits, err := client.DeviceEdits(t.Context(), device)
		must(t, err)
		spec.Devices = append(spec.Devices, specs.Device{Name: device.UUID(), ContainerEdits: edits})
	}
	cache, err := cdi.NewCache(cdi.WithSpecDirs(t.TempDir()), cdi.WithAutoRefresh(false))
	must(t, err)
	must(t, cache.WriteSpec(spec, "test.json"), cache.Refresh())

	for _, device := range devices {
		var container oci.Spec
		_, err := cache.InjectDevices(&container, spec.Kind+"="+device.UUID())
		must(t, err)
		var gpus []string
		for _, node := range container.Linux.Devices {
			if minor, ok := strings.CutPrefix(node.Path, "/dev/nvidia"); ok && strings.Trim(minor, "0123456789") == "" {
				gpus = append(gpus, node.Path)
			}
		}
		if want := fmt.Sprintf("/dev/nvidia%d", device.GPU.Minor); !slices.Equal(gpus, []string{want}) {
			t.Errorf("%s gives %v, want %s", device.UUID(), gpus, want)
		}
	}
	checkMounts(t, common.Mounts, machine.Driver.Version)
}

func checkMounts(t *testing.T, mounts []*specs.Mount, version string) {
	t.Helper()
	var names []string
	for _, mount := range mounts {
		if _, err := os.Stat(mount.HostPath); err != nil {
			t.Error(err)
		}
		names = append(names, filepath.Base(mount.ContainerPath))
	}
	for _, library := range []string{"libcuda.so." + version, "libnvidia-ml.so." + version} {
		if !slices.Contains(names, library) {
			t.Errorf("containers do not get %s, only %v", library, names)
		}
	}
}
