package upstreamhooks

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/preemption"

	"github.com/gpupack/gpupack/internal/scorer"
)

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
