package sim

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/google/uuid"

	"github.com/gpupack/gpupack/pkg/gpu"
)

const mebibyte = 1 << 20

// device is the handle of a GPU.
type device struct {
	gonvml.Device
	lib  *library
	slot int
}

// view is one GPU, for the length of a call.
type view struct {
	*card
	condition
	machine *machine
	state   *gpuState
}

func (d device) view(st *state) view {
	m := d.lib.sim.machine
	c := &m.cards[d.slot]
	return view{card: c, condition: m.conditions[d.slot], machine: m, state: st.GPUs[c.uuid]}
}

// reach simulates a call's latency, and blocks while the GPU hangs. The caller holds the simulator's lock.
func (d device) reach() gonvml.Return {
	s := d.lib.sim
	d.lib.delay(func(m *machine) time.Duration { return m.callLatency(d.slot) })
	s.awaitLinkLock()
	if code := d.lib.waitWhile(func(m *machine) bool { return m.hangs(d.slot) }); code != gonvml.SUCCESS {
		return code
	}
	if s.machine.conditions[d.slot].Lost {
		return gonvml.ERROR_GPU_IS_LOST
	}
	return gonvml.SUCCESS
}

// ask answers a call that reads a GPU.
func ask[T any](d device, answer func(view) (T, gonvml.Return)) (T, gonvml.Return) {
	s := d.lib.sim
	s.mu.Lock()
	defer s.mu.Unlock()
	if code := d.reach(); code != gonvml.SUCCESS {
		var none T
		return none, code
	}
	return answer(d.view(s.state))
}

// mutate answers a call that changes a GPU.
func mutate(d device, apply func(view, *state) gonvml.Return) gonvml.Return {
	s := d.lib.sim
	s.mu.Lock()
	defer s.mu.Unlock()
	code := d.reach()
	if code != gonvml.SUCCESS {
		return code
	}
	if err := s.change(func(st *state) {
		code = d.lib.status()
		if code == gonvml.SUCCESS {
			code = apply(d.view(st), st)
		}
	}); err != nil {
		return gonvml.ERROR_OPERATING_SYSTEM
	}
	return code
}

// supported answers with value if the GPU supports the call.
func supported[T any](value T, ok bool) (T, gonvml.Return) {
	if !ok {
		var none T
		return none, gonvml.ERROR_NOT_SUPPORTED
	}
	return value, gonvml.SUCCESS
}

func named[T any](values map[string]T, name string) (T, gonvml.Return) {
	value, ok := values[name]
	return supported(value, ok)
}

func (d device) GetUUID() (string, gonvml.Return) {
	return ask(d, func(v view) (string, gonvml.Return) { return v.uuid, gonvml.SUCCESS })
}

func (d device) GetName() (string, gonvml.Return) {
	return ask(d, func(v view) (string, gonvml.Return) { return v.model.Product, gonvml.SUCCESS })
}

func (d device) GetMinorNumber() (int, gonvml.Return) {
	return ask(d, func(v view) (int, gonvml.Return) { return v.minor, gonvml.SUCCESS })
}

func (d device) GetBrand() (gonvml.BrandType, gonvml.Return) {
	return ask(d, func(v view) (gonvml.BrandType, gonvml.Return) { return named(brands, v.model.Brand) })
}

func (d device) GetArchitecture() (gonvml.DeviceArchitecture, gonvml.Return) {
	return ask(d, func(v view) (gonvml.DeviceArchitecture, gonvml.Return) {
		return named(architectures, v.model.Architecture)
	})
}

func (d device) GetAddressingMode() (gonvml.DeviceAddressingMode, gonvml.Return) {
	return ask(d, func(v view) (gonvml.DeviceAddressingMode, gonvml.Return) {
		mode, code := named(addressingModes, v.model.AddressingMode)
		return gonvml.DeviceAddressingMode{Value: uint32(mode)}, code
	})
}

func (d device) GetVirtualizationMode() (gonvml.GpuVirtualizationMode, gonvml.Return) {
	return ask(d, func(v view) (gonvml.GpuVirtualizationMode, gonvml.Return) {
		if v.virtual {
			return gonvml.GPU_VIRTUALIZATION_MODE_VGPU, gonvml.SUCCESS
		}
		return gonvml.GPU_VIRTUALIZATION_MODE_NONE, gonvml.SUCCESS
	})
}

func (d device) GetPersistenceMode() (gonvml.EnableState, gonvml.Return) {
	return ask(d, func(v view) (gonvml.EnableState, gonvml.Return) {
		return enableState(v.machine.persistenceMode), gonvml.SUCCESS
	})
}

func enableState(enabled bool) gonvml.EnableState {
	if enabled {
		return gonvml.FEATURE_ENABLED
	}
	return gonvml.FEATURE_DISABLED
}

func (d device) GetCudaComputeCapability() (major, minor int, code gonvml.Return) {
	version, code := ask(d, func(v view) (gpu.Version, gonvml.Return) {
		return supported(parseVersion(v.model.ComputeCapability))
	})
	return version.Major, version.Minor, code
}

func (c *card) pciInfo() (gonvml.PciInfo, gonvml.Return) {
	var info gonvml.PciInfo
	_, err := fmt.Sscanf(c.pci.Address, "%x:%x:%x.0", &info.Domain, &info.Bus, &info.Device)
	return supported(info, err == nil)
}

func (d device) GetPciInfo() (gonvml.PciInfo, gonvml.Return) {
	return ask(d, func(v view) (gonvml.PciInfo, gonvml.Return) { return v.pciInfo() })
}

var topologyLevels = map[gpu.PCIeLevel]gonvml.GpuTopologyLevel{
	gpu.PCIeSameBoard:      gonvml.TOPOLOGY_INTERNAL,
	gpu.PCIeSingleBridge:   gonvml.TOPOLOGY_SINGLE,
	gpu.PCIeSeveralBridges: gonvml.TOPOLOGY_MULTIPLE,
	gpu.PCIeHostBridge:     gonvml.TOPOLOGY_HOSTBRIDGE,
	gpu.PCIeNUMANode:       gonvml.TOPOLOGY_NODE,
	gpu.PCIeSystem:         gonvml.TOPOLOGY_SYSTEM,
}

func (d device) GetTopologyCommonAncestor(other gonvml.Device) (gonvml.GpuTopologyLevel, gonvml.Return) {
	return ask(d, func(v view) (gonvml.GpuTopologyLevel, gonvml.Return) {
		peer, ok := other.(device)
		if !ok || peer.lib != d.lib {
			return 0, gonvml.ERROR_INVALID_ARGUMENT
		}
		level, known := topologyLevels[v.pcie[peer.slot]]
		return supported(level, known)
	})
}

func (d device) GetGpuFabricInfo() (gonvml.GpuFabricInfo, gonvml.Return) {
	return ask(d, func(v view) (gonvml.GpuFabricInfo, gonvml.Return) {
		m := v.machine
		info := gonvml.GpuFabricInfo{State: gonvml.GPU_FABRIC_STATE_COMPLETED}
		switch reports := v.model.reportsFabric(); {
		case reports && m.fabric == driverFabricPending:
			info.State = gonvml.GPU_FABRIC_STATE_IN_PROGRESS
		case reports && m.fabric == driverFabricFailed:
			info.Status = uint32(gonvml.ERROR_INSUFFICIENT_RESOURCES)
		case m.cluster != uuid.Nil:
			info.ClusterUuid, info.CliqueId = m.cluster, m.clique
		case !reports || !slices.Contains(v.links, toSwitch):
			info.State = gonvml.GPU_FABRIC_STATE_NOT_SUPPORTED
		}
		return info, gonvml.SUCCESS
	})
}

func (d device) GetTotalEccErrors(kind gonvml.MemoryErrorType, counter gonvml.EccCounterType) (uint64, gonvml.Return) {
	return ask(d, func(v view) (uint64, gonvml.Return) {
		return supported(uint64(int(v.UncorrectableECC)-v.state.ForgottenECC),
			!v.lacks(noECC) && kind == gonvml.MEMORY_ERROR_TYPE_UNCORRECTED && counter == gonvml.VOLATILE_ECC)
	})
}

// GetTotalEnergyConsumption keeps the one property of the real counter that
// package nvml relies on: it falls when the driver starts the GPU, and at no
// other time.
func (d device) GetTotalEnergyConsumption() (uint64, gonvml.Return) {
	const beforeFirstReset = 1 << 40
	return ask(d, func(v view) (uint64, gonvml.Return) {
		return uint64(beforeFirstReset - v.state.Resets - v.state.Restarts), gonvml.SUCCESS
	})
}

func (d device) GetRemappedRows() (corrected, uncorrected int, pending, failed bool, code gonvml.Return) {
	failed, code = ask(d, func(v view) (bool, gonvml.Return) {
		return supported(v.RowRemapFailed, !v.lacks(noECC) && len(v.state.Instances) == 0)
	})
	return 0, 0, false, failed, code
}

func (d device) GetSramEccErrorStatus() (gonvml.EccSramErrorStatus, gonvml.Return) {
	return ask(d, func(v view) (status gonvml.EccSramErrorStatus, _ gonvml.Return) {
		if v.SRAMThresholdExceeded {
			status.BThresholdExceeded = 1
		}
		return supported(status, !v.lacks(noECC))
	})
}

func (d device) GetFieldValues(fields []gonvml.FieldValue) gonvml.Return {
	_, code := ask(d, func(v view) (struct{}, gonvml.Return) {
		for i := range fields {
			field := &fields[i]
			field.NvmlReturn = uint32(gonvml.ERROR_NOT_SUPPORTED)
			if field.FieldId == gonvml.FI_DEV_GET_GPU_RECOVERY_ACTION && !d.lib.old && !v.lacks(noRecovery) {
				field.NvmlReturn, field.ValueType = uint32(gonvml.SUCCESS), uint32(gonvml.VALUE_TYPE_UNSIGNED_INT)
				binary.NativeEndian.PutUint32(field.Value[:], uint32(recoveryActions[v.Recovery]))
			}
		}
		return struct{}{}, gonvml.SUCCESS
	})
	return code
}
