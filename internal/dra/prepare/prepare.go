package prepare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/schema"
)

// undoTimeout bounds how long a slow GPU keeps a pod from ending. It is well within
// the 45 seconds that the kubelet gives a call.
const undoTimeout = 10 * time.Second

// Prepare makes a claim's devices ready, and returns their CDI names. It can be
// repeated, and a claim that it refuses holds nothing.
func (l *Ledger) Prepare(ctx context.Context, allocated *resourceapi.ResourceClaim) ([]kubeletplugin.Device, error) {
	logger := klog.FromContext(ctx).WithValues("claim", klog.KObj(allocated))
	ctx = klog.NewContext(ctx, logger)
	var claim *Claim
	err := l.Rebuild(ctx)
	if err == nil {
		err = l.withClaimLock(ctx, allocated.UID, func(ctx context.Context, c *call) (err error) {
			claim, err = l.prepare(ctx, c, allocated)
			return err
		})
	}
	if err != nil {
		logger.Error(err, "Cannot prepare claim")
		l.opts.Events.Event(claimReference(refOf(allocated)), corev1.EventTypeWarning, "PrepareFailed", err.Error())
		return nil, err
	}
	logger.V(2).Info("Prepared claim", "devices", len(claim.Grants))
	return l.devicesOf(claim), nil
}

// withClaimLock runs a call that has a claim to itself.
func (l *Ledger) withClaimLock(ctx context.Context, uid types.UID, work func(context.Context, *call) error) error {
	if err := l.claimLocks.lock(ctx, uid); err != nil {
		return fmt.Errorf("wait for an earlier call for the claim: %w", err)
	}
	defer l.claimLocks.unlock(uid)
	ctx, c, end, err := l.beginCall(ctx)
	if err != nil {
		return err
	}
	defer end()
	return work(ctx, c)
}

func (l *Ledger) prepare(ctx context.Context, c *call, allocated *resourceapi.ResourceClaim) (*Claim, error) {
	earlier := l.lookUp(allocated.UID)
	switch {
	case c.Standby && earlier == nil:
		return nil, errStandby
	case !c.hasHardware():
		return nil, errNoHardware
	case !l.ofThisBoot(earlier):
	case slices.EqualFunc(earlier.Grants, ourResults(allocated), sameAllocation):
		if err := checkHealth(earlier, allocated, c.Faults); err != nil {
			return nil, err
		}
		return earlier, l.apply(ctx, c, earlier)
	default:
		// After a forced deletion the claim was allocated again. The kubelet has one
		// entry for it, so it will send no Unprepare for the old devices.
		if err := l.releaseIfUnused(ctx, c, earlier.Ref); err != nil {
			return nil, err
		}
	}
	return l.prepareNew(ctx, c, allocated)
}

func (l *Ledger) prepareNew(ctx context.Context, c *call, allocated *resourceapi.ResourceClaim) (*Claim, error) {
	// This error matters only if it leaves an earlier claim's MIG instance in the way.
	reconcileErr := l.mig.reconcileAllocated(ctx, c, ourResults(allocated))
	if ctx.Err() != nil {
		return nil, errors.Join(ctx.Err(), reconcileErr)
	}
	claim, err := l.reserve(allocated)
	if errors.Is(err, errInstanceRemains) {
		return nil, errors.Join(err, reconcileErr)
	} else if err != nil {
		return nil, err
	}

	if err = l.checkpoints.save(claim); err == nil {
		step(ctx, "Wrote checkpoint")
		err = l.apply(ctx, c, claim)
	}
	if err != nil {
		// The kubelet may have stopped waiting, but the claim must still be undone.
		ctx, cancel := c.group.bind(context.WithoutCancel(ctx))
		defer cancel()
		return nil, errors.Join(err, l.release(ctx, c, claim))
	}
	l.setPhase(claim.UID, prepared)
	return claim, nil
}

func (l *Ledger) apply(ctx context.Context, c *call, claim *Claim) error {
	for _, p := range l.preparers {
		if err := p.apply(ctx, c, claim); err != nil {
			return err
		}
	}
	return nil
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

// Unprepare undoes Prepare, and succeeds for an unknown claim. It needs neither the
// API server nor the hardware. It returns [ErrInUse] while a pod of the claim runs.
func (l *Ledger) Unprepare(ctx context.Context, ref Ref) error {
	ctx = klog.NewContext(ctx, klog.FromContext(ctx).WithValues("claim", klog.KRef(ref.Namespace, ref.Name)))
	return l.withClaimLock(ctx, ref.UID, func(ctx context.Context, c *call) error {
		return l.releaseIfUnused(ctx, c, ref)
	})
}

func (l *Ledger) releaseIfUnused(ctx context.Context, c *call, ref Ref) error {
	claim, err := l.claimToRelease(ref)
	if claim == nil {
		return err
	}
	if err := l.release(ctx, c, claim); err != nil {
		return err
	}
	klog.FromContext(ctx).V(2).Info("Unprepared claim")
	return nil
}

// claimToRelease returns nil for a claim that is unknown or in use. For one whose
// checkpoint is lost, it returns a Claim without grants.
func (l *Ledger) claimToRelease(ref Ref) (*Claim, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	e, known := l.claims[ref.UID]
	if !known && !slices.ContainsFunc(l.lost, ref.matches) {
		return nil, nil
	}
	if err := l.checkUnusedLocked(ref); err != nil {
		return nil, err
	}
	l.forgetLostLocked(ref)
	return cmp.Or(e.Claim, &Claim{Ref: ref}), nil
}

// release undoes a claim's preparers and removes its checkpoint.
func (l *Ledger) release(ctx context.Context, c *call, claim *Claim) error {
	l.setPhase(claim.UID, unpreparing)
	defer l.setPhase(claim.UID, prepared) // A claim that cannot be released keeps its devices.
	ctx, cancel := context.WithTimeout(ctx, undoTimeout)
	defer cancel()
	for _, p := range slices.Backward(l.preparers) {
		if err := p.undo(ctx, c, claim); err != nil {
			return err
		}
	}
	if err := l.checkpoints.remove(claim.UID); err != nil {
		return err
	}
	step(ctx, "Removed checkpoint")
	l.mutex.Lock()
	defer l.mutex.Unlock()
	delete(l.claims, claim.UID)
	return nil
}

// setPhase does nothing for a claim that is not in the ledger.
func (l *Ledger) setPhase(uid types.UID, phase phase) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if e, known := l.claims[uid]; known {
		l.claims[uid] = entry{e.Claim, phase}
	}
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
