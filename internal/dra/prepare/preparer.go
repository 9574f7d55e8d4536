package prepare

import (
	"context"

	"tags.cncf.io/container-device-interface/specs-go"
)

// A preparer does one part of making a claim's devices ready. It skips the grants
// that do not concern it, which it tells by their kind and their config.
//
// The Ledger holds the claim's lock, and has written its checkpoint, when it calls
// a preparer. One that changes a GPU takes that GPU's lock, and no second GPU's.
type preparer interface {
	// apply does what is not done yet. It is repeated after a crash or a reboot.
	apply(ctx context.Context, c *call, claim *Claim) error
	// edits returns what the preparer adds to the containers that get an applied grant.
	edits(ctx context.Context, c *call, grant *Grant) (specs.ContainerEdits, error)
	// undo reverses as much as was applied. The call may have no Hardware. After an
	// error the claim keeps its checkpoint and its devices, and its pod cannot end.
	undo(ctx context.Context, c *call, claim *Claim) error
}
