package defrag

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
)

// What each kind of work costs of a world's steps. Looking at one node or pod takes one.
const (
	stepsPerPlan    = 50
	stepsPerRebuild = 200
	stepsPerProof   = 4000
)

// nodeState is a site's node once some pods have left it, and then others have come. Apart from
// its caches it never changes, so a search goes back by restoring a pointer.
type nodeState struct {
	*clusterstate.Node
	freeShare int
	leaving   []*resident
	// arrivals has the target's pods, and then the replacements.
	arrivals []*demand

	plans               map[planKey]*placement.Plan
	clearances          map[*placement.Request]*clearances
	owners              []types.UID
	withoutReplacements *nodeState
}

type planKey struct {
	request *placement.Request
	owner   types.UID
}

func newNodeState(n *clusterstate.Node) *nodeState {
	return &nodeState{Node: n, freeShare: n.Free().FreeShare()}
}

func (n *nodeState) hasReplica(owner types.UID) bool {
	if n.owners == nil {
		n.owners = make([]types.UID, len(n.Pods))
		for i, pod := range n.Pods {
			n.owners[i] = workload.ReplicaOwner(pod)
		}
	}
	return slices.Contains(n.owners, owner)
}

// planOn returns what the scheduler would give a pod on a node, or nil if the pod does not fit.
func (w *world) planOn(n *nodeState, d *demand) *placement.Plan {
	w.steps--
	resources := d.request.Resources()
	if resources.MilliCPU > max(n.Free().CPU, 0) || resources.Memory > max(n.Free().Memory, 0) ||
		d.rules.conflictsWith(n.Pods) {
		return nil
	}
	key := planKey{request: d.request}
	if d.owner != "" && n.hasReplica(d.owner) {
		key.owner = d.owner
	}
	if plan, known := n.plans[key]; known {
		return plan
	}
	w.steps -= stepsPerPlan
	if n.plans == nil {
		n.plans = map[planKey]*placement.Plan{}
	}
	n.plans[key] = nil
	plan := d.request.PlanReplica(w.ctx, n.Node, placement.Strategy{}, key.owner)
	if plan.Reason == placement.Fits && len(d.request.Insufficient(n.Node)) == 0 {
		n.plans[key] = &plan
	}
	return n.plans[key]
}

// with returns the node with one more pod, or nil if that does not fit.
func (w *world) with(n *nodeState, d *demand) *nodeState {
	plan := w.planOn(n, d)
	if plan == nil {
		return nil
	}
	w.steps -= stepsPerRebuild
	next := newNodeState(d.request.Assume(n.Node, d.pod, plan))
	next.leaving, next.arrivals = n.leaving, append(slices.Clip(n.arrivals), d)
	return next
}

// rebuild returns a site's node with other pods leaving and arriving, or nil if those do not fit.
// It starts from the base, since the GPUs that a pod gets depend on who has left before.
func (w *world) rebuild(s *site, leaving []*resident, arrivals []*demand) *nodeState {
	w.steps -= stepsPerRebuild
	n := newNodeState(s.base.Without(podsOf(leaving)...))
	n.leaving = leaving
	for _, d := range arrivals {
		if n = w.with(n, d); n == nil {
			return nil
		}
	}
	return n
}

// after returns a site's node once more victims have left it and one more pod has come, or nil.
func (w *world) after(s *site, n *nodeState, victims []*resident, d *demand) *nodeState {
	if len(victims) == 0 {
		return w.with(n, d)
	}
	return w.rebuild(s, slices.Concat(n.leaving, victims), append(slices.Clip(n.arrivals), d))
}

func podsOf(residents []*resident) []*corev1.Pod {
	pods := make([]*corev1.Pod, len(residents))
	for i, r := range residents {
		pods[i] = r.pod
	}
	return pods
}
