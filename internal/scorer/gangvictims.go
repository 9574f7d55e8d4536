package scorer

import (
	"context"
	"hash/maphash"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
)

// reasonChosenVictim is seen only by upstream's dry run.
const reasonChosenVictim = "node(s) had a pod that is cheaper to evict than others"

// gangPreemption follows upstream's dry run for a gang that does not fit.
//
// The dry run removes every pod of lower priority from the cluster, places the gang once,
// and then reprieves the pods that still fit. Packing would see only empty nodes then. So
// this remembers each node's pods, and tells which of them placing a pod there would evict.
// The filters later refuse to reprieve those, and allocate the gang's claims beside the others.
type gangPreemption struct {
	*jobVictims
	planner    *planner
	preemptors []*corev1.Pod
	budgets    []*policyv1.PodDisruptionBudget
	// before has each node as it was before the dry run.
	before map[string]*nodeBefore
	// requests has that of each pod whose cycle has begun, from before its claims were allocated.
	requests map[types.UID]*placement.Request

	// The dry run's first cycle sets the finder.
	finder *victimFinder
	// chosen has the victims of the pods that are placed on each node. It is settled once all have been.
	chosen  map[string]sets.Set[types.UID]
	settled bool
	// allocatable has each allocationKey for which upstream's allocator has found devices.
	allocatable sync.Map
	// reprieved has the states of nodes in which all of the gang's pods there have been filtered again.
	reprieved sets.Set[reprieveKey]
}

type allocationKey struct {
	request *placement.Request
	node    *clusterstate.Node
}

// reprieveKey has a hash of the pods that are bound to a node.
type reprieveKey struct {
	node string
	pods uint64
}

type nodeBefore struct {
	object *corev1.Node
	pods   []fwk.PodInfo
	// inventory is that of the dry run's first cycle. freed has those of its claims that go with the victims.
	inventory *clusterstate.Inventory
	freed     sets.Set[types.UID]
	// emptied is latest without those claims.
	latest, emptied *clusterstate.Inventory
}

// PodGroupPostFilter runs just before upstream's preemption, and leaves the gang to that unless it has preempted already.
func (p *packPlugin) PodGroupPostFilter(
	_ context.Context, _ fwk.PodGroupCycleState, gang fwk.PodGroupInfo, _ fwk.PodGroupSchedulingFunc,
) (*fwk.PodGroupPostFilterResult, *fwk.Status) {
	pods := gang.GetUnscheduledPods()
	if p.planner.awaitsClaims(pods) {
		kept := &fwk.PodGroupPostFilterResult{NominatingInfos: nominationsOf(pods)}
		return kept, fwk.NewStatus(fwk.Success, reasonReleasing)
	}
	nodes, err := p.handle.SnapshotSharedLister().NodeInfos().List()
	if err != nil {
		return nil, fwk.AsStatus(err)
	}
	budgets, err := p.planner.budgets.List(labels.Everything())
	if err != nil {
		return nil, fwk.AsStatus(err)
	}
	g := &gangPreemption{
		planner: p.planner, preemptors: pods, budgets: budgets,
		before: make(map[string]*nodeBefore, len(nodes)), requests: map[types.UID]*placement.Request{},
		reprieved: sets.New[reprieveKey](),
	}
	g.jobVictims = newJobVictims(g.find)
	for _, node := range nodes {
		g.before[node.Node().Name] = &nodeBefore{object: node.Node(), pods: slices.Clone(node.GetPods())}
	}
	p.planner.preemption = g
	return nil, fwk.NewStatus(fwk.Unschedulable)
}

// awaitsClaims reports whether the claims of some victims of a gang are yet to be deallocated. Upstream
// waits only for the pods.
func (p *planner) awaitsClaims(gang []*corev1.Pod) bool {
	return slices.ContainsFunc(p.nodesReleasingClaims(), func(n *nodeState) bool {
		return slices.ContainsFunc(gang, func(pod *corev1.Pod) bool { return pod.Status.NominatedNodeName == n.name })
	})
}

func nominationsOf(pods []*corev1.Pod) map[types.NamespacedName]*fwk.NominatingInfo {
	nominations := make(map[types.NamespacedName]*fwk.NominatingInfo, len(pods))
	for _, pod := range pods {
		nominations[types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}] = &fwk.NominatingInfo{
			NominatingMode: fwk.ModeOverride, NominatedNodeName: pod.Status.NominatedNodeName,
		}
	}
	return nominations
}

// startCycle finds the victims of the gang's pods that have been placed so far.
func (g *gangPreemption) startCycle(ctx context.Context, nodes []fwk.NodeInfo, snapshot *clusterstate.Snapshot) {
	if g.finder == nil {
		g.start(nodes, snapshot)
	}
	clear(g.placed)
	for _, node := range nodes {
		for _, info := range node.GetPods() {
			if pod := info.GetPod(); g.hasPlaced(pod) {
				g.place(node.Node().Name, arrival{pod, g.requests[pod.UID]})
			}
		}
	}
	g.chooseVictims(ctx)
}

// start takes the pods that the nodes have lost for the potential victims.
func (g *gangPreemption) start(nodes []fwk.NodeInfo, snapshot *clusterstate.Snapshot) {
	left := sets.New[types.UID]()
	var all []fwk.PodInfo
	for _, node := range nodes {
		staying, before := podsOf(node), g.before[node.Node().Name]
		for _, pod := range staying {
			left.Insert(pod.UID)
		}
		all = append(all, before.pods...)
		before.inventory, before.freed = snapshot.Inventory(node.Node().Name), sets.New[types.UID]()
		t := newTenancy(before.object, podsIn(before.pods), before.inventory, g.planner.pods)
		kept := t.keptBy(staying, g.preemptors).Claims
		for _, claim := range t.inventory.Claims {
			if !slices.Contains(kept, claim) {
				before.freed.Insert(claim.UID)
			}
		}
	}
	isVictim := func(pod *corev1.Pod) bool { return !left.Has(pod.UID) }
	g.finder = g.planner.newVictimFinder(g.preemptors, isVictim, g.budgets, func() []fwk.PodInfo { return all })
}

func (g *gangPreemption) find(ctx context.Context, name string) *nodeVictims {
	before := g.before[name]
	node := clusterstate.NewNode(before.object, podsIn(before.pods), before.inventory)
	return g.finder.on(ctx, node, before.pods, before.inventory)
}

// withoutVictims returns a node's inventory once all potential victims have gone. Its address changes only with it.
func (g *gangPreemption) withoutVictims(node string, inventory *clusterstate.Inventory) *clusterstate.Inventory {
	before := g.before[node]
	if before == nil || len(before.freed) == 0 || inventory == nil {
		return inventory
	}
	if before.latest != inventory {
		isFreed := func(claim *resourceapi.ResourceClaim) bool { return before.freed.Has(claim.UID) }
		kept := slices.DeleteFunc(slices.Clone(inventory.Claims), isFreed)
		before.latest, before.emptied = inventory, inventory.WithClaims(kept)
	}
	return before.emptied
}

// hasPlaced reports whether a pod on a node is one of the gang's in the dry run. A nil preemption has none.
func (g *gangPreemption) hasPlaced(pod *corev1.Pod) bool {
	return g != nil && g.requests[pod.UID] != nil
}

func (g *gangPreemption) place(node string, a arrival) {
	g.placed[node], g.settled = append(g.placed[node], a), false
}

func (g *gangPreemption) chooseVictims(ctx context.Context) {
	g.chosen, g.evicted = map[string]sets.Set[types.UID]{}, sets.New[*disruptionUnit]()
	for _, node := range slices.Sorted(maps.Keys(g.placed)) {
		evicted := g.choose(ctx, node, g.placed[node]).evicted
		g.chosen[node] = uidsOf(evicted)
		for _, v := range evicted {
			g.evicted.Insert(v.disruptionUnit)
		}
	}
}

// hasChosenVictim reports whether the dry run has put back a pod that is to be evicted.
func (g *gangPreemption) hasChosenVictim(ctx context.Context, node fwk.NodeInfo) bool {
	if !g.settled {
		g.settled = true
		g.chooseVictims(ctx)
		for name, pods := range g.placed {
			for _, a := range pods {
				g.planner.victims.Add(a.pod.UID, g.chosen[name])
			}
		}
	}
	chosen := g.chosen[node.Node().Name]
	return slices.ContainsFunc(node.GetPods(), func(info fwk.PodInfo) bool { return chosen.Has(info.GetPod().UID) })
}

// isReprieving reports whether a gang's dry run is filtering the pod again, to see whom it can spare.
func (c *cycle) isReprieving() bool { return c.reprieves != nil }

// reprieveView shows the node with the claims of the pods that are back, and with those that the gang's
// earlier pods have just been allocated. The dry run asks again for each victim of any other node.
func (c *cycle) reprieveView(ctx context.Context, n *nodeState, info fwk.NodeInfo) *nodeView {
	var key uint64
	g, state, earlier := c.preemption, reprieveKey{node: n.name}, 0
	for _, podInfo := range info.GetPods() {
		pod := podInfo.GetPod()
		hash := maphash.String(c.planner.seed, string(pod.UID))
		key += hash
		if g.hasPlaced(pod) {
			earlier++
		} else if pod.Spec.NodeName != "" {
			state.pods += hash
		}
	}
	if earlier == len(g.placed[n.name])-1 {
		g.reprieved.Insert(state)
	}
	c.skipsReserve = g.reprieved.Has(state)
	if c.reprieves[key] == nil {
		snapshot, before := c.planner.watcher.cache.Snapshot(), g.before[n.name]
		t := newTenancy(before.object, podsIn(before.pods), snapshot.Inventory(n.name), c.planner.pods)
		w := whatIf{cycle: c, node: n, tenancy: t, snapshot: snapshot}
		c.reprieves[key] = w.view(ctx, info)
	}
	return c.reprieves[key]
}

// allocationKeyOf reports false unless the allocator's answer on the view holds for the gang's like pods too.
// The dry run filters all nodes for each pod, and that would otherwise be most of its work.
func (c *cycle) allocationKeyOf(v *nodeView) (allocationKey, bool) {
	if c.preemption == nil || c.isReprieving() || c.request.HasAllocatedClaim() {
		return allocationKey{}, false
	}
	return allocationKey{c.request, v.Node}, !c.request.SelectsNonLocalDevices()
}
