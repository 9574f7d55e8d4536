package clusterstate

import (
	"testing"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

// A scheduler that does not lead takes no snapshots, while nodes come and go for months.
func TestFreedDevicesAreForgottenWithoutASnapshot(t *testing.T) {
	cache, claim := NewCache(Options{}), &resourceapi.ResourceClaim{}
	claim.Name, claim.Status.Allocation = "claim", &resourceapi.AllocationResult{}
	claim.Status.Allocation.Devices.Results = []Result{{Driver: schema.DriverName, Pool: "node", Device: "gpu-0"}}
	cache.UpdateClaim(nil, claim)
	cache.UpdateClaim(claim, nil)
	index := cache.allocated
	kept := len(cache.nodes) + len(cache.changed) + len(cache.claims) + len(index.results) + len(index.changed)
	if kept > 0 {
		t.Errorf("the cache keeps %d entries for a claim that is gone", kept)
	}
}
