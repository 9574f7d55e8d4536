package recovery

import (
	"cmp"
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// byNode is the name of the index that recovery adds to each shared informer. It holds only the objects
// that recovery could need.
const byNode = "gpupack-recovery-by-node"

// listers reads the cluster's objects from the scheduler's informers.
type listers struct {
	nodes, pods cache.SharedIndexInformer
	// claims and slices are nil if DRA is disabled.
	claims, slices cache.SharedIndexInformer
	gpuNodes       *informer.Optional
	// statuses holds a gpuNodeStatus for each GPUNode. It is filled once start has been called.
	statuses cache.Store
}

func newListers(factory informers.SharedInformerFactory, gpuNodes *informer.Optional, dra bool) *listers {
	l := &listers{
		nodes:    factory.Core().V1().Nodes().Informer(),
		pods:     factory.Core().V1().Pods().Informer(),
		gpuNodes: gpuNodes,
		statuses: cache.NewStore(cache.MetaNamespaceKeyFunc),
	}
	if dra {
		l.claims = factory.Resource().V1().ResourceClaims().Informer()
		l.slices = factory.Resource().V1().ResourceSlices().Informer()
	}
	return l
}

// start registers the event handlers and waits for the caches to sync, which never happens while listing
// GPUNodes is forbidden. The handlers call enqueue for each node that needs a sync, and onStatus for
// each change of a GPUNode. Only the leader calls start, so a standby does no work.
func (l *listers) start(
	ctx context.Context, enqueue func(node string), onStatus func(node string, status *gpuNodeStatus),
) error {
	gpuNodes, err := l.gpuNodes.AddEventHandler(informer.OnChange(func(old, gpuNode *informer.GPUNode) {
		name := cmp.Or(gpuNode, old).Name
		onStatus(name, l.storeStatus(old, gpuNode))
		enqueue(name)
	}))
	if err := errors.Join(err, l.addIndexes(), l.addHandlers(enqueue)); err != nil {
		return err
	}
	gpuNodesSynced := func() bool { return gpuNodes.HasSynced() || l.gpuNodes.NotServed() }
	synced := []cache.InformerSynced{l.nodes.HasSynced, l.pods.HasSynced, gpuNodesSynced}
	if l.claims != nil {
		synced = append(synced, l.claims.HasSynced, l.slices.HasSynced)
	}
	if !cache.WaitForCacheSync(ctx.Done(), synced...) {
		return ctx.Err()
	}
	return nil
}

// storeStatus updates the store from a GPUNode event. It returns the new status, or nil after a deletion.
func (l *listers) storeStatus(old, gpuNode *informer.GPUNode) *gpuNodeStatus {
	// The store fails only for an object without metadata.
	if gpuNode == nil {
		_ = l.statuses.Delete(old)
		return nil
	}
	status := toStatus(gpuNode)
	_ = l.statuses.Add(status)
	return status
}

func (l *listers) addIndexes() error {
	err := addIndex(l.pods, func(pod *corev1.Pod) []string {
		if pod.Spec.NodeName != "" && (usesDevices(pod) || agentMode(pod) != "") {
			return []string{pod.Spec.NodeName}
		}
		return nil
	})
	if l.claims == nil {
		return err
	}
	return errors.Join(err, addIndex(l.slices, nodeOfSlice), addIndex(l.claims, nodeOfClaim))
}

func (l *listers) addHandlers(enqueue func(node string)) error {
	enqueueAll := func(nodes []string) {
		for _, node := range nodes {
			enqueue(node)
		}
	}
	err := errors.Join(
		onChange(l.nodes, func(old, node *corev1.Node) {
			if old == nil || node == nil || conditionChanged(old, node, corev1.NodeReady) ||
				conditionChanged(old, node, conditionGPUFailed) || l.agentIsNotReady(node) || ignoresGPULimits(node) {
				enqueue(cmp.Or(node, old).Name)
			}
		}),
		onChange(l.pods, func(old, pod *corev1.Pod) {
			pod = cmp.Or(pod, old)
			if l.isRelevant(pod) {
				enqueue(pod.Spec.NodeName)
			}
		}),
	)
	if l.claims == nil {
		return err
	}
	return errors.Join(err,
		onChange(l.slices, func(old, slice *resourceapi.ResourceSlice) {
			enqueueAll(nodeOfSlice(cmp.Or(slice, old)))
		}),
		onChange(l.claims, func(old, claim *resourceapi.ResourceClaim) {
			enqueueAll(nodeOfClaim(old))
			enqueueAll(nodeOfClaim(claim))
		}),
	)
}

// agentIsNotReady reports whether the node's GPUNode is not ready. Every update of such a Node is
// synced, since it may show that another device plugin has taken over.
func (l *listers) agentIsNotReady(node *corev1.Node) bool {
	status := l.status(node.Name)
	return status != nil && status.notReady.Reason != ""
}

// isRelevant reports whether an event of the pod calls for a sync of its node. It must be cheap, since
// it runs for every pod event in the cluster.
func (l *listers) isRelevant(pod *corev1.Pod) bool {
	if pod.Spec.NodeName == "" {
		return false
	}
	status := l.status(pod.Spec.NodeName)
	return status != nil &&
		(usesDevices(pod) || agentMode(pod) != "" || status.agent != nil && status.agent.Pod == pod.Name)
}

func conditionChanged(a, b *corev1.Node, kind corev1.NodeConditionType) bool {
	return !conditionsEqual(nodeCondition(a, kind), nodeCondition(b, kind))
}

func usesDevices(pod *corev1.Pod) bool {
	return pod.Status.ExtendedResourceClaimStatus != nil || workload.AsksForDevices(pod)
}

func nodeOfSlice(slice *resourceapi.ResourceSlice) []string {
	if slice.Spec.Driver != schema.DriverName || slice.Spec.NodeName == nil {
		return nil
	}
	return []string{*slice.Spec.NodeName}
}

// nodeOfClaim returns the node of a claim's allocated GPUs, if it has any. A pool is named after its node.
func nodeOfClaim(claim *resourceapi.ResourceClaim) []string {
	if claim != nil {
		for result := range clusterstate.GPUResults(claim) {
			return []string{result.Pool}
		}
	}
	return nil
}

func (l *listers) node(name string) *corev1.Node { return get[corev1.Node](l.nodes, name) }

// status returns a node's GPUNode status, or nil unless our agent serves the node or was the last to.
func (l *listers) status(node string) *gpuNodeStatus {
	object, _, _ := l.statuses.GetByKey(node) // Nil when absent.
	if status := informer.As[gpuNodeStatus](object); status != nil && status.mode != "" {
		return status
	}
	return nil
}

func (l *listers) pod(namespace, name string) *corev1.Pod {
	return get[corev1.Pod](l.pods, cache.NewObjectName(namespace, name).String())
}

func (l *listers) devicePods(node string) []*corev1.Pod {
	return slices.DeleteFunc(list[corev1.Pod](l.pods, node), func(pod *corev1.Pod) bool { return !usesDevices(pod) })
}

func (l *listers) agentPods(node string) []*corev1.Pod {
	return slices.DeleteFunc(list[corev1.Pod](l.pods, node), func(pod *corev1.Pod) bool { return agentMode(pod) == "" })
}

func (l *listers) slicesOf(node string) []*resourceapi.ResourceSlice {
	return list[resourceapi.ResourceSlice](l.slices, node)
}

func (l *listers) claimsOn(node string) []*resourceapi.ResourceClaim {
	return list[resourceapi.ResourceClaim](l.claims, node)
}

func (l *listers) claim(namespace, name string) *resourceapi.ResourceClaim {
	return get[resourceapi.ResourceClaim](l.claims, cache.NewObjectName(namespace, name).String())
}

// claimsOf returns those of a pod's claims that are allocated GPUs on the pod's node.
func (l *listers) claimsOf(pod *corev1.Pod) []*resourceapi.ResourceClaim {
	var claims []*resourceapi.ResourceClaim
	for _, name := range schema.AllClaimNames(pod) {
		if claim := l.claim(pod.Namespace, name); slices.Contains(nodeOfClaim(claim), pod.Spec.NodeName) {
			claims = append(claims, claim)
		}
	}
	return claims
}
