package health

import (
	"slices"
	"time"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// eccDoubt is how long a rise of the ECC count is given to turn out contained.
// The XID that says so may be seen a poll or two later.
const eccDoubt = 5 * time.Second

func demandsRestart(action gpu.RecoveryAction) bool {
	return action.NeedsReset() || action == gpu.RecoveryReboot
}

// markFatal notes which faults have become certain death to the GPU's pods. It goes
// only by the driver's word: silence, a doubt or an operator's list evicts no pod.
func (h *history) markFatal(g *gpu.GPU, now time.Time) {
	demanded := !g.Lost && demandsRestart(g.Vitals.Recovery)
	for i := range h.Faults {
		switch f := &h.Faults[i]; {
		case f.Reason == ReasonRecoveryAction && f.Transient:
			f.FatalSince = time.Time{}
		case !f.FatalSince.IsZero():
		case f.Reason == ReasonXID && slices.Contains(fatalXIDs, f.XID),
			f.Reason == ReasonUncorrectableECC && now.Sub(f.Since) >= eccDoubt:
			f.FatalSince = f.Since
		case f.Reason == ReasonXID && demanded && isFault(f.XID, g.Vitals.Recovery, &config.Health{}),
			f.Reason == ReasonRecoveryAction && demanded,
			f.Reason == ReasonLost && !f.Transient:
			f.FatalSince = now
		}
	}
}

// DeadSince returns when the first fatal fault of a MIG instance at that place
// became so, or the zero time. The zero place counts only faults of the whole GPU.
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
