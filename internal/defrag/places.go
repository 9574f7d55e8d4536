package defrag

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/hold"
)

// Places returns what each node must keep for a plan's pods, in their order.
func Places(cluster *Cluster, plan *Plan) map[string][]hold.Place {
	places := map[string][]hold.Place{}
	for _, start := range plan.Starts {
		if len(places[start.Node]) == 0 {
			places[start.Node] = []hold.Place{{Workload: hold.WorkloadOf(start.Pod)}}
		}
		places[start.Node][0].Pods++
	}
	for _, move := range plan.Moves {
		place := hold.Place{Workload: hold.WorkloadOf(move.Pod), Pods: 1, Replaces: move.Pod.Name, From: move.Pod.Spec.NodeName}
		for _, earlier := range places[move.To] {
			if earlier.Workload == place.Workload {
				place.Pods++
			}
		}
		places[move.To] = append(places[move.To], place)
	}
	isVictim := func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(plan.Moves, func(m Move) bool { return m.Pod.UID == pod.UID })
	}
	for _, n := range cluster.Nodes {
		for i := range places[n.Name] {
			place := &places[n.Name][i]
			place.Pods += place.Workload.Count(slices.DeleteFunc(slices.Clone(n.Pods), isVictim))
		}
	}
	return places
}

// IsMakingRoomFor reports whether a plan for a workload is being carried out.
func (c *Cluster) IsMakingRoomFor(w hold.Workload) bool {
	return slices.ContainsFunc(c.Nodes, func(n *clusterstate.Node) bool {
		h := hold.Of(n.Object)
		return h != nil && h.Reason == hold.MakeRoom && h.For == w
	})
}
