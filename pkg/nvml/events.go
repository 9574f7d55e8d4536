package nvml

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// waitInterval bounds how long Close waits, since NVML's wait has no cancel.
const waitInterval = 100 * time.Millisecond

const watchedEvents uint64 = gonvml.EventTypeXidCriticalError | gonvml.EventTypeDoubleBitEccError |
	gonvml.EventTypeDramRetirementFailure | gonvml.EventTypeGpuUnavailableError |
	gonvml.EventTypeGpuRecoveryAction | gonvml.EventMigConfigChange

// watcher passes on a session's NVML events. It is nil if NVML offers none,
// which leaves polling.
type watcher struct {
	set    gonvml.EventSet
	cancel context.CancelFunc
	done   chan struct{}

	mu sync.Mutex
	// gpus identifies the source of an event by its handle, since a lost GPU can no longer be asked.
	gpus map[gonvml.Device]watchedGPU
}

type watchedGPU struct {
	index int
	uuid  string
}

func (c *Client) watch(ctx context.Context, s *session) *watcher {
	set, code := s.lib.EventSetCreate()
	if code != gonvml.SUCCESS {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	w := &watcher{set: set, cancel: cancel, done: make(chan struct{}), gpus: map[gonvml.Device]watchedGPU{}}
	go func() {
		defer close(w.done)
		c.forward(ctx, s, w)
	}()
	return w
}

func (w *watcher) register(p *probe) {
	if w == nil || p.cache.registered {
		return
	}
	w.mu.Lock()
	w.gpus[p.handle] = watchedGPU{index: p.index, uuid: p.uuid}
	w.mu.Unlock()

	supported, code := p.handle.GetSupportedEventTypes()
	if p.ok(code) && supported&watchedEvents != 0 && p.stillOpen() == nil {
		code = p.handle.RegisterEvents(supported&watchedEvents, w.set)
	}
	p.cache.registered = code == gonvml.SUCCESS || unavailable(code)
}

func (w *watcher) stop(limit time.Duration) {
	if w == nil {
		return
	}
	w.cancel()
	select {
	case <-w.done:
	case <-time.After(limit):
	}
}

// free frees the event set, unless a wait on it has hung.
func (w *watcher) free() {
	if w == nil {
		return
	}
	select {
	case <-w.done:
		_ = w.set.Free() // Shutting down, which comes next, frees it in any case.
	default:
	}
}

func (c *Client) forward(ctx context.Context, s *session, w *watcher) {
	failing := false
	for ctx.Err() == nil {
		data, code := w.set.Wait(uint32(waitInterval.Milliseconds()))
		if code == gonvml.SUCCESS {
			c.deliver(ctx, s, w, data)
		}
		if code == gonvml.SUCCESS || code == gonvml.ERROR_TIMEOUT {
			failing = false
			continue
		}
		// The error does not say which GPU failed, so all of them are read.
		if !failing {
			c.send(ctx, gpu.Event{Kind: gpu.EventChanged, GPUInstanceID: gpu.WholeGPU})
		}
		failing = true
		select {
		case <-ctx.Done():
		case <-time.After(waitInterval):
		}
	}
}

func (c *Client) deliver(ctx context.Context, s *session, w *watcher, data gonvml.EventData) {
	w.mu.Lock()
	source, known := w.gpus[data.Device]
	w.mu.Unlock()
	if known {
		// A reset that preceded this event must be reported first, or it would seem to have
		// repaired the fault. If the GPU does not answer, the next poll checks for the reset.
		_ = c.onGPU(ctx, s, source.index, c.timing.poll, func(handle gonvml.Device) error {
			p := probe{session: s, index: source.index, handle: handle}
			c.resets.observe(source.uuid, p.counters())
			return nil
		})
	}
	event := gpu.Event{Kind: gpu.EventChanged, UUID: source.uuid, GPUInstanceID: gpu.WholeGPU}
	if data.EventType == gonvml.EventTypeXidCriticalError {
		event.Kind, event.XID = gpu.EventXID, int(data.EventData)
		if known && slices.Contains(linkXIDs, event.XID) {
			s.links.readAgain(source.uuid)
		}
		if data.GpuInstanceId != math.MaxUint32 {
			event.GPUInstanceID = int(data.GpuInstanceId)
		}
	}
	c.send(ctx, event)
}

// send blocks while the channel is full if the event is an XID. Other events
// may be dropped, since they only bring the next poll forward.
func (c *Client) send(ctx context.Context, event gpu.Event) {
	select {
	case c.events <- event:
		return
	default:
	}
	if event.Kind == gpu.EventXID {
		select {
		case c.events <- event:
		case <-ctx.Done():
		}
	}
}
