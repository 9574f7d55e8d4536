package scorer

import (
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/workload"
)

const (
	// startFailureTTL is how long a node ranks last for a workload whose pod it did not start.
	startFailureTTL = 5 * time.Minute
	// reasonEvictionAPI is the reason of the DisruptionTarget condition that an eviction adds.
	reasonEvictionAPI = "EvictionByEvictionAPI"
)

// startFailures remembers the nodes that did not start a GPU pod. The room that such a
// pod frees is the tightest there is, so packing would send every replacement after
// it, and the cause may be one that the API does not show, such as the Topology Manager.
type startFailures struct {
	clock clock.PassiveClock

	mutex sync.Mutex
	// byWorkload has when a pod last failed to start on each node.
	byWorkload map[workloadKey]map[string]time.Time
	sweptAt    time.Time
}

// workloadKey identifies a pod's controller. The bare pods of a namespace count as one workload.
type workloadKey struct {
	namespace  string
	controller types.UID
}

func workloadOf(pod *corev1.Pod) workloadKey {
	key := workloadKey{namespace: pod.Namespace}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		key.controller = owner.UID
	}
	return key
}

func newStartFailures(clock clock.PassiveClock) *startFailures {
	return &startFailures{clock: clock, byWorkload: map[workloadKey]map[string]time.Time{}}
}

func (f *startFailures) podChanged(old, pod *corev1.Pod) {
	switch {
	case pod != nil && wasEvictedUnstarted(pod):
		f.add(pod)
	// The scheduler does not watch finished pods. When one fails, it sees the pod deleted in its last state before.
	case pod == nil && old.DeletionTimestamp == nil && old.Status.StartTime == nil:
		f.add(old)
	}
}

// wasEvictedUnstarted reports whether a pod was evicted before it ran. A running pod that
// needs NVLink counts too, since it may have been evicted for getting unlinked GPUs.
func wasEvictedUnstarted(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.DisruptionTarget && c.Status == corev1.ConditionTrue && c.Reason == reasonEvictionAPI
	}) && (pod.Status.Phase == corev1.PodPending || workload.NeedsNVLink(pod))
}

func (f *startFailures) add(pod *corev1.Pod) {
	if pod.Spec.NodeName == "" || !workload.AsksForDevices(pod) {
		return
	}
	f.mutex.Lock()
	defer f.mutex.Unlock()
	now, key := f.clock.Now(), workloadOf(pod)
	if now.Sub(f.sweptAt) > startFailureTTL {
		f.sweptAt = now
		for key := range f.byWorkload {
			f.expire(key, now)
		}
	}
	if f.byWorkload[key] == nil {
		f.byWorkload[key] = map[string]time.Time{}
	}
	f.byWorkload[key][pod.Spec.NodeName] = now
}

// nodes names the nodes on which a pod of the same workload has lately failed to start.
func (f *startFailures) nodes(pod *corev1.Pod) sets.Set[string] {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	key := workloadOf(pod)
	f.expire(key, f.clock.Now())
	return sets.KeySet(f.byWorkload[key])
}

func (f *startFailures) expire(key workloadKey, now time.Time) {
	nodes := f.byWorkload[key]
	for node, at := range nodes {
		if now.Sub(at) > startFailureTTL {
			delete(nodes, node)
		}
	}
	if len(nodes) == 0 {
		delete(f.byWorkload, key)
	}
}
