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
	// withdrawalDelay is how long the GPUNode is not ready before the kubelet loses devices. Bindings that
	// are in flight arrive in that time; the kubelet would fail their pods for good if the devices were gone.
	withdrawalDelay = 3 * time.Second
	// admissionTimeout is how much longer the kubelet is given to admit the pods
	// that are bound. Its watch can lag by that much after the API server restarts.
	admissionTimeout = time.Minute
)

// settings holds everything by which an operator can take devices off a node.
type settings struct {
	config *config.Config
	spec   v1alpha1.GPUNodeSpec
	// next is the agent that the node should go to, if that is not this one.
	next v1alpha1.Mode
}

// withdrawal returns the Ready condition to publish if a change to the wanted settings
// may take away a device that a scheduler has just counted on, and otherwise nil.
func (s *settings) withdrawal(wanted *settings) *Problem {
	newlyCordoned := func(g v1alpha1.GPUSpec) bool {
		return g.Cordoned && !slices.ContainsFunc(s.spec.GPUs, func(old v1alpha1.GPUSpec) bool {
			return old.Cordoned && strings.EqualFold(old.UUID, g.UUID)
		})
	}
	const waiting = "waiting for pods that are being bound"
	switch {
	case s.next == "" && wanted.next == v1alpha1.ModeDRA:
		// The opposite handover needs no delay: a draining DRA driver still prepares allocated claims.
		return problemf(v1alpha1.ReasonDraining, "handing over to %s: %s", wanted.next, waiting)
	case wanted.spec.ReleaseDriver && !s.spec.ReleaseDriver:
		return &Problem{Reason: v1alpha1.ReasonReconfiguring, Message: "about to release the driver: " + waiting}
	case slices.ContainsFunc(wanted.spec.GPUs, newlyCordoned):
		return &Problem{Reason: v1alpha1.ReasonReconfiguring, Message: "about to cordon a GPU: " + waiting}
	case wanted.config != s.config:
		return &Problem{Reason: v1alpha1.ReasonReconfiguring, Message: "about to change the config: " + waiting}
	}
	return nil
}

// stagedSettings applies new settings, after withdrawalDelay if they withdraw devices, so that the API server
// hears of a withdrawal before the kubelet. All of the old settings hold meanwhile, so a GPUNode never shows
// a GPU as withdrawn that the kubelet can still hand out. Faults are not settings, and take effect at once.
type stagedSettings struct {
	applied settings
	// pending is why the GPUNode is not ready while new settings wait, and
	// otherwise nil. due is when the delay ends.
	pending *Problem
	due     time.Time
}

// update applies the wanted settings or keeps them waiting. offering is whether a scheduler may be
// binding pods to the node. unadmitted reports whether the kubelet has yet to admit a pod that is bound.
func (s *stagedSettings) update(wanted settings, offering bool, unadmitted func() bool, now time.Time) {
	pending := s.applied.withdrawal(&wanted)
	if pending != nil && s.pending == nil && offering {
		s.due = now.Add(withdrawalDelay)
	}
	switch {
	case pending != nil && now.Before(s.due):
		s.pending = pending
	case pending != nil && now.Before(s.due.Add(admissionTimeout)) && unadmitted():
		s.pending = &Problem{Reason: pending.Reason, Message: pending.Message + ", and for the kubelet to admit them"}
	default:
		*s = stagedSettings{applied: wanted}
	}
}

// updateSettings stages the latest config, spec and next owner, and sets a timer for when they are due.
func (a *agent) updateSettings(ctx context.Context, next v1alpha1.Mode, preflight bool) {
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
	wanted := settings{config: a.configs.current, spec: a.instructions.current.Spec, next: next}
	if preflight && next != "" {
		// The previous process has offered the node until now, so pods may be on their way.
		a.settings, a.offering = stagedSettings{applied: settings{config: wanted.config, spec: wanted.spec}}, true
	}
	a.settings.update(wanted, a.offering, unadmitted, a.clock.Now())
	if left := a.settings.due.Sub(a.clock.Now()); a.settings.pending != nil && left > 0 {
		a.clock.AfterFunc(left, a.wake)
	}
}

// announceShutdown marks the GPUNode as not ready, and returns after
// withdrawalDelay. The agent keeps serving meanwhile.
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
