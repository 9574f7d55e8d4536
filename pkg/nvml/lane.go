package nvml

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

var (
	errHung = errors.New("the driver is not answering")
	errBusy = errors.New("the driver is busy with an earlier call")
)

// A lane runs driver calls one at a time. A call into C cannot be interrupted,
// so a lane abandons one that takes too long, and starts no other until it has
// returned. A hung GPU thus costs one thread, however often it is asked.
type lane struct {
	semaphore chan struct{}
	// running is nil when there is no call.
	running atomic.Pointer[progress]
}

// progress is when a running call began or last had an answer from the driver,
// and for how long it may go without one.
type progress struct {
	lastAnswer time.Time
	limit      time.Duration
}

func newLane() *lane {
	return &lane{semaphore: make(chan struct{}, 1)}
}

// silence returns for how long the running call has had no answer.
func (l *lane) silence() time.Duration {
	if p := l.running.Load(); p != nil {
		return time.Since(p.lastAnswer)
	}
	return 0
}

// answered restarts the running call's timeout. A call of several steps uses
// it to show that it is slow, and not hung.
func (l *lane) answered() {
	l.running.Store(&progress{lastAnswer: time.Now(), limit: l.running.Load().limit})
}

// enter takes the lane. It fails with errHung if the running call has exceeded
// its own limit, and with errBusy if the lane is not free within this one.
func (l *lane) enter(ctx context.Context, limit time.Duration) error {
	for deadline := time.Now().Add(limit); ctx.Err() == nil; {
		wait := time.Until(deadline)
		if p := l.running.Load(); p != nil {
			left := p.limit - time.Since(p.lastAnswer)
			if left <= 0 {
				return errHung
			}
			wait = min(wait, left)
		}
		if wait <= 0 {
			return errBusy
		}
		select {
		case l.semaphore <- struct{}{}:
			l.running.Store(&progress{lastAnswer: time.Now(), limit: limit})
			return nil
		case <-ctx.Done():
		case <-time.After(wait):
		}
	}
	return ctx.Err()
}

func (l *lane) leave() {
	l.running.Store(nil)
	<-l.semaphore
}

// call runs fn in a lane. fn may outlive the call, so it must hand back its
// results only by returning them.
func call[T any](ctx context.Context, l *lane, limit time.Duration, fn func() (T, error)) (T, error) {
	var none T
	if err := l.enter(ctx, limit); err != nil {
		return none, err
	}
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := fn()
		l.leave()
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return none, ctx.Err()
	case <-time.After(limit):
		return none, errHung
	}
}

// run is call for a function with no result.
func run(ctx context.Context, l *lane, limit time.Duration, fn func() error) error {
	_, err := call(ctx, l, limit, func() (struct{}, error) { return struct{}{}, fn() })
	return err
}
