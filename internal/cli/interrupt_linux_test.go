package cli

import (
	"context"
	"errors"
	"os/signal"
	"runtime"
	"syscall"
	"testing"
	"time"
)

// A signal that nobody listens for ends the test's process.
func TestASignalAndItsEchoLeaveTimeToRelease(t *testing.T) {
	// A signal to the calling thread is handled before the call returns.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP} {
		if signal.Ignored(sig) {
			continue
		}
		raise := func() error { return syscall.Tgkill(syscall.Getpid(), syscall.Gettid(), sig) }
		err := untilInterrupted(t.Context(), func(ctx context.Context) error {
			if err := raise(); err != nil {
				return err
			}
			<-ctx.Done()
			time.Sleep(10 * time.Millisecond) // Lets all that follows from the first signal happen.
			return errors.Join(raise(), ctx.Err())
		})
		if !errors.Is(err, context.Canceled) {
			t.Errorf("%s: got %v, want the context cancelled", sig, err)
		}
	}
}
