package upstreamhooks

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/informers"
	"k8s.io/dynamic-resource-allocation/structured"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/apis/config"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/dynamicresources"

	"github.com/gpupack/gpupack/internal/scorer"
)

// sourcePreFilter runs upstream's PreFilter on devices of the caller's choice.
//
// Upstream's plugin reads devices from the manager that it was made with, so that manager
// must change from call to call. This type therefore has a plugin instance of its own,
// on which nothing runs but PreFilter, one call at a time. Filter and the queueing hints
// run in parallel on another instance, whose manager always shows the whole cluster.
type sourcePreFilter struct {
	mutex   sync.Mutex
	plugin  *dynamicresources.DynamicResources
	manager *sourceManager
}

func newSourcePreFilter(
	ctx context.Context, args *config.DynamicResourcesArgs, handle fwk.Handle, extended *extendedClaims,
) (*sourcePreFilter, error) {
	manager := &sourceManager{SharedDRAManager: handle.SharedDRAManager(), extended: extended}
	// The plugin adds an index to the pod informer, which only its queueing hints read. A
	// second index would conflict, so this instance gets a factory that is never started.
	unused := informers.NewSharedInformerFactory(handle.ClientSet(), 0)
	plugin, err := newUpstreamDRA(ctx, args, pluginHandle{handle, manager, unused})
	return &sourcePreFilter{plugin: plugin, manager: manager}, err
}

// run writes upstream's state for the pod. The claims stand in for those of the same
// names, and upstream keeps these very objects in that state.
func (s *sourcePreFilter) run(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
	source scorer.DeviceSource, claims []*resourceapi.ResourceClaim,
) (*fwk.PreFilterResult, *fwk.Status) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.manager.pod, s.manager.source, s.manager.claims = pod, source, claims
	return s.plugin.PreFilter(ctx, state, pod, nil)
}

// pluginHandle gives one instance of upstream's plugin its own DRA manager and informers.
type pluginHandle struct {
	fwk.Handle
	manager fwk.SharedDRAManager
	factory informers.SharedInformerFactory
}

func (h pluginHandle) SharedDRAManager() fwk.SharedDRAManager { return h.manager }

func (h pluginHandle) SharedInformerFactory() informers.SharedInformerFactory { return h.factory }

// sourceManager answers from a DeviceSource, and from the cluster for everything else.
type sourceManager struct {
	fwk.SharedDRAManager
	extended *extendedClaims

	pod    *corev1.Pod
	source scorer.DeviceSource
	claims []*resourceapi.ResourceClaim
}

func (m *sourceManager) ResourceSlices() fwk.ResourceSliceLister { return sliceList(m.source.Slices) }

func (m *sourceManager) ResourceClaims() fwk.ResourceClaimTracker {
	return sourceTracker{m.SharedDRAManager.ResourceClaims(), m}
}

type sliceList []*resourceapi.ResourceSlice

func (l sliceList) ListWithDeviceTaintRules() ([]*resourceapi.ResourceSlice, error) { return l, nil }

type sourceTracker struct {
	fwk.ResourceClaimTracker
	manager *sourceManager
}

// List has only the claims for the pod's limits, since PreFilter looks for nothing else.
func (t sourceTracker) List() ([]*resourceapi.ResourceClaim, error) {
	var claims []*resourceapi.ResourceClaim
	for _, name := range t.manager.extended.of(t.manager.pod.UID) {
		if claim, err := t.Get(t.manager.pod.Namespace, name); err == nil {
			claims = append(claims, claim)
		}
	}
	return claims, nil
}

func (t sourceTracker) Get(namespace, name string) (*resourceapi.ResourceClaim, error) {
	for _, claim := range t.manager.claims {
		if claim.Namespace == namespace && claim.Name == name {
			return claim, nil
		}
	}
	return t.ResourceClaimTracker.Get(namespace, name)
}

func (t sourceTracker) GatherAllocatedState() (*structured.AllocatedState, error) {
	return t.manager.source.Allocated, nil
}

func (t sourceTracker) ListAllAllocatedDevices() (sets.Set[structured.DeviceID], error) {
	return t.manager.source.Allocated.AllocatedDevices, nil
}
