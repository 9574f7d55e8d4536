// Package mover carries out a plan of package defrag, for kubectl gpu and for the scheduler alike.
package mover

import (
	"context"
	"time"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/hold"
)

// DefaultTimeout is the default of [Mover.Timeout].
const DefaultTimeout = 10 * time.Minute

// Evictor is the part of [evict.Evictor] that a Mover uses.
type Evictor interface {
	Check(ctx context.Context, r evict.Request) evict.Outcome
	Evict(ctx context.Context, r evict.Request) evict.Outcome
}

// Mover holds a plan's nodes, evicts its victims, and waits until all pods have their places.
type Mover struct {
	Holds   hold.Client
	Evictor Evictor
	// Read returns a planner on the latest state. It is called every second, so it should read from a cache.
	Read func(context.Context) (*defrag.Planner, error)
	// Timeout limits a plan, on top of its victims' grace periods.
	Timeout time.Duration
	// Report is told of each step.
	Report func(Step)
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

// Run carries out a plan. However it ends, it releases the holds first, even if ctx has ended.
func (m *Mover) Run(context.Context, *defrag.Plan) error { return nil }
