package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// echoTime is how long further signals count as the first. timeout(1) sends each one twice: to the
// program, and to its process group.
const echoTime = time.Second

// untilInterrupted ends the context at the first signal, so that holds are released. A later one
// ends the program, and the holds then expire.
func untilInterrupted(ctx context.Context, do func(context.Context) error) error {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	// Listening for it would undo nohup(1).
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(ctx, signals...)
	defer stop()
	context.AfterFunc(ctx, func() { time.AfterFunc(echoTime, stop) })
	// Ctrl-C also ends a pipe's reader, and the next line of output must not end this program.
	brokenPipe := make(chan os.Signal, 1)
	signal.Notify(brokenPipe, syscall.SIGPIPE)
	defer signal.Stop(brokenPipe)
	return do(ctx)
}
