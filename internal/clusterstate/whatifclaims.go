package clusterstate

import (
	"fmt"
	"maps"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/structured/schedulerapi"

	"github.com/gpupack/gpupack/internal/schema"
)

// WithClaims returns a copy of the inventory that has other claims.
func (i *Inventory) WithClaims(claims []*resourceapi.ResourceClaim) *Inventory {
	with := *i
	with.Claims = claims
	return &with
}

// AllocatedIf returns what would be allocated if a node had the claims of another inventory. The
// state is what is allocated now, and is not changed.
func (s *Snapshot) AllocatedIf(
	state *schedulerapi.AllocatedState, node string, whatIf *Inventory,
) *schedulerapi.AllocatedState {
	now := s.Inventory(node)
	if now == nil || whatIf == nil || whatIf == now {
		return state
	}
	index := &allocatedIndex{withoutShares: s.withoutShares, results: map[schedulerapi.DeviceID][]*Result{}}
	for _, claim := range whatIf.Claims {
		for _, result := range heldResults(claim) {
			index.results[deviceID(result)] = append(index.results[deviceID(result)], result)
		}
	}
	changed := *state
	changed.AllocatedDevices = state.AllocatedDevices.Clone()
	changed.AggregatedCapacity = schedulerapi.NewConsumedCapacityCollection()
	maps.Copy(changed.AggregatedCapacity, state.AggregatedCapacity)
	recountMissing := func(claims, from []*resourceapi.ResourceClaim) {
		for _, claim := range claims {
			if slices.Contains(from, claim) {
				continue
			}
			for _, result := range heldResults(claim) {
				index.recount(&changed, deviceID(result))
			}
		}
	}
	recountMissing(now.Claims, whatIf.Claims)
	recountMissing(whatIf.Claims, now.Claims)
	return &changed
}

// ClaimToKeep returns a claim that keeps others from allocations which a later version of the node is to have.
//
// Where today's holders are in the way of one, it takes all that is left of that GPU. Taking the
// device itself would overdraw a counter, and Kubernetes' allocator then refuses the whole pool.
func (n *Node) ClaimToKeep(later []Allocation) *resourceapi.ResourceClaim {
	usage := n.usage.Clone()
	var results []Result
	take := func(d *Device, amount Amount) {
		result := Result{Driver: schema.DriverName, Pool: n.Pool.Node, Device: d.API.Name}
		if len(amount.Capacities) > 0 {
			result.ShareID, result.ConsumedCapacity = new(types.UID(fmt.Sprint("kept-", len(results)))), amount.quantities()
		}
		usage.Allocate(d, amount)
		results = append(results, result)
	}
	for _, a := range later {
		switch {
		case a.Device.API == nil:
		case usage.HasRoom(a.Device, a.Capacities):
			take(a.Device, a.Amount)
		default:
			for _, d := range n.GPUs[a.Device.GPU].Devices {
				if usage.takesHolder(d) {
					take(d, Amount{})
				}
			}
		}
	}
	claim := &resourceapi.ResourceClaim{}
	claim.Status.Allocation = &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{Results: results}}
	return claim
}
