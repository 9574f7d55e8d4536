package recovery

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

const (
	// byNode names our index in each of the shared informers. It lists only the
	// objects that recovery could need.
	byNode = "gpupack-recovery-by-node"

	syncPollInterval = 100 * time.Millisecond
)

// caches is the cluster as the scheduler's informers know it.
type caches struct {
	nodes, pods cache.SharedIndexInformer
	// These two are nil where DRA is switched off.
	claims, slices cache.SharedIndexInformer
	gpuNodes       *informer.Optional
	// reports has a report for each GPUNode, once start has been called.
	reports cache.Store
}

func newCaches(factory informers.SharedInformerFactory, gpuNodes *informer.Optional, dra bool) *caches {
	c := &caches{
		nodes:    factory.Core().V1().Nodes().Informer(),
		pods:     factory.Core().V1().Pods().Informer(),
		gpuNodes: gpuNodes,
		reports:  cache.NewStore(cache.MetaNamespaceKeyFunc),
	}
	if dra {
		c.claims, c.slices = factory.Resource().V1().ResourceClaims().Informer(), factory.Resource().V1().ResourceSlices().Informer()
	}
	return c
}

// start has enqueue called with each node that may need a look, and reported with
// each change of a GPUNode. It returns once the GPUNodes are known, which is never
// while it may not list them. A standby does not call it, and so pays nothing.
func (c *caches) start(ctx context.Context, enqueue func(node string), reported func(node string, r *report)) error {
	gpuNodes, err := c.gpuNodes.AddEventHandler(informer.OnChange(func(old, gpuNode *informer.GPUNode) {
		name := either(old, gpuNode).Name
		reported(name, c.storeReport(old, gpuNode))
		enqueue(name)
	}))
	if err := errors.Join(err, c.addIndexes(), c.addHandlers(enqueue)); err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, syncPollInterval, true, func(context.Context) (bool, error) {
		shared := c.nodes.HasSynced() && c.pods.HasSynced() && (c.claims == nil || c.claims.HasSynced() && c.slices.HasSynced())
		return shared && (gpuNodes.HasSynced() || c.gpuNodes.NotServed()), nil
	})
}

// storeReport returns the GPUNode's new report, or nil if it was deleted.
func (c *caches) storeReport(old, gpuNode *informer.GPUNode) *report {
	// The store fails only for an object without metadata.
	if gpuNode == nil {
		_ = c.reports.Delete(old)
		return nil
	}
	r := toReport(gpuNode)
	_ = c.reports.Add(r)
	return r
}

func (c *caches) addIndexes() error {
	err := addIndex(c.pods, func(pod *corev1.Pod) []string {
		if pod.Spec.NodeName != "" && (usesDevices(pod) || agentMode(pod) != "") {
			return []string{pod.Spec.NodeName}
		}
		return nil
	})
	if c.claims == nil {
		return err
	}
	return errors.Join(err, addIndex(c.slices, nodeOfSlice), addIndex(c.claims, nodeOfClaim))
}

func (c *caches) addHandlers(enqueue func(node string)) error {
	enqueueAll := func(nodes []string) {
		for _, node := range nodes {
			enqueue(node)
		}
	}
	err := errors.Join(
		onChange(c.nodes, func(old, node *corev1.Node) {
			if old == nil || node == nil || differ(old, node, corev1.NodeReady) || differ(old, node, conditionGPUFailed) || c.isNotReady(node) {
				enqueue(either(old, node).Name)
			}
		}),
		onChange(c.pods, func(old, pod *corev1.Pod) {
			if pod = either(old, pod); c.matters(pod) {
				enqueue(pod.Spec.NodeName)
			}
		}),
	)
	if c.claims == nil {
		return err
	}
	return errors.Join(err,
		onChange(c.slices, func(old, slice *resourceapi.ResourceSlice) { enqueueAll(nodeOfSlice(either(old, slice))) }),
		onChange(c.claims, func(old, claim *resourceapi.ResourceClaim) {
			enqueueAll(nodeOfClaim(old))
			enqueueAll(nodeOfClaim(claim))
		}),
	)
}

// isNotReady is true of a node whose kubelet's next report may show that another plugin serves it.
func (c *caches) isNotReady(node *corev1.Node) bool {
	r := c.report(node.Name)
	return r != nil && r.notReady.Reason != ""
}

// matters runs for every event of every pod in the cluster.
func (c *caches) matters(pod *corev1.Pod) bool {
	if pod.Spec.NodeName == "" {
		return false
	}
	r := c.report(pod.Spec.NodeName)
	return r != nil && (usesDevices(pod) || agentMode(pod) != "" || r.agent != nil && r.agent.Pod == pod.Name)
}

func differ(a, b *corev1.Node, kind corev1.NodeConditionType) bool {
	return !saysTheSame(nodeCondition(a, kind), nodeCondition(b, kind))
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

// nodeOfClaim goes by the pool of the claim's GPUs, which is named after their node.
func nodeOfClaim(claim *resourceapi.ResourceClaim) []string {
	if claim != nil {
		for result := range clusterstate.GPUResults(claim) {
			return []string{result.Pool}
		}
	}
	return nil
}

func (c *caches) node(name string) *corev1.Node { return get[corev1.Node](c.nodes, name) }

// report is nil unless our agent serves the node, or was the last to.
func (c *caches) report(node string) *report {
	object, _, _ := c.reports.GetByKey(node) // Nil when absent.
	if r := informer.As[report](object); r != nil && r.mode != "" {
		return r
	}
	return nil
}

func (c *caches) pod(namespace, name string) *corev1.Pod {
	return get[corev1.Pod](c.pods, cache.NewObjectName(namespace, name).String())
}

func (c *caches) devicePods(node string) []*corev1.Pod {
	return slices.DeleteFunc(list[corev1.Pod](c.pods, node), func(pod *corev1.Pod) bool { return !usesDevices(pod) })
}

func (c *caches) agentPods(node string) []*corev1.Pod {
	return slices.DeleteFunc(list[corev1.Pod](c.pods, node), func(pod *corev1.Pod) bool { return agentMode(pod) == "" })
}

func (c *caches) slicesOf(node string) []*resourceapi.ResourceSlice {
	return list[resourceapi.ResourceSlice](c.slices, node)
}

func (c *caches) claimsOn(node string) []*resourceapi.ResourceClaim {
	return list[resourceapi.ResourceClaim](c.claims, node)
}

func (c *caches) claim(namespace, name string) *resourceapi.ResourceClaim {
	return get[resourceapi.ResourceClaim](c.claims, cache.NewObjectName(namespace, name).String())
}

// claimsOf returns those of a pod's claims that have GPUs of its node.
func (c *caches) claimsOf(pod *corev1.Pod) []*resourceapi.ResourceClaim {
	var claims []*resourceapi.ResourceClaim
	for _, name := range schema.AllClaimNames(pod) {
		if claim := c.claim(pod.Namespace, name); slices.Contains(nodeOfClaim(claim), pod.Spec.NodeName) {
			claims = append(claims, claim)
		}
	}
	return claims
}
