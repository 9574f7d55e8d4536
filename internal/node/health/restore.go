package health

import (
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// restore rebuilds a lost record from the GPUNode, for the faults that polling cannot find
// again. It errs towards unhealthy: a reset while the record was lost goes unnoticed.
func (t *Tracker) restore(o *Observation) {
	for i := range o.Published {
		g := &o.Published[i]
		h := t.find(g.UUID)
		if h == nil {
			continue
		}
		wholeGPU := h.restore(g.Fault, gpu.Placement{})
		if !wholeGPU {
			for _, device := range g.MIGDevices {
				h.restore(device.Fault, gpu.Placement{Start: int(device.Start), Size: int(device.Size)})
			}
		}
		if now, _ := o.Machine.Find(g.UUID); now.Vitals.NoPersistence && g.Fault != nil {
			h.ECCRestarted = g.Fault.Reason == v1alpha1.FaultUncorrectableECC
		}
		if h.isUnhealthy() {
			h.ResetMark = o.ResetMark(g.UUID)
		}
	}
}

// restoredReasons lists the faults that a poll may not find a second time.
var restoredReasons = []string{
	v1alpha1.FaultXID, v1alpha1.FaultRecurring, v1alpha1.FaultRowRemapFailed, v1alpha1.FaultSRAMThresholdExceeded,
}

// restore adds a published fault to the history if it has one of restoredReasons, and reports whether it did.
func (h *history) restore(fault *v1alpha1.Fault, at gpu.Placement) bool {
	if fault == nil || !slices.Contains(restoredReasons, fault.Reason) {
		return false
	}
	if fault.XID == doubleBitError && !fault.Fatal {
		h.Contained = fault.Since.UTC()
	}
	h.Faults = append(h.Faults, storedFault{
		Reason: fault.Reason, Message: fault.Message, XID: int(fault.XID), Since: fault.Since.UTC(),
		FirstSlice: at.Start, Slices: at.Size,
	})
	return true
}
