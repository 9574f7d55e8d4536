package sim

import (
	"fmt"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// The driver's numbering of MIG capabilities.
const (
	firstCapability         = 3
	capabilitiesPerGPU      = 135
	capabilitiesPerInstance = 9
)

var featureNodes = map[nvml.Feature]string{
	nvml.FeatureGDRCopy: "/dev/gdrdrv",
	nvml.FeatureGDS:     "/dev/nvidia-fs0",
	nvml.FeatureMOFED:   "/dev/infiniband/uverbs0",
}

func (s *simulator) Locate(address string) (pci gpu.PCI, numaNode int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.machine.cards {
		if c.pci.Address == address {
			return c.pci, c.numaNode
		}
	}
	return gpu.PCI{Address: address}, gpu.NoNUMANode
}

func (s *simulator) ControlNodes() []nvml.DeviceNode {
	return nullNodes("/dev/nvidiactl", "/dev/nvidia-uvm")
}

func (s *simulator) DeviceNodes(device nvml.Device) ([]nvml.DeviceNode, error) {
	paths := []string{fmt.Sprintf("/dev/nvidia%d", device.GPU.Minor)}
	if mig := device.MIG; mig != nil {
		first := firstCapability + device.GPU.Minor*capabilitiesPerGPU + mig.GPUInstanceID*capabilitiesPerInstance
		for _, capability := range []int{first, first + 1 + mig.ComputeInstanceID} {
			paths = append(paths, fmt.Sprintf("/dev/nvidia-caps/nvidia-cap%d", capability))
		}
	}
	return nullNodes(paths...), nil
}

func (s *simulator) CommonEdits(gonvml.Interface) (specs.ContainerEdits, error) {
	edits := editsFor(s.ControlNodes())
	edits.Env = []string{"NVIDIA_VISIBLE_DEVICES=void"}
	return edits, nil
}

func (s *simulator) DeviceEdits(lib gonvml.Interface, device nvml.Device) (specs.ContainerEdits, error) {
	if _, code := lib.DeviceGetHandleByUUID(device.UUID()); code != gonvml.SUCCESS {
		return specs.ContainerEdits{}, code
	}
	nodes, err := s.DeviceNodes(device)
	return editsFor(nodes), err
}

func (s *simulator) FeatureEdits(_ gonvml.Interface, feature nvml.Feature) (specs.ContainerEdits, error) {
	return editsFor(nullNodes(featureNodes[feature])), nil
}

// IMEXChannel has channel 0 on a machine that is part of an NVLink clique.
func (s *simulator) IMEXChannel(id int) (nvml.DeviceNode, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if id != 0 || s.machine.cluster == [16]byte{} {
		return nvml.DeviceNode{}, false
	}
	return nullNodes(nvml.IMEXChannelPath(id))[0], true
}

// The simulated driver has no files that could change.
func (*simulator) DriverChanged() bool                   { return false }
func (*simulator) CheckEdits(specs.ContainerEdits) error { return nil }
func (*simulator) CheckLibrary() error                   { return nil }

func nullNodes(paths ...string) []nvml.DeviceNode {
	nodes := make([]nvml.DeviceNode, len(paths))
	for i, path := range paths {
		nodes[i] = nvml.DeviceNode{Path: path, HostPath: "/dev/null"}
	}
	return nodes
}

func editsFor(nodes []nvml.DeviceNode) specs.ContainerEdits {
	var edits specs.ContainerEdits
	for _, node := range nodes {
		edits.DeviceNodes = append(edits.DeviceNodes, &specs.DeviceNode{Path: node.Path, HostPath: node.HostPath})
	}
	return edits
}
