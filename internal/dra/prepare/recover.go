package prepare

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/dra/catalog"
)

// names drops the UID, which the kubelet does not tell.
func (r Ref) names() Ref { return Ref{Namespace: r.Namespace, Name: r.Name} }

// findLost lists the claims that a spec or the kubelet tells of but no
// checkpoint does, and removes the specs that no container can be using.
func (l *Ledger) findLost(inUse []Ref) error {
	known := sets.New[Ref]()
	for _, claim := range l.claims {
		known.Insert(claim.names())
	}
	uids, err := l.specs.list()
	for _, uid := range uids {
		namespace, name, named := strings.Cut(l.specs.annotation(uid, annotationClaim), "/")
		switch claim := l.claims[uid]; {
		case l.holds(claim):
		case named && claim == nil:
			l.lost = append(l.lost, Ref{Namespace: namespace, Name: name, UID: uid})
			known.Insert(Ref{Namespace: namespace, Name: name})
		default:
			err = errors.Join(err, l.specs.remove(uid))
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
func (r Ref) matches(lost Ref) bool { return lost == r || lost == r.names() }

func (l *Ledger) forgetLost(ref Ref) { l.lost = slices.DeleteFunc(l.lost, ref.matches) }

// getAllocated reports whether the claim still exists and is allocated on this node.
func (l *Ledger) getAllocated(ctx context.Context, ref Ref) (claim *resourceapi.ResourceClaim, exists bool, err error) {
	claim, err = l.opts.GetClaim(ctx, ref.Namespace, ref.Name)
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
		// A claim that seems in use may only have the name of one that is still to come.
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
		// Nothing says any more which devices it has, so it blocks them all.
		if err := l.checkUnused(ref); err != nil {
			return err
		}
		l.forgetLost(ref)
		return l.specs.remove(ref.UID)
	case l.machine == nil:
		return l.usable()
	}

	claim := l.newClaim(allocated)
	// What was granted stands, whatever is offered today.
	inventory := catalog.Inventory{Machine: l.inventory().Machine, OnDemand: true}
	for _, r := range ourResults(allocated) {
		if device := l.find(inventory, r); device != nil {
			claim.Grants = append(claim.Grants, grantOf(r, device))
		}
	}
	if len(claim.Grants) == 0 { // Its devices no longer exist.
		l.forgetLost(ref)
		return l.specs.remove(claim.UID)
	}
	if err := l.checkpoints.save(claim); err != nil {
		return err
	}
	l.claims[claim.UID] = claim
	l.forgetLost(ref)
	if l.usable() == nil && ref.UID == "" {
		l.renewSpecs(ctx)
	}
	klog.FromContext(ctx).V(2).Info("Rebuilt checkpoint", "claim", klog.KObj(allocated))
	l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeNormal, "CheckpointRebuilt", "Rebuilt the checkpoint of claim %s", claim)
	return nil
}
