// Package victims decides which pods would have to leave a node for another to fit. It only
// chooses: package evict, or the scheduler's preemption, removes them.
package victims

import (
	"cmp"
	"math"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/workload"
)

// Cost is what evicting some pods costs. The zero value is that of evicting none.
type Cost struct {
	// Compare reads the fields in this order.

	// BudgetViolations counts the victims that a PodDisruptionBudget protects.
	BudgetViolations int
	// priority is the highest of a victim, shifted to be positive.
	priority      int64
	devices, pods int
}

// CostOf returns the cost of one victim. Its priority is its PodGroup's, if it has one.
func CostOf(pod *corev1.Pod, priority int32) Cost {
	return Cost{
		priority: int64(priority) - math.MinInt32 + 1,
		devices:  workload.LongRunningGPUCount(pod) + len(pod.Spec.ResourceClaims),
		pods:     1,
	}
}

// Add returns the cost of evicting both sets of pods.
func (c Cost) Add(other Cost) Cost {
	return Cost{
		BudgetViolations: c.BudgetViolations + other.BudgetViolations,
		priority:         max(c.priority, other.priority),
		devices:          c.devices + other.devices,
		pods:             c.pods + other.pods,
	}
}

// Compare returns -1 if c is the lower cost, 1 if other is, and 0 if they are equal.
func (c Cost) Compare(other Cost) int {
	return cmp.Or(
		cmp.Compare(c.BudgetViolations, other.BudgetViolations),
		cmp.Compare(c.priority, other.priority),
		cmp.Compare(c.devices, other.devices),
		cmp.Compare(c.pods, other.pods),
	)
}

// Reprieve is kube-scheduler's rule for choosing victims. It starts from a node without any of
// the potential victims, and puts each back in turn if the preemptor still fits, as tryReprieve
// does and reports. So those that matter most must be listed first. It returns the rest.
func Reprieve[V any](potential []V, tryReprieve func(V) bool) []V {
	var victims []V
	for _, v := range potential {
		if !tryReprieve(v) {
			victims = append(victims, v)
		}
	}
	return victims
}
