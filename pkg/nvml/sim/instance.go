package sim

import (
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// computeSizes is the number of slices of each kind of compute instance.
var computeSizes = map[int]int{
	gonvml.COMPUTE_INSTANCE_PROFILE_1_SLICE: 1,
	gonvml.COMPUTE_INSTANCE_PROFILE_2_SLICE: 2,
	gonvml.COMPUTE_INSTANCE_PROFILE_3_SLICE: 3,
	gonvml.COMPUTE_INSTANCE_PROFILE_4_SLICE: 4,
	gonvml.COMPUTE_INSTANCE_PROFILE_6_SLICE: 6,
	gonvml.COMPUTE_INSTANCE_PROFILE_7_SLICE: 7,
	gonvml.COMPUTE_INSTANCE_PROFILE_8_SLICE: 8,
}

// gpuInstanceHandle is the handle of a GPU instance.
type gpuInstanceHandle struct {
	gonvml.GpuInstance
	parent device
	id     int
}

// find returns nil if the instance is gone.
func (h gpuInstanceHandle) find(v view) (*gpuInstance, profile) {
	i := slices.IndexFunc(v.state.Instances, func(i gpuInstance) bool { return i.ID == h.id })
	if i < 0 {
		return nil, profile{}
	}
	p, _ := v.model.profile(v.state.Instances[i].Profile)
	return &v.state.Instances[i], p
}

func askInstance[T any](h gpuInstanceHandle, answer func(*gpuInstance, profile) (T, gonvml.Return)) (T, gonvml.Return) {
	return ask(h.parent, func(v view) (none T, _ gonvml.Return) {
		instance, p := h.find(v)
		if instance == nil {
			return none, gonvml.ERROR_NOT_FOUND
		}
		return answer(instance, p)
	})
}

func (h gpuInstanceHandle) GetInfo() (gonvml.GpuInstanceInfo, gonvml.Return) {
	return askInstance(h, func(i *gpuInstance, p profile) (gonvml.GpuInstanceInfo, gonvml.Return) {
		return gonvml.GpuInstanceInfo{
			Device: h.parent, Id: uint32(i.ID), ProfileId: uint32(p.ID),
			Placement: gonvml.GpuInstancePlacement{Start: uint32(i.Start), Size: uint32(p.Size)},
		}, gonvml.SUCCESS
	})
}

func (h gpuInstanceHandle) GetComputeInstanceProfileInfo(
	kind, _ int,
) (gonvml.ComputeInstanceProfileInfo, gonvml.Return) {
	return askInstance(h, func(_ *gpuInstance, p profile) (gonvml.ComputeInstanceProfileInfo, gonvml.Return) {
		size := computeSizes[kind]
		if !computeFits(size, p.computeSlices()) {
			return gonvml.ComputeInstanceProfileInfo{}, gonvml.ERROR_NOT_SUPPORTED
		}
		return gonvml.ComputeInstanceProfileInfo{
			Id: uint32(kind), SliceCount: uint32(size), InstanceCount: uint32(p.computeSlices() / size),
			MultiprocessorCount: p.multiprocessorsOf(size),
		}, gonvml.SUCCESS
	})
}

func (h gpuInstanceHandle) GetComputeInstances(
	info *gonvml.ComputeInstanceProfileInfo,
) ([]gonvml.ComputeInstance, gonvml.Return) {
	return askInstance(h, func(i *gpuInstance, _ profile) ([]gonvml.ComputeInstance, gonvml.Return) {
		var handles []gonvml.ComputeInstance
		for _, c := range i.Compute {
			if c.Slices == computeSizes[int(info.Id)] {
				handles = append(handles, computeInstanceHandle{parent: h.parent, uuid: c.UUID})
			}
		}
		return handles, gonvml.SUCCESS
	})
}

func (h gpuInstanceHandle) CreateComputeInstance(
	info *gonvml.ComputeInstanceProfileInfo,
) (gonvml.ComputeInstance, gonvml.Return) {
	var handle gonvml.ComputeInstance
	code := mutate(h.parent, func(v view, st *state) gonvml.Return {
		instance, p := h.find(v)
		c := computeInstance{Slices: computeSizes[int(info.Id)]}
		if instance == nil || !computeFits(c.Slices, p.computeSlices()) {
			return gonvml.ERROR_INVALID_ARGUMENT
		}
		if instance.usedSlices()+c.Slices > p.computeSlices() {
			return gonvml.ERROR_INSUFFICIENT_RESOURCES
		}
		for slices.ContainsFunc(instance.Compute, func(other computeInstance) bool { return other.ID == c.ID }) {
			c.ID++
		}
		c.Index = v.state.freeIndex()
		st.Serial++
		c.UUID = "MIG-" + stableID(v.uuid, st.BootID, st.Serial).String()
		instance.Compute = append(instance.Compute, c)
		handle = computeInstanceHandle{parent: h.parent, uuid: c.UUID}
		return gonvml.SUCCESS
	})
	return handle, code
}

func (g *gpuState) freeIndex() int {
	for index := 0; ; index++ {
		if _, taken := g.find(func(c computeInstance) bool { return c.Index == index }); taken == nil {
			return index
		}
	}
}

func (h gpuInstanceHandle) Destroy() gonvml.Return {
	return mutate(h.parent, func(v view, _ *state) gonvml.Return {
		instance, _ := h.find(v)
		if instance == nil {
			return gonvml.ERROR_INVALID_ARGUMENT
		}
		if len(instance.Compute) > 0 {
			return gonvml.ERROR_IN_USE
		}
		v.state.Instances = slices.DeleteFunc(v.state.Instances, func(i gpuInstance) bool { return i.ID == h.id })
		return gonvml.SUCCESS
	})
}

// computeInstanceHandle is the handle of a compute instance.
type computeInstanceHandle struct {
	gonvml.ComputeInstance
	parent device
	uuid   string
}

func (h computeInstanceHandle) Destroy() gonvml.Return {
	return mutate(h.parent, func(v view, _ *state) gonvml.Return {
		isThis := func(c computeInstance) bool { return c.UUID == h.uuid }
		instance, _ := v.state.find(isThis)
		if instance == nil {
			return gonvml.ERROR_INVALID_ARGUMENT
		}
		if v.Busy {
			return gonvml.ERROR_IN_USE
		}
		instance.Compute = slices.DeleteFunc(instance.Compute, isThis)
		return gonvml.SUCCESS
	})
}
