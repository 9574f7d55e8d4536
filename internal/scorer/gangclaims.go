package scorer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/schema"
)

// A gang's members are all placed before any is bound, so a claim that they share
// is in flight from the second member on. The stock plugin then deals the pod's
// allocations out to its claims in the wrong order, and has every member try to
// store the shared one, which fails for all but one.
//
// So the stock plugin is shown such a claim as allocated. The member that allocated
// it stores it, and the others join it afterwards.

const storedPollInterval = 20 * time.Millisecond

// claimsInFlight returns copies of the pod's claims that another pod is allocating,
// with their allocations.
func claimsInFlight(tracker fwk.ResourceClaimTracker, pod *corev1.Pod) []*resourceapi.ResourceClaim {
	var claims []*resourceapi.ResourceClaim
	for _, name := range schema.ClaimNames(pod) {
		// The stock PreFilter reports a claim that is missing.
		if claim, err := tracker.Get(pod.Namespace, name); err == nil {
			if inFlight := withPendingAllocation(tracker, claim); inFlight != nil {
				claims = append(claims, inFlight)
			}
		}
	}
	return claims
}

// withPendingAllocation returns nil unless the claim's allocation is yet to be stored.
func withPendingAllocation(tracker fwk.ResourceClaimTracker, claim *resourceapi.ResourceClaim) *resourceapi.ResourceClaim {
	pending := tracker.GetPendingAllocation(claim.UID)
	if pending == nil || claim.Status.Allocation != nil {
		return nil
	}
	inFlight := *claim
	inFlight.Status.Allocation = pending
	return &inFlight
}

// PreBind is the stock one, once the pod has joined the claims that were in flight.
func (p *devicesPlugin) PreBind(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string) *fwk.Status {
	for _, claim := range readDevicesState(state).inFlight {
		if err := p.join(ctx, pod, claim); err != nil {
			return fwk.AsStatus(fmt.Errorf("joining claim %s: %w", klog.KObj(claim), err))
		}
	}
	return p.DynamicResources.PreBind(ctx, state, pod, nodeName)
}

// join reserves a claim for the pod, and overwrites the copy so that the stock
// plugin finds that done. It patches, as the updates of a large gang would conflict.
func (p *devicesPlugin) join(ctx context.Context, pod *corev1.Pod, claim *resourceapi.ResourceClaim) error {
	stored, err := waitUntilStored(ctx, p.manager.tracker(), claim)
	if err != nil {
		return err
	}
	if !resourceclaim.IsReservedForPod(pod, stored, p.features.EnableDRAWorkloadResourceClaims) {
		patch, err := json.Marshal(map[string]any{
			"metadata": map[string]types.UID{"uid": claim.UID},
			"status": resourceapi.ResourceClaimStatus{
				ReservedFor: []resourceapi.ResourceClaimConsumerReference{{Resource: "pods", Name: pod.Name, UID: pod.UID}},
			},
		})
		if err != nil {
			return err
		}
		claims := p.client.ResourceV1().ResourceClaims(claim.Namespace)
		if stored, err = claims.Patch(ctx, claim.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status"); err != nil {
			return err
		}
	}
	expected := claim.Status.Allocation.NodeSelector
	*claim = *stored
	if !equality.Semantic.DeepEqual(stored.Status.Allocation.NodeSelector, expected) {
		return errors.New("it was allocated elsewhere in the meantime")
	}
	return nil
}

// waitUntilStored needs no deadline: the other pod's binding has its own, and takes
// the allocation out of flight however it ends.
func waitUntilStored(ctx context.Context, tracker fwk.ResourceClaimTracker, claim *resourceapi.ResourceClaim) (*resourceapi.ResourceClaim, error) {
	var stored *resourceapi.ResourceClaim
	err := wait.PollUntilContextCancel(ctx, storedPollInterval, true, func(context.Context) (bool, error) {
		// An allocation is stored before it is taken out of flight, so look in this order.
		pending := tracker.GetPendingAllocation(claim.UID)
		var err error
		stored, err = tracker.Get(claim.Namespace, claim.Name)
		switch {
		case err != nil:
			return false, err
		case stored.UID == claim.UID && stored.Status.Allocation != nil:
			return true, nil
		case pending == nil:
			return false, errors.New("the pod that was to allocate it could not be bound")
		}
		return false, nil
	})
	return stored, err
}

// countAsUser comes before the stock Unreserve, which counts off one user of each
// allocation in flight. Those of other pods would be lost otherwise.
func countAsUser(logger klog.Logger, tracker fwk.ResourceClaimTracker, claims []*resourceapi.ResourceClaim) {
	for _, claim := range claims {
		if tracker.GetPendingAllocation(claim.UID) == nil {
			continue
		}
		if err := tracker.SignalClaimPendingAllocation(claim.UID, claim); err != nil {
			logger.Error(err, "Cannot keep another pod's allocation in flight", "claim", klog.KObj(claim))
		}
	}
}
