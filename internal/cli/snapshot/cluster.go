package snapshot

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/deviceclass/extendedresourcecache"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
)

// Cluster is what was read of a cluster, with the model that follows from it.
type Cluster struct {
	// Nodes is in order of name, and includes those without GPUs.
	Nodes []*Node
	// Pods has those that have not ended, whether on a node or not.
	Pods []*corev1.Pod
	Gaps Gaps
	// Resolver reads pods' requests as the scheduler does.
	Resolver *placement.Resolver

	claims  map[types.NamespacedName]*resourceapi.ResourceClaim
	classes map[string]*resourceapi.DeviceClass
	// extended knows which class serves which extended resource.
	extended *extendedresourcecache.ExtendedResourceCache
}

// New builds the model of what was read.
func New(objects *Objects) *Cluster {
	c := &Cluster{
		Pods: slices.SortedFunc(slices.Values(objects.Pods), func(a, b *corev1.Pod) int {
			return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
		}),
		Gaps:     slices.Clone(objects.Gaps),
		claims:   map[types.NamespacedName]*resourceapi.ResourceClaim{},
		classes:  map[string]*resourceapi.DeviceClass{},
		extended: extendedresourcecache.NewExtendedResourceCache(klog.Logger{}),
	}
	for _, class := range objects.Classes {
		c.classes[class.Name] = class
		c.extended.OnAdd(class, true)
	}
	cache := clusterstate.NewCache(clusterstate.Options{Unread: clusterstate.Unread{
		Nodes: c.Gaps.Has(Nodes), Pods: c.Gaps.Has(Pods), Slices: c.Gaps.Has(Slices), Claims: c.Gaps.Has(Claims),
	}})
	for _, node := range objects.Nodes {
		cache.UpdateNode(nil, node)
	}
	for _, pod := range objects.Pods {
		cache.UpdatePod(nil, pod)
	}
	for _, gpuNode := range objects.GPUNodes {
		status, err := clusterstate.NewAgentStatus(gpuNode)
		c.Gaps.Note(GPUNodes+"/"+Resource(gpuNode.Name), err)
		cache.SetAgentStatus(gpuNode.Name, status)
	}
	for _, slice := range objects.Slices {
		cache.UpdateSlice(nil, clusterstate.ApplyTaintRules(slice, objects.TaintRules))
	}
	for _, claim := range objects.Claims {
		c.claims[types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}] = claim
		cache.UpdateClaim(nil, claim)
	}
	snapshot := cache.Snapshot()
	c.Resolver = placement.NewResolver(snapshot, c, placement.AllFeatures)
	for _, n := range snapshot.Nodes() {
		c.Nodes = append(c.Nodes, Describe(n))
	}
	return c
}

// Node returns the named node, or nil.
func (c *Cluster) Node(name string) *Node {
	i, found := slices.BinarySearchFunc(c.Nodes, name, func(n *Node, name string) int {
		return cmp.Compare(n.Name, name)
	})
	if !found {
		return nil
	}
	return c.Nodes[i]
}

// Claim returns the named claim, or nil.
func (c *Cluster) Claim(namespace, name string) *resourceapi.ResourceClaim {
	return c.claims[types.NamespacedName{Namespace: namespace, Name: name}]
}

// ClaimsOf returns those of a pod's claims that exist.
func (c *Cluster) ClaimsOf(pod *corev1.Pod) []*resourceapi.ResourceClaim {
	return slices.Collect(placement.ClaimsOf(pod, c))
}

// ClassesOf names the classes that a claim's requests use.
func ClassesOf(claim *resourceapi.ResourceClaim) []string {
	var names []string
	for _, request := range claim.Spec.Devices.Requests {
		for _, alternative := range placement.Alternatives(request) {
			names = append(names, alternative.DeviceClassName)
		}
	}
	return names
}

// Class returns the named class, or nil.
func (c *Cluster) Class(name string) *resourceapi.DeviceClass { return c.classes[name] }

// ClassOfResource returns the class that serves an extended resource, or nil.
func (c *Cluster) ClassOfResource(name corev1.ResourceName) *resourceapi.DeviceClass {
	return c.extended.GetDeviceClass(name)
}
