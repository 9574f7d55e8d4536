package upstreamhooks

import (
	"sync"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// extendedClaims finds the claims that a scheduler has made for a pod's limits. Upstream's
// PreFilter would list all claims of the cluster for that. The zero value is ready to use.
type extendedClaims struct {
	mutex sync.Mutex
	names map[types.UID]sets.Set[string]
}

func podOfExtendedClaim(claim *resourceapi.ResourceClaim) (types.UID, bool) {
	if claim == nil || claim.Annotations[resourceapi.ExtendedResourceClaimAnnotation] != "true" {
		return "", false
	}
	if owner := metav1.GetControllerOfNoCopy(claim); owner != nil {
		return owner.UID, true
	}
	return "", false
}

func (e *extendedClaims) claimChanged(old, claim *resourceapi.ResourceClaim) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if pod, ok := podOfExtendedClaim(old); ok {
		delete(e.names[pod], old.Name)
		if len(e.names[pod]) == 0 {
			delete(e.names, pod)
		}
	}
	if pod, ok := podOfExtendedClaim(claim); ok {
		if e.names == nil {
			e.names = map[types.UID]sets.Set[string]{}
		}
		e.names[pod] = e.names[pod].Union(sets.New(claim.Name))
	}
}

func (e *extendedClaims) of(pod types.UID) []string {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	return sets.List(e.names[pod])
}
