package recovery

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// isAbandoned is true of a claim of no bound pod that a failed binding has left allocated,
// and that nothing else would free. Kubernetes deallocates a claim only as it removes
// the last reservation itself, or when the claim is deleted.
func (p *pass) isAbandoned(claim *resourceapi.ResourceClaim) bool {
	if claim.DeletionTimestamp != nil || !slices.Contains(claim.Finalizers, resourceapi.Finalizer) || p.report.isPrepared(claim) {
		return false
	}
	// A pod's own claim is deleted with it.
	if owner := metav1.GetControllerOfNoCopy(claim); len(claim.Status.ReservedFor) == 0 && (owner == nil || owner.Kind != "Pod") {
		return true
	}
	// A pod that waits for a node keeps its claim's devices, unless it could not start with them.
	notWaiting := func(consumer resourceapi.ResourceClaimConsumerReference) bool {
		pod := p.caches.pod(claim.Namespace, consumer.Name)
		return pod == nil || pod.UID != consumer.UID || pod.Spec.NodeName != ""
	}
	if slices.ContainsFunc(claim.Status.ReservedFor, notWaiting) {
		return false
	}
	_, obstacle := p.devices().CheckClaim(claim)
	return obstacle != clusterstate.NoObstacle || p.report.notReady.Reason != ""
}

func (p *pass) freeAbandonedClaims(ctx context.Context) {
	// This includes the claims of a pod that has bypassed the scheduler, which are not yet reserved for it.
	ofBoundPods := sets.New[types.UID]()
	for _, pod := range p.pods {
		for _, claim := range p.caches.claimsOf(pod) {
			ofBoundPods.Insert(claim.UID)
		}
	}
	for _, claim := range p.caches.claimsOn(p.name) {
		if ofBoundPods.Has(claim.UID) || !p.isAbandoned(claim) {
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
	claim.Status = resourceapi.ResourceClaimStatus{}
	claim, err := claims.UpdateStatus(ctx, claim, options)
	if err != nil {
		return fmt.Errorf("clear the allocation: %w", err)
	}
	p.events.Eventf(claim, corev1.EventTypeNormal, "Deallocated", "Its devices on %s were freed, as no bound pod had them", p.name)
	claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(finalizer string) bool { return finalizer == resourceapi.Finalizer })
	if _, err := claims.Update(ctx, claim, options); err != nil {
		return fmt.Errorf("remove the finalizer: %w", err)
	}
	return nil
}
