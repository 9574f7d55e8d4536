package clusterstate

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/clock"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// Options configures a Cache.
type Options struct {
	// Clock tells when an agent is found to have ended. It defaults to the real one.
	Clock  clock.PassiveClock
	Unread Unread
	// WithoutShares is set if the feature gate DRAConsumableCapacity is off.
	WithoutShares bool
	// OnStatusChange, if set, is called whenever the result of [Cache.AgentStatus] changes.
	// Either status may be nil. The cache is not locked meanwhile.
	OnStatusChange func(node string, old, status *AgentStatus)
}

// Cache follows a cluster's objects. It is safe for concurrent use.
//
// Its Update methods take an informer's events: the old object is nil for an addition, and the
// new one for a deletion. An update costs about as much as the object is large, and the next
// snapshot reads again only the nodes that have changed.
type Cache struct {
	options Options

	mutex sync.Mutex
	// nodes has an entry for every name that some object refers to. The name "" has the slices
	// that belong to no single node.
	nodes     map[string]*cachedNode
	claims    map[claimKey]*resourceapi.ResourceClaim
	allocated *allocatedIndex
	// changed names the nodes that differ from latest.
	changed sets.Set[string]
	latest  *Snapshot
}

// claimKey tells a stored claim from its allocation in flight, which has only the UID.
type claimKey struct {
	name types.NamespacedName
	uid  types.UID
}

type cachedNode struct {
	object *corev1.Node
	pods   map[types.NamespacedName]*corev1.Pod
	slices map[string]*resourceapi.ResourceSlice
	claims sets.Set[claimKey]
	// status differs from written once the agent that wrote it has ended.
	written, status *AgentStatus

	// pool and inventory are nil when they have to be made again.
	pool      *Pool
	inventory *Inventory
}

// NewCache returns an empty cache.
func NewCache(options Options) *Cache {
	options.Clock = cmp.Or[clock.PassiveClock](options.Clock, clock.RealClock{})
	allocated := newAllocatedIndex(options.WithoutShares)
	return &Cache{
		options: options, nodes: map[string]*cachedNode{}, claims: map[claimKey]*resourceapi.ResourceClaim{},
		allocated: allocated, changed: sets.New[string](), latest: newEmptySnapshot(allocated),
	}
}

// change returns a node's entry for the caller to change. The caller holds the mutex.
func (c *Cache) change(name string) *cachedNode {
	c.changed.Insert(name)
	if c.nodes[name] == nil {
		c.nodes[name] = &cachedNode{
			pods:   map[types.NamespacedName]*corev1.Pod{},
			slices: map[string]*resourceapi.ResourceSlice{},
			claims: sets.New[claimKey](),
		}
	}
	return c.nodes[name]
}

// forgetIfEmpty keeps the cache from growing while no snapshot is taken, as in a scheduler that does not lead.
func (c *Cache) forgetIfEmpty(name string) {
	if n := c.nodes[name]; n.object != nil || n.written != nil || len(n.pods)+len(n.slices)+len(n.claims) > 0 {
		return
	}
	delete(c.nodes, name)
	if _, listed := c.latest.positions[name]; !listed && name != "" {
		c.changed.Delete(name)
	}
}

// UpdateNode takes an event of a Node.
func (c *Cache) UpdateNode(old, node *corev1.Node) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	name := cmp.Or(node, old).Name
	c.change(name).object = node
	c.forgetIfEmpty(name)
}

// UpdatePod takes an event of a pod. Only pods that are bound and have not ended count.
func (c *Cache) UpdatePod(old, pod *corev1.Pod) {
	if old != nil && (pod == nil || pod.Spec.NodeName != old.Spec.NodeName) {
		c.setPod(old, false)
	}
	if pod != nil {
		c.setPod(pod, !workload.HasEnded(pod))
	}
}

func (c *Cache) setPod(pod *corev1.Pod, present bool) {
	if pod.Spec.NodeName == "" {
		return
	}
	c.changeStatus(pod.Spec.NodeName, func(n *cachedNode) {
		name := types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
		if present {
			n.pods[name] = pod
		} else {
			delete(n.pods, name)
		}
	})
}

// SetAgentStatus takes a node's GPUNode as [NewAgentStatus] has read it. The status is nil for
// one that is deleted or malformed.
func (c *Cache) SetAgentStatus(node string, status *AgentStatus) {
	c.changeStatus(node, func(n *cachedNode) {
		// A status keeps its address for as long as it says the same, since plans are cached by it.
		if status == nil || !status.Equal(n.written) {
			n.written, n.status = status, status
		}
	})
}

// changeStatus applies a change, and then checks whether the node's agent still runs.
func (c *Cache) changeStatus(name string, change func(*cachedNode)) {
	c.mutex.Lock()
	n := c.change(name)
	old := n.status
	change(n)
	switch {
	case c.agentRuns(n):
		n.status = n.written
	case n.status == n.written:
		n.status = n.written.withoutAgent(c.options.Clock.Now())
	}
	status := n.status
	if status != old {
		n.inventory = nil
	}
	c.forgetIfEmpty(name)
	c.mutex.Unlock()

	if status != old && c.options.OnStatusChange != nil {
		c.options.OnStatusChange(name, old, status)
	}
}

// agentRuns gives an agent that cannot be checked the benefit of the doubt.
func (c *Cache) agentRuns(n *cachedNode) bool {
	agent := n.written.Agent()
	return agent == nil || c.options.Unread.Pods ||
		schema.AgentRuns(agent, n.pods[types.NamespacedName{Namespace: agent.Namespace, Name: agent.Pod}])
}

// AgentStatus returns a node's latest status, or nil.
func (c *Cache) AgentStatus(node string) *AgentStatus {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if n := c.nodes[node]; n != nil {
		return n.status
	}
	return nil
}

// UpdateSlice takes an event of a ResourceSlice to which the DeviceTaintRules have been applied.
func (c *Cache) UpdateSlice(old, slice *resourceapi.ResourceSlice) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if old != nil {
		name := ptr.Deref(old.Spec.NodeName, "")
		n := c.change(name)
		delete(n.slices, old.Name)
		n.pool, n.inventory = nil, nil
		c.forgetIfEmpty(name)
	}
	if slice != nil {
		n := c.change(ptr.Deref(slice.Spec.NodeName, ""))
		n.slices[slice.Name], n.pool, n.inventory = slice, nil, nil
	}
}

// UpdateClaim takes an event of a ResourceClaim. The two differ in their UIDs if the informer
// has missed a deletion.
func (c *Cache) UpdateClaim(old, claim *resourceapi.ResourceClaim) {
	keyOf := func(claim *resourceapi.ResourceClaim) claimKey {
		return claimKey{types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}, claim.UID}
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if old != nil {
		c.setClaim(keyOf(old), nil)
	}
	if claim != nil {
		c.setClaim(keyOf(claim), claim)
	}
}

// SetClaimInFlight takes a claim with an allocation that a scheduler has made and not yet
// stored. The claim is nil once that allocation is stored or given up.
func (c *Cache) SetClaimInFlight(uid types.UID, claim *resourceapi.ResourceClaim) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.setClaim(claimKey{uid: uid}, claim)
}

func (c *Cache) setClaim(key claimKey, claim *resourceapi.ResourceClaim) {
	old := c.claims[key]
	c.allocated.replace(old, claim)
	delete(c.claims, key)
	if old != nil {
		for _, name := range nodesOf(old) {
			n := c.change(name)
			n.claims.Delete(key)
			n.inventory = nil
			c.forgetIfEmpty(name)
		}
	}
	if claim == nil || claim.Status.Allocation == nil {
		return
	}
	c.claims[key] = claim
	for _, name := range nodesOf(claim) {
		n := c.change(name)
		n.claims.Insert(key)
		n.inventory = nil
	}
}

// nodesOf names the nodes whose devices an allocated claim has. Another driver's pool need not
// be named after its node, but the allocator then selects that node by its name.
func nodesOf(claim *resourceapi.ResourceClaim) []string {
	var names []string
	for result := range GPUResults(claim) {
		names = append(names, result.Pool)
	}
	if selector := claim.Status.Allocation.NodeSelector; selector != nil && len(names) == 0 {
		for _, term := range selector.NodeSelectorTerms {
			for _, field := range term.MatchFields {
				if field.Operator == corev1.NodeSelectorOpIn {
					names = append(names, field.Values...)
				}
			}
		}
	}
	return slices.Compact(names)
}

// Snapshot returns the cluster as it is now.
func (c *Cache) Snapshot() *Snapshot {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if allocated := c.allocated.state(); len(c.changed) > 0 || allocated != c.latest.allocated {
		changes := make(map[string]*snapshotNode, len(c.changed))
		for name := range c.changed {
			changes[name] = c.freeze(name)
		}
		c.latest, c.changed = c.latest.with(changes, allocated), sets.New[string]()
	}
	return c.latest
}

// freeze returns an immutable copy of a node's entry, or nil if there is none.
func (c *Cache) freeze(name string) *snapshotNode {
	n := c.nodes[name]
	if n == nil {
		return nil
	}
	if n.pool == nil && len(n.slices) > 0 {
		n.pool = NewPool(name, slices.Collect(maps.Values(n.slices)))
	}
	if n.inventory == nil {
		n.inventory = &Inventory{Status: n.status, Pool: n.pool, Claims: c.claimsOf(n), Unread: c.options.Unread}
	}
	return &snapshotNode{name: name, object: n.object, pods: slices.Collect(maps.Values(n.pods)), inventory: n.inventory}
}

// claimsOf lists a node's claims by name. It leaves out an allocation in flight that is stored as well.
func (c *Cache) claimsOf(n *cachedNode) []*resourceapi.ResourceClaim {
	claims := make([]*resourceapi.ResourceClaim, 0, len(n.claims))
	for key := range n.claims {
		if claim := c.claims[key]; key.name.Name != "" || !c.isStored(n, claim) {
			claims = append(claims, claim)
		}
	}
	slices.SortFunc(claims, func(a, b *resourceapi.ResourceClaim) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return claims
}

// isStored also goes by the owner, since the claim for a pod's limits gets another UID when it is stored.
func (c *Cache) isStored(n *cachedNode, inFlight *resourceapi.ResourceClaim) bool {
	owner := metav1.GetControllerOfNoCopy(inFlight)
	isSame := func(stored *resourceapi.ResourceClaim) bool {
		other := metav1.GetControllerOfNoCopy(stored)
		return stored.UID == inFlight.UID || owner != nil && other != nil && owner.UID == other.UID
	}
	sameShare := func(a, b Result) bool {
		return a.Device == b.Device && ptr.Equal(a.ShareID, b.ShareID) && Holds(&a) == Holds(&b)
	}
	results := inFlight.Status.Allocation.Devices.Results
	for key := range n.claims {
		stored := c.claims[key]
		if key.name.Name != "" && isSame(stored) &&
			slices.EqualFunc(stored.Status.Allocation.Devices.Results, results, sameShare) {
			return true
		}
	}
	return false
}
