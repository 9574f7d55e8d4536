package health

import (
	"fmt"
	"slices"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// containedMemoryError ends the process that met it. The driver then takes the
	// page out of use, and other work goes on.
	containedMemoryError = 94
	// doubleBitError is also raised for an error that is then contained.
	doubleBitError = 48
)

// The lists follow the immediate actions of NVIDIA's Xid catalogue,
// https://docs.nvidia.com/deploy/xid-errors.
//
// An XID on none of them is left to the driver's recovery action. Among those
// are Blackwell's link errors, 144 to 150, whose gravity lies in a sub-code that
// NVML does not pass on.
var (
	// applicationXIDs have the action RESTART_APP: the GPU is healthy.
	applicationXIDs = []int{
		8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80,
		82, 83, 84, 85, 86, 88, 89, containedMemoryError, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105,
		126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 139,
	}
	// informationalXIDs have the action IGNORE, or are notices of power smoothing.
	informationalXIDs = []int{
		14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161,
		162, 163, 164, 165,
	}
	// secondaryXIDs say nothing alone. 45 is the clean-up after another error,
	// and 154 announces a new recovery action, which polling finds.
	secondaryXIDs = []int{45, 154}
	// ambiguousXIDs are faults only if the driver says so. The catalogue asks for
	// a reset after 109, a context switch that timed out. But applications cause
	// it too, and NVIDIA's own plugin ignores it.
	ambiguousXIDs = []int{109}
	// fatalXIDs need a reset, a reboot or a repair.
	fatalXIDs = []int{46, 48, 54, 62, 64, 74, 78, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
)

var xidMeanings = map[int]string{
	46:  "the GPU stopped processing",
	48:  "double-bit ECC error",
	54:  "auxiliary power is not connected",
	62:  "a micro-controller halted",
	64:  "memory could not be remapped",
	74:  "NVLink error",
	79:  "the GPU fell off the bus",
	95:  "uncontained memory error",
	109: "a context switch timed out",
	110: "security fault",
	119: "the GSP did not answer",
	120: "GSP error",
	136: "an NVLink failed to train",
	140: "unrecovered ECC error",
	143: "the GPU failed to initialise",
	144: "NVLink error",
	145: "NVLink error",
	146: "NVLink error",
	147: "NVLink error",
	148: "NVLink error",
	149: "NVLink error",
	150: "NVLink error",
	151: "key rotation failed",
	155: "NVLink error",
	156: "a part of the GPU was retired",
	158: "fatal timeout",
}

// isFault reports whether an XID withdraws a GPU that has the given recovery action.
// If the driver sets its action only later, that action is a fault by itself.
func isFault(xid int, recovery gpu.RecoveryAction, overrides *config.Health) bool {
	switch {
	case overrides.Fault.Has(xid):
		return true
	case overrides.Ignore.Has(xid), slices.Contains(applicationXIDs, xid),
		slices.Contains(informationalXIDs, xid), slices.Contains(secondaryXIDs, xid):
		return false
	case slices.Contains(fatalXIDs, xid):
		return true
	case recovery == gpu.RecoveryUnknown:
		return !slices.Contains(ambiguousXIDs, xid)
	}
	return recovery.NeedsReset() || recovery == gpu.RecoveryReboot
}

func describeXID(xid int) string {
	if meaning, ok := xidMeanings[xid]; ok {
		return fmt.Sprintf("XID %d (%s)", xid, meaning)
	}
	return fmt.Sprintf("XID %d", xid)
}
