package moves

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/hold"
)

// runPlan carries out a plan. It calls replaced once all replacements have their nodes, which can be
// long before the victims have ended.
type runPlan func(ctx context.Context, plan *defrag.Plan, replaced func()) error

// task is a plan that has not ended, and what it must have to itself. A node takes only one hold,
// and a workload's replacements cannot be told apart while they are awaited.
type task struct {
	plan      *defrag.Plan
	nodes     []string
	workloads []hold.Workload
	started   bool
	err       error
}

func newTask(plan *defrag.Plan) *task {
	t := &task{plan: plan, nodes: []string{plan.Empties}}
	for _, m := range plan.Moves {
		t.nodes, t.workloads = append(t.nodes, m.To), append(t.workloads, hold.WorkloadOf(m.Pod))
	}
	return t
}

// startable returns the tasks that have not started, and need nothing that an earlier one does.
func startable(tasks []*task) []*task {
	var free []*task
	nodes, workloads := sets.New[string](), sets.New[hold.Workload]()
	for _, t := range tasks {
		if !t.started && !nodes.HasAny(t.nodes...) && !workloads.HasAny(t.workloads...) {
			free = append(free, t)
		}
		nodes.Insert(t.nodes...)
		workloads.Insert(t.workloads...)
	}
	return free
}

// runSideBySide runs up to most plans at once. After a failure it starts no more, as they may count
// on that plan. It returns once none runs, with the errors by the node that was to be emptied.
func runSideBySide(ctx context.Context, plans []*defrag.Plan, most int, run runPlan) map[string]error {
	tasks := make([]*task, len(plans))
	for i, plan := range plans {
		tasks[i] = newTask(plan)
	}
	replaced, ended, failures := make(chan *task), make(chan *task), map[string]error{}
	for running := 0; ; {
		for _, t := range startable(tasks) {
			if running == most || len(failures) > 0 || ctx.Err() != nil {
				break
			}
			t.started, running = true, running+1
			go func() {
				t.err = run(ctx, t.plan, func() { replaced <- t })
				ended <- t
			}()
		}
		if running == 0 {
			return failures
		}
		select {
		case t := <-replaced:
			t.workloads = nil
		case t := <-ended:
			tasks, running = slices.DeleteFunc(tasks, func(other *task) bool { return other == t }), running-1
			if t.err != nil {
				failures[t.plan.Empties] = t.err
			}
		}
	}
}
