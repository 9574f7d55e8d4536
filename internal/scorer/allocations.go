package scorer

import (
	"maps"
	"slices"
	"sync"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/dynamic-resource-allocation/structured"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/apis/config"
	"k8s.io/kubernetes/pkg/scheduler/backend/queue"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"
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
	// bypassed is set if a profile has the stock plugin, whose allocations the
	// index learns of only once they are stored.
	bypassed bool
	queue    queue.SchedulingQueue

	mutex sync.Mutex
	// stored and inFlight are indexed by the claim's UID.
	stored, inFlight map[types.UID]*resourceapi.AllocationResult
	results          map[structured.DeviceID][]*resourceapi.DeviceRequestAllocationResult
	// latest is the last snapshot, and changed has the devices that differ from it.
	latest  *structured.AllocatedState
	changed sets.Set[structured.DeviceID]
}

func newAllocationIndex() *allocationIndex {
	return &allocationIndex{
		shares:   utilfeature.DefaultFeatureGate.Enabled(features.DRAConsumableCapacity),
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

// follow has the scheduler feed the index. It must come before the informers start.
func (x *allocationIndex) follow(sched *scheduler.Scheduler) {
	x.queue, sched.SchedulingQueue = sched.SchedulingQueue, indexingQueue{sched.SchedulingQueue, x}
	isStock := func(plugin config.Plugin) bool { return plugin.Name == names.DynamicResources }
	for _, profile := range sched.Profiles {
		x.bypassed = x.bypassed || slices.ContainsFunc(profile.ListPlugins().Reserve.Enabled, isStock)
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

// claimChanged takes a claim's event. Either claim may be nil, and they differ in
// their UIDs if the informer has missed a deletion.
func (x *allocationIndex) claimChanged(old, claim *resourceapi.ResourceClaim) {
	x.mutex.Lock()
	defer x.mutex.Unlock()
	if old != nil {
		x.set(x.stored, old.UID, nil)
	}
	if claim != nil {
		x.set(x.stored, claim.UID, claim.Status.Allocation)
	}
}

// copyInFlight takes over what the tracker has in flight for a claim.
func (x *allocationIndex) copyInFlight(tracker fwk.ResourceClaimTracker, uid types.UID) {
	x.mutex.Lock()
	defer x.mutex.Unlock()
	x.set(x.inFlight, uid, tracker.GetPendingAllocation(uid))
}

// wakeWaitingPods retries the pods that wait for devices, as the deletion of an
// allocated claim does.
func (x *allocationIndex) wakeWaitingPods(logger klog.Logger) {
	freed := &resourceapi.ResourceClaim{Status: resourceapi.ResourceClaimStatus{Allocation: &resourceapi.AllocationResult{}}}
	x.queue.MoveAllToActiveOrBackoffQueue(logger, fwk.ClusterEvent{Resource: fwk.ResourceClaim, ActionType: fwk.Delete}, freed, nil, nil)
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

// indexingQueue passes the events of the scheduler's claim cache to the index.
//
// An informer handler of our own would run beside the cache's, and at times behind.
// Here the index has each change before any pod is woken for it, and has a stored
// allocation before PreBind takes it out of flight.
type indexingQueue struct {
	queue.SchedulingQueue
	index *allocationIndex
}

func (q indexingQueue) MoveAllToActiveOrBackoffQueue(logger klog.Logger, event fwk.ClusterEvent, oldObject, newObject any, preCheck queue.PreEnqueueCheck) {
	if event.Resource == fwk.ResourceClaim {
		old, _ := oldObject.(*resourceapi.ResourceClaim)   // Nil for an addition.
		claim, _ := newObject.(*resourceapi.ResourceClaim) // Nil for a deletion.
		q.index.claimChanged(old, claim)
	}
	q.SchedulingQueue.MoveAllToActiveOrBackoffQueue(logger, event, oldObject, newObject, preCheck)
}

// indexingTracker passes the allocations that are in flight to the index.
type indexingTracker struct {
	fwk.ResourceClaimTracker
	index *allocationIndex
}

func (t indexingTracker) SignalClaimPendingAllocation(uid types.UID, claim *resourceapi.ResourceClaim) error {
	defer t.index.copyInFlight(t.ResourceClaimTracker, uid)
	return t.ResourceClaimTracker.SignalClaimPendingAllocation(uid, claim)
}

func (t indexingTracker) MaybeRemoveClaimPendingAllocation(uid types.UID, force bool) bool {
	defer t.index.copyInFlight(t.ResourceClaimTracker, uid)
	return t.ResourceClaimTracker.MaybeRemoveClaimPendingAllocation(uid, force)
}

// AssumedClaimRestore does nothing. A claim is assumed only as the API server has
// stored it, so going back after a failed binding would show its devices as free.
func (indexingTracker) AssumedClaimRestore(_, _ string) {}
