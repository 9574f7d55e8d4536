package nvml

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// Discover returns the machine as it is now, and opens NVML if it is closed.
// It is cheap enough to poll, and its results are equal while nothing changes.
//
// A GPU that is slow is marked Stale, and keeps what was last known of it. It is
// waited for once, for two seconds. One that fails, or is silent for 30 seconds,
// is marked Lost. An error concerns the driver as a whole.
//
// The topology is read in the background, so it may follow a change some polls
// later. A GPU in MIG mode keeps the links that it had before.
func (c *Client) Discover(ctx context.Context) (*gpu.Machine, error) {
	if err := c.lock(ctx); err != nil {
		return nil, err
	}
	defer c.unlock()
	starting := len(*c.known.Load()) == 0
	readings, err := c.discover(ctx)
	if err != nil {
		return nil, err
	}
	s := c.session.Load()
	if firstRead := s.links.update(readings); firstRead != nil {
		// The first poll waits for the links, since GPUs offered without them would be
		// paired badly. The wait is long only for a client that has nothing to serve yet.
		awaitClose(ctx, firstRead, c.timing.poll)
		if starting && !c.wiring.covers(readings) {
			awaitClose(ctx, firstRead, c.timing.firstLinks-c.timing.poll)
		}
	}
	machine := &gpu.Machine{Driver: s.system.driver, Topology: c.wiring.topology(readings)}
	for _, r := range readings {
		machine.GPUs = append(machine.GPUs, r.gpu)
	}
	if s.needsFabricManager {
		c.wiring.inferFabricPending(machine.GPUs)
	}
	return machine, ctx.Err()
}

// awaitClose waits for a channel to be closed, for at most the limit.
func awaitClose(ctx context.Context, done <-chan struct{}, limit time.Duration) {
	select {
	case <-done:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}

func (c *Client) discover(ctx context.Context) ([]reading, error) {
	readings, err := c.readMachine(ctx)
	if driverGone(err) {
		if err := c.close(ctx); err != nil {
			return nil, err
		}
		readings, err = c.readMachine(ctx)
	}
	return readings, explain(err)
}

func (c *Client) readMachine(ctx context.Context) ([]reading, error) {
	s, err := c.open(ctx)
	if err != nil {
		return nil, err
	}
	if err := c.checkSystem(ctx, s); err != nil {
		return nil, err
	}
	readings, err := c.readGPUs(ctx, s)
	if err != nil {
		return nil, err
	}
	c.known.Store(&readings)
	return readings, nil
}

// checkSystem fails if the driver is no longer the one that the session began with.
func (c *Client) checkSystem(ctx context.Context, s *session) error {
	sys, _, err := s.systemPoller.poll(ctx, c.timing.poll, c.timing.stall, func() (system, error) {
		if err := s.stillOpen(); err != nil {
			return system{}, err
		}
		return readSystem(s.lib, c.systemLane.answered)
	})
	switch {
	case errors.Is(err, errNoAnswerYet) && s.systemPoller.silence() < c.timing.silence:
		return nil
	case errors.Is(err, errNoAnswerYet):
		return errHung
	case err == nil && sys != s.system:
		return fmt.Errorf("the driver or the number of GPUs changed: %w", gonvml.ERROR_UNINITIALIZED)
	}
	return err
}

// readGPUs reads all GPUs at once, so that several slow ones cost one wait.
func (c *Client) readGPUs(ctx context.Context, s *session) ([]reading, error) {
	known := *c.known.Load()
	readings := make([]reading, len(s.gpus))
	errs := make([]error, len(s.gpus))
	var reads sync.WaitGroup
	for i := range readings {
		wait := c.timing.poll
		if len(known) != len(readings) {
			wait = c.timing.firstPoll
		}
		reads.Go(func() {
			var late bool
			readings[i], late, errs[i] = s.gpuPollers[i].poll(ctx, wait, c.timing.stall, func() (reading, error) {
				return c.readGPU(s, i)
			})
			readings[i].gpu.Stale = late
		})
	}
	reads.Wait()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for i, err := range errs {
		if driverGone(err) {
			return nil, err
		}
		if err == nil {
			continue
		}
		readings[i] = c.lastKnown(i, readings)
		switch g := &readings[i].gpu; {
		case !errors.Is(err, errNoAnswerYet):
			g.Lost, g.Stale = true, false
		case !g.Lost: // One that is lost stays as it is until it answers.
			g.Lost, g.Stale = s.gpuPollers[i].silence() >= c.timing.silence, true
		}
	}
	return readings, nil
}

// lastKnown returns the previous reading at an index, unless the GPUs have been
// renumbered since.
func (c *Client) lastKnown(index int, current []reading) reading {
	known := *c.known.Load()
	if len(known) == len(current) {
		last := known[index]
		renumbered := func(r reading) bool { return r.gpu.UUID == last.gpu.UUID && r.gpu.UUID != "" }
		if !slices.ContainsFunc(current, renumbered) {
			return last
		}
	}
	return reading{gpu: gpu.GPU{Index: index, Lost: true, Stale: true, NUMANode: gpu.NoNUMANode}}
}

func (c *Client) readGPU(s *session, index int) (reading, error) {
	p, err := s.probe(index)
	if err != nil {
		return reading{}, err
	}
	s.watcher.register(p)
	r := reading{gpu: p.facts(), handle: p.handle}
	r.gpu.MIG = p.mig()
	counters := p.counters()
	r.gpu.Vitals = p.vitals(counters)
	r.gpu.Clique = p.cache.clique
	if p.fatal != nil {
		return reading{}, p.fatal
	}
	c.resets.observe(p.uuid, counters)
	return r, nil
}
