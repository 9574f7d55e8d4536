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
	own, ownUUID time.Duration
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
		for i, count := range repeatedSelectors {
			wantAtMost(b, ratio(ours.repeated[i], stock.repeated[i]), 1, fmt.Sprintf("x-stock/of-%d-pod", count))
		}
		wantAtMost(b, ours.peakMiB/stock.peakMiB, 1, "x-stock-peak")
	})
}

func measureSelectors(b *testing.B, c *gpuCluster, scheduler apicluster.Scheduler) selectorCosts {
	b.Helper()
	// excluding asks for a 1g.10gb device, unless an attribute has a value that none has.
	excluding := func(attribute, value string) gpuPod {
		const format = "device.attributes['%[1]s'].profile == '1g.10gb' && device.attributes['%[1]s'].%s != '%s'"
		expression := fmt.Sprintf(format, schema.DriverName, attribute, value)
		return c.podWithClaim([]objects.Request{objects.Devices(schema.ClassMIG, 1, expression)})
	}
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
	// No two GPUs look alike to this selector.
	costs.ownUUID = t.cpuPerPod("own-uuid-pod", selectorPods, func(i int) gpuPod {
		return excluding(parent, fmt.Sprint("GPU-", i))
	})
	costs.peakMiB = t.end()
	return costs
}
