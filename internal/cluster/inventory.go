package cluster

import (
	"cmp"
	"maps"
	"math"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured/schedulerapi"

	"github.com/gpupack/gpupack/internal/schema"
)

// Inventory knows the cluster's DRA devices and what is allocated of them. It
// is told everything each time, and reads only what has changed. Its methods
// must not be called concurrently.
type Inventory struct {
	features  cel.Features
	celCache  *cel.Cache
	selectors map[string]*selector
	// quantityFaults has the result of checkExpression by the expression's text.
	quantityFaults map[string]error

	slices map[*resourceapi.ResourceSlice]struct{}
	nodes  map[string]*inventoryNode
	// roaming holds the slices that belong to no single node.
	roaming *pool
	ids     map[schedulerapi.DeviceID]deviceRef
	// samples has one whole GPU of each model.
	samples map[string]*resourceapi.Device
}

type inventoryNode struct {
	devices *Devices
	// scratch collects the node's allocations during SetAllocated.
	scratch []allocation
}

type deviceRef struct {
	node   *inventoryNode
	device int
}

// allocation is what claims hold of one device.
type allocation struct {
	device int
	bytes  int64
}

// exclusive is the bytes of a device that one claim has to itself.
const exclusive = math.MaxInt64

// NewInventory returns an empty inventory.
func NewInventory(features cel.Features) *Inventory {
	return &Inventory{
		features:       features,
		celCache:       cel.NewCache(maxSelectors, features),
		selectors:      map[string]*selector{},
		quantityFaults: map[string]error{},
		nodes:          map[string]*inventoryNode{},
		roaming:        newPool("", nil),
		ids:            map[schedulerapi.DeviceID]deviceRef{},
	}
}

// HasGPUs reports whether any node publishes GPUs through DRA.
func (inv *Inventory) HasGPUs() bool { return len(inv.ids) > 0 }

// Devices returns a node's devices, or nil. The result is the same for as long
// as nothing about them changes.
func (inv *Inventory) Devices(node string) *Devices {
	if n := inv.nodes[node]; n != nil {
		return n.devices
	}
	return nil
}

// SetSlices takes all of the cluster's slices. They are told apart by address,
// as an informer's are. SetAllocated must follow.
func (inv *Inventory) SetSlices(all []*resourceapi.ResourceSlice) {
	if len(all) == len(inv.slices) && inv.knows(all) {
		return
	}
	byNode := map[string][]*resourceapi.ResourceSlice{}
	for _, slice := range all {
		node := ""
		if slice.Spec.NodeName != nil {
			node = *slice.Spec.NodeName
		}
		byNode[node] = append(byNode[node], slice)
	}
	if roaming := byNode[""]; len(roaming) != len(inv.roaming.slices) || !inv.knows(roaming) {
		inv.roaming = newPool("", roaming)
	}
	delete(byNode, "")

	for name, node := range inv.nodes {
		if now := byNode[name]; len(now) != len(node.devices.pool.slices) || !inv.knows(now) {
			inv.remove(name)
		}
	}
	for name, nodeSlices := range byNode {
		if inv.nodes[name] == nil {
			inv.add(name, nodeSlices)
		}
	}

	inv.slices = make(map[*resourceapi.ResourceSlice]struct{}, len(all))
	for _, slice := range all {
		inv.slices[slice] = struct{}{}
	}
	inv.samples = map[string]*resourceapi.Device{}
	for _, name := range slices.Sorted(maps.Keys(inv.nodes)) {
		inv.nodes[name].devices.pool.addSamples(inv.samples)
	}
}

func (inv *Inventory) knows(some []*resourceapi.ResourceSlice) bool {
	for _, slice := range some {
		if _, known := inv.slices[slice]; !known {
			return false
		}
	}
	return true
}

func (inv *Inventory) add(name string, nodeSlices []*resourceapi.ResourceSlice) {
	p := newPool(name, nodeSlices)
	node := &inventoryNode{devices: newDevices(p, nil)}
	inv.nodes[name] = node
	for i := range p.devices {
		inv.ids[schedulerapi.MakeDeviceID(schema.DriverName, name, p.devices[i].api.Name)] = deviceRef{node, i}
	}
}

func (inv *Inventory) remove(name string) {
	for _, d := range inv.nodes[name].devices.pool.devices {
		delete(inv.ids, schedulerapi.MakeDeviceID(schema.DriverName, name, d.api.Name))
	}
	delete(inv.nodes, name)
}

// SetAllocated takes what is allocated in the whole cluster.
func (inv *Inventory) SetAllocated(state *schedulerapi.AllocatedState) {
	note := func(id schedulerapi.DeviceID, bytes int64) {
		if ref, ours := inv.ids[id]; ours {
			ref.node.scratch = append(ref.node.scratch, allocation{ref.device, bytes})
		}
	}
	for id := range state.AllocatedDevices {
		note(id, exclusive)
	}
	for id, consumed := range state.AggregatedCapacity {
		if memory := consumed[schema.CapacityMemory]; memory != nil && memory.Sign() > 0 {
			note(id, memory.Value())
		}
	}
	for _, node := range inv.nodes {
		slices.SortFunc(node.scratch, func(a, b allocation) int {
			return cmp.Or(cmp.Compare(a.device, b.device), cmp.Compare(a.bytes, b.bytes))
		})
		if !slices.Equal(node.scratch, node.devices.allocations) {
			node.devices = newDevices(node.devices.pool, slices.Clone(node.scratch))
		}
		node.scratch = node.scratch[:0]
	}
}
