// Package sampler reads what a node's GPUs are doing, apart from the agent's reconcile loop.
//
// Samples stay in memory, and are served as metrics and as a [usage.Report]. Only two conclusions,
// which change seldom, go into the GPUNode: that a holder is idle, and that a GPU is used outside Kubernetes.
package sampler

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// readTimeout bounds a sample. The GPUs are read at once, so one that is slow costs only its own readings.
	readTimeout = 5 * time.Second
	// The driver's own readings change about once a second. Sparse samples would miss work, and call a pod idle.
	minInterval, maxInterval = time.Second, 5 * time.Minute
)

// Options configures a Sampler.
type Options struct {
	// Interval is the pause between samples. With 0 the sampler does nothing.
	Interval time.Duration
	// IdleAfter is how long a holder must be idle before the GPUNode says so.
	IdleAfter time.Duration
	// DCGMNames adds metrics with dcgm-exporter's names.
	DCGMNames bool
}

// AddFlags binds the options to an agent's flags.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.DurationVar(&o.Interval, "usage-interval", 15*time.Second,
		"Time between samples of what the GPUs are doing. 0 turns sampling off.")
	fs.DurationVar(&o.IdleAfter, "idle-after", 30*time.Minute,
		"How long a pod must leave a GPU unused before the GPUNode shows it as idle.")
	fs.BoolVar(&o.DCGMNames, "dcgm-metric-names", false, "Also export the samples under dcgm-exporter's names.")
}

// Validate names the flag whose value cannot be used.
func (o *Options) Validate() error {
	switch {
	case o.Interval != 0 && (o.Interval < minInterval || o.Interval > maxInterval):
		return fmt.Errorf("--usage-interval is %s, and must be 0 or from %s to %s", o.Interval, minInterval, maxInterval)
	case o.IdleAfter <= 0:
		return fmt.Errorf("--idle-after is %s, and must be more than 0", o.IdleAfter)
	}
	return nil
}

// Node is what a reconcile has found. Nothing in it may be changed afterwards.
type Node struct {
	// Hardware is nil while NVML must be left alone or does not work.
	Hardware Hardware
	Machine  *gpu.Machine
	Status   *v1alpha1.GPUNodeStatus
	Pods     []holders.Pod
}

// Sampler follows the use of one node's GPUs. It is safe for concurrent use.
type Sampler struct {
	opts     Options
	nodeName string
	proc     holders.ProcFS
	clock    clock.Clock
	wakeups  chan struct{}

	mutex sync.Mutex
	// term is nil while the agent does not own the node.
	term *term
}

// term is what a sampler has learnt since its agent took the node.
type term struct {
	node    *Node
	last    *sample
	idle    idleTracker
	outside outsideTracker
}

// sample is the use of a node's GPUs at one moment. It is not changed once it is stored.
type sample struct {
	time time.Time
	node *Node
	// processesHidden is why the agent cannot see processes, or nil if it can.
	processesHidden error
	gpus            []*gpuSample
}

// New returns a sampler that reads nothing before Start and Observe.
func New(opts Options, nodeName string, proc holders.ProcFS, clock clock.Clock) *Sampler {
	return &Sampler{opts: opts, nodeName: nodeName, proc: proc, clock: clock, wakeups: make(chan struct{}, 1)}
}

// Start is called while the agent owns the node. The first call after New or Stop takes over
// the conclusions that the GPUNode has, so that a restart of the agent does not change them.
func (s *Sampler) Start(published []v1alpha1.GPUStatus) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.term == nil && s.opts.Interval > 0 {
		s.term = &term{idle: newIdleTracker(s.opts, published, s.clock.Now()), outside: newOutsideTracker(published)}
	}
}

// Stop forgets everything. Another agent or process may serve the node from now on.
func (s *Sampler) Stop() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.term = nil
}

// Observe gives the sampler the GPUs and holders for its next samples.
func (s *Sampler) Observe(node *Node) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.term == nil {
		return
	}
	if s.term.node == nil || s.term.node.Hardware != node.Hardware {
		select {
		case s.wakeups <- struct{}{}:
		default:
		}
	}
	s.term.node = node
}

// UsedOutside returns the UUIDs of the GPUs that are used outside Kubernetes.
func (s *Sampler) UsedOutside() sets.Set[string] {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.term == nil {
		return nil
	}
	return s.term.outside.used.Clone()
}

// MarkIdle sets IdleSince on the holders that have been idle for long enough.
func (s *Sampler) MarkIdle(status *v1alpha1.GPUNodeStatus) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.term != nil {
		s.term.idle.mark(status)
	}
}

// Run takes samples until the context ends.
func (s *Sampler) Run(ctx context.Context) {
	for s.opts.Interval > 0 {
		timer := s.clock.NewTimer(s.opts.Interval)
		select {
		case <-ctx.Done():
			timer.Stop()
			return
		case <-s.wakeups:
			timer.Stop()
		case <-timer.C():
		}
		s.takeSample(ctx)
	}
}

func (s *Sampler) takeSample(ctx context.Context) {
	s.mutex.Lock()
	t := s.term
	if t == nil || t.node == nil {
		s.mutex.Unlock()
		return
	}
	node, previous := t.node, t.last
	s.mutex.Unlock()

	next := s.read(ctx, node, previous)

	s.mutex.Lock()
	defer s.mutex.Unlock()
	t.idle.update(next)
	t.outside.update(next)
	t.last = next
}

// latest returns nil if there is no sample, or if the next is overdue.
func (s *Sampler) latest() *sample {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.term == nil || s.term.last == nil || s.clock.Since(s.term.last.time) > 2*(s.opts.Interval+readTimeout) {
		return nil
	}
	return s.term.last
}
