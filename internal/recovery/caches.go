package recovery

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

const (
	// byNode names our index in each of the shared informers. It lists only the
	// objects that recovery could need.
	byNode = "gpupack-recovery-by-node"

	syncPollInterval = 100 * time.Millisecond
)

// caches is the cluster as the informers know it.
type caches struct {
	nodes, pods cache.SharedIndexInformer
	// These two are nil where DRA is switched off.
	claims, slices cache.SharedIndexInformer
	// gpuNodes alone is not shared with the scheduler. It is untyped, so that an
	// object that cannot be decoded spoils only itself, and it stores reports.
	gpuNodes cache.SharedIndexInformer
}

func newCaches(factory informers.SharedInformerFactory, untyped dynamic.Interface, dra bool) *caches {
	c := &caches{
		nodes:    factory.Core().V1().Nodes().Informer(),
		pods:     factory.Core().V1().Pods().Informer(),
		gpuNodes: dynamicinformer.NewFilteredDynamicInformer(untyped, gpuNodeResource, metav1.NamespaceAll, 0, nil, nil).Informer(),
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
	logger := klog.FromContext(ctx)
	var failed, noCRD atomic.Bool
	err := errors.Join(
		c.addIndexes(), c.addHandlers(enqueue, reported),
		c.gpuNodes.SetTransform(func(object any) (any, error) { return toReport(logger, object), nil }),
		c.gpuNodes.SetWatchErrorHandlerWithContext(func(ctx context.Context, reflector *cache.Reflector, err error) {
			noCRD.Store(apierrors.IsNotFound(err))
			if !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
				cache.DefaultWatchErrorHandler(ctx, reflector, err)
			} else if first := !failed.Swap(true); first {
				logger.Error(err, "No pod is recovered until GPUNodes can be listed")
			}
		}),
	)
	if err != nil {
		return err
	}
	go c.gpuNodes.RunWithContext(ctx)
	return wait.PollUntilContextCancel(ctx, syncPollInterval, true, func(context.Context) (bool, error) {
		shared := c.nodes.HasSynced() && c.pods.HasSynced() && (c.claims == nil || c.claims.HasSynced() && c.slices.HasSynced())
		return shared && (c.gpuNodes.HasSynced() || noCRD.Load()), nil
	})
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

func (c *caches) addHandlers(enqueue func(node string), reported func(node string, r *report)) error {
	enqueueAll := func(nodes []string) {
		for _, node := range nodes {
			enqueue(node)
		}
	}
	err := errors.Join(
		onChange(c.gpuNodes, func(old, r *report) {
			name := either(old, r).Name
			reported(name, r)
			enqueue(name)
		}),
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
	if r := get[report](c.gpuNodes, node); r != nil && r.mode != "" {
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
