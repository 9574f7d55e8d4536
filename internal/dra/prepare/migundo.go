package prepare

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/dra/catalog"
)

var errInstanceRemains = errors.New("an earlier claim's MIG instance could not be destroyed yet")

// checkNoInstanceRemains keeps a new claim out of the instances that are yet to be
// destroyed, in which an earlier user's process may still be running.
func checkNoInstanceRemains(claim *Claim, unneeded []marker) error {
	for _, key := range unneeded {
		for i := range claim.Grants {
			grant := &claim.Grants[i]
			if !key.isMode() && !grant.Admin && grant.GPU == key.gpu &&
				(grant.Kind == catalog.WholeGPU || grant.placement().Overlaps(key.placement)) {
				return fmt.Errorf("device %s: %w", grant.Device, errInstanceRemains)
			}
		}
	}
	return nil
}

// undo never fails, so that a pod can end on a broken GPU. What it cannot undo keeps
// its marker, and Observe tries again.
func (p *migPreparer) undo(ctx context.Context, c *call, claim *Claim) error {
	if !c.hasHardware() {
		return nil
	}
	uuids := sets.New[string]()
	for _, key := range claim.markers() {
		if responsive(c.Inventory.Machine, key.gpu) {
			uuids.Insert(key.gpu)
		}
	}
	if err := p.reconcile(ctx, c.Hardware, uuids); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot undo MIG changes")
		p.events.Eventf(p.node, corev1.EventTypeWarning, "MIGCleanupDelayed", "The driver will keep trying: %v", err)
	}
	return nil
}

// reconcileAllocated reconciles the GPUs of an allocation, so that the claim is checked
// against their present layout. It skips those that the driver has no reason to change.
func (p *migPreparer) reconcileAllocated(ctx context.Context, c *call, results []result) error {
	uuids := sets.New[string]()
	for _, r := range results {
		g := c.Inventory.GPUOf(r.Device)
		if g == nil || g.Lost {
			continue
		}
		if c.Inventory.OnDemand && g.MIG.Capable || p.state.anyMarker(func(m marker) bool { return m.gpu == g.UUID }) {
			uuids.Insert(g.UUID)
		}
	}
	return p.reconcile(ctx, c.Hardware, uuids)
}

func (p *migPreparer) reconcile(ctx context.Context, hardware Hardware, uuids sets.Set[string]) (err error) {
	for _, uuid := range sets.List(uuids) {
		err = errors.Join(err, p.withGPULock(ctx, uuid, func() error { return p.reconcileLocked(ctx, hardware, uuid) }))
	}
	return err
}

// reconcileLocked reads a GPU, and undoes the MIG changes on it that no claim needs.
// One that fails does not stop the others.
func (p *migPreparer) reconcileLocked(ctx context.Context, hardware Hardware, uuid string) error {
	_, err := p.readLocked(ctx, hardware, uuid)
	if err != nil {
		return err
	}
	for _, key := range p.state.unneeded(p.needed()) {
		switch {
		case key.gpu != uuid:
		case key.isMode():
			err = errors.Join(err, p.leaveMIGModeLocked(ctx, hardware, uuid))
		default:
			err = errors.Join(err, p.destroyInstanceLocked(ctx, hardware, key))
		}
	}
	return err
}

func (p *migPreparer) destroyInstanceLocked(ctx context.Context, hardware Hardware, key marker) error {
	if err := hardware.DestroyMIG(ctx, key.gpu, key.profileID, key.placement); err != nil {
		return err
	}
	step(ctx, "Destroyed MIG instance", "marker", key.fileName())
	// The marker goes last: an earlier reading would show an instance without one as fixed.
	if _, err := p.readLocked(ctx, hardware, key.gpu); err != nil {
		return err
	}
	return p.unmarkLocked(ctx, key)
}

func (p *migPreparer) leaveMIGModeLocked(ctx context.Context, hardware Hardware, uuid string) error {
	if p.state.anyMarker(func(m marker) bool { return m.gpu == uuid && !m.isMode() }) {
		return nil // One of the driver's instances could not be destroyed.
	}
	// If someone else has made an instance, the mode is now theirs.
	if parent, _ := findGPU(p.state.machine(), uuid); len(parent.MIG.Instances) == 0 {
		if err := p.setModeLocked(ctx, hardware, uuid, false); err != nil {
			return err
		}
	}
	return p.unmarkLocked(ctx, marker{gpu: uuid})
}

func (p *migPreparer) unmarkLocked(ctx context.Context, key marker) error {
	if err := p.state.unmark(key); err != nil {
		return err
	}
	step(ctx, "Removed MIG marker", "marker", key.fileName())
	return nil
}
