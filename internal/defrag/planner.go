package defrag

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// The defaults of automatic moves.
const (
	DefaultAfter        = time.Minute
	DefaultMinRunTime   = 10 * time.Minute
	DefaultCoolDown     = 30 * time.Minute
	DefaultMovesPerHour = 30
)

// Policy limits the moves, beyond the rules that always hold.
type Policy struct {
	// Schedulers names those that honour holds. Other schedulers' pods are neither moved nor made room for.
	Schedulers []string
	// Namespaces, unless empty, has the only ones whose pods are moved or made room for.
	Namespaces []string
	// MinRunTime is how long a victim must have run, and CoolDown how long a moved pod's replacement stays.
	MinRunTime, CoolDown time.Duration
	// MaxMoves limits the moves of one call. Zero means no limit.
	MaxMoves int
	// OnlySmaller keeps to victims that are smaller than the target's pods, so that no chain of moves can return.
	OnlySmaller bool
}

// Planner makes plans on one state of a cluster. It is not safe for concurrent use.
type Planner struct {
	*Cluster
	Policy Policy
}

var errUnwritten = errors.New("not implemented")

// TargetOf returns the least that must start together with a waiting pod: the missing members of
// its gang or of its Job under gpupack.io/within, or else the pod. The error says why moving pods
// cannot help it, as when it is gated or its gang lacks pods.
func (p *Planner) TargetOf(*corev1.Pod) (*Target, error) { return nil, errUnwritten }

// MakeRoom returns the fewest moves that start the target. The plan has none if it fits already.
// The error says why there is no plan.
func (p *Planner) MakeRoom(context.Context, *Target) (*Plan, error) { return nil, errUnwritten }

// Compact returns a plan for each node that can be emptied. Each holds once those before it are carried out.
func (p *Planner) Compact(context.Context) []*Plan { return nil }

// Check says why a plan that was made on an earlier state no longer holds, or returns nil. The
// caller leaves out the pods that have started, and the moves whose replacements have a node.
// The plan's own holds are on its nodes by then.
func (p *Planner) Check(context.Context, *Plan) error { return errUnwritten }

// NearestToFree returns the nodes to hold for a target until their pods have ended, which have
// at most maxGPUs together. Of equal nodes it keeps those that are reserved for the target already.
// The error says why holding nodes cannot help.
func (p *Planner) NearestToFree(_ context.Context, _ *Target, maxGPUs int) ([]Start, error) {
	return nil, errUnwritten
}
