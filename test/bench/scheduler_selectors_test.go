package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/objects"
)

const selectorNodes, selectorPods = 300, 500

// repeatedSelectors is how many selectors the pods take in turn. A cache that is too small shows as a step.
var repeatedSelectors = []int{30, 36, 100}

// selectorCosts is the CPU time for a pod, by the selectors that the pods have.
type selectorCosts struct {
	own, ownUUID, ownSuffix time.Duration
	// repeated is indexed as repeatedSelectors is.
	repeated []time.Duration
	peakMiB  float64
}

// BenchmarkSchedulerSelectors measures what CEL selectors cost on nodes with dynamic MIG, and peak memory there.
func BenchmarkSchedulerSelectors(b *testing.B) {
	c := startCluster(b, migNodes, selectorNodes)
	compare(b, func(b *testing.B, scheduler apicluster.Scheduler) selectorCosts {
		b.Helper()
		return measureSelectors(b, c, scheduler)
	}, func(b *testing.B, ours, stock selectorCosts) {
		b.Helper()
		wantAtMost(b, ratio(ours.own, stock.own), 1, "x-stock/own-pod")
		wantAtMost(b, ratio(ours.ownUUID, stock.ownUUID), 1, "x-stock/own-uuid-pod")
		wantAtMost(b, ratio(ours.ownSuffix, stock.ownSuffix), 1.5, "x-stock/own-suffix-pod")
		for i, count := range repeatedSelectors {
			wantAtMost(b, ratio(ours.repeated[i], stock.repeated[i]), 1, fmt.Sprintf("x-stock/of-%d-pod", count))
		}
		wantAtMost(b, ours.peakMiB/stock.peakMiB, 1, "x-stock-peak")
	})
}

func measureSelectors(b *testing.B, c *gpuCluster, scheduler apicluster.Scheduler) selectorCosts {
	b.Helper()
	// smallWith asks for a 1g.10gb device whose attributes pass a test.
	smallWith := func(test string) gpuPod {
		const format = "device.attributes['%[1]s'].profile == '1g.10gb' && device.attributes['%[1]s'].%s"
		expression := fmt.Sprintf(format, schema.DriverName, test)
		return c.podWithClaim([]objects.Request{objects.Devices(schema.ClassMIG, 1, expression)})
	}
	// No device has the value that is excluded.
	excluding := func(attribute, value string) gpuPod { return smallWith(fmt.Sprintf("%s != '%s'", attribute, value)) }
	product, parent := string(schema.AttributeProductName), string(schema.AttributeParentUUID)
	t := c.startTurn(b, scheduler, c.typicalPod(0))

	var costs selectorCosts
	for _, count := range repeatedSelectors {
		inTurn := func(i int) gpuPod { return excluding(product, fmt.Sprint("repeated-", i%count)) }
		t.place(makePods(count, inTurn)...)
		cost := t.cpuPerPod(fmt.Sprintf("of-%d-pod", count), selectorPods, inTurn)
		if !scheduler.Stock && len(costs.repeated) > 0 {
			wantAtMost(b, ratio(cost, costs.repeated[0]), 2, fmt.Sprintf("x-of-%d/of-%d-pod", repeatedSelectors[0], count))
		}
		costs.repeated = append(costs.repeated, cost)
	}
	costs.own = t.cpuPerPod("own-pod", selectorPods, func(i int) gpuPod {
		return excluding(product, fmt.Sprint("own-", i))
	})
	costs.ownUUID = t.cpuPerPod("own-uuid-pod", selectorPods, func(i int) gpuPod {
		return excluding(parent, fmt.Sprint("GPU-", i))
	})
	// No two GPUs look alike to this selector.
	costs.ownSuffix = t.cpuPerPod("own-suffix-pod", selectorPods, func(i int) gpuPod {
		return smallWith(fmt.Sprintf("%s.endsWith('x%d') == false", parent, i))
	})
	// Kubernetes' allocator runs on every node for these, which counts towards the peak.
	t.cpuPerPod("alternatives-pod", selectorPods, func(int) gpuPod {
		pod := c.podWithClaim(nil)
		pod.claim.Spec = objects.FirstAvailable(pod.Name, objects.MIG("1g.10gb"), objects.MIG("2g.20gb")).Spec
		return pod
	})
	costs.peakMiB = t.end()
	return costs
}
