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

// drainSettle is how long nothing must be held before the node is handed over.
// The kubelet records a pod only some time after it has asked for its GPUs.
const drainSettle = 5 * time.Second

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
	a.notices.warn(ctx, "InvalidMode", err)
	return mode
}

// holdings is what one pass knows of who holds the GPUs.
type holdings struct {
	holders.Snapshot

	podsKnown bool
}

// through names the pods that hold GPUs through one of the two APIs.
func (h holdings) through(mode v1alpha1.Mode) []string {
	var names []string
	for _, pod := range h.Pods {
		if mode == v1alpha1.ModeDRA && len(pod.Claims) > 0 || mode == v1alpha1.ModeDevicePlugin && len(pod.Devices) > 0 {
			names = append(names, pod.String())
		}
	}
	return names
}

// blocking adds whatever keeps us from knowing that there are no more.
func (h holdings) blocking(mode v1alpha1.Mode) []string {
	names, doubt := h.through(mode), h.ClaimsErr
	if mode == v1alpha1.ModeDevicePlugin {
		doubt = h.DevicesErr
		// Only the API server tells a pod that has yet to start from one that has ended.
		if !h.podsKnown {
			names = append(names, "an answer from the API server")
		}
	}
	if doubt != nil {
		names = append(names, fmt.Sprintf("an answer (%v)", doubt))
	}
	return names
}

// claim settles who owns the node. For an agent that should and does not yet,
// it also says why.
func (a *agent) claim(ctx context.Context, node *corev1.Node, held holdings) (owner.Record, *Problem) {
	other := owner.Other(a.mode)
	label, theirs := a.modeLabel(ctx, node), held.blocking(other)
	record, err := a.claimant.Claim(owner.Facts{Label: label, OursHeld: len(held.through(a.mode)) > 0, TheirsFree: len(theirs) == 0, Now: a.clock.Now()})
	a.notices.warn(ctx, "OwnerRecordFailed", err)
	switch {
	case record.Owner == a.mode:
		return record, nil
	case label != a.mode && (label != "" || record.Wanted() != a.mode):
		return record, nil
	case err != nil:
		return record, &Problem{Reason: v1alpha1.ReasonOwnerRecordFailed, Message: err.Error()}
	case len(theirs) == 0:
		return record, &Problem{Reason: v1alpha1.ReasonAwaitingHandover, Message: fmt.Sprintf("waiting for the %s agent to hand the node over", other)}
	}
	return record, awaitingPods(other, theirs)
}

// leftByOther keeps an owner from offering GPUs that went out through the other
// API. NVIDIA's agent may have handed them out after the record was written.
func (a *agent) leftByOther(held holdings) *Problem {
	other := owner.Other(a.mode)
	if theirs := held.through(other); len(theirs) > 0 {
		return awaitingPods(other, theirs)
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
	return problem, a.clock.Since(a.idleSince) >= drainSettle
}

func summarize(items []string) string {
	const most = 5
	items = slices.Compact(slices.Sorted(slices.Values(items)))
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}
