package scorer

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
)

// parallelFrom is the number of nodes to plan from which goroutines are faster.
const parallelFrom = 64

// planCache has the model of each node in the scheduler's snapshot, and its plan for the
// latest pod. A cycle rebuilds only the nodes that have changed. If its pod asks for the
// same as the last, it also plans only those.
//
// Only the start of a cycle writes to the cache, and cycles do not overlap.
type planCache struct {
	parallelizer fwk.Parallelizer
	// nodes is in the order of the scheduler's snapshot.
	nodes  []*nodeState
	byName map[string]*nodeState
}

// nodeState is one node of a planCache.
type nodeState struct {
	name string
	// info, podInfos and inventory are what Host.Node was built from.
	info      fwk.NodeInfo
	podInfos  []fwk.PodInfo
	inventory *clusterstate.Inventory

	placement.Host
	// overstated, groups and replicaOwners are read from Host.Node once, since each cycle needs them.
	overstated bool
	// groups has the group of each pod.
	groups []workload.GroupKey
	// replicaOwners has the ReplicaSets and StatefulSets that have GPU pods here.
	replicaOwners []types.UID

	// plannedFor is what Host.Plan was made for.
	plannedFor planKey
	penalties  penalties
}

// planKey is all that a plan depends on, apart from the node.
type planKey struct {
	request  *placement.Request
	strategy placement.Strategy
	// replicaOwner is the ReplicaSet or StatefulSet whose other pods the pod keeps apart from.
	replicaOwner types.UID
}

// on returns the key for one node. Most nodes have none of the owner's pods, and their
// plans then serve the next workload too.
func (k planKey) on(n *nodeState) planKey {
	if k.replicaOwner != "" && !slices.Contains(n.replicaOwners, k.replicaOwner) {
		k.replicaOwner = ""
	}
	return k
}

func (k planKey) plan(ctx context.Context, node *clusterstate.Node) placement.Plan {
	if k.replicaOwner == "" {
		return k.request.Plan(ctx, node, k.strategy)
	}
	return k.request.PlanReplica(ctx, node, k.strategy, k.replicaOwner)
}

// update follows the scheduler's nodes, and returns those that it had to rebuild. The pods
// are the scheduler's rather than the snapshot's, because they include assumed ones.
func (p *planCache) update(infos []fwk.NodeInfo, snapshot *clusterstate.Snapshot) (rebuilt []*nodeState) {
	if !slices.EqualFunc(p.nodes, infos, func(n *nodeState, info fwk.NodeInfo) bool { return n.info == info }) {
		p.relist(infos)
	}
	for _, n := range p.nodes {
		if inventory := snapshot.Inventory(n.name); inventory != n.inventory || !n.isBuiltFrom(n.info) {
			n.rebuild(inventory)
			rebuilt = append(rebuilt, n)
		}
	}
	return rebuilt
}

func (p *planCache) relist(infos []fwk.NodeInfo) {
	known := p.byName
	p.nodes, p.byName = make([]*nodeState, len(infos)), make(map[string]*nodeState, len(infos))
	for i, info := range infos {
		name := info.Node().Name
		n := known[name]
		if n == nil {
			n = &nodeState{name: name}
		}
		n.info, p.nodes[i], p.byName[name] = info, n, n
	}
}

// isBuiltFrom compares the objects themselves. A NodeInfo's generation cannot tell, since
// a gang's cycle restores it after adding a pod.
func (n *nodeState) isBuiltFrom(info fwk.NodeInfo) bool {
	return n.Node != nil && n.Object == info.Node() && slices.Equal(n.podInfos, info.GetPods())
}

func (n *nodeState) rebuild(inventory *clusterstate.Inventory) {
	n.podInfos, n.inventory = slices.Clone(n.info.GetPods()), inventory
	n.Host, n.plannedFor = placement.Host{Node: newNode(n.info, inventory)}, planKey{}
	n.overstated, n.groups, n.replicaOwners = n.Overstated(), n.groups[:0], n.replicaOwners[:0]
	for _, pod := range n.Pods {
		n.groups = append(n.groups, workload.GroupKeyOf(pod))
		owner := workload.ReplicaOwner(pod)
		if owner != "" && !slices.Contains(n.replicaOwners, owner) && workload.AsksForDevices(pod) {
			n.replicaOwners = append(n.replicaOwners, owner)
		}
	}
}

func newNode(info fwk.NodeInfo, inventory *clusterstate.Inventory) *clusterstate.Node {
	pods := make([]*corev1.Pod, len(info.GetPods()))
	for i, pod := range info.GetPods() {
		pods[i] = pod.GetPod()
	}
	return clusterstate.NewNode(info.Node(), pods, inventory)
}

// planAll gives every node a plan for the key. Those that it does not reach before the
// context ends get NoPlacementFound.
func (p *planCache) planAll(ctx context.Context, key planKey) {
	var stale []*nodeState
	for _, n := range p.nodes {
		if key := key.on(n); n.plannedFor != key {
			stale = append(stale, n)
			n.plannedFor, n.Plan = key, placement.Plan{Reason: placement.NoPlacementFound}
		}
	}
	plan := func(i int) { stale[i].Plan = stale[i].plannedFor.plan(ctx, stale[i].Node) }
	if len(stale) >= parallelFrom {
		p.parallelizer.Until(ctx, len(stale), plan, PackName)
		return
	}
	for i := range stale {
		plan(i)
	}
}

// planOn says what a pod would get on a node. The node may be a copy from which
// preemption has removed pods, or to which nominated pods were added.
func (p *planCache) planOn(ctx context.Context, info fwk.NodeInfo, key planKey) (*clusterstate.Node, placement.Plan) {
	n := p.byName[info.Node().Name]
	if n == nil {
		return newNode(info, nil), placement.Plan{Reason: placement.NoPlacementFound}
	}
	node := n.Node
	key = key.on(n)
	if !n.isBuiltFrom(info) {
		node = newNode(info, n.inventory)
	} else if n.plannedFor == key {
		return node, n.Plan
	}
	return node, key.plan(ctx, node)
}

// nodeObject returns the named Node, or nil.
func (p *planCache) nodeObject(name string) *corev1.Node {
	if n := p.byName[name]; n != nil {
		return n.Object
	}
	return nil
}
