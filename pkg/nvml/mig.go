package nvml

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvlib/pkg/nvlib/device"
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

const mebibyte = 1 << 20

type migMode struct {
	capable, enabled, pending bool
}

// migProfile is a profile together with NVML's description, which calls take.
type migProfile struct {
	gpu.MIGProfile
	info gonvml.GpuInstanceProfileInfo
}

func (p *probe) readMIGMode() {
	if !p.has.mig {
		return
	}
	current, pending, code := p.handle.GetMigMode()
	if !p.ok(code) {
		if !unavailable(code) && !p.cache.mode.capable && p.cache.facts == nil {
			p.fatal = code // The GPU may be partitioned, so it must not be offered whole.
		}
		return
	}
	mode := migMode{
		capable: true, enabled: current == gonvml.DEVICE_MIG_ENABLE, pending: pending == gonvml.DEVICE_MIG_ENABLE,
	}
	if mode.enabled != p.cache.mode.enabled {
		// The change may have given the GPU another minor, and older drivers
		// list profiles only in MIG mode.
		p.cache.facts, p.cache.profiles, p.cache.instances, p.cache.instancesRead = nil, nil, nil, false
	}
	p.cache.mode = mode
}

func (p *probe) mig() gpu.MIG {
	mode := p.cache.mode
	if !mode.capable {
		return gpu.MIG{}
	}
	mig := gpu.MIG{
		Capable:              true,
		Enabled:              mode.enabled,
		PendingEnabled:       mode.pending,
		ModeChangeNeedsReset: p.facts().Architecture == "Ampere",
	}
	for _, profile := range p.profiles() {
		mig.Profiles = append(mig.Profiles, profile.MIGProfile)
	}
	if mode.enabled {
		mig.Instances = slices.Clone(p.instances())
	}
	return mig
}

// profiles lists the GPU's profiles from the smallest to the largest.
func (p *probe) profiles() []migProfile {
	if p.cache.profiles != nil || !p.cache.mode.capable {
		return p.cache.profiles
	}
	failures := p.failures
	infos := map[int]gonvml.GpuInstanceProfileInfo{}
	var largest uint64
	for kind := range gonvml.GPU_INSTANCE_PROFILE_COUNT {
		if info, code := p.handle.GetGpuInstanceProfileInfo(kind); p.ok(code) {
			infos[kind] = info
			largest = max(largest, info.MemorySizeMB*mebibyte)
		}
	}
	total := cmp.Or(uint64(p.facts().MemoryBytes), largest)
	profiles := []migProfile{}
	for kind, info := range infos {
		if name, err := p.profileName(kind, info.MemorySizeMB, total); err == nil {
			profiles = append(profiles, p.profile(name, info))
		}
	}
	slices.SortFunc(profiles, func(a, b migProfile) int {
		return cmp.Or(cmp.Compare(a.ComputeSlices, b.ComputeSlices),
			cmp.Compare(a.Resources.MemoryBytes, b.Resources.MemoryBytes),
			cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID))
	})
	if p.failures == failures {
		p.cache.profiles = profiles
	}
	return profiles
}

func (p *probe) profileName(kind int, mebibytes, gpuBytes uint64) (string, error) {
	if kind == gonvml.GPU_INSTANCE_PROFILE_3_SLICE_GFX { // go-nvlib has no name for it.
		name, err := p.profileName(gonvml.GPU_INSTANCE_PROFILE_3_SLICE, mebibytes, gpuBytes)
		return name + "+" + device.AttributeGraphics, err
	}
	named, err := p.nvlib.NewMigProfile(kind, gonvml.COMPUTE_INSTANCE_PROFILE_1_SLICE,
		gonvml.COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED, mebibytes, gpuBytes)
	if err != nil {
		return "", err
	}
	name := named.GetInfo()
	name.C = name.G
	return name.String(), nil
}

func (p *probe) profile(name string, info gonvml.GpuInstanceProfileInfo) migProfile {
	profile := migProfile{info: info, MIGProfile: gpu.MIGProfile{
		Name:          name,
		ID:            int(info.Id),
		ComputeSlices: int(info.SliceCount),
		MaxInstances:  int(info.InstanceCount),
		Resources: gpu.MIGResources{
			MemoryBytes:     int64(info.MemorySizeMB) * mebibyte,
			Multiprocessors: int(info.MultiprocessorCount),
			CopyEngines:     int(info.CopyEngineCount),
			Decoders:        int(info.DecoderCount),
			Encoders:        int(info.EncoderCount),
			JPEGEngines:     int(info.JpegCount),
			OFAEngines:      int(info.OfaCount),
		},
	}}
	if placements, code := p.handle.GetGpuInstancePossiblePlacements(&info); p.ok(code) {
		for _, placement := range placements {
			profile.Placements = append(profile.Placements, placementOf(placement))
		}
	}
	return profile
}

func placementOf(p gonvml.GpuInstancePlacement) gpu.Placement {
	return gpu.Placement{Start: int(p.Start), Size: int(p.Size)}
}

// instances lists the MIG devices, without any that vanish while they are read.
func (p *probe) instances() []gpu.MIGInstance {
	failures := p.failures
	count, code := p.handle.GetMaxMigDeviceCount()
	if !p.ok(code) {
		count = 0
	}
	var instances []gpu.MIGInstance
	for index := range count {
		handle, code := p.handle.GetMigDeviceHandleByIndex(index)
		if !p.ok(code) {
			continue
		}
		if instance, ok := p.instance(index, handle); ok {
			instances = append(instances, instance)
		}
	}
	switch {
	case p.failures == failures:
		p.cache.instances, p.cache.instancesRead = instances, true
	case !p.cache.instancesRead && p.fatal == nil:
		p.fatal = gonvml.ERROR_UNKNOWN // The GPU must not be reported as having no instances.
	}
	return p.cache.instances
}

func (p *probe) instance(index int, handle gonvml.Device) (gpu.MIGInstance, bool) {
	uuid, uuidCode := handle.GetUUID()
	gpuInstance, gpuInstanceCode := handle.GetGpuInstanceId()
	computeInstance, computeInstanceCode := handle.GetComputeInstanceId()
	attributes, code := handle.GetAttributes()
	if !p.ok(uuidCode) || !p.ok(gpuInstanceCode) || !p.ok(computeInstanceCode) || !p.ok(code) {
		return gpu.MIGInstance{}, false
	}
	instance := gpu.MIGInstance{
		Index:                 index,
		UUID:                  uuid,
		GPUInstanceID:         gpuInstance,
		ComputeInstanceID:     computeInstance,
		GPUInstanceSlices:     int(attributes.GpuInstanceSliceCount),
		ComputeInstanceSlices: int(attributes.ComputeInstanceSliceCount),
		Resources: gpu.MIGResources{
			MemoryBytes:     int64(attributes.MemorySizeMB) * mebibyte,
			Multiprocessors: int(attributes.MultiprocessorCount),
			CopyEngines:     int(attributes.SharedCopyEngineCount),
			Decoders:        int(attributes.SharedDecoderCount),
			Encoders:        int(attributes.SharedEncoderCount),
			JPEGEngines:     int(attributes.SharedJpegCount),
			OFAEngines:      int(attributes.SharedOfaCount),
		},
	}
	ok := p.readPlacement(&instance)
	return instance, ok
}

// readPlacement fills in the profile and placement of an instance.
func (p *probe) readPlacement(instance *gpu.MIGInstance) bool {
	handle, code := p.handle.GetGpuInstanceById(instance.GPUInstanceID)
	var info gonvml.GpuInstanceInfo
	if code == gonvml.SUCCESS {
		info, code = handle.GetInfo()
	}
	matches := func(profile migProfile) bool { return profile.info.Id == info.ProfileId }
	if code == gonvml.ERROR_NO_PERMISSION {
		// Without privilege the placement is hidden, but the size tells the profile.
		matches = func(profile migProfile) bool {
			resources := profile.Resources
			resources.Multiprocessors = instance.Resources.Multiprocessors
			return profile.ComputeSlices == instance.GPUInstanceSlices && resources == instance.Resources
		}
	} else if !p.ok(code) {
		return false
	}
	profiles := p.profiles()
	i := slices.IndexFunc(profiles, matches)
	if i < 0 {
		return false
	}
	instance.Profile, instance.ProfileID = profiles[i].Name, profiles[i].ID
	instance.Placement = placementOf(info.Placement)
	if instance.ComputeInstanceSlices != instance.GPUInstanceSlices {
		instance.Profile = fmt.Sprintf("%dc.%s", instance.ComputeInstanceSlices, instance.Profile)
	}
	return true
}
