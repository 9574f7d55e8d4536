package upstreamhooks

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler"
	internalcache "k8s.io/kubernetes/pkg/scheduler/backend/cache"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/defaultpreemption"
	"k8s.io/kubernetes/pkg/scheduler/framework/preemption"

	"github.com/gpupack/gpupack/internal/scorer"
)

// victimSelector is what upstream's Evaluator asks in place of DefaultPreemption. It has a
// [scorer.Preemptor] choose among the victims that upstream allows, and upstream check that choice.
type victimSelector struct {
	*defaultpreemption.DefaultPreemption
	preemptor func() scorer.Preemptor
}

func wrapPreemption(sched *scheduler.Scheduler, preemptor func() scorer.Preemptor) {
	for _, profile := range sched.Profiles {
		upstream := defaultPreemptionOf(profile)
		if upstream == nil {
			continue
		}
		selector := victimSelector{upstream, preemptor}
		upstream.MoreImportantVictim = selector.moreImportant
		// An extender may refuse the one node that a Preemptor leaves.
		if len(sched.Extenders) == 0 {
			upstream.Evaluator.Interface = selector
		}
		retryIfVictimHasGone(upstream.Executor, sched.Cache)
	}
}

// defaultPreemptionOf returns nil for a profile that has the plugin disabled.
func defaultPreemptionOf(profile framework.Framework) *defaultpreemption.DefaultPreemption {
	for _, plugin := range profile.PreEnqueuePlugins() {
		if upstream, ok := plugin.(*defaultpreemption.DefaultPreemption); ok {
			return upstream
		}
	}
	return nil
}

// retryIfVictimHasGone keeps a preemptor from waiting five minutes for a deletion that the queue has
// already seen. The queue gates the preemptor during the evictions, and opens that gate at a pod's deletion.
// The executor opens it too, if PreemptPod says of the last victim that no deletion is to come.
func retryIfVictimHasGone(executor *preemption.Executor, cache internalcache.Cache) {
	preemptPod := executor.PreemptPod
	executor.PreemptPod = func(
		ctx context.Context, c preemption.Candidate, by preemption.ExecutorPreemptor, victim *corev1.Pod, plugin string,
	) (bool, error) {
		inMemory, err := preemptPod(ctx, c, by, victim, plugin)
		_, notCached := cache.GetPod(victim)
		return inMemory || notCached != nil, err
	}
}

// moreImportant has running pods spared before those that are terminating anyway.
func (s victimSelector) moreImportant(a, b preemption.Victim) bool {
	if s.preemptor() != nil && isRunning(a) != isRunning(b) {
		return isRunning(a)
	}
	return preemption.MoreImportantVictim(a, b)
}

func isRunning(victim preemption.Victim) bool {
	return slices.ContainsFunc(victim.Pods(), func(pod fwk.PodInfo) bool { return pod.GetPod().DeletionTimestamp == nil })
}

// GetOffsetAndNumCandidates gives a Preemptor all nodes, since a sample can miss the lowest priority.
func (s victimSelector) GetOffsetAndNumCandidates(nodes int32) (offset, candidates int32) {
	offset, candidates = s.DefaultPreemption.GetOffsetAndNumCandidates(nodes)
	if s.preemptor() != nil {
		candidates = nodes
	}
	return offset, candidates
}

func (s victimSelector) SelectVictimsOnNode(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, node fwk.NodeInfo,
	all []*preemption.DomainVictim, budgets []*policyv1.PodDisruptionBudget,
) ([]*corev1.Pod, int, *fwk.Status) {
	preemptor := s.preemptor()
	if preemptor == nil {
		return s.DefaultPreemption.SelectVictimsOnNode(ctx, state, pod, node, all, budgets)
	}
	var violations int
	dryRun := func(mayEvict func(*corev1.Pod) bool) (victims []*corev1.Pod, status *fwk.Status) {
		allowed := slices.DeleteFunc(slices.Clone(all), func(victim *preemption.DomainVictim) bool {
			return !slices.ContainsFunc(victim.Pods(), func(pod fwk.PodInfo) bool { return mayEvict(pod.GetPod()) })
		})
		victims, violations, status = s.DefaultPreemption.SelectVictimsOnNode(
			ctx, state.Clone(), pod, node.Snapshot(), allowed, budgets)
		return victims, status
	}
	victims, status := preemptor.ChooseVictims(ctx, node, budgets, dryRun)
	return victims, violations, status
}

func (s victimSelector) OrderedScoreFuncs(
	ctx context.Context, victims map[string]*extenderv1.Victims,
) []func(node string) int64 {
	preemptor := s.preemptor()
	if preemptor == nil {
		return s.DefaultPreemption.OrderedScoreFuncs(ctx, victims)
	}
	scores := map[string]int64{preemptor.CheapestNode(): 1}
	return []func(string) int64{func(node string) int64 { return scores[node] }}
}

// VictimPriority implements [scorer.Upstream].
func (h *Hooks) VictimPriority(pod *corev1.Pod) int32 {
	return preemption.GetPodPriority(pod, h.cache.PodGroups(), h.cache.CompositePodGroups())
}

// ReprieveOrder puts the pods that a budget protects first, and then the more important.
func (*Hooks) ReprieveOrder(
	pods []fwk.PodInfo, groups fwk.PodGroupLister, budgets []*policyv1.PodDisruptionBudget,
) []scorer.Victim {
	victims := make([]preemption.Victim, len(pods))
	for i, pod := range pods {
		victims[i] = preemption.NewPodVictim(pod, groups, nil)
	}
	slices.SortStableFunc(victims, func(a, b preemption.Victim) int {
		switch {
		case preemption.MoreImportantVictim(a, b):
			return -1
		case preemption.MoreImportantVictim(b, a):
			return 1
		}
		return 0
	})
	protected, others := preemption.FilterVictimsWithPDBViolation(victims, budgets)
	ordered := make([]scorer.Victim, 0, len(pods))
	for _, p := range protected {
		v := p.Victim
		ordered = append(ordered, scorer.Victim{PodInfo: v.Pods()[0], Priority: v.Priority(), ViolatesBudget: true})
	}
	for _, v := range others {
		ordered = append(ordered, scorer.Victim{PodInfo: v.Pods()[0], Priority: v.Priority()})
	}
	return ordered
}
