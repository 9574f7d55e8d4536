package scorer

import (
	"context"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/victims"
)

// maxWork bounds the search for fewer victims on further nodes, to about 0.2 s of CPU. A plan counts
// once for each pod of its node. A node whose victims might break fewer budgets, or have a lower
// priority, is searched all the same.
const maxWork = 1 << 16

const (
	reasonDearer    = "node(s) had no cheaper victims"
	reasonNoVictims = "node(s) had no pod whose eviction would help"
	reasonReleasing = "waiting for the claims of pods that have ended to be deallocated"
)

func mayPreempt(pod *corev1.Pod) bool {
	return ptr.Deref(pod.Spec.PreemptionPolicy, "") != corev1.PreemptNever
}

// PostFilter is upstream's, and then gets the pod ready for upstream's preemption, which runs next.
func (p *devicesPlugin) PostFilter(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, statuses fwk.NodeToStatusReader,
) (*fwk.PostFilterResult, *fwk.Status) {
	result, status := p.DRAPlugin.PostFilter(ctx, state, pod, statuses)
	c := readCycle(state)
	if c != nil {
		c.postponeShapeIfRoomIsKept(ctx)
		if waits := c.waitForKeptPlace(); waits != nil && status.IsRejected() {
			return result, waits
		}
	}
	switch {
	case c == nil || status.Code() != fwk.Unschedulable || !c.mayTakeDevices() || !mayPreempt(pod):
		return result, status
	case len(status.Reasons()) > 0:
		// Upstream has released one of the pod's own claims, so it may fit without victims.
		return result, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, status.Reasons()...)
	}
	c.preempting = true
	if node := p.nodeToWaitFor(ctx, state, statuses); node != "" {
		nominating := &fwk.NominatingInfo{NominatingMode: fwk.ModeOverride, NominatedNodeName: node}
		return &fwk.PostFilterResult{NominatingInfo: nominating}, fwk.NewStatus(fwk.Success, reasonReleasing)
	}
	c.planner.preemptor = &podPreemption{cycle: c}
	return result, status
}

// nodeToWaitFor names a node that the pod fits once the claims of pods that have gone are deallocated.
// Upstream waits only for the pods, and would then evict others or end the nomination.
func (p *devicesPlugin) nodeToWaitFor(ctx context.Context, state fwk.CycleState, statuses fwk.NodeToStatusReader) string {
	c := readCycle(state)
	var own, others []*nodeState
	for _, n := range c.planner.nodesReleasingClaims() {
		if c.planner.isNominated(c.pod, n.name) {
			own = append(own, n)
		} else {
			others = append(others, n)
		}
	}
	// A pod that could evict nobody needs no nomination, and leaves such room to those before it.
	if len(others) > 0 && p.hasVictims(c, statuses) {
		own = append(own, others...)
	}
	for _, n := range own {
		if p.handle.RunFilterPluginsWithNominatedPods(ctx, state, c.pod, n.info).IsSuccess() {
			return n.name
		}
	}
	return ""
}

// hasVictims reports whether upstream's preemption would try some node that has a pod of lower priority.
func (p *devicesPlugin) hasVictims(c *cycle, statuses fwk.NodeToStatusReader) bool {
	all := p.handle.SnapshotSharedLister().NodeInfos()
	nodes, _ := statuses.NodesForStatusCode(all, fwk.Unschedulable) // Nil on an error.
	return slices.ContainsFunc(nodes, func(node fwk.NodeInfo) bool {
		return slices.ContainsFunc(node.GetPods(), func(info fwk.PodInfo) bool { return c.outranks(info.GetPod()) })
	})
}

func (c *cycle) outranks(pod *corev1.Pod) bool {
	return c.planner.upstream.VictimPriority(pod) < schedulinghelpers.PodPriority(c.pod)
}

func (c *cycle) newVictimFinder(budgets []*policyv1.PodDisruptionBudget) *victimFinder {
	return c.planner.newVictimFinder(c.ownPods(), c.outranks, budgets, func() []fwk.PodInfo {
		var pods []fwk.PodInfo
		for _, n := range c.nodes() {
			pods = append(pods, n.podInfos...)
		}
		return pods
	})
}

// podPreemption is the [Preemptor] of a pod that belongs to no gang.
type podPreemption struct {
	cycle *cycle

	mutex  sync.Mutex
	finder *victimFinder
	// node has the cheapest victims so far.
	node    string
	price   price
	victims sets.Set[types.UID]
	work    int
}

var _ Preemptor = (*podPreemption)(nil)

// CheapestNode implements [Preemptor].
func (p *podPreemption) CheapestNode() string { return p.node }

// endPreemption remembers the victims that the last pod has chosen, if any.
func (p *planner) endPreemption() {
	if last := p.preemptor; last != nil && last.node != "" {
		p.victims.Add(last.cycle.pod.UID, last.victims)
	}
	p.preemptor, p.preemption = nil, nil
}

// ChooseVictims implements [Preemptor].
func (p *podPreemption) ChooseVictims(
	ctx context.Context, info fwk.NodeInfo, budgets []*policyv1.PodDisruptionBudget, dryRun DryRun,
) ([]*corev1.Pod, *fwk.Status) {
	c, anyPod := p.cycle, func(*corev1.Pod) bool { return true }
	n := c.node(info.Node().Name)
	if n == nil || !slices.ContainsFunc(n.Pods, c.outranks) {
		return dryRun(anyPod)
	}
	if !p.isWorthSearching(n) {
		return nil, fwk.NewStatus(fwk.Unschedulable, reasonDearer)
	}
	candidates := p.finderFor(budgets).on(ctx, n.Node, n.podInfos, n.inventory)
	choice, mayImprove := p.search(ctx, n, candidates)
	if !mayImprove {
		return nil, fwk.NewStatus(fwk.Unschedulable, reasonDearer)
	}
	chosen, mayEvict := uidsOf(choice.evicted), anyPod
	if choice.found {
		mayEvict = func(pod *corev1.Pod) bool { return chosen.Has(pod.UID) }
	}
	pods, status := dryRun(mayEvict)
	// The model knows neither of ports and affinity, nor of other drivers' devices.
	if status.IsRejected() && choice.found {
		pods, status = dryRun(anyPod)
	}
	switch {
	case !status.IsSuccess():
		return nil, status
	case len(pods) == 0:
		return nil, fwk.NewStatus(fwk.Unschedulable, reasonNoVictims)
	}
	p.offer(n.name, slices.DeleteFunc(slices.Clone(candidates.potential), func(v *potentialVictim) bool {
		return !slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return pod.UID == v.pods[0].UID })
	}))
	return pods, nil
}

func (p *podPreemption) finderFor(budgets []*policyv1.PodDisruptionBudget) *victimFinder {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.finder == nil {
		p.finder = p.cycle.newVictimFinder(budgets)
	}
	return p.finder
}

// isWorthSearching is true of every node until the work is used up.
func (p *podPreemption) isWorthSearching(n *nodeState) bool {
	p.mutex.Lock()
	hasWork, best := p.node == "" || p.work < maxWork, p.price
	p.mutex.Unlock()
	// A nominee's victims may be leaving.
	if hasWork || len(p.cycle.planner.handle.NominatedPodsForNode(n.name)) > 0 {
		return true
	}
	return slices.ContainsFunc(n.Pods, func(pod *corev1.Pod) bool {
		priority := p.cycle.planner.upstream.VictimPriority(pod)
		return pod.DeletionTimestamp != nil || victims.CostOf(pod, priority).CompareRank(best.Cost) < 0
	})
}

// search returns the node's cheapest victims by the model. It reports false if those of an earlier node cost no more.
func (p *podPreemption) search(ctx context.Context, n *nodeState, candidates *nodeVictims) (victimChoice, bool) {
	query := victimQuery{pods: []arrival{{p.cycle.pod, p.cycle.request}}}
	p.mutex.Lock()
	if p.node != "" {
		query.toBeat = new(p.price)
	}
	p.work += len(n.Pods)
	p.mutex.Unlock()
	isCheaper := func(price price) bool { return query.toBeat == nil || price.compare(*query.toBeat) < 0 }
	if !slices.ContainsFunc(candidates.potential, func(v *potentialVictim) bool { return isCheaper(v.price) }) {
		return victimChoice{}, false
	}
	choice := candidates.cheapest(ctx, query)
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.work += choice.plans * len(n.Pods)
	return choice, !choice.found || isCheaper(choice.price)
}

// offer keeps a node's victims if they are the cheapest so far.
func (p *podPreemption) offer(node string, evicted []*potentialVictim) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if price := priceOfAll(evicted); p.node == "" || price.compare(p.price) < 0 {
		p.node, p.price, p.victims = node, price, uidsOf(evicted)
	}
}

func uidsOf(evicted []*potentialVictim) sets.Set[types.UID] {
	uids := sets.New[types.UID]()
	for _, v := range evicted {
		for _, pod := range v.pods {
			uids.Insert(pod.UID)
		}
	}
	return uids
}
