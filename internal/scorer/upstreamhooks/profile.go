package upstreamhooks

import (
	"context"
	"errors"
	"iter"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"

	"github.com/gpupack/gpupack/internal/scorer"
)

// maxInfeasible is how many of the best nodes are filtered one by one before the
// parallel pass over all nodes takes over.
const maxInfeasible = 128

// wrapProfiles makes upstream's algorithm see each profile as a packingProfile.
func wrapProfiles(sched *scheduler.Scheduler, rankerOf func(fwk.CycleState) scorer.Ranker) {
	schedulePod := sched.SchedulePod
	sched.SchedulePod = func(
		ctx context.Context, upstream framework.Framework, state fwk.CycleState, pod *framework.QueuedPodInfo,
	) (scheduler.ScheduleResult, error) {
		// Extenders get to see every node, and a nominated node comes first anyway.
		mayNarrow := len(sched.Extenders) == 0 && pod.Pod.Status.NominatedNodeName == ""
		profile := &packingProfile{Framework: upstream, rankerOf: rankerOf, mayNarrow: mayNarrow}
		result, err := schedulePod(ctx, profile, state, pod)
		if _, unfit := errors.AsType[*framework.FitError](err); unfit && profile.feasibleNode != nil {
			// Only a pass over all nodes may call a pod unschedulable.
			return schedulePod(ctx, &packingProfile{Framework: upstream, rankerOf: rankerOf}, state, pod)
		}
		return result, err
	}
}

// packingProfile wraps a profile for one attempt to schedule a pod. It does what no
// plugin can: it gives other plugins' scores an order of precedence, and runs their
// filters on the best nodes first.
type packingProfile struct {
	framework.Framework
	rankerOf  func(fwk.CycleState) scorer.Ranker
	mayNarrow bool

	// ranker is nil in a profile without the GPUPack plugin.
	ranker scorer.Ranker
	// feasibleNode is the best node that passed all filters, if the search was narrowed to it.
	feasibleNode fwk.NodeInfo
}

// RunPreFilterPlugins narrows the search to the nodes that would win it.
func (p *packingProfile) RunPreFilterPlugins(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
) (*fwk.PreFilterResult, *fwk.Status, sets.Set[string]) {
	result, status, plugins := p.Framework.RunPreFilterPlugins(ctx, state, pod)
	p.ranker = p.rankerOf(state)
	if !status.IsSuccess() || p.ranker == nil {
		return result, status, plugins
	}
	// Nominated pods are left out, because a gang's own are waiting for this room.
	feasible := func(node fwk.NodeInfo) bool { return p.RunFilterPlugins(ctx, state, pod, node).IsSuccess() }
	p.ranker.ChooseDomains(ctx, feasible)
	if !p.mayNarrow || hasOwnSpread(pod) {
		return result, status, plugins
	}
	best := p.firstFeasible(ctx, state, pod, p.ranker.BestFirst(ctx, feasible), result)
	if best == nil || p.mayPreferAnother(ctx, state, pod, best) {
		return result, status, plugins
	}
	p.feasibleNode = best
	return result.Merge(&fwk.PreFilterResult{NodeNames: p.ranker.TiedWith(best)}), status, plugins
}

func (p *packingProfile) firstFeasible(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodes iter.Seq[fwk.NodeInfo], allowed *fwk.PreFilterResult,
) fwk.NodeInfo {
	affinity := nodeaffinity.GetRequiredNodeAffinity(pod)
	infeasible := 0
	for node := range nodes {
		selected, _ := affinity.Match(node.Node()) // The NodeAffinity plugin ignores the error too.
		if !selected || !allowed.AllNodes() && !allowed.NodeNames.Has(node.Node().Name) {
			continue
		}
		status := p.Framework.RunFilterPluginsWithNominatedPods(ctx, state, pod, node)
		if status.IsSuccess() {
			return node
		}
		infeasible++
		// An error is left for the pass over all nodes to report.
		if !status.IsRejected() || infeasible == maxInfeasible {
			return nil
		}
	}
	return nil
}

// mayPreferAnother reports whether a preference could outweigh the packing.
func (p *packingProfile) mayPreferAnother(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, node fwk.NodeInfo,
) bool {
	softTaint := func(taint *corev1.Taint) bool { return taint.Effect == corev1.TaintEffectPreferNoSchedule }
	_, untolerated := schedulinghelpers.FindMatchingUntoleratedTaint(
		klog.FromContext(ctx), node.Node().Spec.Taints, pod.Spec.Tolerations, softTaint, false)
	if untolerated {
		return true
	}
	// The affinity plugins return Skip when no preferred term applies, be it the
	// pod's own or a running pod's term that selects this one.
	if !p.RunPreScorePlugins(ctx, state, pod, []fwk.NodeInfo{node}).IsSuccess() {
		return true
	}
	return !state.GetSkipScorePlugins().HasAll(names.NodeAffinity, names.InterPodAffinity)
}

// RunFilterPluginsWithNominatedPods does not filter the feasible node a second time.
func (p *packingProfile) RunFilterPluginsWithNominatedPods(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, node fwk.NodeInfo,
) *fwk.Status {
	if node == p.feasibleNode {
		return nil
	}
	return p.Framework.RunFilterPluginsWithNominatedPods(ctx, state, pod, node)
}

// PercentageOfNodesToScore turns node sampling off for GPU pods, as a sample
// mostly misses the few nodes that are partly filled.
func (p *packingProfile) PercentageOfNodesToScore() *int32 {
	if p.ranker != nil && p.ranker.NeedsAllNodes() {
		return new(int32(100))
	}
	return p.Framework.PercentageOfNodesToScore()
}

// RunScorePlugins scores in three rounds, each among the winners of the last:
// preferences, then packing, then upstream's other scorers, which
// spread. Weights could not do this, since one plugin scores both the spread
// rules that a pod asks for and those that it gets by default.
func (p *packingProfile) RunScorePlugins(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodes []fwk.NodeInfo,
) ([]fwk.NodePluginScores, *fwk.Status) {
	if p.ranker == nil {
		return p.Framework.RunScorePlugins(ctx, state, pod, nodes)
	}
	all := sets.New[string]()
	for _, plugin := range p.ListPlugins().Score.Enabled {
		all.Insert(plugin.Name)
	}
	preferences := sets.New(names.NodeAffinity, names.InterPodAffinity, names.TaintToleration,
		names.DynamicResources, scorer.DynamicResourcesName)
	if hasOwnSpread(pod) {
		preferences.Insert(names.PodTopologySpread)
	}
	packing := sets.New(scorer.PackName)

	skipped := state.GetSkipScorePlugins()
	defer state.SetSkipScorePlugins(skipped)
	winners := p.ranker.BeforePreferences(ctx, nodes)
	for _, round := range []sets.Set[string]{preferences, packing, all.Difference(preferences).Difference(packing)} {
		if round.Has(scorer.PackName) {
			winners = p.ranker.BeforePacking(ctx, winners)
		}
		state.SetSkipScorePlugins(all.Difference(round).Union(skipped))
		scores, status := p.Framework.RunScorePlugins(ctx, state, pod, winners)
		if !status.IsSuccess() {
			return nil, status
		}
		winners = topScoring(winners, scores)
	}
	return finalScores(nodes, winners), nil
}

func topScoring(nodes []fwk.NodeInfo, scores []fwk.NodePluginScores) []fwk.NodeInfo {
	var top []fwk.NodeInfo
	highest := int64(math.MinInt64)
	for i, score := range scores {
		if score.TotalScore > highest {
			highest, top = score.TotalScore, top[:0]
		}
		if score.TotalScore == highest {
			top = append(top, nodes[i])
		}
	}
	return top
}

// finalScores lists every node, in order, because extenders add to the result.
func finalScores(nodes, winners []fwk.NodeInfo) []fwk.NodePluginScores {
	scores := make([]fwk.NodePluginScores, len(nodes))
	for i, node := range nodes {
		scores[i].Name = node.Node().Name
		if len(winners) > 0 && winners[0] == node {
			scores[i].TotalScore, winners = fwk.MaxScore, winners[1:]
		}
	}
	return scores
}

// hasOwnSpread reports whether the pod prefers to be spread, beyond the profile's default constraints.
func hasOwnSpread(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.TopologySpreadConstraints, func(c corev1.TopologySpreadConstraint) bool {
		return c.WhenUnsatisfiable == corev1.ScheduleAnyway
	})
}
