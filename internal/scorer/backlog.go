package scorer

import (
	"context"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// backlog has the pods for which every node is closed, and decides when they are tried again.
//
// Upstream's queueing hints retry all of them whenever any pod is deleted. The backlog judges the
// one node that has changed, once for each shape, and activates the shapes for which it has opened.
type backlog struct {
	upstream Upstream
	cache    *clusterstate.Cache
	// pods is set before the first pod is added.
	pods corelisters.PodLister

	mutex  sync.RWMutex
	shapes map[shapeKey]*waitingShape
	byPod  map[types.UID]waitingPod
	// unreserved names the nodes on which a reservation was undone, of which the queue gets no event.
	unreserved sets.Set[string]
}

var _ Backlog = (*backlog)(nil)

type waitingPod struct {
	*corev1.Pod
	shape  *waitingShape
	claims []string
}

type waitingShape struct {
	*shape
	pods podsByUID
	// reasons has those that the pods' messages give. A node with another is worth a new message.
	reasons sets.Set[string]
	// judged is the latest snapshot in which no node was open.
	judged *clusterstate.Snapshot
	// job is set if the pods wait until some domain has room for all of them.
	job *waitingJob
}

// waitingJob keeps an upper bound of the room that any one domain has gained for a job.
type waitingJob struct {
	*placement.Job
	shortfall int
	// room has the most pods that each node has been found to hold since the job was tried.
	room map[string]int
}

func newBacklog(upstream Upstream, cache *clusterstate.Cache) *backlog {
	return &backlog{
		upstream: upstream, cache: cache,
		shapes: map[shapeKey]*waitingShape{}, byPod: map[types.UID]waitingPod{}, unreserved: sets.New[string](),
	}
}

// add takes the pod of a cycle that has found every node closed. The queue itself retries it
// if an event has come since the cycle began.
func (b *backlog) add(c *cycle, s *shape, rejections []Rejection) {
	waitsForDomain := c.within != nil && c.within.unplaced != nil
	if waitsForDomain && c.within.shortfall == 0 {
		return // A domain has the room, and it is not known what else would have to change.
	}
	b.mutex.Lock()
	defer b.mutex.Unlock()
	// The informer's store is ahead of podChanged, so no change of the pod can be missed.
	if latest, err := b.pods.Pods(c.pod.Namespace).Get(c.pod.Name); err != nil || !waitsAlike(c.pod, latest) {
		return
	}
	w := b.shapes[s.shapeKey]
	if w == nil {
		w = &waitingShape{shape: s, pods: podsByUID{}, reasons: sets.New[string](), judged: c.snapshot}
		for _, rejection := range rejections {
			w.reasons.Insert(rejection.Status.Reasons()...)
		}
		if waitsForDomain {
			w.job = &waitingJob{Job: c.within.unplaced, shortfall: c.within.shortfall, room: map[string]int{}}
		}
		b.shapes[s.shapeKey] = w
	}
	if w.job != nil {
		w.job.shortfall = min(w.job.shortfall, c.within.shortfall)
	}
	w.pods[string(c.pod.UID)], b.byPod[c.pod.UID] = c.pod, waitingPod{c.pod, w, schema.ClaimNames(c.pod)}
}

// waitsAlike reports whether a later version of a pod still has no node, and asks for the same.
func waitsAlike(pod, later *corev1.Pod) bool {
	return later.UID == pod.UID && later.Spec.NodeName == "" && later.Generation == pod.Generation &&
		maps.Equal(later.Annotations, pod.Annotations) && workload.GroupKeyOf(later) == workload.GroupKeyOf(pod)
}

// Has implements [Backlog].
func (b *backlog) Has(pod *corev1.Pod) bool {
	b.mutex.RLock()
	defer b.mutex.RUnlock()
	_, waits := b.byPod[pod.UID]
	return waits
}

// forget takes a pod that is being tried again out of the backlog.
func (b *backlog) forget(pod *corev1.Pod) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.remove(pod.UID)
}

func (b *backlog) remove(uid types.UID) {
	if pod, waits := b.byPod[uid]; waits {
		delete(b.byPod, uid)
		delete(pod.shape.pods, string(uid))
		if len(pod.shape.pods) == 0 {
			delete(b.shapes, pod.shape.shapeKey)
		}
	}
}

// retry takes out and activates the pods that choose adds to its argument.
func (b *backlog) retry(logger klog.Logger, choose func(chosen podsByUID)) {
	chosen := podsByUID{}
	b.mutex.Lock()
	if len(b.byPod) > 0 {
		choose(chosen)
	}
	for _, pod := range chosen {
		b.remove(pod.UID)
	}
	b.mutex.Unlock()
	if len(chosen) > 0 {
		b.upstream.ActivateByPriority(logger, chosen)
	}
}

func (b *backlog) podChanged(logger klog.Logger, old, pod *corev1.Pod) {
	switch {
	case old == nil || old.Spec.NodeName != "":
	case pod == nil || pod.UID != old.UID || pod.Spec.NodeName != "":
		b.forget(old)
	default:
		b.retry(logger, func(chosen podsByUID) {
			if waiting, waits := b.byPod[pod.UID]; waits && !waitsAlike(waiting.Pod, pod) {
				chosen[string(pod.UID)] = pod
			}
		})
	}
}

// Observe implements [Backlog].
func (b *backlog) Observe(ctx context.Context, event fwk.ClusterEvent, oldObject, newObject any) {
	b.retry(klog.FromContext(ctx), func(chosen podsByUID) {
		nodes := sets.New[string]()
		switch event.Resource {
		case fwk.AssignedPod:
			if old := informer.As[corev1.Pod](oldObject); old != nil && event.ActionType&(fwk.Delete|fwk.UpdatePodScaleDown) != 0 {
				nodes.Insert(old.Spec.NodeName)
				// A job whose last pod has left its domain may choose another.
				group := workload.GroupKeyOf(old)
				b.chooseShapes(chosen, func(w *waitingShape) bool { return w.within != nil && w.group == group })
			}
		case fwk.Node:
			if node := informer.As[corev1.Node](newObject); node != nil {
				nodes.Insert(node.Name)
			}
		case fwk.ResourceClaim:
			b.chooseConsumers(chosen, informer.As[resourceapi.ResourceClaim](oldObject))
		case fwk.DeviceClass:
			b.chooseShapes(chosen, func(*waitingShape) bool { return true })
		default:
		}
		b.chooseOpened(ctx, chosen, nodes)
	})
}

// noteUnreserved is called before the pod is taken off the node. An event that came meanwhile has
// found the room taken.
func (b *backlog) noteUnreserved(node string) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.unreserved.Insert(node)
}

// retryForUnreserved must be called between scheduling cycles.
func (b *backlog) retryForUnreserved(ctx context.Context) {
	b.mutex.Lock()
	nodes := b.unreserved
	b.unreserved = sets.New[string]()
	b.mutex.Unlock()
	if len(nodes) > 0 {
		b.retry(klog.FromContext(ctx), func(chosen podsByUID) { b.chooseOpened(ctx, chosen, nodes) })
	}
}

func (b *backlog) chooseShapes(chosen podsByUID, choose func(*waitingShape) bool) {
	for _, w := range b.shapes {
		if choose(w) {
			maps.Copy(chosen, w.pods)
		}
	}
}

// chooseConsumers adds the pods of a claim that has changed or gone. The claim may be nil.
func (b *backlog) chooseConsumers(chosen podsByUID, claim *resourceapi.ResourceClaim) {
	if claim == nil {
		return
	}
	for uid, pod := range b.byPod {
		if slices.Contains(pod.claims, claim.Name) && pod.Namespace == claim.Namespace {
			chosen[string(uid)] = pod.Pod
		}
	}
}

// chooseOpened adds the shapes for which one of the named nodes has opened, or one whose devices
// or claims have changed.
func (b *backlog) chooseOpened(ctx context.Context, chosen podsByUID, named sets.Set[string]) {
	ctx, cancel := context.WithTimeout(ctx, planTimeout)
	defer cancel()
	snapshot := b.cache.Snapshot()
	changedSince := map[*clusterstate.Snapshot][]changedNode{}
	b.chooseShapes(chosen, func(w *waitingShape) bool {
		judged := w.judged
		w.judged = snapshot
		if judged.NonLocalPool() != snapshot.NonLocalPool() || w.checksDevices && len(snapshot.GPUPools()) == 0 {
			return true // The pods have another shape now.
		}
		if _, known := changedSince[judged]; !known {
			changedSince[judged] = b.readNodes(snapshot, named.Clone().Insert(slices.Collect(snapshot.ChangedSince(judged))...))
		}
		return slices.ContainsFunc(changedSince[judged], func(n changedNode) bool { return w.isOpenedBy(ctx, n) })
	})
}

// changedNode is a node as it is now. Its model is built only if some shape needs it.
type changedNode struct {
	info  fwk.NodeInfo
	model func() *clusterstate.Node
}

func (b *backlog) readNodes(snapshot *clusterstate.Snapshot, names sets.Set[string]) []changedNode {
	var nodes []changedNode
	for name := range names {
		if info := b.upstream.LatestNodeInfo(name); info != nil {
			model := sync.OnceValue(func() *clusterstate.Node { return newNode(info, snapshot.Inventory(name)) })
			nodes = append(nodes, changedNode{info, model})
		}
	}
	return nodes
}

func (w *waitingShape) isOpenedBy(ctx context.Context, n changedNode) bool {
	if job := w.job; job != nil {
		name := n.info.Node().Name
		if gained := job.Room(ctx, []*placement.Host{{Node: n.model()}}) - job.room[name]; gained > 0 {
			job.room[name] += gained
			job.shortfall -= gained
		}
		return job.shortfall <= 0 || ctx.Err() != nil
	}
	v := w.judge(n.info, func() placement.Reason { return w.request.Plan(ctx, n.model(), placement.Strategy{}).Reason })
	return v.status == nil || v.preemptible || !w.reasons.HasAll(v.status.Reasons()...)
}
