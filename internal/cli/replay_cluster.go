package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpupack/gpupack/internal/cli/moves"
	"github.com/gpupack/gpupack/internal/cli/repack"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/replay"
	"github.com/gpupack/gpupack/internal/schema"
)

// runOnCluster is replay with --from-cluster.
func (o *replayOptions) runOnCluster(cmd *cobra.Command, policies []replay.Policy) error {
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	cluster, err := o.readCluster(ctx)
	if err != nil {
		return err
	}
	trace := repack.NewTrace(cluster.Cluster)
	switch {
	case len(trace.Nodes) == 0:
		return errors.New("the cluster has no GPU in service")
	case len(trace.Pods) == 0:
		return errors.New("no pod of the cluster holds a GPU, so there is nothing to replay")
	}
	progress := newProgressLine(cmd.ErrOrStderr(), time.Now)
	comparison := replay.Comparison{Nodes: trace.Nodes, Policies: policies, Progress: progress.update}
	report, err := o.repack(ctx, comparison, trace)
	progress.finish()
	if err != nil {
		return err
	}
	policy := defrag.Policy{Schedulers: []string{schema.SchedulerName}}
	allNodes := moves.CompactOptions{Selector: labels.Everything()}
	// Without a plan, the report names what could not be read.
	if plan, err := moves.Compaction(ctx, cluster, policy, allNodes); err == nil {
		report.NodesFreedByCompact = new(len(plan.Empties))
	}
	report.Unread = cluster.Gaps
	if o.output.isText() {
		fmt.Fprintln(out, report.PodReport)
	}
	return o.output.print(out, report)
}

func (o *replayOptions) readCluster(ctx context.Context) (*snapshot.Movable, error) {
	client, err := o.client()
	if err != nil {
		return nil, err
	}
	cluster, err := client.ReadAll(ctx)
	if err == nil && cluster.Gaps.Has(snapshot.Nodes, snapshot.Pods, snapshot.Slices, snapshot.Claims) {
		return nil, fmt.Errorf("cannot tell who holds the GPUs: %s", &cluster.Gaps)
	}
	return cluster, err
}

func (o *replayOptions) repack(ctx context.Context, c replay.Comparison, trace *repack.Trace) (*repack.Report, error) {
	compared, err := o.comparePods(ctx, c, trace.Pods, "the cluster's pods")
	inOrder := compared
	if err == nil && o.seeds > 0 {
		inOrder, err = c.InOrder(ctx, trace.Pods)
	}
	if err != nil {
		return nil, err
	}
	return repack.NewReport(trace, compared, inOrder), nil
}
