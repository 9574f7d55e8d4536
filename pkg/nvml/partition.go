package nvml

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// ReadMIG returns what Discover would of one GPU's MIG state, without asking the
// other GPUs. It fails if the GPU is lost.
func (c *Client) ReadMIG(ctx context.Context, uuid string) (gpu.MIG, error) {
	mig, err := withGPU(ctx, c, uuid, func(p *probe) (gpu.MIG, error) {
		mig := p.mig()
		return mig, p.fatal
	})
	if err != nil {
		return gpu.MIG{}, fmt.Errorf("read the MIG state of %s: %w", uuid, err)
	}
	return mig, nil
}

// SetMIGMode turns MIG mode on or off. After ErrResetRequired the mode is
// pending, and after ErrInUse it is as it was.
func (c *Client) SetMIGMode(ctx context.Context, uuid string, enabled bool) error {
	_, err := withGPU(ctx, c, uuid, func(p *probe) (struct{}, error) { return struct{}{}, p.setMIGMode(enabled) })
	if err != nil {
		return fmt.Errorf("change the MIG mode of %s: %w", uuid, err)
	}
	return nil
}

// CreateMIG makes a GPU instance with one compute instance of its full size.
// It returns the instance if it exists, and completes one that is half made.
func (c *Client) CreateMIG(
	ctx context.Context, uuid string, profileID int, placement gpu.Placement,
) (gpu.MIGInstance, error) {
	instance, err := withGPU(ctx, c, uuid, func(p *probe) (gpu.MIGInstance, error) {
		return p.createMIG(profileID, placement)
	})
	if err != nil {
		return gpu.MIGInstance{},
			fmt.Errorf("create MIG profile %d at slice %d of %s: %w", profileID, placement.Start, uuid, err)
	}
	return instance, nil
}

// HasMIG reports whether a GPU instance exists. Unlike Discover, it also sees
// one that has no compute instance. The GPU must be in MIG mode.
func (c *Client) HasMIG(ctx context.Context, uuid string, profileID int, placement gpu.Placement) (bool, error) {
	found, err := withGPU(ctx, c, uuid, func(p *probe) (found bool, err error) {
		profile, err := p.findProfile(profileID)
		if err == nil {
			_, found, err = p.findGPUInstance(profile, placement)
		}
		return found, err
	})
	if err != nil {
		return false, fmt.Errorf("look for MIG profile %d at slice %d of %s: %w", profileID, placement.Start, uuid, err)
	}
	return found, nil
}

// DestroyMIG removes a GPU instance and whatever compute instances it has. It
// succeeds if there is none, and returns ErrInUse if a process is using it.
func (c *Client) DestroyMIG(ctx context.Context, uuid string, profileID int, placement gpu.Placement) error {
	_, err := withGPU(ctx, c, uuid, func(p *probe) (struct{}, error) {
		return struct{}{}, p.destroyMIG(profileID, placement)
	})
	if err != nil {
		return fmt.Errorf("destroy MIG profile %d at slice %d of %s: %w", profileID, placement.Start, uuid, err)
	}
	return nil
}

func migModeValue(enabled bool) int {
	if enabled {
		return gonvml.DEVICE_MIG_ENABLE
	}
	return gonvml.DEVICE_MIG_DISABLE
}

func (p *probe) setMIGMode(enabled bool) error {
	before := p.cache.mode
	if before.enabled == enabled && before.pending == enabled {
		return nil
	}
	if !before.capable {
		return errors.New("the GPU does not support MIG")
	}
	activation, code := p.handle.SetMigMode(migModeValue(enabled))
	if err := check("set the mode", code); err != nil {
		return err
	}
	p.readMIGMode()
	switch {
	case p.fatal != nil:
		return p.fatal
	case p.cache.mode.enabled == enabled:
		return nil
	case activation == gonvml.SUCCESS, activation == gonvml.ERROR_RESET_REQUIRED, p.facts().Architecture == "Ampere":
		// An Ampere GPU counts our own open handle as a use, so the change needs a reset.
		return ErrResetRequired
	}
	// The refused change is undone, or it would stay pending and happen at the next reset.
	_, code = p.handle.SetMigMode(migModeValue(before.pending))
	return errors.Join(check("activate the mode", activation), check("restore the mode", code))
}

func (p *probe) createMIG(profileID int, placement gpu.Placement) (gpu.MIGInstance, error) {
	if !p.cache.mode.enabled {
		return gpu.MIGInstance{}, errors.New("the GPU is not in MIG mode")
	}
	profile, err := p.findProfile(profileID)
	if err != nil {
		return gpu.MIGInstance{}, err
	}
	if !slices.Contains(profile.Placements, placement) {
		return gpu.MIGInstance{}, fmt.Errorf("%s has no such placement of size %d", profile.Name, placement.Size)
	}
	handle, found, err := p.findGPUInstance(profile, placement)
	if err != nil {
		return gpu.MIGInstance{}, err
	}
	if !found {
		var code gonvml.Return
		handle, code = p.handle.CreateGpuInstanceWithPlacement(&profile.info,
			&gonvml.GpuInstancePlacement{Start: uint32(placement.Start), Size: uint32(placement.Size)})
		if err := check("create the GPU instance", code); err != nil {
			return gpu.MIGInstance{}, err
		}
	}
	if err := addComputeInstance(handle, profile); err != nil {
		if !found {
			err = errors.Join(err, check("remove the empty GPU instance", handle.Destroy()))
		}
		return gpu.MIGInstance{}, err
	}
	return p.findInstance(profile, placement)
}

func (p *probe) findInstance(profile migProfile, placement gpu.Placement) (gpu.MIGInstance, error) {
	for _, instance := range p.instances() {
		if instance.ProfileID != profile.ID || instance.Placement != placement {
			continue
		}
		if instance.Profile != profile.Name {
			return gpu.MIGInstance{}, fmt.Errorf("the GPU instance exists, and is split into %s", instance.Profile)
		}
		return instance, nil
	}
	return gpu.MIGInstance{}, cmp.Or(p.fatal, errors.New("the driver does not list the new instance"))
}

// addComputeInstance gives an empty GPU instance the largest compute instance that it offers.
func addComputeInstance(handle gonvml.GpuInstance, profile migProfile) error {
	kinds, existing, err := computeInstances(handle)
	if err != nil || len(existing) > 0 {
		return err
	}
	kinds = slices.DeleteFunc(kinds, func(k gonvml.ComputeInstanceProfileInfo) bool {
		return k.SliceCount != profile.info.SliceCount
	})
	if len(kinds) == 0 {
		return fmt.Errorf("%s has no compute instance of its full size", profile.Name)
	}
	largest := slices.MaxFunc(kinds, func(a, b gonvml.ComputeInstanceProfileInfo) int {
		return cmp.Compare(a.MultiprocessorCount, b.MultiprocessorCount)
	})
	_, code := handle.CreateComputeInstance(&largest)
	return check("create the compute instance", code)
}

func (p *probe) destroyMIG(profileID int, placement gpu.Placement) error {
	if !p.cache.mode.enabled {
		return nil
	}
	profile, err := p.findProfile(profileID)
	if errors.Is(err, errNoProfile) {
		return nil
	}
	if err != nil {
		return err
	}
	handle, found, err := p.findGPUInstance(profile, placement)
	if err != nil || !found {
		return err
	}
	_, existing, err := computeInstances(handle)
	if err != nil {
		return err
	}
	for _, instance := range existing {
		if err := check("destroy the compute instance", instance.Destroy()); err != nil {
			return err
		}
	}
	return check("destroy the GPU instance", handle.Destroy())
}

var errNoProfile = errors.New("the GPU has no such profile")

func (p *probe) findProfile(id int) (migProfile, error) {
	for _, profile := range p.profiles() {
		if profile.ID == id {
			return profile, nil
		}
	}
	if p.failures > 0 {
		return migProfile{}, cmp.Or(p.fatal, errors.New("the GPU's profiles could not be read"))
	}
	return migProfile{}, errNoProfile
}

func (p *probe) findGPUInstance(
	profile migProfile, placement gpu.Placement,
) (handle gonvml.GpuInstance, found bool, err error) {
	handles, code := p.handle.GetGpuInstances(&profile.info)
	if err := check("list GPU instances", code); err != nil {
		return nil, false, err
	}
	for _, handle := range handles {
		info, code := handle.GetInfo()
		if err := check("read a GPU instance", code); err != nil {
			return nil, false, err
		}
		if placementOf(info.Placement) == placement {
			return handle, true, nil
		}
	}
	return nil, false, nil
}

// computeInstances lists the kinds that a GPU instance offers, and those it has.
func computeInstances(
	handle gonvml.GpuInstance,
) ([]gonvml.ComputeInstanceProfileInfo, []gonvml.ComputeInstance, error) {
	var kinds []gonvml.ComputeInstanceProfileInfo
	var existing []gonvml.ComputeInstance
	for kind := range gonvml.COMPUTE_INSTANCE_PROFILE_COUNT {
		info, code := handle.GetComputeInstanceProfileInfo(kind, gonvml.COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED)
		if code == gonvml.ERROR_NOT_SUPPORTED || code == gonvml.ERROR_INVALID_ARGUMENT {
			continue
		}
		if err := check("read a compute instance profile", code); err != nil {
			return nil, nil, err
		}
		if info.InstanceCount == 0 {
			continue
		}
		instances, code := handle.GetComputeInstances(&info)
		if err := check("list compute instances", code); err != nil {
			return nil, nil, err
		}
		kinds, existing = append(kinds, info), append(existing, instances...)
	}
	return kinds, existing, nil
}
