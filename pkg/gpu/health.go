package gpu

// Vitals is what polling a GPU says about its health. A GPU that does not
// support a reading has the zero value for it.
type Vitals struct {
	// UncorrectableECC counts errors since the last reset.
	UncorrectableECC uint64
	RowRemapFailed   bool
	// SRAMThresholdExceeded is set once the GPU's caches have had more
	// uncorrectable errors than NVIDIA allows a working GPU.
	SRAMThresholdExceeded bool
	Recovery              RecoveryAction
	// FabricPending is set while a GPU behind NVSwitch waits for the fabric
	// manager. CUDA cannot use it until then.
	FabricPending bool
	// NoPersistence is set without persistence mode. The driver then restarts the
	// GPU's counters whenever its last user leaves, as a reset would.
	NoPersistence bool
	// Each of these is set when that reading failed. The zero value of the reading then does not mean that
	// an earlier fault has cleared.
	ECCUnread, RowRemapUnread, SRAMUnread, RecoveryUnread bool
}

// RecoveryAction is what the driver says a GPU needs.
type RecoveryAction int

// The driver's recovery actions.
const (
	// RecoveryUnknown means that the driver is too old to say.
	RecoveryUnknown RecoveryAction = iota
	RecoveryNone
	RecoveryReset
	RecoveryReboot
	RecoveryDrainP2P
	RecoveryDrainAndReset
	// RecoveryIMEXDomain concerns only memory that is shared between nodes.
	RecoveryIMEXDomain
)

// NeedsReset reports whether the driver keeps asking for the action until the GPU is reset.
func (a RecoveryAction) NeedsReset() bool {
	return a == RecoveryReset || a == RecoveryDrainAndReset
}

// WholeGPU is the GPUInstanceID of an event that is not confined to one MIG
// instance.
const WholeGPU = -1

// Event is something that the driver reported about a GPU.
type Event struct {
	Kind EventKind
	// UUID is the GPU's. It is empty when the driver could not say which.
	UUID string
	// XID is set for EventXID.
	XID int
	// GPUInstanceID is the MIG GPU instance concerned, or WholeGPU.
	GPUInstanceID int
}

// EventKind is the kind of an Event.
type EventKind int

// The kinds of Event.
const (
	// EventChanged says that the GPU should be read again.
	EventChanged EventKind = iota
	// EventXID is an error that the driver logged.
	EventXID
	// EventReset is evidence that the GPU was reset.
	EventReset
)
