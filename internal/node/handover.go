package node

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/schema"
)

// drainQuietPeriod is how long nothing must be held before the node is handed over.
// The kubelet records a pod only some time after it has asked for its GPUs.
const drainQuietPeriod = 5 * time.Second

// modeLabel returns the mode that the node's label asks for, or "" if that is
// not known.
func (a *agent) modeLabel(ctx context.Context, node *corev1.Node) v1alpha1.Mode {
	if node == nil {
		if a.cluster == nil {
			return a.mode
		}
		return ""
	}
	mode, err := schema.ModeOf(node)
	if err != nil {
		err = fmt.Errorf("%w; the node keeps its owner", err)
	}
	a.events.warn(ctx, "InvalidMode", err)
	return mode
}

// holderSnapshot is what one pass knows of who holds the GPUs.
type holderSnapshot struct {
	holders.Snapshot

	podsKnown bool
}

// podsUsing names the pods that hold GPUs through one of the two APIs.
func (h holderSnapshot) podsUsing(mode v1alpha1.Mode) []string {
	var names []string
	for _, pod := range h.Pods {
		if mode == v1alpha1.ModeDRA && len(pod.Claims) > 0 || mode == v1alpha1.ModeDevicePlugin && len(pod.Devices) > 0 {
			names = append(names, pod.String())
		}
	}
	return names
}

// blockers adds whatever keeps us from knowing that there are no more.
func (h holderSnapshot) blockers(mode v1alpha1.Mode) []string {
	names, unknown := h.podsUsing(mode), h.ClaimsErr
	if mode == v1alpha1.ModeDevicePlugin {
		unknown = h.DevicesErr
		// Only the API server tells a pod that has yet to start from one that has ended.
		if !h.podsKnown {
			names = append(names, "an answer from the API server")
		}
	}
	if unknown != nil {
		names = append(names, fmt.Sprintf("an answer (%v)", unknown))
	}
	return names
}

// acquireOwnership settles who owns the node. For an agent that should and does not yet,
// it also says why.
func (a *agent) acquireOwnership(ctx context.Context, node *corev1.Node, held holderSnapshot) (owner.Record, *Problem) {
	other := owner.Other(a.mode)
	label, otherPods := a.modeLabel(ctx, node), held.blockers(other)
	record, err := a.ownership.Acquire(owner.Facts{Label: label, OwnModeInUse: len(held.podsUsing(a.mode)) > 0, OtherModeIdle: len(otherPods) == 0, Now: a.clock.Now()})
	a.events.warn(ctx, "OwnerRecordFailed", err)
	switch {
	case record.Owner == a.mode:
		return record, nil
	case label != a.mode && (label != "" || record.Wanted() != a.mode):
		return record, nil
	case err != nil:
		return record, &Problem{Reason: v1alpha1.ReasonOwnerRecordFailed, Message: err.Error()}
	case len(otherPods) == 0:
		return record, &Problem{Reason: v1alpha1.ReasonAwaitingHandover, Message: fmt.Sprintf("waiting for the %s agent to hand the node over", other)}
	}
	return record, awaitingPods(other, otherPods)
}

// otherModeInUse keeps an owner from offering GPUs that went out through the other
// API. NVIDIA's agent may have handed them out after the record was written.
func (a *agent) otherModeInUse(held holderSnapshot) *Problem {
	other := owner.Other(a.mode)
	if otherPods := held.podsUsing(other); len(otherPods) > 0 {
		return awaitingPods(other, otherPods)
	}
	return nil
}

func awaitingPods(from v1alpha1.Mode, held []string) *Problem {
	return &Problem{Reason: v1alpha1.ReasonAwaitingHandover, Message: fmt.Sprintf("taking over from %s: waiting for %s", from, summarize(held))}
}

// drain says what a draining agent waits for, and whether that is over.
func (a *agent) drain(next v1alpha1.Mode, busy []string) (problem *Problem, done bool) {
	problem = &Problem{Reason: v1alpha1.ReasonDraining, Message: fmt.Sprintf("handing over to %s: ", next)}
	if len(busy) > 0 {
		a.idleSince = time.Time{}
		problem.Message += "waiting for " + summarize(busy)
		return problem, false
	}
	if a.idleSince.IsZero() {
		a.idleSince = a.clock.Now()
	}
	problem.Message += fmt.Sprintf("waiting for the %s agent to start", next)
	return problem, a.clock.Since(a.idleSince) >= drainQuietPeriod
}

func summarize(items []string) string {
	const most = 5
	items = slices.Compact(slices.Sorted(slices.Values(items)))
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}
