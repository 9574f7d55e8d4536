package scorer

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// claimReplacedEvent wakes a pod that was refused for a fault in a claim. The spec
// is immutable, so only a new claim of the same name can mend that.
var claimReplacedEvent = fwk.ClusterEventWithHint{
	Event:          fwk.ClusterEvent{Resource: fwk.ResourceClaim, ActionType: fwk.Add},
	QueueingHintFn: queueIf(func(pod *corev1.Pod, _, claim *resourceapi.ResourceClaim) bool { return namesClaim(pod, claim) }),
}

func namesClaim(pod *corev1.Pod, claim *resourceapi.ResourceClaim) bool {
	return pod.Namespace == claim.Namespace && slices.Contains(schema.ClaimNames(pod), claim.Name)
}

// draState is the cluster's DRA devices as of the last update.
type draState struct {
	// manager is nil where DRA is switched off.
	manager   fwk.SharedDRAManager
	upstream  Upstream
	index     *allocationIndex
	inventory *cluster.Inventory
	slices    []*resourceapi.ResourceSlice
	allocated *structured.AllocatedState
}

func newDRAState(handle fwk.Handle, upstream Upstream, index *allocationIndex) *draState {
	features := upstream.Features()
	return &draState{manager: handle.SharedDRAManager(), upstream: upstream, index: index, inventory: cluster.NewInventory(cel.Features{
		EnableConsumableCapacity: features.ConsumableCapacity,
		EnableListTypeAttributes: features.ListTypeAttributes,
	})}
}

func (s *draState) demand(ctx context.Context, pod *corev1.Pod) *cluster.Demand {
	return s.inventory.Demand(ctx, pod, draObjects{s.manager})
}

func (s *draState) update(ctx context.Context) error {
	if s.manager == nil {
		return nil
	}
	var err error
	if s.slices, err = s.manager.ResourceSlices().ListWithDeviceTaintRules(); err != nil {
		return fmt.Errorf("listing ResourceSlices: %w", err)
	}
	if s.allocated, err = s.upstream.AllocatedState(ctx, s.index.snapshot()); err != nil {
		return fmt.Errorf("gathering the allocated devices: %w", err)
	}
	if s.inventory.SetSlices(s.slices); s.inventory.HasGPUs() {
		s.inventory.SetAllocated(s.allocated)
	}
	return nil
}

// draObjects reads claims and classes from the scheduler's caches.
type draObjects struct {
	manager fwk.SharedDRAManager
}

func (o draObjects) Claim(namespace, name string) *resourceapi.ResourceClaim {
	if o.manager == nil {
		return nil
	}
	claim, err := o.manager.ResourceClaims().Get(namespace, name)
	if err != nil {
		return nil
	}
	pending := o.manager.ResourceClaims().GetPendingAllocation(claim.UID)
	if pending == nil || claim.Status.Allocation != nil {
		return claim
	}
	allocated := *claim
	allocated.Status.Allocation = pending
	return &allocated
}

func (o draObjects) Class(name string) *resourceapi.DeviceClass {
	class, err := o.manager.DeviceClasses().Get(name)
	if err != nil {
		return nil
	}
	return class
}

func (o draObjects) ClassOfResource(name corev1.ResourceName) *resourceapi.DeviceClass {
	if o.manager == nil {
		return nil
	}
	return o.manager.DeviceClassResolver().GetDeviceClass(name)
}
