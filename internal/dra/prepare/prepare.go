package prepare

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/schema"
)

// Prepare makes a claim's devices ready, and returns their CDI names. It can be
// repeated, and a claim that it refuses holds nothing.
func (l *Ledger) Prepare(ctx context.Context, allocated *resourceapi.ResourceClaim) ([]kubeletplugin.Device, error) {
	logger := klog.FromContext(ctx).WithValues("claim", klog.KObj(allocated))
	ctx = klog.NewContext(ctx, logger)
	rebuildErr := l.Rebuild(ctx)

	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.closed {
		return nil, errClosed
	}
	claim, err := (*Claim)(nil), rebuildErr
	if err == nil {
		claim, err = l.prepare(ctx, allocated)
	}
	if err != nil {
		logger.Error(err, "Cannot prepare claim")
		l.opts.Events.Event(claimReference(refOf(allocated)), corev1.EventTypeWarning, "PrepareFailed", err.Error())
		return nil, err
	}
	logger.V(2).Info("Prepared claim", "devices", len(claim.Grants))
	return l.devicesOf(claim), nil
}

func (l *Ledger) prepare(ctx context.Context, allocated *resourceapi.ResourceClaim) (*Claim, error) {
	earlier := l.claims[allocated.UID]
	if l.conditions.Standby && earlier == nil {
		return nil, errors.New("the DRA driver no longer serves this node and prepares no new claims; delete the pod to have it scheduled again")
	}
	if err := l.usable(); err != nil {
		return nil, err
	}
	if l.holds(earlier) {
		if slices.EqualFunc(earlier.Grants, ourResults(allocated), sameAllocation) {
			if err := l.checkHealth(earlier, allocated); err != nil {
				return nil, err
			}
			return earlier, l.realize(ctx, earlier)
		}
		// A forced deletion let the claim be allocated anew. The kubelet knows
		// it only once, so no Unprepare will come for the old devices.
		if err := l.checkUnused(earlier.Ref); err != nil {
			return nil, err
		}
		if err := l.release(ctx, earlier.UID); err != nil {
			return nil, err
		}
	}
	return l.prepareNew(ctx, allocated)
}

func (l *Ledger) prepareNew(ctx context.Context, allocated *resourceapi.ResourceClaim) (*Claim, error) {
	var tidyErr error
	if l.conditions.Inventory.OnDemand || len(l.markers.uuids) > 0 {
		tidyErr = l.tidy(ctx) // It matters only if something is left in the way.
	}
	claim, err := l.plan(allocated)
	if err != nil {
		return nil, err
	}
	if err := l.checkHealth(claim, allocated); err != nil {
		return nil, err
	}
	if err := l.checkConflicts(claim); err != nil {
		return nil, err
	}
	if err := l.checkLeftovers(claim); err != nil {
		return nil, errors.Join(err, tidyErr)
	}

	l.claims[claim.UID] = claim
	if err = l.checkpoints.save(claim); err == nil {
		step(ctx, "Wrote checkpoint")
		err = l.realize(ctx, claim)
	}
	if err != nil {
		// The kubelet may have given up waiting, but the undoing must go on.
		return nil, errors.Join(err, l.release(context.WithoutCancel(ctx), claim.UID))
	}
	return claim, nil
}

// realize does what a checkpoint promises, as far as that is still to do.
func (l *Ledger) realize(ctx context.Context, claim *Claim) error {
	for i := range claim.Grants {
		if grant := &claim.Grants[i]; !grant.Admin {
			if err := l.configure(ctx, grant); err != nil {
				return fmt.Errorf("device %s: %w", grant.Device, err)
			}
		}
	}
	return l.writeSpec(ctx, claim)
}

func (l *Ledger) devicesOf(claim *Claim) []kubeletplugin.Device {
	devices := make([]kubeletplugin.Device, len(claim.Grants))
	for i, grant := range claim.Grants {
		devices[i] = kubeletplugin.Device{
			Requests:     []string{grant.Request},
			PoolName:     l.opts.Pool,
			DeviceName:   grant.Device,
			CDIDeviceIDs: []string{cdiKind + "=" + cdiName(claim.UID, i)},
		}
		if grant.ShareID != "" {
			devices[i].ShareID = &grant.ShareID
		}
	}
	return devices
}

// Unprepare undoes Prepare, and succeeds for an unknown claim. It needs neither
// the API server nor the hardware, and refuses only with [ErrInUse].
func (l *Ledger) Unprepare(ctx context.Context, ref Ref) error {
	logger := klog.FromContext(ctx).WithValues("claim", klog.KRef(ref.Namespace, ref.Name))
	ctx = klog.NewContext(ctx, logger)
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.closed {
		return errClosed
	}
	if l.claims[ref.UID] == nil && !slices.ContainsFunc(l.lost, ref.matches) {
		return nil
	}
	if err := l.checkUnused(ref); err != nil {
		return err
	}
	l.forgetLost(ref)
	if err := l.release(ctx, ref.UID); err != nil {
		return err
	}
	logger.V(2).Info("Unprepared claim")
	return nil
}

func (l *Ledger) release(ctx context.Context, uid types.UID) error {
	if err := l.specs.remove(uid); err != nil {
		return err
	}
	step(ctx, "Removed CDI spec")
	if err := l.checkpoints.remove(uid); err != nil {
		return err
	}
	step(ctx, "Removed checkpoint")
	delete(l.claims, uid)

	if l.usable() == nil && len(l.leftovers()) > 0 {
		if err := l.tidy(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot undo MIG changes")
			l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeWarning, "MIGCleanupDelayed", "The driver will keep trying: %v", err)
		}
	}
	return nil
}

func refOf(claim *resourceapi.ResourceClaim) Ref {
	return Ref{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
}

func claimReference(ref Ref) *corev1.ObjectReference {
	return &corev1.ObjectReference{
		APIVersion: resourceapi.SchemeGroupVersion.String(), Kind: "ResourceClaim",
		Namespace: ref.Namespace, Name: ref.Name, UID: ref.UID,
	}
}

// result is one of the driver's devices in an allocation.
type result = *resourceapi.DeviceRequestAllocationResult

func ourResults(claim *resourceapi.ResourceClaim) []result {
	var results []result
	for i := range claim.Status.Allocation.Devices.Results {
		if r := &claim.Status.Allocation.Devices.Results[i]; r.Driver == schema.DriverName {
			results = append(results, r)
		}
	}
	return results
}
