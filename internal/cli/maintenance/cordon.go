package maintenance

import (
	"context"
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// Cordon keeps new pods off some GPUs.
func (n *Node) Cordon(ctx context.Context, selection Selection) error {
	gpus, err := n.choose(selection, false)
	if err != nil {
		return err
	}
	return n.cordon(ctx, gpus)
}

func (n *Node) cordon(ctx context.Context, gpus []GPU) error {
	before, err := n.editGPUs(ctx, gpus, func(_ GPU, entry *v1alpha1.GPUSpec) { entry.Cordoned = true })
	if err != nil {
		return err
	}
	// Any other fault hides the cordon in the status, and withdraws the GPU as well.
	isOffered := func(g GPU) bool {
		devices := g.devicesIn(n.object)
		return len(devices) > 0 && devices[0].Fault == nil
	}
	if err := n.await(ctx, func() bool { return !slices.ContainsFunc(gpus, isOffered) }); err != nil {
		return err
	}
	for _, g := range gpus {
		n.report(g.String(), already(g.entryIn(&before.Spec).Cordoned, "cordoned"))
	}
	return nil
}

// Uncordon undoes Cordon. It also removes entries for GPUs that the node does not have.
func (n *Node) Uncordon(ctx context.Context, selection Selection) error {
	gpus, err := n.choose(selection, true)
	if err != nil {
		return err
	}
	before, err := n.editGPUs(ctx, gpus, func(g GPU, entry *v1alpha1.GPUSpec) {
		entry.Cordoned = false
		if g.index == noIndex {
			entry.Clear = ""
		}
	})
	if err != nil {
		return err
	}
	showsCordon := func(g GPU) bool { return slices.ContainsFunc(g.faultsIn(n.object), isCordon) }
	// A stale entry is nothing for the agent to act on.
	if slices.ContainsFunc(gpus, func(g GPU) bool { return g.index != noIndex }) {
		if err := n.await(ctx, func() bool { return !slices.ContainsFunc(gpus, showsCordon) }); err != nil {
			return err
		}
	}
	for _, g := range gpus {
		if g.index == noIndex {
			n.report(g.String(), "removed from the spec")
			continue
		}
		n.report(g.String(), already(!g.entryIn(&before.Spec).Cordoned, "uncordoned"))
		n.warnIfWithdrawn(g)
	}
	return nil
}

func (n *Node) warnIfWithdrawn(g GPU) {
	if faults := g.faultsIn(n.object); len(faults) > 0 {
		n.warn("%s is still withdrawn: %s: %s", g, faults[0].Reason, faults[0].Message)
	}
}

func isCordon(fault *v1alpha1.Fault) bool { return fault.Reason == v1alpha1.FaultCordoned }

func already(was bool, state string) string {
	if was {
		return "already " + state
	}
	return state
}
