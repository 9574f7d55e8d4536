package recovery

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

// isUnreserved is true of a claim that a scheduler allocated and nobody has reserved.
// A failed binding leaves it so. Kubernetes deallocates a claim only as it removes
// the last reservation itself, or when the claim is deleted, as a pod's own one is.
func isUnreserved(claim *resourceapi.ResourceClaim) bool {
	if claim.Status.Allocation == nil || len(claim.Status.ReservedFor) > 0 || claim.DeletionTimestamp != nil {
		return false
	}
	owner := metav1.GetControllerOfNoCopy(claim)
	return slices.Contains(claim.Finalizers, resourceapi.Finalizer) && (owner == nil || owner.Kind != "Pod")
}

func (p *pass) freeAbandonedClaims(ctx context.Context) {
	for _, claim := range p.caches.unreservedClaims(p.name) {
		// Kubernetes is about to reserve it for a pod that bypassed the scheduler.
		named := slices.ContainsFunc(p.pods, func(pod *corev1.Pod) bool {
			return slices.ContainsFunc(p.caches.claimsOf(pod), func(c *resourceapi.ResourceClaim) bool { return c.UID == claim.UID })
		})
		if named || p.report.isPrepared(claim) {
			continue
		}
		// Each new attempt to bind a pod changes the version, and starts the wait again.
		p.await(cause{claim.UID, claim.ResourceVersion}, settling, longestWriteRetry, func() {
			if err := p.deallocate(ctx, claim); err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
				klog.FromContext(ctx).Error(err, "Cannot free an abandoned claim", "claim", klog.KObj(claim))
			}
		})
	}
}

// deallocate takes the steps of Kubernetes' claim controller. Both updates fail if
// the claim has changed. A scheduler that still takes it for allocated cannot reserve
// it afterwards, and starts over. A finalizer that stays goes with the claim.
func (p *pass) deallocate(ctx context.Context, claim *resourceapi.ResourceClaim) error {
	claims, options := p.client.ResourceV1().ResourceClaims(claim.Namespace), metav1.UpdateOptions{FieldManager: component}
	claim = claim.DeepCopy()
	claim.Status.Allocation, claim.Status.Devices = nil, nil
	claim, err := claims.UpdateStatus(ctx, claim, options)
	if err != nil {
		return fmt.Errorf("clear the allocation: %w", err)
	}
	p.events.Eventf(claim, corev1.EventTypeNormal, "Deallocated", "Its devices on %s were freed, as no pod had reserved them", p.name)
	claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(finalizer string) bool { return finalizer == resourceapi.Finalizer })
	if _, err := claims.Update(ctx, claim, options); err != nil {
		return fmt.Errorf("remove the finalizer: %w", err)
	}
	return nil
}
