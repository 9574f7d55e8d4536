package clusterstate

import (
	"cmp"
	"iter"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/compact"
)

// Snapshot is a cluster at one moment.
type Snapshot struct {
	// nodes is sorted by name, and positions says where each is. Snapshots with the same names share the map.
	nodes     []*snapshotNode
	positions map[string]int
	allocated *allocatedShards
	nonLocal  *Pool
	// published is shared by snapshots with the same slices.
	published func() *published
	// withoutShares is that of the cache's [Options].
	withoutShares bool
}

type snapshotNode struct {
	name string
	// object is nil if other objects name a node that does not exist.
	object    *corev1.Node
	pods      []*corev1.Pod
	inventory *Inventory
}

// published is what follows from all of the cluster's slices.
type published struct {
	slices []*compact.Slice
	// pools has those with GPUs, and samples one whole GPU of each model.
	pools   []*Pool
	samples map[string]*compact.Device
	// spanning has the slices of one node whose pool also has a slice that is not that node's.
	spanning []*compact.Slice
}

func newEmptySnapshot(index *allocatedIndex) *Snapshot {
	s := &Snapshot{allocated: index.state(), withoutShares: index.withoutShares, nonLocal: NewPool("", nil)}
	s.published = sync.OnceValue(s.gatherPublished)
	return s
}

// with returns a snapshot in which some nodes are replaced, or for nil removed.
func (s *Snapshot) with(changes map[string]*snapshotNode, allocated *allocatedShards) *Snapshot {
	next := *s
	next.nodes, next.allocated = slices.Clone(s.nodes), allocated
	namesChanged, poolsChanged := false, false
	for name, node := range changes {
		i, listed := s.positions[name]
		switch {
		case name == "":
			next.nonLocal, poolsChanged = cmp.Or(node.pool(), NewPool("", nil)), true
		case listed:
			next.nodes[i] = node
			namesChanged, poolsChanged = namesChanged || node == nil, poolsChanged || node.pool() != s.nodes[i].pool()
		case node != nil:
			next.nodes = append(next.nodes, node)
			namesChanged, poolsChanged = true, poolsChanged || node.pool() != nil
		}
	}
	if namesChanged {
		next.nodes = slices.DeleteFunc(next.nodes, func(node *snapshotNode) bool { return node == nil })
		slices.SortFunc(next.nodes, func(a, b *snapshotNode) int { return cmp.Compare(a.name, b.name) })
		next.positions = make(map[string]int, len(next.nodes))
		for i, node := range next.nodes {
			next.positions[node.name] = i
		}
	}
	if poolsChanged {
		next.published = sync.OnceValue(next.gatherPublished)
	}
	return &next
}

func (n *snapshotNode) pool() *Pool {
	if n == nil {
		return nil
	}
	return n.inventory.Pool
}

func (s *Snapshot) gatherPublished() *published {
	p := &published{slices: slices.Clone(s.nonLocal.slices), samples: map[string]*compact.Device{}}
	for _, node := range s.nodes {
		pool := node.pool()
		if pool == nil {
			continue
		}
		p.slices = append(p.slices, pool.slices...)
		if pool.HasGPUs() {
			p.pools = append(p.pools, pool)
		}
		for _, d := range pool.Devices() {
			if model := pool.set.gpus[d.GPU].Model; !d.IsMIG() && p.samples[model] == nil {
				p.samples[model] = d.API
			}
		}
	}
	p.spanning = spanningSlices(p.slices)
	return p
}

func spanningSlices(all []*compact.Slice) []*compact.Slice {
	nodes, spans := make(map[poolID]string, len(all)), sets.New[poolID]()
	for _, slice := range all {
		id := poolIDOf(slice)
		if other, seen := nodes[id]; seen && other != nodeOf(slice) {
			spans.Insert(id)
		}
		nodes[id] = nodeOf(slice)
	}
	var spanning []*compact.Slice
	for _, slice := range all {
		if spans.Has(poolIDOf(slice)) && nodeOf(slice) != "" {
			spanning = append(spanning, slice)
		}
	}
	return spanning
}

func nodeOf(slice *compact.Slice) string { return ptr.Deref(slice.Stored.Spec.NodeName, "") }

// Nodes builds all nodes, in order of name. It includes those without GPUs.
func (s *Snapshot) Nodes() []*Node {
	nodes := make([]*Node, 0, len(s.nodes))
	for _, node := range s.nodes {
		if n := node.build(); n != nil {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// Node builds one node, or returns nil.
func (s *Snapshot) Node(name string) *Node {
	if i, listed := s.positions[name]; listed {
		return s.nodes[i].build()
	}
	return nil
}

func (n *snapshotNode) build() *Node {
	if n.object == nil && (!n.inventory.Unread.Nodes || n.inventory.Status == nil) {
		return nil
	}
	pods := slices.SortedFunc(slices.Values(n.pods), func(a, b *corev1.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return NewNode(n.object, pods, n.inventory)
}

// Inventory returns a node's inventory, or nil. It has the same address in every snapshot until
// it changes. The scheduler passes it to [NewNode] with its own pods, which include assumed ones.
func (s *Snapshot) Inventory(node string) *Inventory {
	if i, listed := s.positions[node]; listed {
		return s.nodes[i].inventory
	}
	return nil
}

// Slices lists the ResourceSlices of all nodes and drivers.
func (s *Snapshot) Slices(expand compact.Expander) []*resourceapi.ResourceSlice {
	return expandAll(s.published().slices, expand)
}

// SlicesFor lists the slices that Kubernetes' allocator needs in order to allocate on a node.
func (s *Snapshot) SlicesFor(n *Node, expand compact.Expander) []*resourceapi.ResourceSlice {
	needed := slices.Concat(s.nonLocal.Slices(expand), n.Pool.Slices(expand))
	// The allocator counts a pool's slices on other nodes too, to see whether it is complete.
	for _, slice := range s.published().spanning {
		if nodeOf(slice) != n.Name {
			needed = append(needed, expand(slice))
		}
	}
	return needed
}

// ChangedSince yields the names of the nodes whose Inventory is not that of an earlier snapshot.
func (s *Snapshot) ChangedSince(earlier *Snapshot) iter.Seq[string] {
	return func(yield func(string) bool) {
		if s == earlier {
			return
		}
		for i, node := range s.nodes {
			unchanged := i < len(earlier.nodes) && node == earlier.nodes[i] || node.inventory == earlier.Inventory(node.name)
			if !unchanged && !yield(node.name) {
				return
			}
		}
		for i, node := range earlier.nodes {
			listed := i < len(s.nodes) && node == s.nodes[i] || s.Inventory(node.name) != nil
			if !listed && !yield(node.name) {
				return
			}
		}
	}
}

// NonLocalPool returns the slices that belong to no single node. It has the same address in
// every snapshot until they change.
func (s *Snapshot) NonLocalPool() *Pool { return s.nonLocal }

// GPUPools lists the pools that publish GPUs.
func (s *Snapshot) GPUPools() []*Pool { return s.published().pools }

// SampleGPUs returns one published whole GPU of each model.
func (s *Snapshot) SampleGPUs() map[string]*compact.Device { return s.published().samples }

// ApplyTaintRules returns a slice as schedulers see it. It is for programs that list objects once.
// Those with informers have Kubernetes' resourceslice tracker.
func ApplyTaintRules(slice *resourceapi.ResourceSlice, rules []*resourceapi.DeviceTaintRule) *resourceapi.ResourceSlice {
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
