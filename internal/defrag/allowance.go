package defrag

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// allowance is how many pods may be evicted under a PodDisruptionBudget, or a Job's backoffLimit.
type allowance struct {
	limit, drawn int
	// reason is why a pod stays once none are left.
	reason string
}

// budget is a PodDisruptionBudget with its selector parsed.
type budget struct {
	allowance
	selector labels.Selector
}

// budgetsByNamespace reads the budgets as the Eviction API does.
func budgetsByNamespace(all []*policyv1.PodDisruptionBudget) map[string][]*budget {
	budgets := map[string][]*budget{}
	for _, pdb := range all {
		selector, err := metav1.LabelSelectorAsSelector(pdb.Spec.Selector)
		if err != nil {
			continue
		}
		b := &budget{selector: selector}
		b.reason = "the PodDisruptionBudget " + pdb.Name + " allows no further eviction"
		if pdb.Status.ObservedGeneration >= pdb.Generation {
			b.limit = int(pdb.Status.DisruptionsAllowed)
		}
		budgets[pdb.Namespace] = append(budgets[pdb.Namespace], b)
	}
	return budgets
}

// allowancesOf returns those that a pod's eviction draws on.
func (w *world) allowancesOf(pod *corev1.Pod) []*allowance {
	var found []*allowance
	for _, b := range w.budgets()[pod.Namespace] {
		// The Eviction API checks no budget for a pod that has not started.
		if pod.Status.Phase != corev1.PodPending && b.selector.Matches(labels.Set(pod.Labels)) {
			found = append(found, &b.allowance)
		}
	}
	if len(found) > 1 {
		return []*allowance{{reason: "it is under several PodDisruptionBudgets, so the Eviction API refuses it"}}
	}
	job := w.batchJobOf(pod)
	if job == nil || w.onlyBudgets || effectOfEviction(job.Spec.PodFailurePolicy, pod) == ignored {
		return found
	}
	if w.jobFailures[job.UID] == nil {
		w.jobFailures[job.UID] = &allowance{
			limit:  failuresLeft(job, w.terminating),
			reason: fmt.Sprintf("a further eviction would exceed its Job's backoffLimit of %d", backoffLimit(job)),
		}
	}
	return append(found, w.jobFailures[job.UID])
}

// draw takes the pods' evictions from their allowances, or with a sign of -1 gives them back.
func draw(victims []*resident, sign int) {
	for _, r := range victims {
		for _, a := range r.allowances() {
			a.drawn += sign
		}
	}
}

// overdraws returns the last of some victims for which an allowance has nothing left, and why.
func overdraws(victims []*resident) (*resident, string) {
	draw(victims, 1)
	defer draw(victims, -1)
	for i := len(victims) - 1; i >= 0; i-- {
		for _, a := range victims[i].allowances() {
			if a.drawn > a.limit {
				return victims[i], a.reason
			}
		}
	}
	return nil, ""
}
