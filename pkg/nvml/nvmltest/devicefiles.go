package nvmltest

import (
	"fmt"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/pkg/nvml"
)

// MissingDeviceFiles is a backend on whose host some GPUs have no device file.
type MissingDeviceFiles struct {
	nvml.Backend
	// Minors has the minor numbers of those GPUs.
	Minors []int
}

// DeviceNodes implements [nvml.Backend].
func (m *MissingDeviceFiles) DeviceNodes(device nvml.Device) ([]nvml.DeviceNode, error) {
	if slices.Contains(m.Minors, device.GPU.Minor) {
		return nil, fmt.Errorf("the device node /dev/nvidia%d is missing", device.GPU.Minor)
	}
	return m.Backend.DeviceNodes(device)
}

// DeviceEdits implements [nvml.Backend].
func (m *MissingDeviceFiles) DeviceEdits(lib gonvml.Interface, device nvml.Device) (specs.ContainerEdits, error) {
	if _, err := m.DeviceNodes(device); err != nil {
		return specs.ContainerEdits{}, err
	}
	return m.Backend.DeviceEdits(lib, device)
}
