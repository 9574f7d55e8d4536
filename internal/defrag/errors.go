package defrag

import (
	"fmt"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Cause is why there is no plan.
type Cause int

// The causes.
const (
	// NeverFits means that the target would not fit even if the nodes were empty.
	NeverFits Cause = iota
	// NodesHeld means that it could fit only with nodes that are held for others.
	NodesHeld
	// TooFewGPUs means that fewer GPUs are Free in all than are Needed. Moving pods frees none.
	TooFewGPUs
	// PodsStay means that the Staying pods are in the way on the nearest Node.
	PodsStay
	// NoPlace means that the Homeless pod, which is in the way on Node, has nowhere to go.
	NoPlace
	// TooManyMoves means that the plan has more Moves than [Policy.MaxMoves] allows.
	TooManyMoves
	// Undecided means that no plan was found or could be proved, though there may be one.
	Undecided
)

// NoPlanError says why no moves start a target, or empty a node. The Cause says which fields are set.
type NoPlanError struct {
	Cause Cause
	// Needed and Free are in GPUs.
	Needed, Free float64
	Node         string
	Staying      []StayingPod
	Homeless     *corev1.Pod
	Moves        int
}

// StayingPod is a pod that may not move.
type StayingPod struct {
	Pod *corev1.Pod
	// Reason is a clause such as "it has no controller that would replace it".
	Reason string
}

// maxNamedPods keeps an error short enough for an Event.
const maxNamedPods = 3

func (e *NoPlanError) Error() string {
	switch e.Cause {
	case NeverFits:
		return "it would not fit even if the nodes that it may use were empty"
	case NodesHeld:
		return "the nodes that it could use are held for others"
	case TooFewGPUs:
		gpus := func(count float64) string { return strconv.FormatFloat(count, 'f', -1, 64) }
		return fmt.Sprintf("too few GPUs are free in all: it needs %s, and the nodes have %s", gpus(e.Needed), gpus(e.Free))
	case PodsStay:
		var parts []string
		for _, s := range e.Staying[:min(len(e.Staying), maxNamedPods)] {
			parts = append(parts, fmt.Sprintf("%s stays on %s, since %s", nameOf(s.Pod), nodeOf(s.Pod), s.Reason))
		}
		if more := len(e.Staying) - maxNamedPods; more > 0 {
			parts = append(parts, fmt.Sprintf("and %d more cannot move", more))
		}
		return strings.Join(parts, "; ")
	case NoPlace:
		return fmt.Sprintf("%s would have to leave %s, and has no other place", nameOf(e.Homeless), e.Node)
	case TooManyMoves:
		if e.Moves == 1 {
			return "it takes a move, and no more are allowed"
		}
		return fmt.Sprintf("it takes %d moves, which is more than are allowed", e.Moves)
	default:
		return "no moves were found that are sure to work"
	}
}
