package snapshot

import (
	"cmp"
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/deviceclass/extendedresourcecache"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// Cluster is a snapshot, sorted by node.
type Cluster struct {
	// Nodes is in order of name, and includes those without GPUs.
	Nodes []*Node
	// Pods has those that have not ended, whether on a node or not.
	Pods []*corev1.Pod
	Gaps Gaps

	nodes     map[string]*Node
	claims    map[types.NamespacedName]*resourceapi.ResourceClaim
	classes   map[string]*resourceapi.DeviceClass
	resolver  *extendedresourcecache.ExtendedResourceCache
	inventory *cluster.Inventory
}

// New sorts out what was read.
func New(objects *Objects) *Cluster {
	c := &Cluster{
		Pods:     objects.Pods,
		Gaps:     objects.Gaps,
		nodes:    map[string]*Node{},
		claims:   map[types.NamespacedName]*resourceapi.ResourceClaim{},
		classes:  map[string]*resourceapi.DeviceClass{},
		resolver: extendedresourcecache.NewExtendedResourceCache(klog.Logger{}),
	}
	for _, class := range objects.Classes {
		c.classes[class.Name] = class
		c.resolver.OnAdd(class, true)
	}
	c.addNodes(objects)
	c.addSlices(objects)
	c.addClaims(objects.Claims)
	slices.SortFunc(c.Pods, func(a, b *corev1.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	for _, pod := range c.Pods {
		if n := c.nodes[pod.Spec.NodeName]; n != nil {
			n.Pods = append(n.Pods, pod)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.nodes)) {
		n := c.nodes[name]
		n.devices = c.inventory.Devices(name)
		n.read(&c.Gaps)
		c.Nodes = append(c.Nodes, n)
	}
	return c
}

func (c *Cluster) addNodes(objects *Objects) {
	for _, object := range objects.Nodes {
		c.nodes[object.Name] = &Node{Name: object.Name, Object: object}
	}
	for _, gpuNode := range objects.GPUNodes {
		if c.Gaps.Has(Nodes) {
			c.nodes[gpuNode.Name] = &Node{Name: gpuNode.Name, Object: &corev1.Node{}}
		}
		if n := c.nodes[gpuNode.Name]; n != nil {
			n.GPUNode = gpuNode
		}
	}
}

func (c *Cluster) addSlices(objects *Objects) {
	var tainted []*resourceapi.ResourceSlice
	for _, slice := range objects.Slices {
		slice = withTaintRules(slice, objects.TaintRules)
		tainted = append(tainted, slice)
		if name := slice.Spec.NodeName; name != nil && c.nodes[*name] != nil {
			c.nodes[*name].slices = append(c.nodes[*name].slices, slice)
		}
	}
	c.inventory = newInventory(tainted)
}

func newInventory(all []*resourceapi.ResourceSlice) *cluster.Inventory {
	// An API server without these features has no selectors that use them.
	inventory := cluster.NewInventory(cel.Features{EnableConsumableCapacity: true, EnableListTypeAttributes: true})
	inventory.SetSlices(all)
	return inventory
}

// withTaintRules returns a slice as schedulers see it.
func withTaintRules(slice *resourceapi.ResourceSlice, rules []*resourceapi.DeviceTaintRule) *resourceapi.ResourceSlice {
	selects := func(want *string, got string) bool { return want == nil || *want == got }
	for _, rule := range rules {
		s := rule.Spec.DeviceSelector
		if s == nil || !selects(s.Driver, slice.Spec.Driver) || !selects(s.Pool, slice.Spec.Pool.Name) {
			continue
		}
		slice = withDevices(slice, func(device *resourceapi.Device) {
			if selects(s.Device, device.Name) {
				device.Taints = append(slices.Clip(device.Taints), rule.Spec.Taint)
			}
		})
	}
	return slice
}

// withDevices returns a copy of a slice in which each device has been changed.
func withDevices(slice *resourceapi.ResourceSlice, change func(*resourceapi.Device)) *resourceapi.ResourceSlice {
	changed := *slice
	changed.Spec.Devices = slices.Clone(slice.Spec.Devices)
	for i := range changed.Spec.Devices {
		change(&changed.Spec.Devices[i])
	}
	return &changed
}

func (c *Cluster) addClaims(claims []*resourceapi.ResourceClaim) {
	slices.SortFunc(claims, func(a, b *resourceapi.ResourceClaim) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	for _, claim := range claims {
		c.claims[types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}] = claim
		if claim.Status.Allocation == nil {
			continue
		}
		for i := range claim.Status.Allocation.Devices.Results {
			result := &claim.Status.Allocation.Devices.Results[i]
			admin := result.AdminAccess != nil && *result.AdminAccess
			if n := c.nodes[result.Pool]; n != nil && result.Driver == schema.DriverName && !admin {
				n.grants = append(n.grants, grant{claim, result})
			}
		}
	}
}

// Node returns the named node, or nil.
func (c *Cluster) Node(name string) *Node { return c.nodes[name] }

// Claim returns the named claim, or nil.
func (c *Cluster) Claim(namespace, name string) *resourceapi.ResourceClaim {
	return c.claims[types.NamespacedName{Namespace: namespace, Name: name}]
}

// ClaimsOf returns those of a pod's claims that exist.
func (c *Cluster) ClaimsOf(pod *corev1.Pod) []*resourceapi.ResourceClaim {
	var claims []*resourceapi.ResourceClaim
	for _, name := range schema.ClaimNames(pod) {
		if claim := c.Claim(pod.Namespace, name); claim != nil {
			claims = append(claims, claim)
		}
	}
	return claims
}

// ClassesOf names the classes that a claim's requests use.
func ClassesOf(claim *resourceapi.ResourceClaim) []string {
	var names []string
	for _, request := range claim.Spec.Devices.Requests {
		if request.Exactly != nil {
			names = append(names, request.Exactly.DeviceClassName)
		}
		for _, alternative := range request.FirstAvailable {
			names = append(names, alternative.DeviceClassName)
		}
	}
	return names
}

// Class returns the named class, or nil.
func (c *Cluster) Class(name string) *resourceapi.DeviceClass { return c.classes[name] }

// ClassOfResource returns the class that serves an extended resource, or nil.
func (c *Cluster) ClassOfResource(name corev1.ResourceName) *resourceapi.DeviceClass {
	return c.resolver.GetDeviceClass(name)
}

// Demand reads what a pod asks for, as the scheduler does.
func (c *Cluster) Demand(ctx context.Context, pod *corev1.Pod) *cluster.Demand {
	return c.inventory.Demand(ctx, pod, c)
}
