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

// isAbandoned reports whether a failed binding has left a claim allocated that nothing else would free.
// The caller has checked that no bound pod uses it. Kubernetes deallocates a claim only when it removes
// the last reservation itself, or when the claim is deleted.
func (s *nodeSync) isAbandoned(claim *resourceapi.ResourceClaim) bool {
	if claim.DeletionTimestamp != nil ||
		!slices.Contains(claim.Finalizers, resourceapi.Finalizer) || s.status.isPrepared(claim) {
		return false
	}
	// A claim that a pod owns is deleted with that pod, so it needs no help.
	owner := metav1.GetControllerOfNoCopy(claim)
	if len(claim.Status.ReservedFor) == 0 && (owner == nil || owner.Kind != "Pod") {
		return true
	}
	// An unscheduled pod keeps its claim's devices, unless it could not start with them.
	notWaiting := func(consumer resourceapi.ResourceClaimConsumerReference) bool {
		pod := s.listers.pod(claim.Namespace, consumer.Name)
		return pod == nil || pod.UID != consumer.UID || pod.Spec.NodeName != ""
	}
	if slices.ContainsFunc(claim.Status.ReservedFor, notWaiting) {
		return false
	}
	_, obstacle := s.devices().CheckClaim(claim)
	return obstacle != clusterstate.NoObstacle || s.status.notReady.Reason != ""
}

func (s *nodeSync) freeAbandonedClaims(ctx context.Context) {
	// Claims are found through the pods, because those of a pod that bypassed the scheduler are not yet reserved.
	ofBoundPods := sets.New[types.UID]()
	for _, pod := range s.pods {
		for _, claim := range s.listers.claimsOf(pod) {
			ofBoundPods.Insert(claim.UID)
		}
	}
	for _, claim := range s.listers.claimsOn(s.name) {
		if ofBoundPods.Has(claim.UID) || !s.isAbandoned(claim) {
			continue
		}
		// The key includes the resourceVersion, so that each new attempt to bind a pod restarts the delay.
		s.actAfter(problem{claim.UID, claim.ResourceVersion}, cacheLagDelay, maxWriteBackoff, func() {
			if err := s.deallocate(ctx, claim); err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
				klog.FromContext(ctx).Error(err, "Cannot free an abandoned claim", "claim", klog.KObj(claim))
			}
		})
	}
}

// deallocate does what Kubernetes' ResourceClaim controller does. Both updates fail if the claim has
// changed. A scheduler whose cache still shows the allocation then fails to reserve the claim, and
// retries the pod. If the second update fails, the finalizer is removed when the claim is deleted.
func (s *nodeSync) deallocate(ctx context.Context, claim *resourceapi.ResourceClaim) error {
	claims := s.client.ResourceV1().ResourceClaims(claim.Namespace)
	options := metav1.UpdateOptions{FieldManager: component}
	claim = claim.DeepCopy()
	claim.Status = resourceapi.ResourceClaimStatus{}
	claim, err := claims.UpdateStatus(ctx, claim, options)
	if err != nil {
		return fmt.Errorf("clear the allocation: %w", err)
	}
	s.events.Eventf(claim, corev1.EventTypeNormal, "Deallocated",
		"Its devices on %s were freed because no bound pod uses them", s.name)
	claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(finalizer string) bool {
		return finalizer == resourceapi.Finalizer
	})
	if _, err := claims.Update(ctx, claim, options); err != nil {
		return fmt.Errorf("remove the finalizer: %w", err)
	}
	return nil
}
