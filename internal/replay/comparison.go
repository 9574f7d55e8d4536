package replay

import (
	"context"
	"runtime"

	"golang.org/x/sync/errgroup"
)

// Comparison replays one workload on the same nodes under several policies.
type Comparison struct {
	Nodes    []Node
	Policies []Policy
	// Moving, if set, lets running jobs move out of the way of those that wait.
	Moving *Moving
	// Progress, if set, is told how many of all the pods or jobs have been
	// tried. It is called from several goroutines.
	Progress func(done, total int)
}

// inParallel makes n independent runs on all cores.
func inParallel[T any](ctx context.Context, n int, run func(ctx context.Context, i int) (T, error)) ([]T, error) {
	results := make([]T, n)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range n {
		group.Go(func() (err error) {
			results[i], err = run(ctx, i)
			return err
		})
	}
	return results, group.Wait()
}
