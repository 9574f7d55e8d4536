package scorer

import (
	"sync/atomic"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/structured"
	fwk "k8s.io/kube-scheduler/framework"
)

// deviceSource is what the stock PreFilter is shown in place of the cluster.
type deviceSource struct {
	slices    []*resourceapi.ResourceSlice
	allocated *structured.AllocatedState
	// claims stand in for those of the same names. The stock plugin keeps these
	// very objects in its cycle state.
	claims []*resourceapi.ResourceClaim
}

func (s *deviceSource) ListWithDeviceTaintRules() ([]*resourceapi.ResourceSlice, error) {
	return s.slices, nil
}

type steeredHandle struct {
	fwk.Handle
	manager *steeredManager
}

func (h steeredHandle) SharedDRAManager() fwk.SharedDRAManager { return h.manager }

// steeredManager answers from a deviceSource while it has one. Queueing hints use
// it at the same time, but read only the claims' metadata.
type steeredManager struct {
	fwk.SharedDRAManager
	index  *allocationIndex
	source atomic.Pointer[deviceSource]
}

func (m *steeredManager) ResourceSlices() fwk.ResourceSliceLister {
	if source := m.source.Load(); source != nil {
		return source
	}
	return m.SharedDRAManager.ResourceSlices()
}

func (m *steeredManager) ResourceClaims() fwk.ResourceClaimTracker {
	if source := m.source.Load(); source != nil {
		return steeredTracker{m.tracker(), source}
	}
	return m.tracker()
}

// tracker has the claims as they are, whatever the source.
func (m *steeredManager) tracker() fwk.ResourceClaimTracker {
	return indexingTracker{m.SharedDRAManager.ResourceClaims(), m.index}
}

type steeredTracker struct {
	fwk.ResourceClaimTracker
	source *deviceSource
}

func (t steeredTracker) Get(namespace, name string) (*resourceapi.ResourceClaim, error) {
	for _, claim := range t.source.claims {
		if claim.Namespace == namespace && claim.Name == name {
			return claim, nil
		}
	}
	return t.ResourceClaimTracker.Get(namespace, name)
}

func (t steeredTracker) GatherAllocatedState() (*structured.AllocatedState, error) {
	return t.source.allocated, nil
}

func (t steeredTracker) ListAllAllocatedDevices() (sets.Set[structured.DeviceID], error) {
	return t.source.allocated.AllocatedDevices, nil
}
