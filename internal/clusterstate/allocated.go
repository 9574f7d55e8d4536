package clusterstate

import (
	"hash/maphash"
	"maps"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/structured/schedulerapi"

	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/schema"
)

// allocatedShards has what is allocated, divided by a hash of the pool's name. A change then
// copies one shard rather than the whole cluster's allocations. No shard is changed in place.
type allocatedShards [256]*schedulerapi.AllocatedState

var shardSeed = maphash.MakeSeed()

func shardOf(pool string) uint8 { return uint8(maphash.String(shardSeed, pool)) }

// allocatedIndex keeps what claims hold of every driver's devices, in the form that Kubernetes'
// allocator takes.
//
// kube-scheduler's own record does not say who holds a device. It frees one that two claims
// name when either goes, and counts a share twice while it is both in flight and stored.
type allocatedIndex struct {
	// withoutShares is set if DRAConsumableCapacity is off. A share then takes its whole device.
	withoutShares bool
	results       map[schedulerapi.DeviceID][]*Result
	// latest is the last state given out, and changed has the devices that differ from it.
	latest  *allocatedShards
	changed sets.Set[schedulerapi.DeviceID]
}

func newAllocatedIndex(withoutShares bool) *allocatedIndex {
	shards, empty := &allocatedShards{}, newAllocatedState()
	for i := range shards {
		shards[i] = empty
	}
	return &allocatedIndex{
		withoutShares: withoutShares,
		results:       map[schedulerapi.DeviceID][]*Result{},
		latest:        shards,
		changed:       sets.New[schedulerapi.DeviceID](),
	}
}

func newAllocatedState() *schedulerapi.AllocatedState {
	return &schedulerapi.AllocatedState{
		AllocatedDevices:   sets.New[schedulerapi.DeviceID](),
		AggregatedCapacity: schedulerapi.NewConsumedCapacityCollection(),
	}
}

// replace takes one version of a claim out, and another in. Either may be nil.
func (x *allocatedIndex) replace(old, claim *resourceapi.ResourceClaim) {
	for _, result := range heldResults(old) {
		id := deviceID(result)
		i := slices.Index(x.results[id], result)
		x.results[id] = slices.Delete(x.results[id], i, i+1)
		x.changed.Insert(id)
		x.forgetIfFree(id)
	}
	for _, result := range heldResults(claim) {
		id := deviceID(result)
		x.results[id] = append(x.results[id], result)
		x.changed.Insert(id)
	}
}

// forgetIfFree keeps the index from growing while no snapshot is taken.
func (x *allocatedIndex) forgetIfFree(id schedulerapi.DeviceID) {
	if len(x.results[id]) > 0 {
		return
	}
	delete(x.results, id)
	shard := x.latest[shardOf(id.Pool.String())]
	if _, shared := shard.AggregatedCapacity[id]; !shared && !shard.AllocatedDevices.Has(id) {
		x.changed.Delete(id)
	}
}

func heldResults(claim *resourceapi.ResourceClaim) []*Result {
	if claim == nil || claim.Status.Allocation == nil {
		return nil
	}
	var held []*Result
	for i := range claim.Status.Allocation.Devices.Results {
		if result := &claim.Status.Allocation.Devices.Results[i]; Holds(result) {
			held = append(held, result)
		}
	}
	return held
}

func deviceID(result *Result) schedulerapi.DeviceID {
	return schedulerapi.MakeDeviceID(result.Driver, result.Pool, result.Device)
}

// state returns what is allocated now. The result never changes.
//
// It lists no share IDs. The allocator would scan them all for each device that it
// tries, only to learn what the device's entry in AggregatedCapacity tells as well.
func (x *allocatedIndex) state() *allocatedShards {
	if len(x.changed) == 0 {
		return x.latest
	}
	shards := *x.latest
	for id := range x.changed {
		i := shardOf(id.Pool.String())
		if shards[i] == x.latest[i] {
			shards[i] = merged(shards[i])
		}
		x.recount(shards[i], id)
	}
	x.latest, x.changed = &shards, sets.New[schedulerapi.DeviceID]()
	return x.latest
}

func merged(shards ...*schedulerapi.AllocatedState) *schedulerapi.AllocatedState {
	state := newAllocatedState()
	for _, shard := range shards {
		maps.Copy(state.AllocatedDevices, shard.AllocatedDevices)
		maps.Copy(state.AggregatedCapacity, shard.AggregatedCapacity)
	}
	return state
}

func (x *allocatedIndex) recount(state *schedulerapi.AllocatedState, id schedulerapi.DeviceID) {
	state.AllocatedDevices.Delete(id)
	delete(state.AggregatedCapacity, id)
	// A share is known by its own ID, as the claim for a pod's limits has one UID
	// in flight and another once it is stored.
	counted := sets.New[types.UID]()
	for _, result := range x.results[id] {
		switch {
		case result.ShareID == nil || x.withoutShares:
			state.AllocatedDevices.Insert(id)
		case !counted.Has(*result.ShareID):
			counted.Insert(*result.ShareID)
			state.AggregatedCapacity.Insert(schedulerapi.NewDeviceConsumedCapacity(id, result.ConsumedCapacity))
		}
	}
}

// Allocated returns what is allocated of all drivers' devices.
func (s *Snapshot) Allocated() *schedulerapi.AllocatedState { return merged(s.allocated[:]...) }

// AllocatedFor returns what is allocated of the devices that a node can draw on, and perhaps of
// others. It must not be changed.
func (s *Snapshot) AllocatedFor(n *Node) *schedulerapi.AllocatedState {
	shards := sets.New[*schedulerapi.AllocatedState]()
	for _, id := range slices.Concat(s.nonLocal.poolIDs(), n.Pool.poolIDs()) {
		shards.Insert(s.allocated[shardOf(id.name)])
	}
	if len(shards) == 1 {
		return shards.UnsortedList()[0]
	}
	return merged(shards.UnsortedList()...)
}

// AllocatorInput returns the slices that Kubernetes' allocator could draw on for a node, and what
// is allocated of them. The node may be a what-if version of one of the snapshot's.
func (s *Snapshot) AllocatorInput(
	n *Node, expand compact.Expander,
) ([]*resourceapi.ResourceSlice, *schedulerapi.AllocatedState) {
	usable, cluster, state := s.SlicesFor(n, expand), s.AllocatedFor(n), newAllocatedState()
	copyFromCluster := func(id schedulerapi.DeviceID) {
		if cluster.AllocatedDevices.Has(id) {
			state.AllocatedDevices.Insert(id)
		}
		if consumed, shared := cluster.AggregatedCapacity[id]; shared {
			state.AggregatedCapacity[id] = consumed
		}
	}
	for _, slice := range usable {
		// The node's allocations speak for its GPUs, whichever generation of the pool lists them.
		ofGPUPool := n.UsesPool() && slice.Spec.Driver == schema.DriverName && slice.Spec.Pool.Name == n.Pool.Node
		for i := range slice.Spec.Devices {
			name := slice.Spec.Devices[i].Name
			if !ofGPUPool || n.Pool.Device(name) == nil {
				copyFromCluster(schedulerapi.MakeDeviceID(slice.Spec.Driver, slice.Spec.Pool.Name, name))
			}
		}
	}
	for i := range n.Allocations {
		a := &n.Allocations[i]
		if a.Device.API == nil {
			continue
		}
		id := schedulerapi.MakeDeviceID(schema.DriverName, n.Name, a.Device.API.Name)
		if len(a.Capacities) == 0 {
			state.AllocatedDevices.Insert(id)
		} else {
			state.AggregatedCapacity.Insert(schedulerapi.NewDeviceConsumedCapacity(id, a.quantities()))
		}
	}
	return usable, state
}

func (a *Amount) quantities() map[resourceapi.QualifiedName]resource.Quantity {
	quantities := make(map[resourceapi.QualifiedName]resource.Quantity, len(a.Capacities))
	for _, c := range a.Capacities {
		quantities[c.Name] = *resource.NewQuantity(c.Value, resource.BinarySI)
	}
	return quantities
}
