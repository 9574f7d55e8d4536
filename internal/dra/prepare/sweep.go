package prepare

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
)

// orphanGrace is how long a claim keeps its devices after both the API server
// and the kubelet have forgotten it, in case the kubelet still unprepares it.
const orphanGrace = 10 * time.Minute

// Sweep releases the orphans: claims that are no longer allocated here, and that
// the kubelet neither has in use nor has unprepared. Calls must not overlap.
func (l *Ledger) Sweep(ctx context.Context, inUse []Ref) error {
	used := sets.New(inUse...)
	goneSince := map[types.UID]time.Time{}
	for _, claim := range l.Snapshot().Claims {
		if l.isNamedAmong(claim, used) {
			continue
		}
		_, exists, err := l.getAllocated(ctx, claim.Ref)
		if err != nil {
			return err
		}
		if exists {
			continue
		}
		since, ok := l.goneSince[claim.UID]
		if !ok {
			since = l.opts.Clock.Now()
		}
		goneSince[claim.UID] = since
		if !l.holds(claim) || l.opts.Clock.Since(since) >= orphanGrace {
			if err := l.releaseOrphan(ctx, claim); err != nil {
				return err
			}
		}
	}
	l.goneSince = goneSince
	return nil
}

func (l *Ledger) isNamedAmong(claim *Claim, used sets.Set[Ref]) bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	// The kubelet's list has no UIDs, and a claim's name can be used again.
	return used.Has(claim.names()) && !l.hasNamesake(claim.Ref)
}

func (l *Ledger) hasNamesake(ref Ref) bool {
	for _, other := range l.claims {
		if other.UID != ref.UID && other.names() == ref.names() {
			return true
		}
	}
	return false
}

func (l *Ledger) releaseOrphan(ctx context.Context, claim *Claim) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.closed || l.claims[claim.UID] != claim || l.checkUnused(claim.Ref) != nil {
		return nil
	}
	klog.FromContext(ctx).V(2).Info("Releasing orphan", "claim", claim.String())
	l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeNormal, "OrphanReleased", "Released the devices of claim %s, which is gone", claim)
	return l.release(ctx, claim.UID)
}
