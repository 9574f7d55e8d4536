package moves

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/hold"
)

// footprint is what a plan must have to itself. A node takes one hold, and the replacements of one
// workload cannot be told apart.
type footprint struct {
	nodes     sets.Set[string]
	workloads sets.Set[hold.Workload]
}

func newFootprint() footprint { return footprint{sets.New[string](), sets.New[hold.Workload]()} }

// add adds a plan's footprint, and reports whether that was apart from all before.
func (f footprint) add(plan *defrag.Plan) (apart bool) {
	apart = !f.nodes.Has(plan.Empties) && !slices.ContainsFunc(plan.Moves, func(m defrag.Move) bool {
		return f.nodes.Has(m.To) || f.workloads.Has(hold.WorkloadOf(m.Pod))
	})
	f.nodes.Insert(plan.Empties)
	for _, m := range plan.Moves {
		f.nodes.Insert(m.To)
		f.workloads.Insert(hold.WorkloadOf(m.Pod))
	}
	return apart
}

// runSideBySide runs up to most plans at once, each after the earlier ones whose footprint meets its
// own. After a failure it starts no more, as they may count on that plan. It returns once none runs,
// with the errors by the node that was to be emptied.
func runSideBySide(
	ctx context.Context, plans []*defrag.Plan, most int, run func(context.Context, *defrag.Plan) error,
) map[string]error {
	type result struct {
		plan *defrag.Plan
		err  error
	}
	unfinished, running := slices.Clone(plans), sets.New[*defrag.Plan]()
	results, failures := make(chan result), map[string]error{}
	for {
		earlier := newFootprint()
		for _, plan := range unfinished {
			if len(running) == most || len(failures) > 0 || ctx.Err() != nil {
				break
			}
			if apart := earlier.add(plan); apart && !running.Has(plan) {
				running.Insert(plan)
				go func() { results <- result{plan, run(ctx, plan)} }()
			}
		}
		if len(running) == 0 {
			return failures
		}
		ended := <-results
		running.Delete(ended.plan)
		unfinished = slices.DeleteFunc(unfinished, func(plan *defrag.Plan) bool { return plan == ended.plan })
		if ended.err != nil {
			failures[ended.plan.Empties] = ended.err
		}
	}
}
