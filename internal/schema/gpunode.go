package schema

import (
	"fmt"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// GPUStatuses describes a machine's hardware for its GPUNode. Offers, faults
// and holders are left for the caller to add.
func GPUStatuses(machine *gpu.Machine) []v1alpha1.GPUStatus {
	var statuses []v1alpha1.GPUStatus
	for _, g := range machine.GPUs {
		status := v1alpha1.GPUStatus{
			Index:        int32(g.Index),
			Product:      g.Product,
			PCIAddress:   g.PCI.Address,
			Clique:       g.Clique,
			Links:        linksAfter(machine, g.Index),
			DeviceStatus: v1alpha1.DeviceStatus{UUID: g.UUID},
			MIGEnabled:   g.MIG.Enabled,
		}
		if g.MemoryBytes > 0 {
			status.Memory = resource.NewQuantity(g.MemoryBytes, resource.BinarySI)
		}
		if g.ReservedBytes > 0 {
			status.ReservedMemory = resource.NewQuantity(g.ReservedBytes, resource.BinarySI)
		}
		if g.NUMANode != gpu.NoNUMANode {
			status.NUMANode = new(int32(g.NUMANode))
		}
		for _, profile := range g.MIG.Profiles {
			for _, placement := range profile.Placements {
				status.MemorySlices = max(status.MemorySlices, int32(placement.Start+placement.Size))
			}
		}
		for _, instance := range g.MIG.Instances {
			status.MIGDevices = append(status.MIGDevices, v1alpha1.MIGDeviceStatus{
				Profile:      instance.Profile,
				Start:        int32(instance.Placement.Start),
				Size:         int32(instance.Placement.Size),
				DeviceStatus: v1alpha1.DeviceStatus{UUID: instance.UUID},
			})
		}
		statuses = append(statuses, status)
	}
	return statuses
}

func linksAfter(machine *gpu.Machine, index int) []v1alpha1.Link {
	var links []v1alpha1.Link
	for peer := index + 1; peer < len(machine.GPUs); peer++ {
		link := machine.Topology.Between(index, peer)
		if link == (gpu.Link{}) {
			continue
		}
		status := v1alpha1.Link{Peer: int32(peer), NVLinks: int32(link.NVLinks), NVSwitch: link.NVSwitch}
		if link.PCIe != gpu.PCIeUnknown {
			status.PCIe = link.PCIe.String()
		}
		links = append(links, status)
	}
	return links
}

// Machine is the inverse of GPUStatuses, for the fields that a GPUNode has. It validates the status,
// which anyone with write access may have edited.
func Machine(status *v1alpha1.GPUNodeStatus) (*gpu.Machine, error) {
	if len(status.GPUs) > gpu.MaxGPUs {
		return nil, fmt.Errorf("status.gpus: %d GPUs, more than the limit of %d", len(status.GPUs), gpu.MaxGPUs)
	}
	machine := &gpu.Machine{
		Driver:   gpu.Driver{Version: status.DriverVersion},
		Topology: gpu.NewTopology(len(status.GPUs)),
	}
	for i := range status.GPUs {
		g := &status.GPUs[i]
		if int(g.Index) != i {
			return nil, fmt.Errorf("status.gpus[%d].index: %d is not the GPU's position", i, g.Index)
		}
		for j, link := range g.Links {
			if err := connect(machine.Topology, i, link); err != nil {
				return nil, fmt.Errorf("status.gpus[%d].links[%d]: %w", i, j, err)
			}
		}
		machine.GPUs = append(machine.GPUs, gpuFromStatus(g))
	}
	return machine, nil
}

func connect(topology gpu.Topology, index int, link v1alpha1.Link) error {
	if peer := int(link.Peer); peer <= index || peer >= len(topology) {
		return fmt.Errorf("peer %d is not a GPU of higher index", peer)
	}
	if link.NVLinks < 0 {
		return fmt.Errorf("nvlinks is %d", link.NVLinks)
	}
	// A PCIe level that only a later release knows is read as unknown.
	level, _ := gpu.ParseLink(link.PCIe)
	topology.Connect(index, int(link.Peer),
		gpu.Link{PCIe: level.PCIe, NVLinks: int(link.NVLinks), NVSwitch: link.NVSwitch})
	return nil
}

func gpuFromStatus(status *v1alpha1.GPUStatus) gpu.GPU {
	g := gpu.GPU{
		Index:    int(status.Index),
		UUID:     status.UUID,
		Product:  status.Product,
		PCI:      gpu.PCI{Address: status.PCIAddress},
		NUMANode: gpu.NoNUMANode,
		Clique:   status.Clique,
		MIG:      gpu.MIG{Enabled: status.MIGEnabled},
	}
	if status.Memory != nil {
		g.MemoryBytes = status.Memory.Value()
	}
	if status.ReservedMemory != nil {
		g.ReservedBytes = status.ReservedMemory.Value()
	}
	if status.NUMANode != nil {
		g.NUMANode = int(*status.NUMANode)
	}
	for i, device := range status.MIGDevices {
		g.MIG.Instances = append(g.MIG.Instances, gpu.MIGInstance{
			Index:     i,
			UUID:      device.UUID,
			Profile:   device.Profile,
			Placement: gpu.Placement{Start: int(device.Start), Size: int(device.Size)},
		})
	}
	return g
}

// Devices lists a GPU and then its MIG devices.
func Devices(g *v1alpha1.GPUStatus) []*v1alpha1.DeviceStatus {
	devices := []*v1alpha1.DeviceStatus{&g.DeviceStatus}
	for i := range g.MIGDevices {
		devices = append(devices, &g.MIGDevices[i].DeviceStatus)
	}
	return devices
}
