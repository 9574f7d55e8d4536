package scorer

import (
	"maps"
	"slices"
	"sync"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/structured"
	"k8s.io/utils/ptr"
)

// allocationIndex knows which claims hold which devices, of every driver.
//
// Upstream's record does not say who holds a device. It frees one that two claims
// name when either goes, and counts a share twice while it is both in flight and
// stored.
type allocationIndex struct {
	// shares is DRAConsumableCapacity. Without it a share takes its whole device.
	shares bool

	mutex sync.Mutex
	// stored and inFlight are indexed by the claim's UID.
	stored, inFlight map[types.UID]*resourceapi.AllocationResult
	results          map[structured.DeviceID][]*resourceapi.DeviceRequestAllocationResult
	// latest is the last snapshot, and changed has the devices that differ from it.
	latest  *structured.AllocatedState
	changed sets.Set[structured.DeviceID]
}

func newAllocationIndex(shares bool) *allocationIndex {
	return &allocationIndex{
		shares:   shares,
		stored:   map[types.UID]*resourceapi.AllocationResult{},
		inFlight: map[types.UID]*resourceapi.AllocationResult{},
		results:  map[structured.DeviceID][]*resourceapi.DeviceRequestAllocationResult{},
		latest: &structured.AllocatedState{
			AllocatedDevices:   sets.New[structured.DeviceID](),
			AggregatedCapacity: structured.NewConsumedCapacityCollection(),
		},
		changed: sets.New[structured.DeviceID](),
	}
}

// set replaces a claim's entry in stored or inFlight. The caller holds the mutex.
func (x *allocationIndex) set(claims map[types.UID]*resourceapi.AllocationResult, uid types.UID, allocation *resourceapi.AllocationResult) {
	for _, result := range heldBy(claims[uid]) {
		id := deviceOf(result)
		i := slices.Index(x.results[id], result)
		x.results[id] = slices.Delete(x.results[id], i, i+1)
		x.changed.Insert(id)
	}
	for _, result := range heldBy(allocation) {
		id := deviceOf(result)
		x.results[id] = append(x.results[id], result)
		x.changed.Insert(id)
	}
	if allocation == nil {
		delete(claims, uid)
	} else {
		claims[uid] = allocation
	}
}

// heldBy leaves out admin access, which holds nothing.
func heldBy(allocation *resourceapi.AllocationResult) []*resourceapi.DeviceRequestAllocationResult {
	if allocation == nil {
		return nil
	}
	var held []*resourceapi.DeviceRequestAllocationResult
	for i := range allocation.Devices.Results {
		if result := &allocation.Devices.Results[i]; !ptr.Deref(result.AdminAccess, false) {
			held = append(held, result)
		}
	}
	return held
}

func deviceOf(result *resourceapi.DeviceRequestAllocationResult) structured.DeviceID {
	return structured.MakeDeviceID(result.Driver, result.Pool, result.Device)
}

// ClaimChanged takes a claim's event. Either claim may be nil, and they differ in
// their UIDs if the informer has missed a deletion.
func (x *allocationIndex) ClaimChanged(old, claim *resourceapi.ResourceClaim) {
	x.mutex.Lock()
	defer x.mutex.Unlock()
	if old != nil {
		x.set(x.stored, old.UID, nil)
	}
	if claim != nil {
		x.set(x.stored, claim.UID, claim.Status.Allocation)
	}
}

func (*allocationIndex) SliceChanged(_, _ *resourceapi.ResourceSlice) {}

func (x *allocationIndex) AllocationPending(claim *resourceapi.ResourceClaim) {
	x.mutex.Lock()
	defer x.mutex.Unlock()
	x.set(x.inFlight, claim.UID, claim.Status.Allocation)
}

func (x *allocationIndex) AllocationSettled(claim types.UID) {
	x.mutex.Lock()
	defer x.mutex.Unlock()
	x.set(x.inFlight, claim, nil)
}

// snapshot returns what is allocated now. The result never changes, since a gang's
// earlier cycles go on using theirs.
//
// It lists no share IDs. The allocator would scan them all for each device that it
// tries, only to learn what the device's entry in AggregatedCapacity tells as well.
func (x *allocationIndex) snapshot() *structured.AllocatedState {
	x.mutex.Lock()
	defer x.mutex.Unlock()
	if len(x.changed) == 0 {
		return x.latest
	}
	state := &structured.AllocatedState{
		AllocatedDevices:   maps.Clone(x.latest.AllocatedDevices),
		AggregatedCapacity: maps.Clone(x.latest.AggregatedCapacity),
	}
	for id := range x.changed {
		x.recount(state, id)
	}
	x.latest, x.changed = state, sets.New[structured.DeviceID]()
	return state
}

func (x *allocationIndex) recount(state *structured.AllocatedState, id structured.DeviceID) {
	state.AllocatedDevices.Delete(id)
	delete(state.AggregatedCapacity, id)
	if len(x.results[id]) == 0 {
		delete(x.results, id)
	}
	// A share is known by its own ID, as the claim for a pod's limits has one UID
	// in flight and another once it is stored.
	counted := sets.New[types.UID]()
	for _, result := range x.results[id] {
		switch {
		case result.ShareID == nil || !x.shares:
			state.AllocatedDevices.Insert(id)
		case !counted.Has(*result.ShareID):
			counted.Insert(*result.ShareID)
			state.AggregatedCapacity.Insert(structured.NewDeviceConsumedCapacity(id, result.ConsumedCapacity))
		}
	}
}
