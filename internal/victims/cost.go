// Package victims orders the sets of pods that preemption could evict, by what evicting them costs.
package victims

import (
	"cmp"
	"math"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Cost is what evicting some pods costs. The zero value is that of evicting none.
type Cost struct {
	// Compare reads the fields in this order.

	// BudgetViolations counts the victims that a PodDisruptionBudget protects.
	BudgetViolations int
	// priority is the highest of a victim, shifted to be positive, and priorities the sum of those.
	priority, pods, priorities int64
	// gpus is in thousandths.
	gpus int64
}

// CostOf returns the cost of one victim. Its priority is its PodGroup's, if it has one. Each of
// its claims counts as one GPU.
func CostOf(pod *corev1.Pod, priority int32) Cost {
	shifted := int64(priority) - math.MinInt32 + 1
	cost := Cost{priority: shifted, pods: 1, priorities: shifted}
	return cost.WithGPUs(float64(workload.LongRunningGPUCount(pod) + len(pod.Spec.ResourceClaims)))
}

// WithGPUs returns the cost of the same victims if they hold so many GPUs, or parts of one.
func (c Cost) WithGPUs(gpus float64) Cost {
	c.gpus = int64(math.Round(gpus * allocator.Whole))
	return c
}

// Add returns the cost of evicting both sets of pods.
func (c Cost) Add(other Cost) Cost {
	return Cost{
		BudgetViolations: c.BudgetViolations + other.BudgetViolations,
		priority:         max(c.priority, other.priority),
		pods:             c.pods + other.pods,
		priorities:       c.priorities + other.priorities,
		gpus:             c.gpus + other.gpus,
	}
}

// Compare returns -1 if c is the lower cost, 1 if other is, and 0 if they are equal.
func (c Cost) Compare(other Cost) int { return c.CompareEach(1, other, 1) }

// CompareEach is Compare for what each preemptor costs, of the n that c makes room for and the m that other does.
func (c Cost) CompareEach(n int, other Cost, m int) int {
	each := func(ours, others int64) int { return cmp.Compare(ours*int64(m), others*int64(n)) }
	return cmp.Or(
		each(int64(c.BudgetViolations), int64(other.BudgetViolations)),
		cmp.Compare(c.priority, other.priority),
		each(c.pods, other.pods),
		each(c.priorities, other.priorities),
		each(c.gpus, other.gpus),
	)
}

// CompareRank is Compare for only the budgets and the highest priority.
func (c Cost) CompareRank(other Cost) int {
	return cmp.Or(cmp.Compare(c.BudgetViolations, other.BudgetViolations), cmp.Compare(c.priority, other.priority))
}
