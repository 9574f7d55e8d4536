package recovery

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/evict"
)

// The reasons for an eviction. They are the values of the metric's label "reason".
const (
	reasonFailedGPU     = "FailedGPU"
	reasonWithdrawn     = "Withdrawn"
	reasonOverbooked    = "Overbooked"
	reasonNotServed     = "NotServed"
	reasonStaleClaim    = "StaleClaim"
	reasonStrandedLimit = "StrandedLimit"
	reasonGivenTwice    = "GivenTwice"
	reasonNoDevices     = "NoDevices"
	reasonNotNVLinked   = "NotNVLinked"
)

var evictionReasons = []string{
	reasonFailedGPU, reasonWithdrawn, reasonOverbooked, reasonNotServed, reasonStaleClaim,
	reasonStrandedLimit, reasonGivenTwice, reasonNoDevices, reasonNotNVLinked,
}

// nodeSync holds the inputs and results of one reconcile of one node.
type nodeSync struct {
	*Controller

	name   string
	node   *corev1.Node
	status *gpuNodeStatus
	// pods are the node's pods that ask for devices, the newest first.
	pods         []*corev1.Pod
	knownDevices *nodeDevices

	// last is the previous sync's state. Only what this sync copies to next is kept, so nothing needs deleting.
	last, next nodeState
	now        time.Time
	// requeueAt is when the earliest timer is due, or zero if none runs.
	requeueAt time.Time
}

func (s *nodeSync) run(ctx context.Context) {
	s.status = s.listers.status(s.name)
	if s.status != nil && s.isTakenOver() {
		s.status = nil
	}
	s.guardOldKubelet(ctx)
	s.syncCondition(ctx)
	if s.status == nil {
		return
	}
	s.syncAgentReadiness(ctx)

	s.pods = s.listers.devicePods(s.name)
	slices.SortFunc(s.pods, func(a, b *corev1.Pod) int {
		return cmp.Or(b.CreationTimestamp.Compare(a.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID))
	})
	for _, pod := range s.pods {
		if s.last.evicted.Has(pod.UID) {
			s.markEvicted(pod)
		}
	}
	for _, pod := range s.pods {
		s.recoverPod(ctx, pod)
	}
	s.freeAbandonedClaims(ctx)
}

func (s *nodeSync) recoverPod(ctx context.Context, pod *corev1.Pod) {
	dead := s.deadDevicesOf(pod)
	if len(dead) > 0 {
		s.next.podsOnFailedGPUs++
	}
	switch {
	case s.isTerminating(pod):
	case len(dead) > 0 && s.opts.FailedGPUs:
		s.evictFromDeadDevice(ctx, pod, dead)
	// The status of a pod on a node that is not ready may be stale.
	case !clusterstate.IsNodeNotReady(s.node):
		s.checkLinks(ctx, pod)
		if s.opts.UnstartablePods {
			s.evictUnstartable(ctx, pod)
		}
	}
}

func (s *nodeSync) evict(ctx context.Context, r evict.Request) {
	result := s.evictor.Evict(ctx, r).Result
	if result == evict.Evicted || result == evict.DryRun || result == evict.Gone {
		s.markEvicted(r.Pod)
	}
}

func (s *nodeSync) markEvicted(pod *corev1.Pod) {
	if s.next.evicted == nil {
		s.next.evicted = sets.New[types.UID]()
	}
	s.next.evicted.Insert(pod.UID)
}

// isTerminating also counts a pod that was just evicted, whose deletion the cache may not show yet.
func (s *nodeSync) isTerminating(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp != nil || s.next.evicted.Has(pod.UID)
}

// nodeDevices is a node's DRA devices and their allocations.
type nodeDevices struct {
	// Node counts only the claims that are in use by pods that are not terminating.
	*clusterstate.Node

	// inUse has the claims that are prepared, or with which a pod has started. The
	// kubelet gives those to further pods without asking the driver.
	inUse sets.Set[types.UID]
}

// devices builds the node's DRA devices on first use, since most syncs do not need them.
func (s *nodeSync) devices() *nodeDevices {
	if s.knownDevices != nil {
		return s.knownDevices
	}
	d := &nodeDevices{inUse: sets.New[types.UID]()}
	inventory := &clusterstate.Inventory{Pool: clusterstate.NewPool(s.name, s.listers.slicesOf(s.name))}
	for _, pod := range s.pods {
		for _, claim := range s.listers.claimsOf(pod) {
			if !hasStarted(pod) && !s.status.isPrepared(claim) {
				continue
			}
			d.inUse.Insert(claim.UID)
			isSame := func(other *resourceapi.ResourceClaim) bool { return other.UID == claim.UID }
			if !s.isTerminating(pod) && !slices.ContainsFunc(inventory.Claims, isSame) {
				inventory.Claims = append(inventory.Claims, claim)
			}
		}
	}
	// An empty Node makes the model use the slices, even if the real Node still has a device plugin's GPUs.
	d.Node = clusterstate.NewNode(&corev1.Node{}, nil, inventory)
	s.knownDevices = d
	return d
}

// isPublishedByNVIDIA reports whether NVIDIA's DRA driver, and not ours, published a pool's GPUs.
func isPublishedByNVIDIA(pool *clusterstate.Pool) bool { return pool.HasGPUs() && !pool.IsOurs() }
