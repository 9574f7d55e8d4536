package defrag

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/workload"
)

// Room is a node on which a waiting pod fits once some pods have left.
type Room struct {
	Node string
	Pods []*corev1.Pod
	// Fewest is set if no smaller number of pods would do on any node.
	Fewest bool
}

// InTheWay returns the fewest pods whose end would let one fit on some of the nodes, or nil. They
// need neither a controller nor another place, so evicting them may not help. None is of higher
// priority or of the pod's own workload, tied to its node, opted out, or beyond its budget.
func (p *Planner) InTheWay(ctx context.Context, pod *corev1.Pod, mayUse func(*clusterstate.Node) bool) *Room {
	w := p.newWorld(ctx, &Target{Pods: []*corev1.Pod{pod}, Priority: p.priorityOf(pod)})
	w.onlyBudgets = true
	s, demands := w.newSearch(), []*demand{w.newDemand(pod, nil)}
	s.vanish, s.steps = true, quickSteps
	s.mayHost = func(site *site, _ *demand) bool { return mayUse(p.Nodes[site.index]) }
	s.mayLeave = func(r *resident) bool { return mayEnd(r) && firstReason(r, w.whyProtected, whyNoAllowance) == "" }
	o := s.oneByOne(demands, w.isProved)
	if o == nil || o.cost.moves == 0 {
		return nil
	}
	return &Room{
		Node:   o.placed[0].site.base.Name,
		Pods:   podsOf(o.victims()),
		Fewest: o.cost.moves <= max(s.leastMoves(demands), 1),
	}
}

// mayEnd is false of a pod that would come straight back, and of one that is only nominated to its site.
func mayEnd(r *resident) bool { return !workload.IsTiedToNode(r.pod) && r.pod.Spec.NodeName != "" }
