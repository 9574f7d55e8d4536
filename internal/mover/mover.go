// Package mover carries out a plan of package defrag, for kubectl gpu and for the scheduler alike.
//
// It holds the plan's nodes, and waits until the scheduler honours that. It then evicts one victim
// at a time, each after a new check of what is left of the plan. A node's hold ends once its pods
// have their places.
package mover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/hold"
)

// DefaultTimeout is the default of [Mover.Timeout].
const DefaultTimeout = 10 * time.Minute

const (
	pollInterval = 500 * time.Millisecond
	// acceptTimeout leaves time for a standby scheduler to take over.
	acceptTimeout = 45 * time.Second
	// recheckInterval is how often the target's room is checked once its victims have been evicted.
	recheckInterval = 3 * time.Second
)

// Evictor is the part of [evict.Evictor] that a Mover uses.
type Evictor interface {
	Check(ctx context.Context, r evict.Request) evict.Outcome
	Evict(ctx context.Context, r evict.Request) evict.Outcome
}

// Mover holds a plan's nodes, evicts its victims, and waits until all pods have their places.
type Mover struct {
	Holds   hold.Client
	Evictor Evictor
	// Read returns a planner on the latest state. It is called twice a second, so it should read from a cache.
	Read func(context.Context) (*defrag.Planner, error)
	// Timeout is how long the pods may take to get their places after an eviction, on top of the
	// victim's grace period, which is at most [defrag.MaxGracePeriod].
	Timeout time.Duration
	// Report, if set, is told of each step.
	Report func(Step)
	// Clock is the real one if nil.
	Clock clock.Clock
}

// StepKind says what has happened.
type StepKind int

// The kinds of step.
const (
	// Held means that the scheduler has accepted all holds.
	Held StepKind = iota
	// Evicted and Replaced have a Move. The second has the Node that the replacement got.
	Evicted
	Replaced
	// Started means that all of the target's pods have a node, and Emptied that the victims have left the Node.
	Started
	Emptied
)

// Step is progress of a plan.
type Step struct {
	Kind StepKind
	Move *defrag.Move
	Node string
}

// run is the carrying out of one plan.
type run struct {
	*Mover
	clock clock.Clock
	left  *remainder
	holds *holds

	accepted  bool
	deadline  time.Time
	lastCheck time.Time
	// recheckFailed is set if the last recheck has.
	recheckFailed bool
	// failure is why the plan was given up. The run goes on until the evicted pods are replaced.
	failure error
}

// Run carries out a plan. However it ends, it releases the holds first, even if ctx has ended.
func (m *Mover) Run(ctx context.Context, plan *defrag.Plan) (err error) {
	if len(plan.Moves) == 0 {
		return nil
	}
	for i := range plan.Moves {
		if err := refusal(&plan.Moves[i], m.Evictor.Check(ctx, Request(plan, &plan.Moves[i]))); err != nil {
			return err
		}
	}
	r := &run{Mover: m, clock: cmp.Or[clock.Clock](m.Clock, clock.RealClock{})}
	r.left, r.deadline = newRemainder(plan, r.report), r.clock.Now().Add(min(acceptTimeout, m.Timeout))
	r.holds = newHolds(m.Holds, string(uuid.NewUUID()), plan, r.clock.Now())
	defer func() { err = errors.Join(r.failure, err, r.holds.releaseAll(ctx)) }()
	for {
		hasEvicted, err := r.step(ctx)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			r.giveUp(err)
		case r.left.isDone():
			return nil
		}
		if !r.left.awaitsReplacements() && r.failure != nil {
			return nil
		}
		if r.clock.Now().After(r.deadline) {
			return r.timedOut()
		}
		if !hasEvicted {
			select {
			case <-ctx.Done():
			case <-r.clock.After(pollInterval):
			}
		}
	}
}

// step does the next thing that the latest state allows. After an eviction, more may follow at once.
func (r *run) step(ctx context.Context) (hasEvicted bool, err error) {
	planner, err := r.Read(ctx)
	if err != nil {
		return false, err
	}
	if err := r.left.observe(planner.Cluster); err != nil {
		r.giveUp(err)
	}
	inStep, err := r.holds.sync(ctx, planner.Cluster, r.left.Plan, r.clock.Now())
	if !inStep || r.failure != nil || !r.holds.areAccepted(planner.Cluster) {
		return false, err
	}
	if !r.accepted {
		r.accepted, r.deadline = true, r.clock.Now().Add(r.Timeout)
		r.report(Step{Kind: Held})
	}
	move := r.left.nextVictim()
	if move == nil {
		return false, r.recheck(ctx, planner)
	}
	if err := r.check(ctx, planner); err != nil {
		return false, err
	}
	return true, r.evict(ctx, move)
}

func (r *run) check(ctx context.Context, planner *defrag.Planner) error {
	r.lastCheck = r.clock.Now()
	if err := planner.Check(ctx, r.left.Plan); err != nil {
		return fmt.Errorf("the plan no longer holds: %w", err)
	}
	return nil
}

// recheck keeps nodes from being held for a target whose room has gone, as to a pod of higher priority.
// It takes two failures in a row, since a pod that is being bound can seem to be in its own way.
func (r *run) recheck(ctx context.Context, planner *defrag.Planner) error {
	if len(r.left.Starts) == 0 || r.clock.Since(r.lastCheck) < recheckInterval {
		return nil
	}
	err := r.check(ctx, planner)
	if r.recheckFailed && err != nil {
		return err
	}
	r.recheckFailed = err != nil
	return nil
}

func (r *run) giveUp(err error) {
	if r.failure == nil {
		r.failure = err
	}
	r.left.giveUp()
}

func (r *run) timedOut() error {
	if !r.accepted {
		return errors.New("no scheduler accepted the holds, so no pod was evicted: " +
			"topo-scorer must run, and be no older than this program")
	}
	return fmt.Errorf("timed out waiting for %s", r.left.awaited())
}

func (r *run) report(step Step) {
	if r.Report != nil {
		r.Report(step)
	}
}
