package scorer

import (
	"testing"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/structured"

	"github.com/gpupack/gpupack/internal/schema"
)

var testDevice = structured.MakeDeviceID(schema.DriverName, "node", "gpu-0")

// claimOn returns a claim that has testDevice, or so many bytes of it as the named share.
func claimOn(uid, share types.UID, bytes int64) *resourceapi.ResourceClaim {
	result := resourceapi.DeviceRequestAllocationResult{Driver: schema.DriverName, Pool: "node", Device: "gpu-0"}
	if share != "" {
		result.ShareID = &share
		result.ConsumedCapacity = map[resourceapi.QualifiedName]resource.Quantity{schema.CapacityMemory: *resource.NewQuantity(bytes, resource.BinarySI)}
	}
	return &resourceapi.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{UID: uid},
		Status: resourceapi.ResourceClaimStatus{Allocation: &resourceapi.AllocationResult{
			Devices: resourceapi.DeviceAllocationResult{Results: []resourceapi.DeviceRequestAllocationResult{result}},
		}},
	}
}

func wantHeld(t *testing.T, when string, state *structured.AllocatedState, exclusive bool, bytes int64) {
	t.Helper()
	var got int64
	consumed, shared := state.AggregatedCapacity[testDevice]
	if shared {
		got = consumed[schema.CapacityMemory].Value()
	}
	if held := state.AllocatedDevices.Has(testDevice); held != exclusive || got != bytes || shared != (bytes > 0) {
		t.Errorf("%s: exclusive is %t, shared is %t with %d bytes; want %t and %d bytes", when, held, shared, got, exclusive, bytes)
	}
}

func TestIndexKeepsADeviceUntilItsLastClaimGoes(t *testing.T) {
	x := newAllocationIndex(true)
	first, second, monitor := claimOn("first", "", 0), claimOn("second", "", 0), claimOn("monitor", "", 0)
	monitor.Status.Allocation.Devices.Results[0].AdminAccess = new(true)
	for _, claim := range []*resourceapi.ResourceClaim{first, second, monitor} {
		x.ClaimChanged(nil, claim)
	}
	x.ClaimChanged(first, first.DeepCopy())
	x.ClaimChanged(second, nil)
	before := x.snapshot()
	wantHeld(t, "after one deletion", before, true, 0)

	x.ClaimChanged(first, &resourceapi.ResourceClaim{ObjectMeta: metav1.ObjectMeta{UID: "namesake"}})
	wantHeld(t, "with only admin access left", x.snapshot(), false, 0)
	wantHeld(t, "in the earlier snapshot", before, true, 0)
	if len(x.results) > 0 {
		t.Errorf("the index still has %v", x.results)
	}
}

func TestIndexCountsAShareOnce(t *testing.T) {
	x := newAllocationIndex(true)
	x.ClaimChanged(nil, claimOn("other", "a", 1))
	x.set(x.inFlight, "temporary", claimOn("temporary", "b", 10).Status.Allocation)
	inFlight := x.snapshot()
	wantHeld(t, "in flight", inFlight, false, 11)

	stored := claimOn("stored", "b", 10)
	x.ClaimChanged(nil, stored)
	wantHeld(t, "in flight and stored under another UID", x.snapshot(), false, 11)
	x.set(x.inFlight, "temporary", nil)
	wantHeld(t, "stored", x.snapshot(), false, 11)
	x.ClaimChanged(stored, nil)
	wantHeld(t, "deleted", x.snapshot(), false, 1)
	wantHeld(t, "in the first snapshot", inFlight, false, 11)
}

func TestIndexWithoutSharesTakesTheWholeDevice(t *testing.T) {
	x := newAllocationIndex(false)
	x.ClaimChanged(nil, claimOn("share", "a", 1))
	wantHeld(t, "with a share", x.snapshot(), true, 0)
}
