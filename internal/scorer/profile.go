package scorer

import (
	"context"
	"errors"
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
)

// maxMisses is how many of the best nodes are tried one by one.
const maxMisses = 128

// wrapProfiles makes the stock algorithm see each profile as a packingProfile.
func wrapProfiles(sched *scheduler.Scheduler) {
	schedulePod := sched.SchedulePod
	sched.SchedulePod = func(ctx context.Context, stock framework.Framework, state fwk.CycleState, pod *framework.QueuedPodInfo) (scheduler.ScheduleResult, error) {
		// Extenders get to see every node, and a nominated node comes first anyway.
		mayNarrow := len(sched.Extenders) == 0 && pod.Pod.Status.NominatedNodeName == ""
		profile := &packingProfile{Framework: stock, mayNarrow: mayNarrow}
		result, err := schedulePod(ctx, profile, state, pod)
		if _, unfit := errors.AsType[*framework.FitError](err); unfit && profile.proved != nil {
			// Only a pass over all nodes may call a pod unschedulable.
			return schedulePod(ctx, &packingProfile{Framework: stock}, state, pod)
		}
		return result, err
	}
}

// packingProfile is a profile for the length of one attempt to place a pod. It
// does what no plugin can: it rules over other plugins' scores, and runs their
// filters on the nodes in an order of its own.
type packingProfile struct {
	framework.Framework

	mayNarrow bool
	// cycle is nil in a profile without the GPUPack plugin.
	cycle *cycle
	// proved is the best node that passed all filters, once the search has
	// been narrowed to it.
	proved fwk.NodeInfo
}

// RunPreFilterPlugins narrows the search to the nodes that would win it.
func (p *packingProfile) RunPreFilterPlugins(ctx context.Context, state fwk.CycleState, pod *corev1.Pod) (*fwk.PreFilterResult, *fwk.Status, sets.Set[string]) {
	result, status, plugins := p.Framework.RunPreFilterPlugins(ctx, state, pod)
	p.cycle = readCycle(state)
	if !status.IsSuccess() || p.cycle == nil {
		return result, status, plugins
	}
	// Nominated pods are left out, as a gang's own are waiting for this room.
	admits := func(node fwk.NodeInfo) bool { return p.RunFilterPlugins(ctx, state, pod, node).IsSuccess() }
	p.cycle.settleDomains(ctx, admits)
	if !p.mayNarrow || p.cycle.preemption != nil || p.cycle.demand.HasAlternatives() || hasOwnSpread(pod) {
		return result, status, plugins
	}
	best := p.bestFeasible(ctx, state, pod, p.cycle.nearJob(ctx, admits), result)
	if best == nil || p.mayPreferAnother(ctx, state, pod, best) {
		return result, status, plugins
	}
	p.proved = best
	return result.Merge(&fwk.PreFilterResult{NodeNames: p.cycle.asGoodAs(best)}), status, plugins
}

func (p *packingProfile) bestFeasible(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, among []*entry, allowed *fwk.PreFilterResult) fwk.NodeInfo {
	affinity := nodeaffinity.GetRequiredNodeAffinity(pod)
	misses := 0
	for node := range bestFirst(among) {
		if selected, _ := affinity.Match(node.Node()); !selected || !allowed.AllNodes() && !allowed.NodeNames.Has(node.Node().Name) {
			continue
		}
		status := p.Framework.RunFilterPluginsWithNominatedPods(ctx, state, pod, node)
		if status.IsSuccess() {
			return node
		}
		// The full pass reports an error, and runs in parallel.
		if misses++; !status.IsRejected() || misses == maxMisses {
			return nil
		}
	}
	return nil
}

// mayPreferAnother reports whether a preference could outweigh the packing.
func (p *packingProfile) mayPreferAnother(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, node fwk.NodeInfo) bool {
	softTaint := func(taint *corev1.Taint) bool { return taint.Effect == corev1.TaintEffectPreferNoSchedule }
	if _, untolerated := schedulinghelpers.FindMatchingUntoleratedTaint(klog.FromContext(ctx), node.Node().Spec.Taints, pod.Spec.Tolerations, softTaint, false); untolerated {
		return true
	}
	// The affinity plugins excuse themselves when no term applies, be it the
	// pod's own or one of a running pod that is about this one.
	if !p.RunPreScorePlugins(ctx, state, pod, []fwk.NodeInfo{node}).IsSuccess() {
		return true
	}
	return !state.GetSkipScorePlugins().HasAll(names.NodeAffinity, names.InterPodAffinity)
}

// RunFilterPluginsWithNominatedPods does not test the proved node again.
func (p *packingProfile) RunFilterPluginsWithNominatedPods(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, node fwk.NodeInfo) *fwk.Status {
	if node == p.proved {
		return nil
	}
	return p.Framework.RunFilterPluginsWithNominatedPods(ctx, state, pod, node)
}

// PercentageOfNodesToScore turns node sampling off for GPU pods, as a sample
// mostly misses the few nodes that are partly filled.
func (p *packingProfile) PercentageOfNodesToScore() *int32 {
	if p.cycle != nil && p.cycle.usesGPUs {
		return new(int32(100))
	}
	return p.Framework.PercentageOfNodesToScore()
}

// RunScorePlugins scores in three rounds, each among the winners of the last:
// preferences, then packing near the pod's job, then the stock scorers, which
// spread. Weights could not do this, since one plugin scores both the spread
// rules that a pod asks for and those that it gets by default. For a gang that
// preempts, the victims come before all that.
func (p *packingProfile) RunScorePlugins(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodes []fwk.NodeInfo) ([]fwk.NodePluginScores, *fwk.Status) {
	if p.cycle == nil {
		return p.Framework.RunScorePlugins(ctx, state, pod, nodes)
	}
	all := sets.New[string]()
	for _, plugin := range p.ListPlugins().Score.Enabled {
		all.Insert(plugin.Name)
	}
	preferences := sets.New(names.NodeAffinity, names.InterPodAffinity, names.TaintToleration, names.DynamicResources, devicesName)
	if hasOwnSpread(pod) {
		preferences.Insert(names.PodTopologySpread)
	}
	packing := sets.New(packName)

	skipped := state.GetSkipScorePlugins()
	defer state.SetSkipScorePlugins(skipped)
	winners := nodes
	if p.cycle.preemption != nil {
		winners = p.cycle.leastHarmful(ctx, winners)
	}
	for _, round := range []sets.Set[string]{preferences, packing, all.Difference(preferences).Difference(packing)} {
		if round.Has(packName) {
			winners = p.cycle.leastHandicapped(p.nearestJob(ctx, winners))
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

// nearestJob keeps those of some feasible nodes that keep the pod's job together.
func (p *packingProfile) nearestJob(ctx context.Context, nodes []fwk.NodeInfo) []fwk.NodeInfo {
	if p.cycle.together == nil {
		return nodes
	}
	near := sets.New[fwk.NodeInfo]()
	for _, e := range p.cycle.nearJob(ctx, sets.New(nodes...).Has) {
		near.Insert(e.info)
	}
	if !slices.ContainsFunc(nodes, near.Has) {
		return nodes
	}
	return slices.DeleteFunc(slices.Clone(nodes), func(node fwk.NodeInfo) bool { return !near.Has(node) })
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

func hasOwnSpread(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.TopologySpreadConstraints, func(c corev1.TopologySpreadConstraint) bool {
		return c.WhenUnsatisfiable == corev1.ScheduleAnyway
	})
}
