package placement

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/structured/schedulerapi"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Admin access holds nothing once it is allocated. But Kubernetes' allocator charges
// it capacity and counters while allocating, and so refuses it a GPU that is in use.
// This file rewrites the allocator's input so that admin access costs nothing, while
// the pod's other requests are checked in the same pass as ever.

const (
	// existsExpression leaves out on-demand MIG devices. Admin access makes no
	// instance, and one that a claim has made goes when that claim does.
	existsExpression = "device.attributes['" + schema.DriverName + "'].uuid != ''"
	minMemoryFormat  = "device.capacity['" + schema.DriverName + "'].memory.compareTo(quantity('%d')) >= 0"
)

// adminRequest is a request for admin access that is still to be allocated.
type adminRequest struct {
	deviceRequest
	// mayNameCapacity is the feature gate DRAConsumableCapacity.
	mayNameCapacity bool
}

func (rs *Resolver) adminRequests(ctx context.Context, claim *resourceapi.ResourceClaim) []adminRequest {
	var requests []adminRequest
	for _, request := range claim.Spec.Devices.Requests {
		if claim.Status.Allocation != nil || !isAdmin(request) {
			continue
		}
		if class := rs.objects.Class(request.Exactly.DeviceClassName); class != nil {
			r := rs.deviceRequest(ctx, class, Alternatives(request)[0])
			requests = append(requests, adminRequest{r, rs.features.EnableConsumableCapacity})
		}
	}
	return requests
}

// AdminClaims names the claims that are to be allocated with admin access.
func (r *Request) AdminClaims() iter.Seq[string] { return maps.Keys(r.admin) }

// NeedsAdminAccess reports whether the pod asks for admin access to a node's GPUs. The node may be nil.
func (r *Request) NeedsAdminAccess(ctx context.Context, n *clusterstate.Node) bool {
	for _, requests := range r.admin {
		if slices.ContainsFunc(requests, func(a adminRequest) bool { return a.selectsOnlyGPUsOf(ctx, n) }) {
			return true
		}
	}
	return false
}

func (a *adminRequest) selectsOnlyGPUsOf(ctx context.Context, n *clusterstate.Node) bool {
	if n == nil || !n.UsesPool() || !n.Pool.IsOurs() {
		return false
	}
	s := n.Pool.Select(ctx, a.selector)
	return len(s.WholeGPUs)+len(s.MIGDevices) > 0 && !s.MatchesOther && !a.nonLocal
}

// ClaimForAdminAccess returns a copy of one of the AdminClaims, in which admin access to the
// node's GPUs asks for no memory.
func (r *Request) ClaimForAdminAccess(
	ctx context.Context, n *clusterstate.Node, claim *resourceapi.ResourceClaim,
) *resourceapi.ResourceClaim {
	claim = claim.DeepCopy()
	for _, a := range r.admin[claim.Name] {
		// The claim may have been replaced since the request was made.
		i := slices.IndexFunc(claim.Spec.Devices.Requests, func(api resourceapi.DeviceRequest) bool {
			return api.Name == a.name && isAdmin(api)
		})
		if i < 0 || !a.selectsOnlyGPUsOf(ctx, n) {
			continue
		}
		exact := claim.Spec.Devices.Requests[i].Exactly
		exact.Selectors = append(exact.Selectors, celSelector(existsExpression))
		if !a.mayNameCapacity {
			continue
		}
		if memory := a.memoryBytes(); memory > 0 {
			exact.Selectors = append(exact.Selectors, celSelector(fmt.Sprintf(minMemoryFormat, memory)))
		}
		amounts := map[resourceapi.QualifiedName]resource.Quantity{}
		if exact.Capacity != nil {
			maps.Copy(amounts, exact.Capacity.Requests)
		}
		amounts[schema.CapacityMemory] = resource.Quantity{}
		// A device without the capacity would not match a request that names it.
		if s := n.Pool.Select(ctx, a.selector); len(s.MIGDevices) == 0 && isSharedByDefault(s) {
			amounts[schema.CapacityShares] = resource.Quantity{}
		}
		exact.Capacity = &resourceapi.CapacityRequirements{Requests: amounts}
	}
	return claim
}

func celSelector(expression string) resourceapi.DeviceSelector {
	return resourceapi.DeviceSelector{CEL: &resourceapi.CELDeviceSelector{Expression: expression}}
}

// SlicesForAdminAccess is OrderedSlices for a pod that NeedsAdminAccess. Every GPU is listed,
// and consumes no counters.
//
// Without counters, a whole GPU and its MIG devices must be kept apart in another way. A GPU that
// is or will be sliced is returned as allocated, which stops all but admin access. Any other
// loses its on-demand MIG devices. The given state is not changed.
func (r *Request) SlicesForAdminAccess(
	n *clusterstate.Node, plan *Plan, allocated *schedulerapi.AllocatedState,
) ([]*resourceapi.ResourceSlice, *schedulerapi.AllocatedState) {
	anyLinks := *r
	anyLinks.nvlink = false
	all, ordered := anyLinks.OrderedSlices(n, plan)
	if !ordered {
		all = slices.Concat(r.nonLocal.Slices(r.Expander()), n.Pool.Slices(r.Expander()))
	}

	sliced, heldWhole := slicedAndWhole(n, plan)
	var closed []schedulerapi.DeviceID
	replacements := map[string]*resourceapi.Device{}
	for _, d := range n.Pool.Devices() {
		unlinked := r.nvlink && plan.Allocates() && !plan.GPUs.Has(d.GPU)
		api := d.API.Expand()
		if d.IsOnDemand() {
			if !sliced.Has(d.GPU) || unlinked || heldWhole.Has(d.GPU) {
				replacements[api.Name] = nil
			}
			continue
		}
		if unlinked || sliced.Has(d.GPU) && !d.IsMIG() {
			closed = append(closed, schedulerapi.MakeDeviceID(schema.DriverName, n.Name, api.Name))
		}
		api.ConsumesCounters = nil
		replacements[api.Name] = &api
	}
	for i, slice := range all {
		if slice.Spec.Driver == schema.DriverName && slice.Spec.Pool.Name == n.Name {
			all[i] = withReplaced(slice, replacements)
		}
	}
	if len(closed) == 0 {
		return all, allocated
	}
	state := *allocated
	state.AllocatedDevices = allocated.AllocatedDevices.Clone().Insert(closed...)
	return all, &state
}

// slicedAndWhole returns the GPUs with MIG devices that are allocated or planned, and the GPUs
// that are allocated undivided.
func slicedAndWhole(n *clusterstate.Node, plan *Plan) (sliced, whole allocator.Set) {
	for i := range n.Allocations {
		if d := n.Allocations[i].Device; d.IsMIG() {
			sliced |= allocator.SetOf(d.GPU)
		} else {
			whole |= allocator.SetOf(d.GPU)
		}
	}
	for _, c := range plan.claimed {
		if c.Device.IsMIG() {
			sliced |= allocator.SetOf(c.Device.GPU)
		}
	}
	return sliced, whole
}

// withReplaced returns a copy of a slice with some devices replaced, or left out for nil.
func withReplaced(
	slice *resourceapi.ResourceSlice, replacements map[string]*resourceapi.Device,
) *resourceapi.ResourceSlice {
	rewritten := *slice
	rewritten.Spec.Devices = nil
	for _, device := range slice.Spec.Devices {
		switch replacement, replaced := replacements[device.Name]; {
		case !replaced:
			rewritten.Spec.Devices = append(rewritten.Spec.Devices, device)
		case replacement != nil:
			rewritten.Spec.Devices = append(rewritten.Spec.Devices, *replacement)
		}
	}
	return &rewritten
}
