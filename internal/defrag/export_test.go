package defrag

import (
	"context"

	corev1 "k8s.io/api/core/v1"
)

// WhyStays says why a running pod may not move out of a target's way, or is empty. The target is
// nil for Compact. It does not look for a place for the pod, and leaves out [Policy.OnlySmaller].
func (p *Planner) WhyStays(ctx context.Context, pod *corev1.Pod, target *Target) string {
	w := p.newWorld(ctx, target)
	if r := w.residentFor(pod); r != nil {
		return w.ownReason(r)
	}
	return reasonNotRunning
}
