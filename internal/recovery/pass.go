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

// The reasons of evictions, as in the metric.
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

// pass is one look at one node.
type pass struct {
	*Controller

	name   string
	node   *corev1.Node
	report *report
	// pods has those that ask for devices, the newest first.
	pods         []*corev1.Pod
	knownDevices *nodeDevices

	// Only what the pass copies from last to next is remembered.
	last, next memory
	now, wake  time.Time
}

func (p *pass) run(ctx context.Context) {
	p.report = p.caches.report(p.name)
	if p.report != nil && p.isTakenOver() {
		p.report = nil
	}
	p.syncCondition(ctx)
	if p.report == nil {
		return
	}
	p.markAbsentAgent(ctx)

	p.pods = p.caches.devicePods(p.name)
	slices.SortFunc(p.pods, func(a, b *corev1.Pod) int {
		return cmp.Or(b.CreationTimestamp.Compare(a.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID))
	})
	for _, pod := range p.pods {
		if p.last.evicted.Has(pod.UID) {
			p.noteEvicted(pod)
		}
	}
	for _, pod := range p.pods {
		p.recoverPod(ctx, pod)
	}
	p.freeAbandonedClaims(ctx)
}

func (p *pass) recoverPod(ctx context.Context, pod *corev1.Pod) {
	dead := p.deadDevicesOf(pod)
	if len(dead) > 0 {
		p.next.podsOnFailedGPUs++
	}
	switch {
	case p.isLeaving(pod):
	case len(dead) > 0 && p.opts.FailedGPUs:
		p.evictFromDeadDevice(ctx, pod, dead)
	// The status of a pod on a node that is down says nothing of the present.
	case !isDown(p.node):
		p.checkLinks(ctx, pod)
		if p.opts.UnstartablePods {
			p.evictUnstartable(ctx, pod)
		}
	}
}

func (p *pass) evict(ctx context.Context, r evict.Request) {
	if result := p.evictor.Evict(ctx, r).Result; result == evict.Evicted || result == evict.DryRun || result == evict.Gone {
		p.noteEvicted(r.Pod)
	}
}

func (p *pass) noteEvicted(pod *corev1.Pod) {
	if p.next.evicted == nil {
		p.next.evicted = sets.New[types.UID]()
	}
	p.next.evicted.Insert(pod.UID)
}

func (p *pass) isLeaving(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp != nil || p.next.evicted.Has(pod.UID)
}

// nodeDevices is a node's DRA devices, and who has them.
type nodeDevices struct {
	// Node has the claims in use by pods that stay.
	*clusterstate.Node

	// inUse has the claims that are prepared, or with which a pod has started. The
	// kubelet gives those to further pods without asking the driver.
	inUse sets.Set[types.UID]
}

// devices works them out on demand, since most passes need none.
func (p *pass) devices() *nodeDevices {
	if p.knownDevices != nil {
		return p.knownDevices
	}
	d := &nodeDevices{inUse: sets.New[types.UID]()}
	inventory := &clusterstate.Inventory{Pool: clusterstate.NewPool(p.name, p.caches.slicesOf(p.name))}
	for _, pod := range p.pods {
		for _, claim := range p.caches.claimsOf(pod) {
			if !hasStarted(pod) && !p.report.isPrepared(claim) {
				continue
			}
			d.inUse.Insert(claim.UID)
			isIt := func(other *resourceapi.ResourceClaim) bool { return other.UID == claim.UID }
			if !p.isLeaving(pod) && !slices.ContainsFunc(inventory.Claims, isIt) {
				inventory.Claims = append(inventory.Claims, claim)
			}
		}
	}
	// Claims are checked against the slices, even while the Node still offers a device plugin's GPUs.
	d.Node = clusterstate.NewNode(&corev1.Node{}, nil, inventory)
	p.knownDevices = d
	return d
}

// isNVIDIAs reports whether NVIDIA's DRA driver has published a node's GPUs.
func isNVIDIAs(pool *clusterstate.Pool) bool { return pool.HasGPUs() && !pool.IsOurs() }
