package node

import (
	"context"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
)

const (
	// withdrawalDelay is how long the GPUNode says that the node takes no pod before the
	// kubelet is told. The kubelet fails for good a pod that was being bound meanwhile.
	withdrawalDelay = 3 * time.Second
	// admissionTimeout is how much longer the kubelet is given to admit the pods that are
	// bound. Its watch can lag by that much after the API server's restart.
	admissionTimeout = time.Minute
)

// settings is all by which an operator can take devices off a node.
type settings struct {
	config *config.Config
	spec   v1alpha1.GPUNodeSpec
	// next is the agent that the node should go to, if that is not this one.
	next v1alpha1.Mode
}

// withdrawal says why a change to the wanted orders may take away a device that a
// scheduler has just counted on, or is nil if it cannot.
func (o *settings) withdrawal(wanted *settings) *Problem {
	newlyCordoned := func(g v1alpha1.GPUSpec) bool {
		return g.Cordoned && !slices.ContainsFunc(o.spec.GPUs, func(old v1alpha1.GPUSpec) bool {
			return old.Cordoned && strings.EqualFold(old.UUID, g.UUID)
		})
	}
	const waiting = "waiting for pods that are being bound"
	switch {
	case o.next == "" && wanted.next == v1alpha1.ModeDRA:
		// The other way needs no notice: a draining DRA driver prepares what was allocated.
		return &Problem{Reason: v1alpha1.ReasonDraining, Message: "handing over to " + string(wanted.next) + ": " + waiting}
	case wanted.spec.ReleaseDriver && !o.spec.ReleaseDriver:
		return &Problem{Reason: v1alpha1.ReasonReconfiguring, Message: "about to release the driver: " + waiting}
	case slices.ContainsFunc(wanted.spec.GPUs, newlyCordoned):
		return &Problem{Reason: v1alpha1.ReasonReconfiguring, Message: "about to cordon a GPU: " + waiting}
	case wanted.config != o.config:
		return &Problem{Reason: v1alpha1.ReasonReconfiguring, Message: "about to change the config: " + waiting}
	}
	return nil
}

// stagedSettings puts orders in force, after a notice if they withdraw devices. The old
// ones hold whole meanwhile, so a GPUNode never shows a GPU as withdrawn that the
// kubelet can still hand out. Faults do not come this way, and so wait for nothing.
type stagedSettings struct {
	applied settings
	// pending is why the GPUNode is not ready until due, if that is so.
	pending *Problem
	due     time.Time
}

// update takes the latest orders. Offering is whether a scheduler may be binding pods to the node,
// and unadmitted whether the kubelet has yet to admit one that is bound.
func (b *stagedSettings) update(wanted settings, offering bool, unadmitted func() bool, now time.Time) {
	pending := b.applied.withdrawal(&wanted)
	if pending != nil && b.pending == nil && offering {
		b.due = now.Add(withdrawalDelay)
	}
	switch {
	case pending != nil && now.Before(b.due):
		b.pending = pending
	case pending != nil && now.Before(b.due.Add(admissionTimeout)) && unadmitted():
		b.pending = &Problem{Reason: pending.Reason, Message: pending.Message + ", and for the kubelet to admit them"}
	default:
		*b = stagedSettings{applied: wanted}
	}
}

// updateSettings brings the order book up to date.
func (a *agent) updateSettings(ctx context.Context, next v1alpha1.Mode) {
	unadmitted := func() bool {
		// A kubelet does not fail a pod for want of a DRA device.
		if a.cluster == nil || a.mode != v1alpha1.ModeDevicePlugin {
			return false
		}
		found, err := a.cluster.HasUnadmittedPods(ctx)
		if err != nil {
			klog.FromContext(ctx).Error(err, "Cannot tell whether the kubelet has admitted its pods")
		}
		return found
	}
	a.settings.update(settings{config: a.configs.current, spec: a.instructions.current.Spec, next: next}, a.offering, unadmitted, a.clock.Now())
	if left := a.settings.due.Sub(a.clock.Now()); a.settings.pending != nil && left > 0 {
		a.clock.AfterFunc(left, a.wake)
	}
}

// announceShutdown tells schedulers that the process is ending, and waits while it goes on serving.
func (a *agent) announceShutdown(ctx context.Context) {
	if a.cluster == nil || !a.cluster.PublishStopping() {
		return
	}
	klog.FromContext(ctx).Info("Stopping, once the pods that are being bound have arrived", "wait", withdrawalDelay)
	select {
	case <-ctx.Done():
	case <-a.clock.After(withdrawalDelay):
	}
}
