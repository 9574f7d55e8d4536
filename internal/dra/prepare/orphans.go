package prepare

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
)

// orphanGrace is how long a claim keeps its devices after both the API server
// and the kubelet have forgotten it, in case the kubelet still unprepares it.
const orphanGrace = 10 * time.Minute

// ReleaseOrphans releases the claims that are no longer allocated here, and that
// the kubelet neither has in use nor has unprepared. Calls must not overlap.
func (l *Ledger) ReleaseOrphans(ctx context.Context, inUse []Ref) error {
	goneSince := map[types.UID]time.Time{}
	for _, claim := range l.claimsNotIn(sets.New(inUse...)) {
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
		if !l.ofThisBoot(claim) || l.opts.Clock.Since(since) >= orphanGrace {
			if err := l.releaseOrphan(ctx, claim); err != nil && !errors.Is(err, ErrInUse) {
				return err
			}
		}
	}
	l.goneSince = goneSince
	return nil
}

// claimsNotIn returns the prepared claims that the kubelet's list does not account for.
func (l *Ledger) claimsNotIn(inUse sets.Set[Ref]) (claims []*Claim) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, claim := range l.preparedClaimsLocked() {
		// The list has no UIDs, so a name that two claims have accounts for neither.
		if !inUse.Has(claim.withoutUID()) || l.nameIsReusedLocked(claim.Ref) {
			claims = append(claims, claim)
		}
	}
	return claims
}

func (l *Ledger) releaseOrphan(ctx context.Context, claim *Claim) error {
	ctx = klog.NewContext(ctx, klog.FromContext(ctx).WithValues("claim", klog.KRef(claim.Namespace, claim.Name)))
	return l.withClaimLock(ctx, claim.UID, func(ctx context.Context, c *call) error {
		if l.lookUp(claim.UID) != claim { // The kubelet has unprepared or prepared it meanwhile.
			return nil
		}
		if err := l.releaseIfUnused(ctx, c, claim.Ref); err != nil {
			return err
		}
		l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeNormal, "OrphanReleased",
			"Released the devices of claim %s, which is gone", claim)
		return nil
	})
}
