package scorer

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
)

// nodeView is a node as a filter is shown it, with the pod's plan there. Preemption may have removed
// pods from it, and the framework may have added those that are nominated to it.
type nodeView struct {
	*clusterstate.Node
	plan placement.Plan
	// inventory is what Node was built from. Only its claims may differ from those of the snapshot.
	inventory *clusterstate.Inventory
	snapshot  *clusterstate.Snapshot

	hasNominees bool
	// displacesNominee is set if the pod could only take devices that a nominated pod needs.
	displacesNominee bool
}

func (c *cycle) viewOf(ctx context.Context, info fwk.NodeInfo) *nodeView {
	n := c.node(info.Node().Name)
	switch {
	case n == nil:
		plan := placement.Plan{Reason: placement.NoPlacementFound}
		return &nodeView{Node: newNode(info, nil), plan: plan, snapshot: c.snapshot}
	case c.isCached(n, info):
		return c.cachedView(n)
	case c.isReprieving():
		return c.reprieveView(ctx, n, info)
	}
	cached, _ := c.lastViews.Load(n) // Nil when absent.
	last, _ := cached.(*lastView)
	if last == nil || last.preempting != c.preempting || !slices.Equal(last.pods, info.GetPods()) {
		w := whatIf{cycle: c, node: n, tenancy: c.tenancyOf(n), snapshot: c.snapshot}
		last = &lastView{w.view(ctx, info), slices.Clone(info.GetPods()), c.preempting}
		c.lastViews.Store(n, last)
	}
	return last.view
}

// lastView spares the second of gpupack's filters from building the view that the first has.
type lastView struct {
	view       *nodeView
	pods       []fwk.PodInfo
	preempting bool
}

// isCached reports whether the node's state and plan in the caches are those of a NodeInfo.
func (c *cycle) isCached(n *nodeState, info fwk.NodeInfo) bool {
	return c.isLatest() && !c.preempting && !c.isReprieving() && n.isBuiltFrom(info)
}

func (c *cycle) cachedView(n *nodeState) *nodeView {
	return &nodeView{Node: n.Node, plan: *c.planOf(n), inventory: n.inventory, snapshot: c.snapshot}
}

func (c *cycle) tenancyOf(n *nodeState) *tenancy {
	cached, _ := c.tenancies.Load(n) // Nil when absent.
	t, _ := cached.(*tenancy)
	if t == nil {
		t = newTenancy(n.Object, n.Pods, n.inventory, c.planner.pods)
		c.tenancies.Store(n, t)
	}
	return t
}

// whatIf builds the view of a NodeInfo that is not the cached one.
type whatIf struct {
	*cycle
	node     *nodeState
	tenancy  *tenancy
	snapshot *clusterstate.Snapshot
}

func (w *whatIf) view(ctx context.Context, info fwk.NodeInfo) *nodeView {
	var pods, nominees []*corev1.Pod
	for _, pod := range podsOf(info) {
		// A gang's dry run adds its pods as they are in the queue.
		if pod.Spec.NodeName == "" && !w.preemption.hasPlaced(pod) {
			nominees = append(nominees, pod)
		} else {
			pods = append(pods, pod)
		}
	}
	var v *nodeView
	switch {
	case w.preempting || w.isReprieving():
		v = w.build(ctx, pods, w.tenancy.keptBy(pods, nominees, w.ownPods()))
	case w.isLatest() && slices.Equal(pods, w.node.Pods):
		v = w.cachedView(w.node)
	default:
		v = w.build(ctx, pods, w.tenancy.inventory)
	}
	// Nominees make no difference to a pod that gets no devices anyway.
	if len(nominees) > 0 && v.plan.Reason != placement.ClaimsUnsatisfiable {
		v = w.withNominees(ctx, v, nominees)
		v.hasNominees = true
	}
	return v
}

func (w *whatIf) build(ctx context.Context, pods []*corev1.Pod, inventory *clusterstate.Inventory) *nodeView {
	node := clusterstate.NewNode(w.tenancy.object, slices.Clip(pods), inventory)
	return &nodeView{Node: node, plan: w.plan(ctx, w.node, node), inventory: inventory, snapshot: w.snapshot}
}

// ownPods returns the pods that are to be placed. A claim that they name is not freed by evicting its other pods.
func (c *cycle) ownPods() []*corev1.Pod {
	if c.preemption != nil {
		return c.preemption.preemptors
	}
	return []*corev1.Pod{c.pod}
}
