package nvml

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// changeLimit covers attaching to a GPU, changing MIG and finding a driver's
	// files, which take seconds on hardware.
	changeLimit = 30 * time.Second
	// openLimit covers a driver that starts every GPU when it is first opened.
	openLimit = 2 * time.Minute

	eventBuffer = 256
)

// timing holds a client's timeouts for a slow driver.
type timing struct {
	// poll is how long Discover waits before it falls back to an earlier reading.
	poll time.Duration
	// firstPoll and firstLinks are the same where there is no earlier reading.
	firstPoll, firstLinks time.Duration
	// stall is how long a read may go unanswered before other calls to its GPU
	// fail at once.
	stall time.Duration
	// silence is how long a GPU may give no answer before it counts as lost.
	// Working GPUs on a busy node have been seen to take 20 seconds.
	silence time.Duration
	// sample is the pause between checks of single NVLinks.
	sample time.Duration
}

var defaultTiming = timing{
	poll: 2 * time.Second, firstPoll: 10 * time.Second, firstLinks: 20 * time.Second,
	stall: 4 * time.Second, silence: 30 * time.Second, sample: sampleInterval,
}

// Client reads and changes the GPUs of one machine. It is safe for concurrent
// use.
//
// Discover opens NVML and leaves it open. While it is closed, any other method
// that needs it opens it for that call alone.
type Client struct {
	backend Backend
	timing  timing
	events  chan gpu.Event
	resets  *resetDetector
	wiring  *wiring

	// Lanes outlive sessions, because a call that has hung may still be running when NVML is opened again.
	systemLane *lane
	editsLane  *lane
	gpuLanes   [gpu.MaxGPUs]*lane
	// backgroundLanes are for inBackground.
	backgroundLanes [gpu.MaxGPUs]*lane

	// semaphore is a lock that a context can give up on. It is held to discover or
	// close, and guards writes to known.
	semaphore chan struct{}
	session   atomic.Pointer[session]
	known     atomic.Pointer[[]reading]
}

// New returns a client. It does not touch the driver.
func New(backend Backend) *Client {
	c := &Client{
		backend:    backend,
		timing:     defaultTiming,
		events:     make(chan gpu.Event, eventBuffer),
		systemLane: newLane(),
		editsLane:  newLane(),
		semaphore:  make(chan struct{}, 1),
		wiring:     &wiring{links: Links{}, pcie: map[pair]gpu.PCIeLevel{}},
	}
	c.resets = newResetDetector(c.events)
	c.known.Store(new([]reading))
	for i := range c.gpuLanes {
		c.gpuLanes[i], c.backgroundLanes[i] = newLane(), newLane()
	}
	return c
}

// BootID returns a value that changes at each boot. It does not need NVML.
func (c *Client) BootID() (string, error) { return c.backend.BootID() }

// MachineType returns the machine's product name, or "" if it is unknown. It
// does not need NVML.
func (c *Client) MachineType() string { return c.backend.MachineType() }

// HasGPUs is false only if the PCI bus is known to have no NVIDIA GPU. It does
// not need NVML, so it tells a node without GPUs from one without a driver.
func (c *Client) HasGPUs() bool { return c.backend.HasGPUs() }

// Events returns what the driver reports while NVML is open. The channel is the
// same for the client's life, and is never closed.
func (c *Client) Events() <-chan gpu.Event { return c.events }

// Close closes NVML, so that a GPU can be reset or the driver unloaded. The next Discover opens it again.
func (c *Client) Close() error {
	c.semaphore <- struct{}{}
	defer c.unlock()
	return c.close(context.Background())
}

func (c *Client) lock(ctx context.Context) error {
	select {
	case c.semaphore <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Client) unlock() { <-c.semaphore }

// open returns the session, and starts one if there is none.
func (c *Client) open(ctx context.Context) (*session, error) {
	if s := c.session.Load(); s != nil {
		return s, nil
	}
	s, err := call(ctx, c.systemLane, openLimit, func() (*session, error) {
		// An open that its caller abandoned may have finished since.
		if s := c.session.Load(); s != nil {
			return s, nil
		}
		s, err := newSession(c.backend)
		if err != nil {
			return nil, err
		}
		s.systemPoller.lane = c.systemLane
		for i := range s.gpuPollers {
			s.gpuPollers[i].lane = c.gpuLanes[i]
		}
		s.links = c.startLinkReader(context.WithoutCancel(ctx), s)
		s.watcher = c.watch(context.WithoutCancel(ctx), s)
		c.session.Store(s)
		return s, nil
	})
	if err != nil {
		return nil, fmt.Errorf("open NVML: %w", err)
	}
	// NVML attaches to a GPU when its handle is first asked for, which is too
	// slow for the limit of a read. That read will report any failure.
	var attaching sync.WaitGroup
	for i := range s.gpus {
		attaching.Go(func() {
			_ = c.onGPU(ctx, s, i, changeLimit, func(gonvml.Device) error { return nil })
		})
	}
	attaching.Wait()
	return s, nil
}

func (c *Client) close(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	// Let an abandoned open finish, so that it is closed too.
	if err := c.drain(ctx, c.systemLane); err != nil {
		return fmt.Errorf("close NVML: %w", err)
	}
	s := c.session.Swap(nil)
	if s == nil {
		return nil
	}
	s.closed.Store(true)
	s.links.stop(c.timing.stall)
	s.watcher.stop(c.timing.stall)
	lanes := slices.Concat([]*lane{c.editsLane}, c.gpuLanes[:len(s.gpus)], c.backgroundLanes[:len(s.gpus)])
	for _, l := range lanes {
		_ = c.drain(ctx, l) // A hung call must not keep the other GPUs open.
	}
	err := run(ctx, c.systemLane, changeLimit, func() error {
		s.watcher.free()
		return check("shut down", s.lib.Shutdown())
	})
	if err != nil && !driverGone(err) {
		return fmt.Errorf("close NVML: %w", err)
	}
	return nil
}

// drain waits for the call that is running in a lane, until it counts as hung.
func (c *Client) drain(ctx context.Context, l *lane) error {
	for {
		err := l.enter(ctx, c.timing.stall)
		if err == nil {
			l.leave()
		}
		if !errors.Is(err, errBusy) {
			return err
		}
	}
}

// onGPU runs fn in the lane of the GPU with the given index.
func (c *Client) onGPU(
	ctx context.Context, s *session, index int, limit time.Duration, fn func(gonvml.Device) error,
) error {
	return run(ctx, c.gpuLanes[index], limit, func() error {
		handle, err := s.handle(index)
		if err != nil {
			return err
		}
		return fn(handle)
	})
}

// withSession runs fn while NVML is open. If it had to open NVML, it closes it again.
func withSession[T any](ctx context.Context, c *Client, fn func(*session) (T, error)) (value T, err error) {
	if s := c.session.Load(); s != nil {
		value, err = fn(s)
		if !driverGone(err) {
			return value, explain(err)
		}
	}
	if err := c.lock(ctx); err != nil {
		return value, err
	}
	defer c.unlock()
	if c.session.Load() == nil {
		defer func() { err = errors.Join(err, c.close(ctx)) }()
	}
	if _, err := c.discover(ctx); err != nil {
		return value, err
	}
	value, err = fn(c.session.Load())
	return value, explain(err)
}

// withGPU runs fn in the lane of the GPU with the given UUID.
func withGPU[T any](ctx context.Context, c *Client, uuid string, fn func(*probe) (T, error)) (T, error) {
	return withSession(ctx, c, func(s *session) (T, error) {
		var none T
		index := slices.IndexFunc(*c.known.Load(), func(r reading) bool { return r.gpu.UUID == uuid })
		if uuid == "" || index < 0 || index >= len(s.gpus) {
			return none, errors.New("no such GPU")
		}
		return call(ctx, c.gpuLanes[index], changeLimit, func() (T, error) {
			p, err := s.probe(index)
			if err != nil {
				return none, err
			}
			if p.uuid != uuid {
				return none, fmt.Errorf("GPU %d is now %s", index, p.uuid)
			}
			return fn(p)
		})
	})
}
