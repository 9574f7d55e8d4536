package health

import (
	"slices"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// containmentDelay is how long a memory error waits to count as uncontained.
// The XID that marks it as contained may arrive a poll or two later.
const containmentDelay = 5 * time.Second

// endsRunningWork reports whether a recovery action kills running work. Under
// drain-and-reset, NVIDIA lets it finish.
func endsRunningWork(action gpu.RecoveryAction) bool {
	return action == gpu.RecoveryReset || action == gpu.RecoveryReboot
}

// markFatal marks the faults that are now certain to kill the GPU's pods, which are then evicted. Only the
// driver's own reports count: a timeout, an ambiguous XID or the config's faultXIDs never make a fault fatal.
func (h *history) markFatal(g *gpu.GPU, now time.Time) {
	resetDemanded := !g.Lost && endsRunningWork(g.Vitals.Recovery)
	for i := range h.Faults {
		switch f := &h.Faults[i]; {
		case f.Reason == v1alpha1.FaultRecoveryAction && f.Transient:
			f.FatalSince = time.Time{}
		case !f.FatalSince.IsZero():
		case f.Reason == v1alpha1.FaultXID && h.isFatalXID(f, now):
			f.FatalSince = f.Since
		case f.Reason == v1alpha1.FaultUncorrectableECC && h.isUncontained(h.ECCRose, now):
			f.FatalSince = h.ECCRose
		case f.Reason == v1alpha1.FaultXID && resetDemanded && isFault(f.XID, g.Vitals.Recovery, &config.Health{}),
			f.Reason == v1alpha1.FaultRecoveryAction && resetDemanded,
			f.Reason == v1alpha1.FaultLost && !f.Transient:
			f.FatalSince = now
		}
	}
}

func (h *history) isFatalXID(f *storedFault, now time.Time) bool {
	if f.XID == doubleBitError {
		return h.isUncontained(f.Since, now)
	}
	return slices.Contains(fatalXIDs, f.XID)
}

// isUncontained reports whether a memory error seen at that time has turned
// out not to be contained. The zero time stands for no error.
func (h *history) isUncontained(seen, now time.Time) bool {
	return !seen.IsZero() && now.Sub(seen) >= containmentDelay && !h.wasContained(seen)
}

func (h *history) wasContained(seen time.Time) bool {
	return !h.Contained.Before(seen.Add(-containmentWindow))
}

// trackECCRise records a rise of the ECC count between two readings with no gap in the XID
// events. After a gap, the error may have been contained, and the GPU may have worked ever since.
func (h *history) trackECCRise(g *gpu.GPU, previous *gpu.Machine, now time.Time) {
	switch {
	case h.find(v1alpha1.FaultUncorrectableECC) == nil:
		h.ECCRose = time.Time{}
	case eccRose(g, previous) && (h.ECCRose.IsZero() || h.wasContained(h.ECCRose)):
		h.ECCRose = now
	}
}

func eccRose(g *gpu.GPU, previous *gpu.Machine) bool {
	if previous == nil {
		return false
	}
	before, found := previous.Find(g.UUID)
	return found && hasECCCount(&before) && hasECCCount(g) && g.Vitals.UncorrectableECC > before.Vitals.UncorrectableECC
}

func hasECCCount(g *gpu.GPU) bool { return !g.Lost && !g.Vitals.ECCUnread }

// DeadSince returns when a MIG instance at that placement first had a fatal fault,
// or the zero time. The zero placement counts only faults of the whole GPU.
func (f Faults) DeadSince(uuid string, at gpu.Placement) time.Time {
	var first time.Time
	for _, fault := range f[uuid] {
		if fault.FatalSince.IsZero() || fault.Confined() && (at == gpu.Placement{} || !fault.Placement.Overlaps(at)) {
			continue
		}
		if first.IsZero() || fault.FatalSince.Before(first) {
			first = fault.FatalSince
		}
	}
	return first
}
