package scorer

import (
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"
)

// draObjects implements [placement.Objects] with the scheduler's caches.
type draObjects struct {
	// manager is nil where DRA is switched off.
	manager fwk.SharedDRAManager
}

func (o draObjects) Claim(namespace, name string) *resourceapi.ResourceClaim {
	if o.manager == nil {
		return nil
	}
	claim, err := o.manager.ResourceClaims().Get(namespace, name)
	if err != nil {
		return nil
	}
	pending := o.manager.ResourceClaims().GetPendingAllocation(claim.UID)
	if pending == nil || claim.Status.Allocation != nil {
		return claim
	}
	allocated := *claim
	allocated.Status.Allocation = pending
	return &allocated
}

func (o draObjects) Class(name string) *resourceapi.DeviceClass {
	class, err := o.manager.DeviceClasses().Get(name)
	if err != nil {
		return nil
	}
	return class
}

// classVersions changes whenever a DeviceClass does.
func (o draObjects) classVersions() sets.Set[string] {
	versions := sets.New[string]()
	if o.manager != nil {
		classes, _ := o.manager.DeviceClasses().List() // A cache's lister does not fail.
		for _, class := range classes {
			versions.Insert(class.ResourceVersion)
		}
	}
	return versions
}

func (o draObjects) ClassOfResource(name corev1.ResourceName) *resourceapi.DeviceClass {
	if o.manager == nil {
		return nil
	}
	return o.manager.DeviceClassResolver().GetDeviceClass(name)
}
