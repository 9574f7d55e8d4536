package main

import (
	"context"
	"log"
	"runtime"
	"slices"

	"github.com/gpupack/gpupack/test/lab"
)

// stage is the [lab.T] with which one case runs. It prints the log lines as they come.
type stage struct {
	ctx      context.Context
	name     string
	failed   bool
	cleanups []func()
}

// play runs a case and its clean-up, and reports whether both went well.
func play(ctx context.Context, name string, body func(lab.T)) bool {
	s := &stage{ctx: ctx, name: name}
	wait(func() { body(s) })
	// After an interrupt the case's clean-up is skipped, since the whole lab is about to stop.
	if ctx.Err() == nil {
		for _, cleanup := range slices.Backward(s.cleanups) {
			wait(cleanup)
		}
	}
	return !s.failed
}

// wait runs f in a goroutine, which Fatalf may end.
func wait(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	<-done
}

func (s *stage) Cleanup(f func())         { s.cleanups = append(s.cleanups, f) }
func (s *stage) Context() context.Context { return s.ctx }
func (s *stage) Failed() bool             { return s.failed }
func (s *stage) Helper()                  {}
func (s *stage) Name() string             { return s.name }

func (s *stage) Logf(format string, args ...any) { log.Printf("  "+format, args...) }

func (s *stage) Errorf(format string, args ...any) {
	s.failed = true
	s.Logf("FAILED: "+format, args...)
}

func (s *stage) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}
