package scorer

import (
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// podHolds is what the nodes' holds mean for one pod.
type podHolds struct {
	// workload is the pod's if some hold has a place for it, and else zero.
	workload hold.Workload
	// keptPlaces names the nodes that keep a place for it as a moved pod's replacement.
	keptPlaces sets.Set[string]
	// outranked names the nodes whose held room it may take, thanks to its priority.
	outranked sets.Set[string]
	// isPlanned is set if a plan of moves has a place that is open to it.
	isPlanned bool
}

func holdsFor(pod *corev1.Pod, held sets.Set[*nodeState]) podHolds {
	if len(held) == 0 {
		return podHolds{}
	}
	holds := podHolds{keptPlaces: sets.New[string](), outranked: sets.New[string]()}
	own, priority := hold.WorkloadOf(pod), schedulinghelpers.PodPriority(pod)
	for n := range held {
		if n.hold.HasPlaceFor(own) {
			holds.workload = own
		}
		place := n.hold.OpenPlace(own, n.Pods)
		holds.isPlanned = holds.isPlanned || place != nil && n.hold.Reason != hold.Reserve
		switch {
		case place != nil && place.Replaces != "":
			holds.keptPlaces.Insert(n.name)
		case place == nil && priority > n.hold.Priority && n.hold.Closes(math.MinInt32, n.Pods):
			holds.outranked.Insert(n.name)
		}
	}
	return holds
}

// policyFor makes a plan's pod take the GPUs that the plan was proved with. On others it could leave
// the pods after it no room.
func (h *podHolds) policyFor(wanted allocator.Policy) allocator.Policy {
	if h.isPlanned {
		return allocator.BestFit
	}
	return wanted
}

// nodeWithComingPlace returns a node that keeps a place for the pod as a replacement, but on which
// pods must first end or arrive. It returns nil if there is none.
func (c *cycle) nodeWithComingPlace() *nodeState {
	isEnding := func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil }
	for n := range c.planner.nodes.held {
		if n.hold.AwaitsReplacement(c.holds.workload, n.Pods) &&
			(!c.holds.keptPlaces.Has(n.name) || slices.ContainsFunc(n.Pods, isEnding)) {
			return n
		}
	}
	return nil
}

// waitForKeptPlace keeps a replacement from preempting, since a move must cost no other pod its room.
// It returns nil for any other pod.
func (c *cycle) waitForKeptPlace() *fwk.Status {
	n := c.nodeWithComingPlace()
	if n == nil {
		return nil
	}
	// The filters that rejected the pod may not ask for a retry when the hold ends.
	c.planner.watcher.retryOnChange(n.Node, c.pod)
	return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, "a place is kept for it on "+n.name)
}

// statusHeld is unresolvable, since preempting pods does not end a hold.
func statusHeld() *fwk.Status { return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonHeld) }

func isHeldAgainst(pod *corev1.Pod, info fwk.NodeInfo) bool {
	h := hold.Of(info.Node())
	return h != nil && !h.Admits(pod, info.Node().Name, podsOf(info))
}

func (s *shape) isHeldOff(info fwk.NodeInfo) bool {
	h := hold.Of(info.Node())
	if h == nil {
		return false
	}
	pods := podsOf(info)
	return h.Closes(s.priority, pods) && h.OpenPlace(s.workload, pods) == nil
}

// withKeptPlace sends a replacement to its place, whatever it would prefer. Anywhere else it could
// undo the move, or take a place that was proved for another.
func (c *cycle) withKeptPlace(nodes []fwk.NodeInfo) []fwk.NodeInfo {
	hasPlace := func(node fwk.NodeInfo) bool { return c.holds.keptPlaces.Has(node.Node().Name) }
	if len(c.holds.keptPlaces) == 0 || !slices.ContainsFunc(nodes, hasPlace) {
		return nodes
	}
	return slices.DeleteFunc(slices.Clone(nodes), func(node fwk.NodeInfo) bool { return !hasPlace(node) })
}

// missedHold reports whether a node has got a hold for a plan since the cycle read it. The pod is
// assumed on the node by now, so a later hold is not accepted until the pod is bound.
func (c *cycle) missedHold(name string) bool {
	latest, err := c.planner.watcher.nodes.Get(name)
	// A gang's pod that fails this late would leave the others to start without it.
	if err != nil || c.inGang {
		return false
	}
	h, n := hold.Of(latest), c.node(name)
	return h != nil && h.Reason != hold.Reserve && n != nil && (n.hold == nil || n.hold.ID != h.ID)
}

// holdChanged leaves out renewals.
func holdChanged(_ *corev1.Pod, old, node *corev1.Node) bool {
	return old == nil || node == nil || !hold.Of(old).KeepsSameRoom(hold.Of(node))
}

// releaseOwnersOfPlaces releases the pods that a node's hold has a place for, if their shape is from before that.
func (u *backlogUpdate) releaseOwnersOfPlaces(w *waitingShape, node *corev1.Node) {
	h := hold.Of(node)
	if h == nil || w.workload != (hold.Workload{}) {
		return
	}
	for _, pod := range slices.Clone(w.pods) {
		if h.HasPlaceFor(hold.WorkloadOf(pod.Pod)) {
			u.release(pod)
		}
	}
}
