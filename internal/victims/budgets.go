package victims

import (
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// budget is a PodDisruptionBudget with its selector parsed.
type budget struct {
	*policyv1.PodDisruptionBudget
	selector labels.Selector
}

// budgets is indexed by namespace.
type budgets map[string][]*budget

func parseBudgets(all []*policyv1.PodDisruptionBudget) budgets {
	parsed := budgets{}
	for _, pdb := range all {
		// The API server skips a budget whose selector is invalid.
		if selector, err := metav1.LabelSelectorAsSelector(pdb.Spec.Selector); err == nil {
			parsed[pdb.Namespace] = append(parsed[pdb.Namespace], &budget{pdb, selector})
		}
	}
	return parsed
}

// of returns the budget that a pod's eviction would draw on, or nil. It reports false if the
// Eviction API would refuse the pod now, as it does one that has several budgets.
func (b budgets) of(pod *corev1.Pod) (*budget, bool) {
	// The Eviction API checks no budget for a pod that has not started, or is terminating.
	if pod.Status.Phase == corev1.PodPending || pod.DeletionTimestamp != nil {
		return nil, true
	}
	var found *budget
	for _, candidate := range b[pod.Namespace] {
		if !candidate.selector.Matches(labels.Set(pod.Labels)) {
			continue
		}
		if found != nil {
			return nil, false
		}
		found = candidate
	}
	return found, found == nil || found.Status.DisruptionsAllowed > 0
}

// withinBudgets reports whether all of the victims could be evicted together.
func withinBudgets(victims []*victim) bool {
	drawn := map[*budget]int32{}
	for _, v := range victims {
		if v.budget == nil {
			continue
		}
		drawn[v.budget]++
		if drawn[v.budget] > v.budget.Status.DisruptionsAllowed {
			return false
		}
	}
	return true
}
