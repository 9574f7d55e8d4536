package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpupack/gpupack/internal/replay"
	"github.com/gpupack/gpupack/pkg/gpu"
)

type replayOptions struct {
	connection
	fromCluster            bool
	nodes, pods, jobs      string
	nodeCount, gpusPerNode int
	policies               []string
	seeds                  int
	movable                fraction
	placements, svg        string
	output                 *format
}

func newReplayCommand(kube KubeFlags) *cobra.Command {
	var o replayOptions
	cmd := &cobra.Command{
		Use:   "replay (--nodes FILE (--pods FILE | --jobs FILE) | --from-cluster)",
		Short: "Compare packing policies on a recorded workload, or on the cluster's own",
		Long: `Replay offers a list of pods, or a trace of jobs, to a list of empty nodes, and
places them with the scheduler's own code. A policy knows only what it has seen
so far. The policy "stock" is the rule of kube-scheduler's default profile.

The files are CSV with these columns:
  nodes   sn,cpu_milli,memory_mib,gpu[,model]
  pods    name,cpu_milli,memory_mib,num_gpu,gpu_milli[,gpu_spec]
  jobs    submission_time,duration,num_gpu`,
		Example: `  # Compare all policies
  kubectl gpu replay --nodes nodes.csv --pods pods.csv

  # Write where each pod went
  kubectl gpu replay --nodes nodes.csv --pods pods.csv \
    --policy lookahead --placements out.csv

  # See how many of the cluster's nodes packing would free
  kubectl gpu replay --from-cluster

  # See how long jobs wait on 40 nodes of 8 GPUs
  kubectl gpu replay --node-count 40 --jobs jobs.csv

  # See how long they wait if the scheduler may move 60% of them
  kubectl gpu replay --node-count 40 --jobs jobs.csv --movable 0.6`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&o.nodes, "nodes", "", "CSV `file` of nodes")
	flags.StringVar(&o.pods, "pods", "", "CSV `file` of pods, which never leave")
	flags.StringVar(&o.jobs, "jobs", "", "CSV `file` of jobs, which wait, run and leave")
	flags.StringSliceVar(&o.policies, "policy", nil,
		"stock, spread, best-fit or lookahead; join `names`\nwith commas (default all; best-fit for --placements)")
	flags.IntVar(&o.seeds, "seeds", 0,
		"shuffle the pods and measure at 100% demand, `n` times;\nwith --movable, draw the jobs that move n times")
	flags.StringVar(&o.placements, "placements", "", "write each pod's node and GPUs to this CSV `file`")
	flags.StringVar(&o.svg, "svg", "", "draw allocation against demand in this `file`")
	flags.IntVar(&o.nodeCount, "node-count", 0, "with --jobs, use `n` equal nodes in place of --nodes")
	flags.IntVar(&o.gpusPerNode, "gpus-per-node", 8, "give each of those nodes `n` GPUs")
	flags.Var(&o.movable, "movable", "with --jobs, let this `fraction` move to make room")
	flags.BoolVar(&o.fromCluster, "from-cluster", false, "read the cluster's nodes and GPU pods, not files")
	o.connection, o.output = newConnection(cmd, kube), newFormat(cmd)
	flags.Lookup("namespace").Hidden = true
	flags.Lookup("output").Usage = "json or yaml"
	return cmd
}

func (o *replayOptions) run(cmd *cobra.Command) error {
	policies, err := o.parsePolicies()
	if err != nil {
		return err
	}
	if err := errors.Join(o.checkCombination(cmd), o.checkValues(cmd), o.checkPaths()); err != nil {
		return err
	}
	if o.fromCluster {
		return o.runOnCluster(cmd, policies)
	}
	progress := newProgressLine(cmd.ErrOrStderr(), time.Now)
	comparison := replay.Comparison{Policies: policies, Progress: progress.update}
	if cmd.Flags().Changed("movable") {
		comparison.Moving = &replay.Moving{Fraction: float64(o.movable), Seeds: o.seeds}
	}
	if cmd.Flags().Changed("node-count") {
		comparison.Nodes = replay.UniformNodes(o.nodeCount, o.gpusPerNode)
	} else {
		comparison.Nodes, err = replay.ReadNodes(o.nodes)
	}
	if err != nil {
		return err
	}

	var report fmt.Stringer
	if cmd.Flags().Changed("jobs") {
		report, err = o.replayJobs(cmd.Context(), comparison)
	} else {
		report, err = o.replayPods(cmd.Context(), comparison)
	}
	progress.finish()
	if err != nil {
		return err
	}
	text := report.String()
	if !o.output.isText() {
		if text, err = o.output.encode(report); err != nil {
			return err
		}
	}
	_, err = fmt.Fprint(cmd.OutOrStdout(), text)
	return err
}

func (o *replayOptions) parsePolicies() ([]replay.Policy, error) {
	var policies []replay.Policy
	for _, name := range o.policies {
		policy, err := replay.ParsePolicy(name)
		if err != nil {
			return nil, fmt.Errorf("--policy: %w", err)
		}
		if !slices.Contains(policies, policy) {
			policies = append(policies, policy)
		}
	}
	switch {
	case o.placements != "" && len(policies) > 1:
		return nil, errors.New("--placements takes one --policy")
	case len(policies) > 0:
		return policies, nil
	case o.placements != "":
		return []replay.Policy{replay.BestFit}, nil
	}
	return replay.Policies(), nil
}

func (o *replayOptions) checkCombination(cmd *cobra.Command) error {
	given := cmd.Flags().Changed
	for _, pair := range [][2]string{
		{"pods", "jobs"}, {"nodes", "node-count"}, {"nodes", "gpus-per-node"}, {"pods", "node-count"},
		{"jobs", "placements"}, {"jobs", "svg"}, {"seeds", "placements"},
		{"from-cluster", "nodes"}, {"from-cluster", "pods"}, {"from-cluster", "jobs"},
		{"from-cluster", "node-count"}, {"from-cluster", "gpus-per-node"},
		{"pods", "movable"}, {"from-cluster", "movable"},
	} {
		if given(pair[0]) && given(pair[1]) {
			return fmt.Errorf("--%s cannot be used with --%s", pair[1], pair[0])
		}
	}
	if given("jobs") && given("seeds") && !given("movable") {
		return errors.New("--seeds cannot be used with --jobs, unless --movable is")
	}
	if !o.fromCluster && (!given("nodes") && !given("node-count") || !given("pods") && !given("jobs")) {
		return errors.New("give --nodes with --pods or --jobs, or --from-cluster; see --help for examples")
	}
	return nil
}

func (o *replayOptions) checkValues(cmd *cobra.Command) error {
	var errs []error
	inRange := func(flag string, value, limit int) {
		if cmd.Flags().Changed(flag) && (value < 1 || value > limit) {
			errs = append(errs, fmt.Errorf("--%s is %d: want 1 to %d", flag, value, limit))
		}
	}
	inRange("seeds", o.seeds, replay.MaxSeeds)
	inRange("node-count", o.nodeCount, replay.MaxNodes)
	inRange("gpus-per-node", o.gpusPerNode, gpu.MaxGPUs)
	return errors.Join(errs...)
}

// checkPaths refuses outputs that would be lost or would replace an input, and
// does so before the long part of the work.
func (o *replayOptions) checkPaths() error {
	used := []string{o.nodes, o.pods}
	for _, output := range []string{o.placements, o.svg} {
		if output == "" {
			continue
		}
		if slices.ContainsFunc(used, func(path string) bool { return sameFile(path, output) }) {
			return fmt.Errorf("refusing to write %s: another flag names the same file", output)
		}
		if isFolder(output) || !isFolder(filepath.Dir(output)) {
			return fmt.Errorf("cannot write %s: want a file in a folder that exists", output)
		}
		used = append(used, output)
	}
	return nil
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	if errA != nil || errB != nil {
		return filepath.Clean(a) == filepath.Clean(b)
	}
	return infoA.Mode().IsRegular() && os.SameFile(infoA, infoB)
}

func (o *replayOptions) replayJobs(ctx context.Context, c replay.Comparison) (*replay.JobReport, error) {
	jobs, err := replay.ReadJobs(o.jobs)
	if err != nil {
		return nil, err
	}
	return c.Jobs(ctx, jobs)
}

func (o *replayOptions) replayPods(ctx context.Context, c replay.Comparison) (*replay.PodReport, error) {
	pods, err := replay.ReadPods(o.pods)
	if err != nil {
		return nil, err
	}
	return o.comparePods(ctx, c, pods, o.pods+" on "+o.nodes)
}

func (o *replayOptions) comparePods(
	ctx context.Context, c replay.Comparison, pods []replay.Pod, what string,
) (report *replay.PodReport, err error) {
	if o.seeds > 0 {
		report, err = c.Protocol(ctx, pods, o.seeds)
	} else {
		report, err = c.InOrder(ctx, pods)
	}
	if err != nil {
		return nil, fmt.Errorf("replaying %s: %w", what, err)
	}
	if o.placements != "" {
		rows, err := replay.PlacementsCSV(c.Nodes, pods, report.Results[0].Placements)
		if err != nil {
			return nil, err
		}
		if err := os.WriteFile(o.placements, rows, 0o666); err != nil {
			return nil, err
		}
	}
	if o.svg != "" {
		err = os.WriteFile(o.svg, report.SVG(), 0o666)
	}
	return report, err
}
