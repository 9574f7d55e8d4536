package cluster

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/structured/schedulerapi"

	"github.com/gpupack/gpupack/internal/schema"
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

func (inv *Inventory) adminRequests(ctx context.Context, claim *resourceapi.ResourceClaim, objects Objects) []adminRequest {
	var requests []adminRequest
	for _, request := range claim.Spec.Devices.Requests {
		if claim.Status.Allocation != nil || !isAdmin(request) {
			continue
		}
		if class := objects.Class(request.Exactly.DeviceClassName); class != nil {
			r := inv.deviceRequest(ctx, class, alternatives(request)[0])
			requests = append(requests, adminRequest{r, inv.features.EnableConsumableCapacity})
		}
	}
	return requests
}

// AdminClaims names the claims that are to be allocated with admin access.
func (d *Demand) AdminClaims() iter.Seq[string] { return maps.Keys(d.admin) }

// ServesAdminAccess reports whether the pod asks for admin access to the node's
// GPUs. The node may be nil.
func (n *Node) ServesAdminAccess(ctx context.Context, d *Demand) bool {
	for _, requests := range d.admin {
		if slices.ContainsFunc(requests, func(r adminRequest) bool { return n.serves(ctx, &r.deviceRequest) }) {
			return true
		}
	}
	return false
}

// serves reports whether a request selects devices of our driver, and no others.
func (n *Node) serves(ctx context.Context, r *deviceRequest) bool {
	if n == nil || !n.devices.arePublishedByUs() {
		return false
	}
	m := n.devices.pool.match(ctx, r.selector)
	return len(m.gpus)+len(m.instances) > 0 && !m.other && !r.roams
}

// ClaimForAdminAccess returns a copy of one of the AdminClaims, in which admin
// access to the node's GPUs asks for no memory.
func (n *Node) ClaimForAdminAccess(ctx context.Context, d *Demand, claim *resourceapi.ResourceClaim) *resourceapi.ResourceClaim {
	claim = claim.DeepCopy()
	for _, r := range d.admin[claim.Name] {
		// The claim may have been replaced since the demand was made.
		i := slices.IndexFunc(claim.Spec.Devices.Requests, func(api resourceapi.DeviceRequest) bool { return api.Name == r.name && isAdmin(api) })
		if i < 0 || !n.serves(ctx, &r.deviceRequest) {
			continue
		}
		exact := claim.Spec.Devices.Requests[i].Exactly
		exact.Selectors = append(exact.Selectors, celSelector(existsExpression))
		if !r.mayNameCapacity {
			continue
		}
		if r.memoryBytes > 0 {
			exact.Selectors = append(exact.Selectors, celSelector(fmt.Sprintf(minMemoryFormat, r.memoryBytes)))
		}
		amounts := map[resourceapi.QualifiedName]resource.Quantity{schema.CapacityMemory: {}}
		maps.Copy(amounts, r.minimums)
		exact.Capacity = &resourceapi.CapacityRequirements{Requests: amounts}
	}
	return claim
}

func celSelector(expression string) resourceapi.DeviceSelector {
	return resourceapi.DeviceSelector{CEL: &resourceapi.CELDeviceSelector{Expression: expression}}
}

// SlicesForAdminAccess is Slices for a node that ServesAdminAccess. Every GPU is
// listed, and consumes no counters.
//
// What the counters kept apart is kept apart otherwise: a GPU that is or will be
// sliced is returned as allocated, which stops all but admin access, and any other
// has no on-demand MIG devices. The given state is not changed.
func (n *Node) SlicesForAdminAccess(d *Demand, plan *Plan, allocated *schedulerapi.AllocatedState) ([]*resourceapi.ResourceSlice, *schedulerapi.AllocatedState) {
	p := n.devices.pool
	anyLinks := *d
	anyLinks.nvlink = false
	view, steered := n.Slices(&anyLinks, plan)
	if !steered {
		view = slices.Concat(d.roaming.slices, p.slices)
	}

	var closed []schedulerapi.DeviceID
	replacements := make(map[string]*resourceapi.Device, len(p.devices))
	for i := range p.devices {
		device := &p.devices[i]
		sliced := n.isSliced(device.gpu, plan)
		unlinked := d.nvlink && plan.Allocates() && !plan.GPUs.Has(device.gpu)
		api := *device.api
		if device.isMIG() && device.isPartition() {
			if !sliced || unlinked || n.devices.uses[device.gpu].whole {
				replacements[api.Name] = nil
			}
			continue
		}
		if unlinked || sliced && !device.isMIG() {
			closed = append(closed, schedulerapi.MakeDeviceID(schema.DriverName, p.node, api.Name))
		}
		api.ConsumesCounters = nil
		replacements[api.Name] = &api
	}
	for i, slice := range view {
		if slice.Spec.Driver == schema.DriverName && slice.Spec.Pool.Name == p.node {
			view[i] = withReplaced(slice, replacements)
		}
	}
	if len(closed) == 0 {
		return view, allocated
	}
	state := *allocated
	state.AllocatedDevices = allocated.AllocatedDevices.Clone().Insert(closed...)
	return view, &state
}

// isSliced reports whether a GPU has MIG devices that are allocated, or in the plan.
func (n *Node) isSliced(gpu int, plan *Plan) bool {
	return len(n.devices.uses[gpu].instances) > 0 || slices.ContainsFunc(plan.devices, func(index int) bool {
		device := &n.devices.pool.devices[index]
		return device.gpu == gpu && device.isMIG()
	})
}

// withReplaced returns a copy of a slice with some devices replaced, or left out for nil.
func withReplaced(slice *resourceapi.ResourceSlice, replacements map[string]*resourceapi.Device) *resourceapi.ResourceSlice {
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
