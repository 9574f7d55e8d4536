package cluster

import (
	"context"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

// checkClaim returns the fault of a claim that could never be served. One is a share
// of no memory: Kubernetes would allocate it, and the driver refuse it for ever.
func (inv *Inventory) checkClaim(ctx context.Context, claim *resourceapi.ResourceClaim, objects Objects) error {
	if err := inv.checkQuantities(claim); err != nil {
		return err
	}
	for _, request := range claim.Spec.Devices.Requests {
		if isAdmin(request) {
			continue
		}
		for _, option := range alternatives(request) {
			if takesNoMemory(option) && inv.getsShare(ctx, claim, option, objects) {
				return fmt.Errorf("claim %s, request %s: capacity.requests.memory must be more than 0 without adminAccess", claim.Name, option.Name)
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

// getsShare reports whether a request has, or could be given, a share of one of our
// GPUs. Of any other device, the memory that it names is only a minimum.
func (inv *Inventory) getsShare(ctx context.Context, claim *resourceapi.ResourceClaim, request resourceapi.DeviceSubRequest, objects Objects) bool {
	if allocation := claim.Status.Allocation; allocation != nil {
		return slices.ContainsFunc(allocation.Devices.Results, func(r resourceapi.DeviceRequestAllocationResult) bool {
			return r.Request == request.Name && r.Driver == schema.DriverName && r.ShareID != nil
		})
	}
	class := objects.Class(request.DeviceClassName)
	if class == nil {
		return false
	}
	s := inv.selector(class, request.Selectors)
	for _, node := range inv.nodes {
		p := node.devices.pool
		if slices.ContainsFunc(p.match(ctx, s).gpus, func(index int) bool { return p.devices[index].Shareable }) {
			return true
		}
	}
	return false
}
