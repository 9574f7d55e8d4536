package allocator

// LastResort names GPUs that are handed out only when the others will not do, such as
// those that a process outside Kubernetes is using. The zero value names none.
type LastResort struct {
	GPUs Set
	// NeedsNVLink is set for a pod that cannot run on unlinked GPUs. The others
	// then will not do if only these give it an NVLinked set.
	NeedsNVLink bool
}

// withoutLastResort returns the candidates that are no last resort, or all if there are no others.
func (n *Node) withoutLastResort(candidates Set) Set {
	if others := candidates &^ n.LastResort; others != 0 {
		return others
	}
	return candidates
}

// LastResortCost returns what taking some of the node's GPUs, or a part of each, adds to a cost.
// Place includes it for the GPUs that it chooses, but does not know where slots lie.
func (n *Node) LastResortCost(gpus Set) Cost {
	return Cost{lastResorts: int16((gpus & n.LastResort).Len())}
}
