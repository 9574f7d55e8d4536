package nvml

import (
	"context"
	"errors"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// errNoAnswerYet says that a poll has nothing new, which is no failure.
var errNoAnswerYet = errors.New("the driver has not answered yet")

// A poller repeats one read of the driver. A read that is slow carries on by
// itself, and a later poll collects it.
type poller[T any] struct {
	lane *lane
	// last is the latest read, and nil once its result has been collected.
	last *read[T]
	// timingOutSince is zero unless the driver itself reports timeouts.
	timingOutSince time.Time
}

// A read is one attempt of a poller. Its result fields are set once done is closed.
type read[T any] struct {
	started time.Time
	done    chan struct{}

	took  time.Duration
	value T
	err   error
}

// await reports whether the read is done by the given time after its start.
func (r *read[T]) await(ctx context.Context, wait time.Duration) bool {
	awaitClose(ctx, r.done, wait-time.Since(r.started))
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

// poll returns the result of fn, if that comes within wait. Otherwise it returns a late result of an
// earlier poll, or errNoAnswerYet. After a slow read it does not wait again until a read has been quick.
func (p *poller[T]) poll(
	ctx context.Context, wait, laneLimit time.Duration, fn func() (T, error),
) (value T, late bool, err error) {
	earlier := p.last
	if earlier != nil {
		if !earlier.await(ctx, wait) {
			return value, true, errNoAnswerYet
		}
		if earlier.took > wait {
			wait = 0
		}
	}
	current := p.start(context.WithoutCancel(ctx), laneLimit, fn)
	switch {
	case current.await(ctx, wait):
		p.last = nil
		return current.value, false, p.collect(current)
	case earlier != nil:
		return earlier.value, true, p.collect(earlier)
	}
	return value, true, errNoAnswerYet
}

func (p *poller[T]) start(ctx context.Context, laneLimit time.Duration, fn func() (T, error)) *read[T] {
	r := &read[T]{started: time.Now(), done: make(chan struct{})}
	p.last = r
	go func() {
		defer close(r.done)
		r.err = p.lane.enter(ctx, laneLimit)
		if r.err == nil {
			r.value, r.err = fn()
			p.lane.leave()
		}
		r.took = time.Since(r.started)
	}()
	return r
}

func (p *poller[T]) collect(r *read[T]) error {
	switch {
	case errors.Is(r.err, errHung), errors.Is(r.err, errBusy):
		return errNoAnswerYet
	case errors.Is(r.err, gonvml.ERROR_TIMEOUT):
		if p.timingOutSince.IsZero() {
			p.timingOutSince = r.started
		}
		return errNoAnswerYet
	}
	p.timingOutSince = time.Time{}
	return r.err
}

// silence returns for how long the driver has given no answer.
func (p *poller[T]) silence() time.Duration {
	if p.timingOutSince.IsZero() {
		return p.lane.silence()
	}
	return max(p.lane.silence(), time.Since(p.timingOutSince))
}
