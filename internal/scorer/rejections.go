package scorer

import (
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/cluster"
)

const (
	// rejectionMemory is how long a node comes last for a workload whose pod it did not start.
	rejectionMemory = 5 * time.Minute
	// reasonEvictionAPI is that of the DisruptionTarget condition that an eviction adds.
	reasonEvictionAPI = "EvictionByEvictionAPI"
)

// rejections remembers the nodes that did not start a GPU pod. The room that such a
// pod frees is the tightest there is, so packing would send every replacement after
// it, and the cause may be one that the API does not show, such as the Topology Manager.
type rejections struct {
	clock clock.PassiveClock

	mutex sync.Mutex
	// byWorkload has when each node last rejected a pod.
	byWorkload map[workloadKey]map[string]time.Time
	sweptAt    time.Time
}

// workloadKey is a pod's controller. The bare pods of a namespace count as one workload.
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

func newRejections(clock clock.PassiveClock) *rejections {
	return &rejections{clock: clock, byWorkload: map[workloadKey]map[string]time.Time{}}
}

func (r *rejections) handler() cache.ResourceEventHandler {
	return cache.ResourceEventHandlerFuncs{
		UpdateFunc: func(_, object any) {
			if pod, ok := object.(*corev1.Pod); ok && wasEvictedUnstarted(pod) {
				r.add(pod)
			}
		},
		// The scheduler does not watch finished pods: it sees one vanish, as it was before.
		DeleteFunc: func(object any) {
			if pod, ok := object.(*corev1.Pod); ok && pod.DeletionTimestamp == nil && pod.Status.StartTime == nil {
				r.add(pod)
			}
		},
	}
}

// wasEvictedUnstarted also holds for a pod that may have been evicted for lack of NVLinks.
func wasEvictedUnstarted(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.DisruptionTarget && c.Status == corev1.ConditionTrue && c.Reason == reasonEvictionAPI
	}) && (pod.Status.Phase == corev1.PodPending || needsNVLink(pod))
}

func (r *rejections) add(pod *corev1.Pod) {
	if pod.Spec.NodeName == "" || !cluster.AsksForDevices(pod) {
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	now, key := r.clock.Now(), workloadOf(pod)
	if now.Sub(r.sweptAt) > rejectionMemory {
		r.sweptAt = now
		for key := range r.byWorkload {
			r.forgetOld(key, now)
		}
	}
	if r.byWorkload[key] == nil {
		r.byWorkload[key] = map[string]time.Time{}
	}
	r.byWorkload[key][pod.Spec.NodeName] = now
}

// nodes names those that have lately rejected a pod of the same workload.
func (r *rejections) nodes(pod *corev1.Pod) sets.Set[string] {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	key := workloadOf(pod)
	r.forgetOld(key, r.clock.Now())
	return sets.KeySet(r.byWorkload[key])
}

func (r *rejections) forgetOld(key workloadKey, now time.Time) {
	nodes := r.byWorkload[key]
	for node, at := range nodes {
		if now.Sub(at) > rejectionMemory {
			delete(nodes, node)
		}
	}
	if len(nodes) == 0 {
		delete(r.byWorkload, key)
	}
}
