package scorer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/feature"
	schedulerutil "k8s.io/kubernetes/pkg/scheduler/util"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// gatherTimeout is how long the stock plugin tries to read the allocations.
const gatherTimeout = 5 * time.Second

// claimReplacedEvent wakes a pod that was refused for a fault in a claim. The spec
// is immutable, so only a new claim of the same name can mend that.
var claimReplacedEvent = fwk.ClusterEventWithHint{
	Event: fwk.ClusterEvent{Resource: fwk.ResourceClaim, ActionType: fwk.Add},
	QueueingHintFn: func(_ klog.Logger, pod *corev1.Pod, oldObject, newObject any) (fwk.QueueingHint, error) {
		_, claim, err := schedulerutil.As[*resourceapi.ResourceClaim](oldObject, newObject)
		if err != nil || namesClaim(pod, claim) {
			return fwk.Queue, err
		}
		return fwk.QueueSkip, nil
	},
}

func namesClaim(pod *corev1.Pod, claim *resourceapi.ResourceClaim) bool {
	return pod.Namespace == claim.Namespace && slices.Contains(schema.ClaimNames(pod), claim.Name)
}

// draState is the cluster's DRA devices as of the last update.
type draState struct {
	// manager is nil where DRA is switched off.
	manager   fwk.SharedDRAManager
	index     *allocationIndex
	inventory *cluster.Inventory
	slices    []*resourceapi.ResourceSlice
	allocated *structured.AllocatedState
}

func newDRAState(handle fwk.Handle, index *allocationIndex) *draState {
	features := feature.NewSchedulerFeaturesFromGates(utilfeature.DefaultFeatureGate)
	return &draState{manager: handle.SharedDRAManager(), index: index, inventory: cluster.NewInventory(cel.Features{
		EnableConsumableCapacity: features.EnableDRAConsumableCapacity,
		EnableListTypeAttributes: features.EnableDRAListTypeAttributes,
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
	if s.allocated, err = s.readAllocated(ctx); err != nil {
		return fmt.Errorf("gathering the allocated devices: %w", err)
	}
	if s.inventory.SetSlices(s.slices); s.inventory.HasGPUs() {
		s.inventory.SetAllocated(s.allocated)
	}
	return nil
}

// readAllocated falls back on upstream's slower record where only that has all
// that is in flight.
func (s *draState) readAllocated(ctx context.Context) (*structured.AllocatedState, error) {
	if !s.index.bypassed {
		return s.index.snapshot(), nil
	}
	var gathered *structured.AllocatedState
	var err error
	// Gathering fails whenever a claim changes meanwhile.
	if timeout := wait.PollUntilContextTimeout(ctx, time.Microsecond, gatherTimeout, true, func(context.Context) (bool, error) {
		gathered, err = s.manager.ResourceClaims().GatherAllocatedState()
		return err == nil, nil
	}); timeout != nil {
		return nil, errors.Join(timeout, err)
	}
	maps.Copy(gathered.AllocatedDevices, s.index.snapshot().AllocatedDevices)
	return gathered, nil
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
	return cmp.Or(withPendingAllocation(o.manager.ResourceClaims(), claim), claim)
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
