package nvml

import (
	"sync"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// continues reports whether the driver has kept the GPU started since an
// earlier reading. If not, the counters may have restarted without any reset.
func (c counters) continues(before counters) bool {
	return c.session == before.session || c.persistent && before.persistent
}

// resetSince reports whether only a reset explains the step from before to c.
func (c counters) resetSince(before counters) bool {
	fell := func(from, to *uint64) bool { return from != nil && to != nil && *to < *from }
	// The driver stores its request for a reset in a register of the GPU, so the
	// request lasts even without persistence mode.
	return before.recovery.NeedsReset() && c.recovery == gpu.RecoveryNone ||
		c.continues(before) && (fell(before.energy, c.energy) || fell(before.uncorrectableECC, c.uncorrectableECC))
}

// resetDetector raises EventReset. It outlives sessions, because a GPU is
// mostly reset while NVML is closed.
type resetDetector struct {
	events chan<- gpu.Event
	mu     sync.Mutex
	last   map[string]counters
}

func newResetDetector(events chan<- gpu.Event) *resetDetector {
	return &resetDetector{events: events, last: map[string]counters{}}
}

func (d *resetDetector) observe(uuid string, now counters) {
	d.mu.Lock()
	defer d.mu.Unlock()
	last := d.last[uuid]
	if now.resetSince(last) {
		select {
		case d.events <- gpu.Event{Kind: gpu.EventReset, UUID: uuid, GPUInstanceID: gpu.WholeGPU}:
			d.last[uuid] = now
		default: // The old readings stay, so the next poll tries again.
		}
		return
	}
	if !now.continues(last) {
		last = counters{recovery: last.recovery}
	}
	last.session, last.persistent = now.session, now.persistent
	if now.uncorrectableECC != nil {
		last.uncorrectableECC = now.uncorrectableECC
	}
	if now.energy != nil {
		last.energy = now.energy
	}
	if now.recovery != gpu.RecoveryUnknown {
		last.recovery = now.recovery
	}
	d.last[uuid] = last
}

// ResetMark returns a number to store beside a GPU's fault, or zero if the GPU
// gives none, as without persistence mode. With [Client.RestoreResetMark] it
// reveals a reset that happened while no process was watching.
func (c *Client) ResetMark(uuid string) uint64 {
	c.resets.mu.Lock()
	defer c.resets.mu.Unlock()
	if last := c.resets.last[uuid]; last.energy != nil && last.persistent {
		return *last.energy
	}
	return 0
}

// RestoreResetMark takes a mark from an earlier process. The next Discover
// raises EventReset if the GPU has been reset since the mark was taken.
func (c *Client) RestoreResetMark(uuid string, mark uint64) {
	c.resets.mu.Lock()
	defer c.resets.mu.Unlock()
	last := c.resets.last[uuid]
	if last.energy == nil || *last.energy < mark {
		last.energy, last.session, last.persistent = &mark, nil, true
	}
	c.resets.last[uuid] = last
}
