package node

import (
	"cmp"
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

// drainQuietPeriod is how long no pod must hold a GPU before the node is handed over. The
// kubelet records a pod in its checkpoint only some time after it has allocated the pod's GPUs.
const drainQuietPeriod = 5 * time.Second

// askedMode returns the mode of the node's label or, if it has none, the agents'
// default. It returns "" if that is not known.
func (a *agent) askedMode(ctx context.Context, node *corev1.Node) v1alpha1.Mode {
	if a.cluster == nil {
		return a.mode
	}
	agreed, err := a.ownership.AgreeOnDefault(a.opts.defaultMode, a.clock.Now())
	a.events.warn(ctx, "DefaultModeRecordFailed", err)
	if node == nil {
		return ""
	}
	label, err := schema.ModeOf(node)
	if err != nil {
		agreed, err = "", fmt.Errorf("%w; the node keeps its owner", err)
	}
	a.events.warn(ctx, "InvalidMode", err)
	return cmp.Or(label, agreed)
}

// holderSnapshot is what one reconcile knows of the pods that hold GPUs.
type holderSnapshot struct {
	holders.Snapshot

	// podsKnown is set if the API server has listed the node's pods.
	podsKnown bool
}

// podsUsing names the pods that hold GPUs through the given mode's API.
func (h holderSnapshot) podsUsing(mode v1alpha1.Mode) []string {
	var names []string
	for _, pod := range h.Pods {
		if mode == v1alpha1.ModeDRA && len(pod.Claims) > 0 ||
			mode == v1alpha1.ModeDevicePlugin && len(pod.Devices) > 0 {
			names = append(names, pod.String())
		}
	}
	return names
}

// blockers names what a handover from the given mode must wait for: its pods,
// and any source of evidence that has not answered and so may hide more.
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

// acquireOwnership takes the node if this agent should and safely can, and returns the
// owner record. If the agent should own the node and does not yet, the problem says why.
func (a *agent) acquireOwnership(ctx context.Context, node *corev1.Node, held holderSnapshot) (owner.Record, *Problem) {
	other := owner.Other(a.mode)
	otherPods := held.blockers(other)
	facts := owner.Facts{
		Asked:         a.askedMode(ctx, node),
		Default:       a.opts.defaultMode,
		OwnModeInUse:  len(held.podsUsing(a.mode)) > 0,
		OtherModeIdle: len(otherPods) == 0,
		Now:           a.clock.Now(),
	}
	record, err := a.ownership.Acquire(facts)
	a.events.warn(ctx, "OwnerRecordFailed", err)
	switch {
	case record.Owner == a.mode, facts.Wanted(record) != a.mode:
		return record, nil
	case err != nil:
		return record, &Problem{Reason: v1alpha1.ReasonOwnerRecordFailed, Message: err.Error()}
	case len(otherPods) == 0:
		return record, problemf(v1alpha1.ReasonAwaitingHandover,
			"waiting for the %s agent to hand the node over", other)
	}
	return record, awaitingPods(other, otherPods)
}

// otherModeInUse returns a problem while pods hold GPUs through the other mode's API. Owning the node
// does not rule that out: NVIDIA's agent may have handed them out after the owner record was written.
func (a *agent) otherModeInUse(held holderSnapshot) *Problem {
	other := owner.Other(a.mode)
	if otherPods := held.podsUsing(other); len(otherPods) > 0 {
		return awaitingPods(other, otherPods)
	}
	return nil
}

func awaitingPods(from v1alpha1.Mode, held []string) *Problem {
	return problemf(v1alpha1.ReasonAwaitingHandover, "taking over from %s: waiting for %s", from, summarize(held))
}

// drain runs the drain timer. It says what a draining agent waits for, and
// whether the node has been idle for drainQuietPeriod.
func (a *agent) drain(next v1alpha1.Mode, busy []string) (problem *Problem, done bool) {
	problem = problemf(v1alpha1.ReasonDraining, "handing over to %s: ", next)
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

// handOver stands by, and releases a drained node to the next agent.
func (a *agent) handOver(ctx context.Context, state *State, next v1alpha1.Mode) {
	standby := &State{NameConflict: state.NameConflict, Node: state.Node, Pods: state.Pods}
	report := a.standBy(ctx, standby, nil, "the node was handed over")
	// The service may have handed out a device just before it stood by.
	if len(report.Busy) == 0 {
		a.releaseIfAsked(ctx, next)
	}
}

// releaseIfAsked gives up the ownership of the node if another agent is next.
func (a *agent) releaseIfAsked(ctx context.Context, next v1alpha1.Mode) {
	if next != "" {
		a.events.warn(ctx, "NodeNotReleased", a.ownership.Release(next))
	}
}

// summarize lists the first few distinct items, for a message.
func summarize(items []string) string {
	const most = 5
	items = slices.Compact(slices.Sorted(slices.Values(items)))
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}
