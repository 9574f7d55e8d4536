package cluster

import (
	"cmp"
	"slices"
	"sync"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// pool is what the slices of one node publish.
type pool struct {
	node string
	// slices has those of every driver, and current those of them that make up
	// the newest generation of our driver's pool.
	slices, current []*resourceapi.ResourceSlice
	// gpus is by index, and may have gaps.
	gpus    []poolGPU
	devices []device
	// others has the devices that are not ours to place.
	others []otherDevice

	mutex   sync.Mutex
	matches map[*selector]*match
}

// indexOf returns the position of the named device, or -1.
func (p *pool) indexOf(name string) int {
	return slices.IndexFunc(p.devices, func(d device) bool { return d.api.Name == name })
}

// isNVIDIAs reports whether NVIDIA's driver, which has the same name as ours, published the devices.
func (p *pool) isNVIDIAs() bool {
	return len(p.devices) > 0 && p.devices[0].api.Attributes[schema.AttributeIndex].IntValue == nil
}

type poolGPU struct {
	uuid, model string
	memoryBytes int64
	// usable is set if any of the GPU's devices is free of taints.
	usable   bool
	profiles []gpu.MIGProfile
	// onDemand is set if every placement is published. The MIG devices then span
	// all of the GPU's memory slices.
	onDemand      bool
	slicesSpanned int
}

func (g *poolGPU) shareOf(d *device) int {
	switch {
	case !d.isMIG():
		return allocator.Whole
	case g.onDemand:
		return migShare(d.Profile, g.slicesSpanned)
	default:
		return migShare(d.Profile, unknownSlices)
	}
}

type device struct {
	schema.SliceDevice
	api *resourceapi.Device
	gpu int
	// share is the part of its GPU that the device is.
	share int
}

type otherDevice struct {
	driver string
	api    *resourceapi.Device
	// current is set for one in our own pool.
	current bool
}

func (d *device) isMIG() bool { return d.Profile != "" }

// isPartition is set for a device that excludes others of the same GPU.
func (d *device) isPartition() bool { return len(d.api.ConsumesCounters) > 0 }

// newPool reads a node's slices. Ours is the pool that is named after the node.
func newPool(node string, nodeSlices []*resourceapi.ResourceSlice) *pool {
	p := &pool{node: node, slices: nodeSlices}
	slices.SortFunc(nodeSlices, func(a, b *resourceapi.ResourceSlice) int {
		return cmp.Or(cmp.Compare(b.Spec.Pool.Generation, a.Spec.Pool.Generation), cmp.Compare(a.Name, b.Name))
	})
	for _, slice := range nodeSlices {
		ours := slice.Spec.Driver == schema.DriverName && slice.Spec.Pool.Name == node
		if ours && len(p.current) > 0 && slice.Spec.Pool.Generation < p.current[0].Spec.Pool.Generation {
			continue
		}
		if ours {
			p.current = append(p.current, slice)
		}
		for i := range slice.Spec.Devices {
			api := &slice.Spec.Devices[i]
			if parsed, ok := schema.ParseSliceDevice(api); ours && ok {
				p.devices = append(p.devices, device{SliceDevice: parsed, api: api})
			} else {
				p.others = append(p.others, otherDevice{slice.Spec.Driver, api, ours})
			}
		}
	}
	if !p.indexByAttribute() && !p.indexByOrder() {
		for _, d := range p.devices {
			p.others = append(p.others, otherDevice{schema.DriverName, d.api, true})
		}
		p.devices, p.gpus = nil, nil
	}
	for i := range p.devices {
		p.describe(&p.devices[i])
	}
	for i := range p.devices {
		d := &p.devices[i]
		d.share = p.gpus[d.gpu].shareOf(d)
	}
	return p
}

// indexByAttribute numbers the GPUs as NVML does, if the driver says how.
func (p *pool) indexByAttribute() bool {
	for i := range p.devices {
		d := &p.devices[i]
		index := d.api.Attributes[schema.AttributeIndex].IntValue
		if index == nil || *index < 0 || *index >= gpu.MaxGPUs {
			return false
		}
		d.gpu = int(*index)
		for len(p.gpus) <= d.gpu {
			p.gpus = append(p.gpus, poolGPU{})
		}
		if known := p.gpus[d.gpu].uuid; known != "" && known != d.GPU {
			return false
		}
		p.gpus[d.gpu].uuid = d.GPU
	}
	return true
}

func (p *pool) indexByOrder() bool {
	p.gpus = nil
	for i := range p.devices {
		d := &p.devices[i]
		d.gpu = slices.IndexFunc(p.gpus, func(g poolGPU) bool { return g.uuid == d.GPU })
		if d.gpu < 0 {
			d.gpu, p.gpus = len(p.gpus), append(p.gpus, poolGPU{uuid: d.GPU})
		}
		if len(p.gpus) > gpu.MaxGPUs {
			return false
		}
	}
	return true
}

// describe adds what a device tells about its GPU.
func (p *pool) describe(d *device) {
	g := &p.gpus[d.gpu]
	g.usable = g.usable || tolerates(nil, d.api.Taints)
	if product := d.api.Attributes[schema.AttributeProductName].StringValue; product != nil {
		g.model = modelName(*product)
	}
	if !d.isMIG() {
		g.memoryBytes = d.MemoryBytes
		return
	}
	g.onDemand = g.onDemand || d.isPartition()
	g.slicesSpanned = max(g.slicesSpanned, d.Placement.Start+d.Placement.Size)
	i := slices.IndexFunc(g.profiles, func(profile gpu.MIGProfile) bool { return profile.Name == d.Profile })
	if i < 0 {
		i, g.profiles = len(g.profiles), append(g.profiles, gpu.MIGProfile{Name: d.Profile, ComputeSlices: computeSlices(d.Profile)})
	}
	g.profiles[i].Placements = append(g.profiles[i].Placements, d.Placement)
}

// wiring returns the report's, if the report is about the same GPUs.
func (p *pool) wiring(report *Report) *allocator.Wiring {
	if report == nil || len(report.gpus) < len(p.gpus) {
		return nil
	}
	for i, g := range p.gpus {
		if g.uuid != "" && g.uuid != report.gpus[i].uuid {
			return nil
		}
	}
	return report.wiring
}

func (p *pool) addSamples(samples map[string]*resourceapi.Device) {
	for i := range p.devices {
		if d := &p.devices[i]; !d.isMIG() && samples[p.gpus[d.gpu].model] == nil {
			samples[p.gpus[d.gpu].model] = d.api
		}
	}
}
