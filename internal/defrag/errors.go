package defrag

import (
	"fmt"
	"math"
	"slices"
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
		message := fmt.Sprintf("too few GPUs are free in all: it needs %s, and the nodes have %s", gpus(e.Needed), gpus(e.Free))
		if e.Free != math.Trunc(e.Free) {
			message += " with the unused parts of GPUs"
		}
		return message
	case PodsStay:
		return describeStaying(e.Staying)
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

func gpus(count float64) string { return strconv.FormatFloat(math.Round(count*100)/100, 'f', -1, 64) }

// describeStaying names one pod for each node and reason.
func describeStaying(staying []StayingPod) string {
	var parts []string
	for len(staying) > 0 && len(parts) < maxNamedPods {
		first := staying[0]
		others := slices.DeleteFunc(slices.Clone(staying), func(s StayingPod) bool {
			return s.Reason == first.Reason && nodeOf(s.Pod) == nodeOf(first.Pod)
		})
		part := fmt.Sprintf("%s stays on %s, since %s", nameOf(first.Pod), nodeOf(first.Pod), first.Reason)
		if alike := len(staying) - len(others) - 1; alike > 0 {
			part += fmt.Sprintf(" (and %d more like it)", alike)
		}
		parts, staying = append(parts, part), others
	}
	if len(staying) > 0 {
		parts = append(parts, fmt.Sprintf("and %d more cannot move", len(staying)))
	}
	return strings.Join(parts, "; ")
}
