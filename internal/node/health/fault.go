// Package health decides which GPUs may be handed out, from the driver's
// events and polled vitals, and remembers faults across restarts.
package health

import (
	"time"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// Fault is why a GPU, or a part of it, is withdrawn.
type Fault struct {
	// Reason is one of the API's Fault constants.
	Reason string
	// Message says what happened and what brings the GPU back.
	Message string
	// XID is set if the reason is v1alpha1.FaultXID.
	XID   int
	Since time.Time
	// FatalSince is when the fault became certain to kill the pods on the device, and zero if it has not.
	FatalSince time.Time
	// Placement is the memory slices of the MIG instance that the fault is
	// confined to. It is zero for a fault of the whole GPU.
	Placement gpu.Placement
}

// Confined reports whether the fault affects only one MIG instance.
func (f *Fault) Confined() bool {
	return f.Placement != gpu.Placement{}
}

// Faults lists the faults of each GPU by its UUID, the most important first.
type Faults map[string][]Fault

// OfGPU returns why the GPU cannot be handed out whole, or nil.
func (f Faults) OfGPU(uuid string) *Fault {
	if faults := f[uuid]; len(faults) > 0 {
		return &faults[0]
	}
	return nil
}

// OfSlices returns why a MIG instance at that place of the GPU cannot be handed
// out, or nil.
func (f Faults) OfSlices(uuid string, at gpu.Placement) *Fault {
	faults := f[uuid]
	for i := range faults {
		if !faults[i].Confined() || faults[i].Placement.Overlaps(at) {
			return &faults[i]
		}
	}
	return nil
}
