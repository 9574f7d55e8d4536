package sim

import (
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// find returns the first compute instance that matches, with its GPU instance.
func (g *gpuState) find(matches func(computeInstance) bool) (*gpuInstance, *computeInstance) {
	for i := range g.Instances {
		instance := &g.Instances[i]
		if j := slices.IndexFunc(instance.Compute, matches); j >= 0 {
			return instance, &instance.Compute[j]
		}
	}
	return nil, nil
}

func modeValue(enabled bool) int {
	if enabled {
		return gonvml.DEVICE_MIG_ENABLE
	}
	return gonvml.DEVICE_MIG_DISABLE
}

func (d device) GetMigMode() (current, pending int, code gonvml.Return) {
	_, code = ask(d, func(v view) (struct{}, gonvml.Return) {
		current, pending = modeValue(v.state.Enabled), modeValue(v.state.Pending)
		return supported(struct{}{}, v.migCapable())
	})
	return current, pending, code
}

func (d device) SetMigMode(mode int) (activation, code gonvml.Return) {
	code = mutate(d, func(v view, _ *state) gonvml.Return {
		if !v.migCapable() {
			return gonvml.ERROR_NOT_SUPPORTED
		}
		g := v.state
		g.Pending = mode == gonvml.DEVICE_MIG_ENABLE
		switch {
		case g.Pending == g.Enabled:
		case v.model.modeChangeNeedsReset():
			activation = gonvml.ERROR_RESET_REQUIRED
		case v.Busy || len(g.Instances) > 0:
			activation = gonvml.ERROR_IN_USE
		default:
			g.Enabled = g.Pending
		}
		return gonvml.SUCCESS
	})
	return activation, code
}

func (d device) GetGpuInstanceProfileInfo(kind int) (gonvml.GpuInstanceProfileInfo, gonvml.Return) {
	return ask(d, func(v view) (gonvml.GpuInstanceProfileInfo, gonvml.Return) {
		p, ok := v.model.kinds()[kind]
		if !ok || !v.migCapable() || v.lacks(noProfiles) || d.lib.old && !v.state.Enabled {
			return gonvml.GpuInstanceProfileInfo{}, gonvml.ERROR_NOT_SUPPORTED
		}
		return gonvml.GpuInstanceProfileInfo{
			Id:                  uint32(p.ID),
			SliceCount:          uint32(p.computeSlices()),
			InstanceCount:       uint32(p.Max),
			MultiprocessorCount: uint32(p.Multiprocessors),
			CopyEngineCount:     uint32(p.Engines.Copy),
			DecoderCount:        uint32(p.Engines.Decoder),
			EncoderCount:        uint32(p.Engines.Encoder),
			JpegCount:           uint32(p.Engines.JPEG),
			OfaCount:            uint32(p.Engines.OFA),
			MemorySizeMB:        uint64(p.MemoryMiB),
		}, gonvml.SUCCESS
	})
}

func (d device) GetGpuInstancePossiblePlacements(
	info *gonvml.GpuInstanceProfileInfo,
) ([]gonvml.GpuInstancePlacement, gonvml.Return) {
	return ask(d, func(v view) ([]gonvml.GpuInstancePlacement, gonvml.Return) {
		p, ok := v.model.profile(int(info.Id))
		var placements []gonvml.GpuInstancePlacement
		for _, start := range p.Starts {
			placements = append(placements, gonvml.GpuInstancePlacement{Start: uint32(start), Size: uint32(p.Size)})
		}
		return supported(placements, ok)
	})
}

func (d device) CreateGpuInstanceWithPlacement(
	info *gonvml.GpuInstanceProfileInfo, at *gonvml.GpuInstancePlacement,
) (gonvml.GpuInstance, gonvml.Return) {
	var handle gonvml.GpuInstance
	code := mutate(d, func(v view, _ *state) gonvml.Return {
		p, ok := v.model.profile(int(info.Id))
		switch {
		case !v.state.Enabled:
			return gonvml.ERROR_NOT_SUPPORTED
		case !ok || at.Size != uint32(p.Size) || !slices.Contains(p.Starts, whole(at.Start)):
			return gonvml.ERROR_INVALID_ARGUMENT
		case !v.model.fits(v.state.Instances, p, int(at.Start)):
			return gonvml.ERROR_INSUFFICIENT_RESOURCES
		}
		instance := v.model.newInstance(v.state.Instances, p, int(at.Start))
		v.state.Instances = append(v.state.Instances, instance)
		handle = gpuInstanceHandle{parent: d, id: instance.ID}
		return gonvml.SUCCESS
	})
	return handle, code
}

func (d device) GetGpuInstances(info *gonvml.GpuInstanceProfileInfo) ([]gonvml.GpuInstance, gonvml.Return) {
	return ask(d, func(v view) ([]gonvml.GpuInstance, gonvml.Return) {
		var handles []gonvml.GpuInstance
		for _, instance := range v.state.Instances {
			if instance.Profile == int(info.Id) {
				handles = append(handles, gpuInstanceHandle{parent: d, id: instance.ID})
			}
		}
		return supported(handles, v.state.Enabled)
	})
}

func (d device) GetGpuInstanceById(id int) (gonvml.GpuInstance, gonvml.Return) { //nolint:revive // go-nvml's name.
	handle := gpuInstanceHandle{parent: d, id: id}
	_, code := handle.GetInfo()
	return handle, code
}

func (d device) GetMaxMigDeviceCount() (int, gonvml.Return) {
	return ask(d, func(v view) (int, gonvml.Return) {
		if !v.migCapable() || v.lacks(noProfiles) {
			return 0, gonvml.SUCCESS
		}
		return v.model.largest().computeSlices(), gonvml.SUCCESS
	})
}

func (d device) GetMigDeviceHandleByIndex(index int) (gonvml.Device, gonvml.Return) {
	return ask(d, func(v view) (gonvml.Device, gonvml.Return) {
		if _, compute := v.state.find(func(c computeInstance) bool { return c.Index == index }); compute != nil {
			return migDevice{parent: d, uuid: compute.UUID}, gonvml.SUCCESS
		}
		return nil, gonvml.ERROR_NOT_FOUND
	})
}

// migDevice is the handle of a MIG device.
type migDevice struct {
	gonvml.Device
	parent device
	uuid   string
}

func askMIG[T any](m migDevice, answer func(view, *gpuInstance, *computeInstance) T) (T, gonvml.Return) {
	return ask(m.parent, func(v view) (none T, _ gonvml.Return) {
		instance, compute := v.state.find(func(c computeInstance) bool { return c.UUID == m.uuid })
		if compute == nil {
			return none, gonvml.ERROR_NOT_FOUND
		}
		return answer(v, instance, compute), gonvml.SUCCESS
	})
}

func (m migDevice) GetUUID() (string, gonvml.Return) {
	return askMIG(m, func(_ view, _ *gpuInstance, c *computeInstance) string { return c.UUID })
}

func (m migDevice) GetGpuInstanceId() (int, gonvml.Return) { //nolint:revive // go-nvml's name.
	return askMIG(m, func(_ view, i *gpuInstance, _ *computeInstance) int { return i.ID })
}

func (m migDevice) GetComputeInstanceId() (int, gonvml.Return) { //nolint:revive // go-nvml's name.
	return askMIG(m, func(_ view, _ *gpuInstance, c *computeInstance) int { return c.ID })
}

func (m migDevice) GetAttributes() (gonvml.DeviceAttributes, gonvml.Return) {
	return askMIG(m, func(v view, i *gpuInstance, c *computeInstance) gonvml.DeviceAttributes {
		p, _ := v.model.profile(i.Profile)
		return gonvml.DeviceAttributes{
			MultiprocessorCount:       p.multiprocessorsOf(c.Slices),
			SharedCopyEngineCount:     uint32(p.Engines.Copy),
			SharedDecoderCount:        uint32(p.Engines.Decoder),
			SharedEncoderCount:        uint32(p.Engines.Encoder),
			SharedJpegCount:           uint32(p.Engines.JPEG),
			SharedOfaCount:            uint32(p.Engines.OFA),
			GpuInstanceSliceCount:     uint32(p.computeSlices()),
			ComputeInstanceSliceCount: uint32(c.Slices),
			MemorySizeMB:              uint64(p.MemoryMiB),
		}
	})
}

func (p profile) multiprocessorsOf(computeSlices int) uint32 {
	return uint32(int(p.Multiprocessors) * computeSlices / p.computeSlices())
}
