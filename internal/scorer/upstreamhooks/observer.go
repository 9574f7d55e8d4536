package upstreamhooks

import (
	"context"
	"errors"
	"maps"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/dynamic-resource-allocation/structured"
	fwk "k8s.io/kube-scheduler/framework"
)

// gatherTimeout is how long upstream's DRA plugin tries to read the allocations.
const gatherTimeout = 5 * time.Second

// observedTracker passes pending allocations to the observer.
type observedTracker struct {
	fwk.ResourceClaimTracker
	hooks *Hooks
}

func (t observedTracker) SignalClaimPendingAllocation(uid types.UID, claim *resourceapi.ResourceClaim) error {
	t.hooks.pendingMutex.Lock()
	defer t.hooks.pendingMutex.Unlock()
	// Upstream records nothing new for a claim that is pending or allocated already.
	wasPending := t.GetPendingAllocation(uid) != nil
	err := t.ResourceClaimTracker.SignalClaimPendingAllocation(uid, claim)
	if !wasPending && t.GetPendingAllocation(uid) != nil {
		t.hooks.observer.AllocationPending(claim)
	}
	return err
}

func (t observedTracker) MaybeRemoveClaimPendingAllocation(uid types.UID, force bool) bool {
	t.hooks.pendingMutex.Lock()
	defer t.hooks.pendingMutex.Unlock()
	removed := t.ResourceClaimTracker.MaybeRemoveClaimPendingAllocation(uid, force)
	if removed {
		t.hooks.observer.AllocationSettled(uid)
	}
	return removed
}

// AssumedClaimRestore does nothing. A claim is assumed only as the API server has
// stored it, so going back after a failed binding would show its devices as free.
func (observedTracker) AssumedClaimRestore(_, _ string) {}

// ObservesAllAllocations implements [scorer.Upstream].
func (h *Hooks) ObservesAllAllocations() bool { return h.unobserved == nil }

// AllocatedState returns known, unless some profile's pending allocations are missing from it.
//
// It then merges in upstream's own record, which is slower to read and less exact.
func (h *Hooks) AllocatedState(
	ctx context.Context, known *structured.AllocatedState,
) (*structured.AllocatedState, error) {
	if h.unobserved == nil {
		return known, nil
	}
	var gathered *structured.AllocatedState
	var err error
	// Gathering fails whenever a claim changes meanwhile.
	gather := func(context.Context) (bool, error) {
		gathered, err = h.unobserved.ResourceClaims().GatherAllocatedState()
		return err == nil, nil
	}
	if timeout := wait.PollUntilContextTimeout(ctx, time.Microsecond, gatherTimeout, true, gather); timeout != nil {
		return nil, errors.Join(timeout, err)
	}
	maps.Copy(gathered.AllocatedDevices, known.AllocatedDevices)
	return gathered, nil
}
