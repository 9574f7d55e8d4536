// Package watchdog holds memory shares to their size, on any driver. It reads each process's GPU
// memory, sums that by claim, reports a claim that is over its share, and may kill its processes.
//
// It acts only on what it knows. A failed reading, a process that cannot be identified and a size
// that the driver withholds never count against a claim.
package watchdog

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	// interval is the pause between two readings of a GPU.
	interval = 2 * time.Second
	// maxFailures is how many readings of a GPU may fail in a row before the watchdog counts as blind to it.
	maxFailures = 10
	// terminateTimeout is how long an MPS server may take to end a client's work.
	terminateTimeout = 10 * time.Second
)

// Driver lists a GPU's processes. [nvml.Client] implements it.
type Driver interface {
	Processes(ctx context.Context, uuid string) (nvml.ProcessList, error)
}

// Options configures a Watchdog.
type Options struct {
	Policy Policy
	Host   Host
	// TerminateMPSClient, which may be nil, is called before an MPS client is killed.
	// Killing one that has work on the GPU can hang the server's other clients.
	TerminateMPSClient func(ctx context.Context, gpu string, pid int) error

	// Events records Events about pods and claims, and about Node.
	Events  record.EventRecorder
	Node    *corev1.ObjectReference
	Metrics prometheus.Registerer
	Clock   clock.Clock
	// Changed is called when the answers of Enforces and Note may have changed.
	Changed func()
}

// Watchdog watches the GPUs of one node. Calls of Run and Check must not overlap;
// the other methods can be called at any time.
type Watchdog struct {
	opts     Options
	reporter *reporter
	// cannotSee and cannotKill hold for all GPUs, and for the life of the process.
	cannotSee, cannotKill error

	target atomic.Pointer[target]
	status atomic.Pointer[status]
	// watches is keyed by UUID, and belongs to Check.
	watches map[string]*watch
}

type target struct {
	driver Driver
	gpus   []GPU
}

// watch is what is remembered of one GPU.
type watch struct {
	reader reader
	judge  judge
	// answered is set once a reading has shown that the GPU can be watched.
	answered bool
	// failures counts the readings in a row that failed, and gaps those that lacked processes or their sizes.
	failures, gaps int
	// blind is why the GPU cannot be watched.
	blind error
	// accounts is nil unless the last reading succeeded, and showed the processes.
	accounts []*account
}

// New returns a watchdog that has no GPU to watch yet.
func New(opts Options) *Watchdog {
	w := &Watchdog{opts: opts, cannotSee: opts.Host.CheckHostPID()}
	if opts.Policy != Report {
		w.cannotKill = opts.Host.CheckKill()
	}
	w.reporter = newReporter(&w.opts)
	w.Watch(nil, nil)
	w.status.Store(w.newStatus(nil))
	opts.Metrics.MustRegister(statusCollector{&w.status})
	return w
}

// Watch sets the GPUs and their shares. The caller must not change them afterwards.
func (w *Watchdog) Watch(driver Driver, gpus []GPU) {
	w.target.Store(&target{driver: driver, gpus: gpus})
}

// Run calls Check at every interval until the context ends, and then forgets the GPUs.
func (w *Watchdog) Run(ctx context.Context) {
	defer w.status.Store(w.newStatus(nil))
	defer func() { w.watches = nil }()
	for {
		w.Check(ctx)
		select {
		case <-ctx.Done():
			return
		case <-w.opts.Clock.After(interval):
		}
	}
}

// Check reads the GPUs that have shares, all at once, and acts on what it finds. A GPU that has none is
// read only until it is known that it can be watched, so that its level is right before it gets any.
func (w *Watchdog) Check(ctx context.Context) {
	target := w.target.Load()
	watches := make(map[string]*watch, len(target.gpus))
	var checks sync.WaitGroup
	for _, g := range target.gpus {
		state := w.watches[g.UUID]
		if state == nil {
			state = &watch{}
		}
		watches[g.UUID] = state
		switch {
		case w.cannotSee != nil:
		case g.hasSizedShare() || !state.answered:
			checks.Go(func() { w.checkGPU(ctx, target.driver, g, state) })
		default:
			*state = watch{answered: true}
		}
	}
	checks.Wait()
	w.watches = watches

	status := w.newStatus(target.gpus)
	if before := w.status.Swap(status); before.note != status.note {
		w.opts.Changed()
	}
	w.reporter.impaired(ctx, status.note)
}

func (w *Watchdog) checkGPU(ctx context.Context, driver Driver, g GPU, state *watch) {
	r, err := state.reader.read(ctx, driver, w.opts.Host, g.UUID)
	if err != nil {
		klog.FromContext(ctx).V(4).Info("Cannot read a GPU's processes", "gpu", g.UUID, "err", err)
		state.noteFailure(err)
		return
	}
	b := newBalance(g, r)
	state.noteReading(r, b)
	for _, a := range b.accounts {
		w.reporter.observed(ctx, g, a)
	}
	for _, v := range state.judge.decide(w.opts.Policy, b) {
		for _, victim := range v.victims {
			w.stop(ctx, g, v.account, victim)
		}
	}
}

func (s *watch) noteFailure(err error) {
	s.failures, s.accounts = s.failures+1, nil
	if s.blind == nil && (s.failures >= maxFailures || errors.Is(err, nvml.ErrNoProcessList)) {
		s.blind, s.answered = err, false
	}
	if s.failures >= maxFailures {
		// Nothing is known of the time in between.
		s.reader, s.judge = reader{}, judge{}
	}
}

func (s *watch) noteReading(r reading, b balance) {
	s.failures, s.accounts = 0, b.accounts
	var gap error
	switch {
	case r.hidden:
		s.accounts = nil
		gap = errors.New("its memory is in use, and the driver lists no process")
	case slices.ContainsFunc(b.accounts, func(a *account) bool { return a.understated && !a.unlimited }):
		gap = errors.New("the driver withholds the size of a process")
	default:
		s.gaps, s.blind, s.answered = 0, nil, true
		return
	}
	// A process that is starting or ending leaves such a gap for a moment.
	if s.gaps++; s.gaps >= lastingReadings {
		s.blind, s.answered = gap, false
	}
}

func (w *Watchdog) stop(ctx context.Context, g GPU, a *account, victim consumer) {
	if victim.mpsClient && w.opts.TerminateMPSClient != nil {
		terminating, cancel := context.WithTimeout(ctx, terminateTimeout)
		defer cancel()
		// The kill goes ahead regardless: the server may be dead, or the pod's own.
		if err := w.opts.TerminateMPSClient(terminating, g.UUID, victim.PID); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot terminate an MPS client", "gpu", g.UUID, "pid", victim.PID)
		}
	}
	if ctx.Err() != nil {
		return
	}
	switch err := w.opts.Host.Kill(victim.Process); {
	case err == nil:
		w.reporter.killed(ctx, g, a, victim)
	case !errors.Is(err, os.ErrProcessDone):
		w.reporter.killFailed(ctx, g, victim, fmt.Errorf("kill process %d: %w", victim.PID, err))
	}
}
