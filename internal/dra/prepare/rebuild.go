package prepare

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/dra/catalog"
)

// findLost lists the claims that have a spec, or that the kubelet has in use, but
// have no checkpoint. It removes the specs that no container can be using.
func (l *Ledger) findLost(inUse []Ref) error {
	known := sets.New[Ref]()
	for _, e := range l.claims {
		known.Insert(e.withoutUID())
	}
	withSpec, err := l.cdi.list()
	for _, ref := range withSpec {
		switch claim := l.claims[ref.UID].Claim; {
		case l.ofThisBoot(claim):
		case claim == nil && ref.Name != "":
			l.lost = append(l.lost, ref)
			known.Insert(ref.withoutUID())
		default:
			err = errors.Join(err, l.cdi.remove(ref.UID))
		}
	}
	for _, ref := range inUse {
		if !known.Has(ref) {
			l.lost = append(l.lost, ref)
			known.Insert(ref)
		}
	}
	return err
}

// matches reports whether a lost claim, which may have no UID, is this one.
func (r Ref) matches(lost Ref) bool { return lost == r || lost == r.withoutUID() }

func (l *Ledger) forgetLostLocked(ref Ref) { l.lost = slices.DeleteFunc(l.lost, ref.matches) }

// getAllocated reports whether the claim still exists and is allocated on this node.
func (l *Ledger) getAllocated(ctx context.Context, ref Ref) (*resourceapi.ResourceClaim, bool, error) {
	claim, err := l.opts.GetClaim(ctx, ref.Namespace, ref.Name)
	if apierrors.IsNotFound(err) {
		return nil, false, nil
	}
	if err != nil {
		return nil, false, err
	}
	if claim.Status.Allocation == nil || ref.UID != "" && ref.UID != claim.UID {
		return nil, false, nil
	}
	return claim, slices.ContainsFunc(ourResults(claim), func(r result) bool { return r.Pool == l.opts.Pool }), nil
}

// Rebuild restores the lost checkpoints from the API and the hardware. Until it
// has succeeded nothing is prepared, and no MIG instance is removed.
func (l *Ledger) Rebuild(ctx context.Context) error {
	l.mutex.Lock()
	lost := slices.Clone(l.lost)
	l.mutex.Unlock()
	var pending error
	for _, ref := range lost {
		allocated, exists, err := l.getAllocated(ctx, ref)
		if err == nil {
			err = l.restore(ctx, ref, allocated, exists)
		}
		if err != nil {
			pending = fmt.Errorf("rebuild a lost checkpoint: %w", err)
		}
		// A claim may seem in use only because a later one in the list has its name.
		if err != nil && !errors.Is(err, ErrInUse) {
			break
		}
	}
	return pending
}

func (l *Ledger) restore(ctx context.Context, ref Ref, allocated *resourceapi.ResourceClaim, exists bool) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	switch {
	case l.closed:
		return errClosed
	case !slices.Contains(l.lost, ref): // It was unprepared meanwhile.
		return nil
	case !exists:
		// Nothing tells which devices the claim has, so it blocks them all until its pods have ended.
		if err := l.checkUnusedLocked(ref); err != nil {
			return err
		}
		l.forgetLostLocked(ref)
		return l.cdi.remove(ref.UID)
	case l.conditions.Inventory.Machine == nil:
		return errNoHardware
	}

	claim := l.newClaim(allocated)
	// The claim keeps its devices, even those that are hidden or not offered today.
	inventory := catalog.Inventory{Machine: l.inventoryLocked().Machine, OnDemand: true}
	for _, r := range ourResults(allocated) {
		if device := l.find(inventory, r); device != nil {
			// A config that this release refuses must not cost a running claim its devices.
			config, _ := configFor(allocated.Status.Allocation.Devices.Config, r.Request, device.Kind)
			grant := grantOf(allocated, r, device, config, l.conditions.Inventory.Mode)
			if grant.decideCap(l.conditions.Caps, device.GPU) != nil {
				// To wait for a GPU that may never answer would block the others, and the claim may have had a cap.
				grant.Capped = true
			}
			claim.Grants = append(claim.Grants, grant)
		}
	}
	if len(claim.Grants) == 0 { // Its devices no longer exist.
		l.forgetLostLocked(ref)
		return l.cdi.remove(claim.UID)
	}
	_ = claim.planSharing(inventory.Machine, l.opts.MPS) // Nor must this refuse a running claim.
	for i := range claim.Grants {
		if err := l.settings.keeper.AssumeChanged(ctx, claim.Grants[i].GPU, claim.Grants[i].Settings); err != nil {
			return err
		}
	}
	if err := l.checkpoints.save(claim); err != nil {
		return err
	}
	l.claims[claim.UID] = entry{claim, prepared}
	l.forgetLostLocked(ref)
	klog.FromContext(ctx).V(2).Info("Rebuilt checkpoint", "claim", klog.KObj(allocated))
	l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeNormal, "CheckpointRebuilt",
		"Rebuilt the checkpoint of claim %s", claim)
	return nil
}
