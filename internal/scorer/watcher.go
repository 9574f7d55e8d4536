package scorer

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
)

// watcher feeds the cluster's events to the cache, and requeues the pods that a change of a
// GPUNode may help.
type watcher struct {
	cache         *clusterstate.Cache
	backlog       *backlog
	rejectedPods  *rejectedPods
	startFailures *startFailures
	predictions   predictions
	// leading is set once this replica schedules pods.
	leading atomic.Bool

	// watch sets the rest.
	logger    klog.Logger
	activator fwk.PodActivator
	nodes     corelisters.NodeLister
	pods      cache.Indexer
	synced    []cache.InformerSynced
}

var _ DRAObserver = (*watcher)(nil)

func newWatcher(clock clock.Clock, upstream Upstream) *watcher {
	w := &watcher{rejectedPods: newRejectedPods(), startFailures: newStartFailures(clock), predictions: newPredictions()}
	w.cache = clusterstate.NewCache(clusterstate.Options{
		Clock: clock, WithoutShares: !upstream.Features().ConsumableCapacity, OnStatusChange: w.statusChanged,
	})
	w.backlog = newBacklog(upstream, w.cache, clock)
	return w
}

// watch adds the event handlers. It must be called before the informers are started.
func (w *watcher) watch(logger klog.Logger, handle fwk.Handle, gpuNodes cache.SharedInformer) error {
	core := handle.SharedInformerFactory().Core().V1()
	w.logger, w.activator = logger, handle
	w.nodes, w.pods = core.Nodes().Lister(), core.Pods().Informer().GetIndexer()
	w.backlog.pods, w.backlog.activator = core.Pods().Lister(), handle
	add := func(source cache.SharedInformer, handler cache.ResourceEventHandler) error {
		registration, err := source.AddEventHandler(handler)
		// GPUNodes may never be listed, and are then not waited for.
		w.synced = append(w.synced, func() bool { return !source.HasSynced() || registration.HasSynced() })
		return err
	}
	return errors.Join(
		core.Pods().Informer().AddIndexers(cache.Indexers{waitingForNVLinkIndex: indexWaitingForNVLink}),
		add(core.Pods().Informer(), informer.OnChange(w.podChanged)),
		add(core.Nodes().Informer(), informer.OnChange(w.nodeChanged)),
		add(gpuNodes, informer.OnChange(w.gpuNodeChanged)),
	)
}

// startLeading returns once the cache has all that the informers have listed. The
// scheduler waits only for its own handlers before it takes the first pod.
func (w *watcher) startLeading(ctx context.Context) {
	if !w.leading.Load() {
		cache.WaitForCacheSync(ctx.Done(), w.synced...)
		w.leading.Store(true)
	}
}

func (w *watcher) ClaimChanged(old, claim *resourceapi.ResourceClaim) {
	w.cache.UpdateClaim(old, claim)
}

func (w *watcher) SliceChanged(old, slice *resourceapi.ResourceSlice) {
	w.cache.UpdateSlice(old, slice)
}

func (w *watcher) AllocationPending(claim *resourceapi.ResourceClaim) {
	w.cache.SetClaimInFlight(claim.UID, claim)
}

func (w *watcher) AllocationSettled(claim types.UID) { w.cache.SetClaimInFlight(claim, nil) }

func (w *watcher) podChanged(old, pod *corev1.Pod) {
	w.cache.UpdatePod(old, pod)
	w.startFailures.podChanged(old, pod)
	w.backlog.podChanged(w.logger, old, pod)
	// A nominated pod may get other devices than were kept for it. The queue tells of a nomination's other ends.
	if old != nil && pod != nil && isNominee(old) && pod.Spec.NodeName != "" {
		w.backlog.update(klog.NewContext(context.Background(), w.logger), (*backlogUpdate).resume)
		w.retryRejectedPods(old.Status.NominatedNodeName)
	}
}

// nodeChanged retries pods even for a heartbeat, which can show that another plugin has taken over.
func (w *watcher) nodeChanged(old, node *corev1.Node) {
	w.cache.UpdateNode(old, node)
	w.retryRejectedPods(cmp.Or(node, old).Name)
}

func (w *watcher) gpuNodeChanged(old, gpuNode *informer.GPUNode) {
	if gpuNode == nil {
		w.cache.SetAgentStatus(old.Name, nil)
	} else {
		w.cache.SetAgentStatus(gpuNode.Name, gpuNode.Status)
	}
}

// statusChanged is called when a GPUNode has changed, or its agent has started or ended.
func (w *watcher) statusChanged(node string, old, status *clusterstate.AgentStatus) {
	if !w.leading.Load() {
		return
	}
	if status == nil || !status.OffersAlike(old) {
		w.backlog.offerChanged(w.logger, node)
		w.retryRejectedPods(node)
	}
	if status == nil {
		return
	}
	mispredicted := w.predictions.check(status)
	waiting, err := w.pods.ByIndex(waitingForNVLinkIndex, waitingForNVLinkIndex)
	if err != nil {
		w.logger.Error(err, "Cannot list the pods that wait for NVLink")
	}
	w.activate(podsWithNewLinkedSet(waiting, old, status, mispredicted))
}

// retryOnChange has a pod tried again when the Node or GPUNode for which it was rejected
// changes. If one has changed since the cycle read it, that is at once.
func (w *watcher) retryOnChange(node *clusterstate.Node, pod *corev1.Pod) {
	w.rejectedPods.add(node.Name, pod)
	latest, _ := w.nodes.Get(node.Name) // Nil when absent.
	nodeChanged := latest != nil && latest.ResourceVersion != node.Object.ResourceVersion
	if nodeChanged || w.cache.AgentStatus(node.Name) != node.Status {
		w.retryRejectedPods(node.Name)
	}
}

func (w *watcher) retryRejectedPods(node string) { w.activate(w.rejectedPods.take(node)) }

func (w *watcher) activate(pods podsByUID) {
	if len(pods) > 0 {
		w.activator.Activate(w.logger, pods)
	}
}
