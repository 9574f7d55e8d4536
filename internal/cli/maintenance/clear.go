package maintenance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// Clear uncordons some GPUs and has the agent forget their faults. It fails if
// one comes back, and that GPU keeps its cordon.
func (n *Node) Clear(ctx context.Context, selection Selection) error {
	gpus, err := n.choose(selection, false)
	if err != nil {
		return err
	}
	before := n.object.Spec.DeepCopy()
	sick := slices.DeleteFunc(slices.Clone(gpus), func(g GPU) bool {
		return len(recordedFaults(g, n.object)) == 0 && !g.entryIn(&n.object.Spec).Cordoned
	})
	if len(sick) > 0 {
		if err := n.forgetFaults(ctx, sick); err != nil {
			return err
		}
	}
	var returned []error
	stillCordoned := slices.DeleteFunc(slices.Clone(gpus), func(g GPU) bool {
		return len(recordedFaults(g, n.object)) == 0 || !g.entryIn(before).Cordoned
	})
	if len(stillCordoned) > 0 {
		_, err := n.editGPUs(ctx, stillCordoned, func(_ GPU, entry *v1alpha1.GPUSpec) { entry.Cordoned = true })
		returned = append(returned, err)
	}
	for _, g := range gpus {
		switch faults := recordedFaults(g, n.object); {
		case len(faults) > 0:
			returned = append(returned,
				fmt.Errorf("%s was cleared, but is sick again: %s: %s", g, faults[0].Reason, faults[0].Message))
		case g.devicesIn(n.object) == nil:
			n.report(g.String(), "forgotten")
		default:
			n.report(g.String(), already(!slices.Contains(sick, g), "cleared"))
			n.warnIfWithdrawn(g)
		}
	}
	return errors.Join(returned...)
}

func (n *Node) forgetFaults(ctx context.Context, gpus []GPU) error {
	// A fault that comes back differs only in its time, which is in whole seconds.
	seen := n.object
	select {
	case <-ctx.Done(): // The edit says so.
	case <-time.After(time.Second):
	}
	token := time.Now().UTC().Format(time.RFC3339Nano)
	_, err := n.editGPUs(ctx, gpus, func(_ GPU, entry *v1alpha1.GPUSpec) { entry.Cordoned, entry.Clear = false, token })
	if err != nil {
		return err
	}
	remembers := func(g GPU) bool {
		return slices.ContainsFunc(recordedFaults(g, n.object), func(fault *v1alpha1.Fault) bool {
			isAsNew := func(old *v1alpha1.Fault) bool { return !old.Since.Before(&fault.Since) }
			return isCordon(fault) || slices.ContainsFunc(recordedFaults(g, seen), isAsNew)
		})
	}
	if err := n.await(ctx, func() bool { return !slices.ContainsFunc(gpus, remembers) }); err != nil {
		return err
	}
	// Remove the used clear token: if the agent has forgotten the GPU, its entry would name none.
	_, err = n.editGPUs(ctx, gpus, func(_ GPU, entry *v1alpha1.GPUSpec) {
		if entry.Clear == token {
			entry.Clear = ""
		}
	})
	return err
}

// recordedFaults leaves out the reasons for which an agent withholds a healthy GPU.
func recordedFaults(g GPU, object *v1alpha1.GPUNode) []*v1alpha1.Fault {
	return slices.DeleteFunc(g.faultsIn(object), func(fault *v1alpha1.Fault) bool {
		return v1alpha1.IsWithheld(fault.Reason) || fault.Reason == v1alpha1.FaultDriverUnavailable
	})
}
