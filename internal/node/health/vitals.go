package health

import (
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// containmentWindow is how far apart a contained error's XID and its rise in the
// ECC count may be seen.
const containmentWindow = time.Minute

// recoveryActions are those that withdraw a GPU. Recovering an IMEX domain is
// not among them, since the GPU works meanwhile for all but memory shared
// between nodes.
var recoveryActions = map[gpu.RecoveryAction]string{
	gpu.RecoveryReset:         "a GPU reset",
	gpu.RecoveryReboot:        "a reboot",
	gpu.RecoveryDrainP2P:      "peer-to-peer traffic to stop",
	gpu.RecoveryDrainAndReset: "a drain and a GPU reset",
}

func (h *history) evaluateReachability(g *gpu.GPU, now time.Time) {
	message := "the driver cannot reach the GPU; it returns when it answers again"
	if g.Stale {
		message = "the GPU has stopped answering; it returns when it answers again"
	}
	h.set(g.Lost, v1alpha1.FaultLost, now, message)
	h.setTransient(v1alpha1.FaultLost, g.Stale)
}

// detectReset stores the counters, and infers from them a reset that happened while
// no agent ran. The NVML client reports a reset that it sees itself as an event.
func (h *history) detectReset(v *gpu.Vitals) {
	fell := !v.ECCUnread && v.UncorrectableECC < h.ECC
	switch {
	case h.ResetAsked && v.Recovery == gpu.RecoveryNone, fell && !h.NoPersistence && !v.NoPersistence:
		h.forgetResettableFaults()
	case fell:
		h.ECCRestarted, h.ClearedECC = h.ECCRestarted || h.ECC > h.ClearedECC, 0
	}
	if !v.ECCUnread {
		h.ECC, h.NoPersistence = v.UncorrectableECC, v.NoPersistence
	}
	if v.NoPersistence {
		h.ResetMark = 0
	}
	h.ResetAsked = h.ResetAsked || v.Recovery.NeedsReset()
}

// evaluateVitals sets the faults that polling finds. A fault whose reading
// failed stays as it was. checked is false if the config turns these checks off.
func (h *history) evaluateVitals(v *gpu.Vitals, checked bool, now time.Time) {
	if !v.RecoveryUnread || !checked {
		action, asked := recoveryActions[v.Recovery]
		h.set(checked && asked, v1alpha1.FaultRecoveryAction, now,
			"the driver asks for "+action+"; the GPU returns when it no longer does")
		h.setTransient(v1alpha1.FaultRecoveryAction, v.Recovery == gpu.RecoveryDrainP2P)
	}

	count := v.UncorrectableECC
	if v.ECCUnread {
		count = h.ECC
	}
	if h.justContained(now) {
		h.ClearedECC = count
	}
	h.set(checked && (count > h.ClearedECC || h.ECCRestarted), v1alpha1.FaultUncorrectableECC, now,
		"uncorrectable memory errors; the GPU returns "+h.remedy())

	lasting := func(reason string, found, unread bool, cause string) {
		if unread {
			found = h.find(reason) != nil
		}
		h.set(checked && found, reason, now, cause+"; the GPU needs replacing")
	}
	lasting(v1alpha1.FaultRowRemapFailed, v.RowRemapFailed, v.RowRemapUnread, "bad memory could not be remapped")
	lasting(v1alpha1.FaultSRAMThresholdExceeded, v.SRAMThresholdExceeded, v.SRAMUnread,
		"too many uncorrectable SRAM errors")

	h.set(checked && v.FabricPending, v1alpha1.FaultFabricNotReady, now,
		"the GPU has not joined its NVSwitch fabric; check the fabric manager")
}

// justContained reports whether a contained error explains the ECC count. It does
// not explain errors that were a fault before it.
func (h *history) justContained(now time.Time) bool {
	fault := h.find(v1alpha1.FaultUncorrectableECC)
	return now.Sub(h.Contained) <= containmentWindow &&
		(fault == nil || h.Contained.Sub(fault.Since) <= containmentWindow)
}
