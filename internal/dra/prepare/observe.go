package prepare

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/dra/memorycap"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/node/health"
)

// Conditions are the circumstances under which claims are prepared.
type Conditions struct {
	// Hardware is nil while NVML must be left alone.
	Hardware Hardware
	// Inventory has the machine with all its MIG instances.
	Inventory catalog.Inventory
	Faults    health.Faults
	// Caps is nil if no share is to be capped.
	Caps *memorycap.Caps
	// MPSHost is where new MPS daemons go.
	MPSHost mps.Host
	// Standby refuses the claims that were never prepared.
	Standby bool
}

func (c *Conditions) hasHardware() bool { return c.Hardware != nil && c.Inventory.Machine != nil }

// Observe takes new conditions, and starts in the background what is left to do:
// undoing changes to GPUs and renewing CDI specs. The next Observe retries what fails.
//
// When it returns, an earlier Hardware is no longer in use. That is the only reason
// for which it waits for a GPU, and for at most drainTimeout. Calls must not overlap.
func (l *Ledger) Observe(ctx context.Context, conditions Conditions) {
	l.mutex.Lock()
	earlier, earlierCalls := l.conditions.Hardware, l.calls
	if conditions.Hardware != earlier {
		l.calls = newCallGroup()
	}
	l.conditions = conditions
	outdated := l.mig.state.observe(conditions.Inventory.Machine)
	l.mutex.Unlock()

	if conditions.Hardware != earlier {
		earlierCalls.drain(l.opts.Clock)
		l.settings.keeper.Forget()
	}
	l.reconcileDaemons(ctx)
	if !conditions.hasHardware() {
		return
	}
	// A canceled MIG change may go on in the NVIDIA driver until the earlier Hardware
	// is closed, so its marker is not looked at before the next Observe.
	if earlier == nil || conditions.Hardware == earlier {
		l.reconcileGPUs(ctx, outdated)
	}
	l.renewSpecs(ctx, conditions.Hardware)
}

// reconcileGPUs reconciles the given GPUs and those with changes to make or undo, each on its own.
func (l *Ledger) reconcileGPUs(ctx context.Context, uuids sets.Set[string]) {
	for _, key := range l.mig.state.unneeded(l.neededMarkers()) {
		uuids.Insert(key.gpu)
	}
	machine := l.mig.state.machine()
	unsettled := l.settings.outOfLine()
	for uuid := range uuids.Union(unsettled) {
		if g, present := findGPU(machine, uuid); !present || g.Lost {
			continue
		}
		inBackground(ctx, l, &l.gpuLocks, uuid, func(ctx context.Context, c *call) {
			if unsettled.Has(uuid) {
				if err := l.settings.reconcileLocked(ctx, c.Hardware, uuid); err != nil {
					klog.FromContext(ctx).V(2).Info("Cannot change a GPU's settings yet", "gpu", uuid, "err", err)
				}
			}
			if !uuids.Has(uuid) {
				return
			}
			if err := l.mig.reconcileLocked(ctx, c.Hardware, uuid); err != nil {
				klog.FromContext(ctx).V(2).Info("Cannot undo MIG changes yet", "gpu", uuid, "err", err)
			}
		})
	}
}

// renewSpecs writes again the specs that are missing or no longer match the NVIDIA
// driver's files, because the runtime reads a spec whenever a container restarts.
func (l *Ledger) renewSpecs(ctx context.Context, hardware Hardware) {
	common, err := hardware.CommonEdits(ctx)
	l.mutex.Lock()
	l.specsErr = err
	claims := l.preparedClaimsLocked()
	l.mutex.Unlock()
	if err != nil {
		return
	}
	for _, claim := range l.cdi.outdated(hardware, common, claims) {
		if !l.ofThisBoot(claim) {
			continue
		}
		inBackground(ctx, l, &l.claimLocks, claim.UID, func(ctx context.Context, c *call) {
			if l.lookUp(claim.UID) != claim { // It was unprepared before the lock was taken.
				return
			}
			if err := l.cdi.write(ctx, c, claim, common); err != nil {
				klog.FromContext(ctx).V(2).Info("Cannot renew a CDI spec yet", "claim", claim.String(), "err", err)
			}
		})
	}
}

// inBackground starts work that holds the lock of a key. It does nothing while that
// lock is taken, so goroutines do not pile up behind a hung GPU.
func inBackground[K comparable](
	ctx context.Context, l *Ledger, locks *keyedMutex[K], key K, work func(context.Context, *call),
) {
	ctx, c, end, err := l.beginCall(ctx)
	if err != nil {
		return
	}
	if !locks.tryLock(key) {
		end()
		return
	}
	go func() {
		defer end()
		defer locks.unlock(key)
		work(ctx, c)
	}()
}
