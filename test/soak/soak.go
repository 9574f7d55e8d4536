// Package soak runs a seeded mix of GPU jobs on the lab while it injects faults,
// and has package check judge what the containers get. docs/soak.md describes
// it, and `make soak` runs it.
package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

const (
	lookInterval = 200 * time.Millisecond
	loadInterval = 400 * time.Millisecond
	// statusPeriod is how often a production kubelet updates its Node. For that long, a Node may still offer
	// devices that its plugin has withdrawn.
	statusPeriod = 10 * time.Second
	// waitTimeout allows for two of the one-minute timers with which the kubelet and
	// the DRA driver find what a fault has left.
	waitTimeout = 150 * time.Second
	// provingPods is how many pods should be enough to bring about moves and preemptions.
	provingPods = 300
)

// values makes upgrades and the change of leader quick, spreads the scheduler as
// the chart does, lets the soak read its metrics, and has pods moved and nodes held within seconds.
var values = fmt.Sprintf(`
logVerbosity: 2
updateStrategy: {rollingUpdate: {maxUnavailable: 2}}
draDriver:
  updateStrategy: {rollingUpdate: {maxUnavailable: 2}}
scheduler:
  replicas: 2
  affinity: null
  defragment: {enabled: true, after: 2s, minRunTime: %s, coolDown: %s, movesPerHour: 3600, timeout: %s}
  reserveAfter: 15s
  reserveMaxGPUs: %d
  reserveTimeout: %s
  extraArgs:
  - --leader-elect-lease-duration=8s
  - --leader-elect-renew-deadline=6s
  - --leader-elect-retry-period=1s
  - --authorization-always-allow-paths=/healthz,/livez,/readyz,/metrics
`, check.MinRunTime, check.CoolDown, check.MoveTimeout, wholeGPUs+1, check.ReserveTimeout)

// plan sizes a run. The seed fixes the jobs and faults, but not their timing.
type plan struct {
	seed uint64
	// pods is the least number that must run.
	pods, faults int
}

// soak runs a load and observes it. Its methods are for one goroutine, and end the test if a lab operation fails.
type soak struct {
	*lab.Env

	checker *check.Checker
	load    *load
	nodes   []*node
	// unhealthy lists the broken GPUs, the oldest first.
	unhealthy []unhealthyGPU
	// switched is the node that is labelled with its other mode, if one is.
	switched *node
	injected map[string]int
}

// start watches the Env's nodes and serves the load, until the test ends. The
// load is empty at first.
func start(e *lab.Env, violated func(error)) *soak {
	s := &soak{Env: e, checker: check.New(violated, clock.RealClock{}), injected: map[string]int{}}
	s.load = &load{env: e, checker: s.checker}
	e.Create(claimTemplates()...)
	// The lab's other tests share the classes, so they stay.
	for _, class := range priorityClasses {
		e.Must(client.IgnoreAlreadyExists(e.Client.Create(e.T.Context(), class.DeepCopy())))
	}
	for _, leased := range e.Leased() {
		n, err := newNode(e.T.Context(), leased, e.Namespace, s.checker)
		e.Must(err)
		s.nodes = append(s.nodes, n)
	}

	ctx, cancel := context.WithCancel(e.T.Context())
	var workers sync.WaitGroup
	e.T.Cleanup(func() { cancel(); workers.Wait() })
	for _, n := range s.nodes {
		workers.Go(func() {
			wait.UntilWithContext(ctx, func(ctx context.Context) { n.watch(ctx, s.load) }, lookInterval)
		})
		workers.Go(func() { wait.UntilWithContext(ctx, n.listPodResources, lookInterval) })
	}
	workers.Go(func() { wait.UntilWithContext(ctx, s.load.reconcile, loadInterval) })
	return s
}

// run runs two rounds. Only long-lived processes can show a leak, so the second round has only the
// faults that restart none of gpupack's. A run with one fault of each kind is too short for that, and
// skips the second round.
func run(e *lab.Env, p plan) {
	s := start(e, func(err error) { e.T.Errorf("%s %v", now(), err) })
	random := rand.New(rand.NewPCG(p.seed, 0))
	jobs := newMix(p.seed)
	result := report{plan: p, began: time.Now()}
	defer func() { e.T.Logf("%s", result.format(s)) }()
	defer func() {
		for _, n := range s.nodes {
			if err := n.panics(); err != nil {
				e.T.Errorf("%v", err)
			}
			if n.lists.Load() == 0 {
				e.T.Errorf("PodResources was never listed on %s", n.Name)
			}
		}
	}()

	all := slices.Concat(mild, harsh)
	if p.faults <= len(all) {
		s.round(jobs, p.pods, deal(random, all, p.faults))
		return
	}
	mildPods, mildFaults := p.pods/3, p.faults/4
	s.round(jobs, p.pods-mildPods, deal(random, all, p.faults-mildFaults))
	s.waitFor("the processes' usage", func(ctx context.Context) (err error) {
		result.before, err = s.usage(ctx)
		return err
	})
	s.round(jobs, mildPods, deal(random, mild, mildFaults))
	s.waitFor("the processes to be as they were", func(ctx context.Context) (err error) {
		if result.after, err = s.usage(ctx); err != nil {
			return err
		}
		return check.Growth(result.before, result.after)
	})
	counts := s.checker.Counts()
	if counts.Ran >= provingPods && min(counts.Moved, counts.PreemptedFromDRA, counts.UnderMPS) == 0 {
		e.T.Errorf("no pod was moved or ran under MPS, or no claim was preempted, so some invariants were not put to the test")
	}
}

// round spreads the faults evenly over the pods, and does not wait for gpupack
// to recover from one before the next.
func (s *soak) round(jobs *mix, pods int, faults []dealtFault) {
	s.load.feed(jobs)
	first := s.checker.Counts().Ran
	for i, f := range faults {
		s.waitPods(first + pods*(i+1)/(len(faults)+1))
		s.logf("Fault: %s", f.name)
		f.inject(s, rand.New(rand.NewPCG(f.seed, 0)))
		s.injected[f.name]++
	}
	s.waitPods(first + pods)
	s.settle()
}

func (s *soak) waitPods(n int) {
	s.waitFor(fmt.Sprint(n, " pods to have run"), func(ctx context.Context) error {
		if ran := s.checker.Counts().Ran; ran < n {
			return errors.Join(fmt.Errorf("%d have", ran), s.load.lastError(), ctx.Err())
		}
		return nil
	})
}

func (s *soak) waitFor(what string, condition func(context.Context) error) {
	s.T.Helper()
	s.Must(lab.PollFor(s.T.Context(), waitTimeout, what, condition))
}

func (s *soak) logf(format string, args ...any) {
	s.T.Helper()
	s.T.Logf(now()+" "+format, args...)
}

// now is in the form of the lab's logs.
func now() string { return time.Now().UTC().Format("15:04:05.000") }
