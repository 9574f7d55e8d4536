package lab

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// pollTimeout ends a wait that is never going to succeed. It is generous, to allow for a busy machine,
// and is no assertion about speed.
const pollTimeout = 90 * time.Second

// abortError is an error that ends a wait at once.
type abortError struct{ error }

func (a abortError) Unwrap() error { return a.error }

// Abort marks a condition's error as permanent, so that the wait ends at once.
func Abort(err error) error { return abortError{err} }

// Poll calls condition until it returns nil. On a timeout, it reports what it was waiting for and the
// condition's last error.
func Poll(ctx context.Context, what string, condition func(context.Context) error) error {
	return PollFor(ctx, pollTimeout, what, condition)
}

// PollFor is Poll with a timeout of its own, for steps that Kubernetes is known to be slow at.
func PollFor(ctx context.Context, timeout time.Duration, what string, condition func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var lastErr error
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := condition(ctx)
		if err == nil {
			return nil
		}
		if errors.As(err, new(abortError)) {
			return fmt.Errorf("waiting for %s: %w", what, err)
		}
		if lastErr == nil || ctx.Err() == nil {
			lastErr = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w: %w", what, ctx.Err(), lastErr)
		case <-time.After(pause):
		}
	}
}
