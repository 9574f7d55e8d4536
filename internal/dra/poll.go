package dra

import (
	"context"
	"time"

	"k8s.io/utils/clock"
)

// pollUntil calls done now and then at every interval, until it returns true or the
// context ends. It is wait.PollUntilContextCancel, which takes no clock.
func pollUntil(ctx context.Context, clock clock.WithTicker, interval time.Duration, done func() bool) {
	ticker := clock.NewTicker(interval)
	defer ticker.Stop()
	for !done() {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C():
		}
	}
}
