package placement

import (
	"context"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
)

// validate returns the error of a claim that could never be served. One is a share of no
// memory: Kubernetes would allocate it, and the driver refuse it for ever.
func (rs *Resolver) validate(ctx context.Context, claim *resourceapi.ResourceClaim) error {
	for _, request := range claim.Spec.Devices.Requests {
		for _, option := range Alternatives(request) {
			if err := rs.checkQuantities(&option); err != nil {
				return fmt.Errorf("claim %s, request %s: %w", claim.Name, request.Name, err)
			}
			if !isAdmin(request) && takesNoMemory(option) && rs.getsShare(ctx, claim, option) {
				return fmt.Errorf("claim %s, request %s: capacity.requests.memory must be more than 0 without adminAccess",
					claim.Name, option.Name)
			}
		}
	}
	return nil
}

func takesNoMemory(request resourceapi.DeviceSubRequest) bool {
	if request.Capacity == nil {
		return false
	}
	memory, named := request.Capacity.Requests[schema.CapacityMemory]
	return named && memory.Sign() <= 0
}

// getsShare reports whether a request has, or could be given, a share of one of our GPUs.
// Of any other device, the memory that it names is only a minimum. An equal share needs no memory.
func (rs *Resolver) getsShare(
	ctx context.Context, claim *resourceapi.ResourceClaim, request resourceapi.DeviceSubRequest,
) bool {
	if claim.Status.Allocation != nil {
		for result := range clusterstate.GPUResults(claim) {
			shares := result.ConsumedCapacity[schema.CapacityShares]
			if result.Request == request.Name && result.ShareID != nil && shares.IsZero() {
				return true
			}
		}
		return false
	}
	class := rs.objects.Class(request.DeviceClassName)
	if class == nil {
		return false
	}
	s := rs.selector(class, request.Selectors)
	return slices.ContainsFunc(rs.Snapshot.GPUPools(), func(pool *clusterstate.Pool) bool {
		return slices.ContainsFunc(pool.Select(ctx, s).WholeGPUs, func(d *clusterstate.Device) bool {
			return d.Shareable && d.EqualShares == 0
		})
	})
}
