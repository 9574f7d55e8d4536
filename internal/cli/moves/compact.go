package moves

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/defrag"
)

// mostVainRounds is how many rounds in a row may empty no node. The cause is then seldom in the plans.
const mostVainRounds = 2

// CompactOptions limits a compaction.
type CompactOptions struct {
	// Selector picks the nodes to empty. Any node may take their pods.
	Selector labels.Selector
	// MaxNodes is zero for no limit.
	MaxNodes int
	// Parallel is how many nodes are emptied at once.
	Parallel int
}

// PlanCompact finds the nodes that moves can empty.
func (o *Operator) PlanCompact(ctx context.Context, options CompactOptions) (*CompactReport, error) {
	read, err := o.Client.ReadAll(ctx)
	if err != nil {
		return nil, err
	}
	return Compaction(ctx, read, o.Policy, options)
}

// Compaction is [Operator.PlanCompact] on a cluster that has been read. It leaves some nodes alone.
func Compaction(
	ctx context.Context, read *snapshot.Movable, policy defrag.Policy, options CompactOptions, except ...string,
) (*CompactReport, error) {
	planner, err := read.Planner(policy, time.Now())
	if err != nil {
		return nil, err
	}
	plans, stays := planner.Compact(ctx, func(n *clusterstate.Node) bool {
		return options.Selector.Matches(labels.Set(n.Object.Labels)) && !slices.Contains(except, n.Name)
	})
	r := &CompactReport{Empties: []string{}, Stays: []Stay{}, selector: options.Selector.String(), read: read}
	for i, plan := range plans {
		if options.MaxNodes > 0 && i >= options.MaxNodes {
			r.Stays = append(r.Stays, Stay{plan.Empties, "the limit on nodes is reached"})
		} else {
			r.plans, r.Empties = append(r.plans, plan), append(r.Empties, plan.Empties)
		}
	}
	for _, stay := range stays {
		r.Stays = append(r.Stays, Stay{stay.Node, stay.Err.Error()})
	}
	r.Report = Report{Moves: Of(r.plans...), Unread: read.Gaps}
	return r, ctx.Err()
}

// Compact carries out a report's plans, and adds the outcome. When one fails, it plans the rest afresh.
func (o *Operator) Compact(ctx context.Context, r *CompactReport, options CompactOptions) (err error) {
	r.Outcome, err = o.act(ctx, r.read, func(s *session) error {
		c := &compaction{session: s, options: options, began: time.Now(), failures: map[string]error{}}
		err := c.empty(ctx, r.plans)
		s.say(s.Out, "Emptied %s by moving %s.",
			screen.Count(len(s.outcome.Emptied), "node"), screen.Count(len(s.outcome.Evicted), "pod"))
		return errors.Join(err, c.failure())
	})
	return err
}

// compaction is one run of compact. Each of its rounds ends with the first failure.
type compaction struct {
	*session
	options CompactOptions
	began   time.Time
	// failures says why a node was not emptied. It is not tried again.
	failures map[string]error
}

func (c *compaction) empty(ctx context.Context, plans []*defrag.Plan) error {
	for vain := 0; ; {
		before := len(c.outcome.Emptied)
		failures := runSideBySide(ctx, plans, c.options.Parallel, c.run)
		maps.Copy(c.failures, failures)
		if vain++; len(c.outcome.Emptied) > before {
			vain = 0
		}
		if ctx.Err() != nil || len(failures) == 0 || vain == mostVainRounds {
			return context.Cause(ctx)
		}
		for _, node := range slices.Sorted(maps.Keys(failures)) {
			c.say(c.ErrOut, "Warning: node %s was not emptied: %s", node, oneLine(failures[node]))
		}
		var err error
		if plans, err = c.replan(ctx); err != nil || len(plans) == 0 {
			return err
		}
		c.say(c.Out, "Planned again: %s more to empty.", screen.Count(len(plans), "node"))
	}
}

// replan keeps within what is left of the limits, and moves no replacement again.
func (c *compaction) replan(ctx context.Context) ([]*defrag.Plan, error) {
	policy, options := c.Policy, c.options
	if !spend(&policy.MaxMoves, len(c.outcome.Evicted)) || !spend(&options.MaxNodes, len(c.outcome.Emptied)) {
		return nil, nil
	}
	read, err := c.Client.ReadAll(ctx)
	if err != nil {
		return nil, err
	}
	// Moves are recorded in whole seconds, and planning takes some.
	policy.CoolDown = time.Since(c.began) + time.Minute
	r, err := Compaction(ctx, read, policy, options, slices.Collect(maps.Keys(c.failures))...)
	if err != nil {
		return nil, err
	}
	return r.plans, nil
}

// spend lowers a limit, unless that is zero and so no limit. It reports whether any is left.
func spend(limit *int, used int) bool {
	if *limit == 0 {
		return true
	}
	*limit -= used
	return *limit > 0
}

func (c *compaction) failure() error {
	var errs []error
	for _, node := range slices.Sorted(maps.Keys(c.failures)) {
		errs = append(errs, fmt.Errorf("node %s was not emptied: %w", node, c.failures[node]))
	}
	return errors.Join(errs...)
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }
