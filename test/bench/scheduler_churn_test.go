package bench

import (
	"slices"
	"testing"
	"time"

	"github.com/gpupack/gpupack/test/apicluster"
)

const (
	busyNodes, fullNodes = 1000, 600
	churnPeriod          = 500 * time.Millisecond
	// churnLimit is how long the small pods may take to be bound once the last is created.
	churnLimit = 25 * time.Second
)

// busyCluster has 95% of its GPUs held. Each node has a large pod of seven, and three in five a small pod of one.
type busyCluster struct {
	*gpuCluster
	// large is indexed by node.
	large, small []gpuPod
}

func startBusyCluster(b *testing.B, kind nodeKind) *busyCluster {
	b.Helper()
	c := &busyCluster{gpuCluster: startCluster(b, kind, busyNodes)}
	c.large = makePods(busyNodes, func(node int) gpuPod { return c.holder(b, node, 0, gpusPerNode-1) })
	c.small = makePods(fullNodes, func(i int) gpuPod { return c.holder(b, i*busyNodes/fullNodes, gpusPerNode-1, 1) })
	createPods(c.Cluster, slices.Concat(c.large, c.small)...)
	return c
}

// waits is how long the small pods of a churn waited, and what the scheduler did while they arrived.
type waits struct {
	median, worst time.Duration
	// unbound counts the pods that outlasted churnLimit. The waits are then lower bounds.
	unbound int
	cost
}

// churn deletes one of the leaving pods and creates a pod of one GPU, which fits, every churnPeriod.
func (c *busyCluster) churn(t *turn, name string, leaving []gpuPod) waits {
	t.b.Helper()
	arriving := makePods(len(leaving), func(int) gpuPod { return c.podWithGPUs(1) })
	created := make([]time.Time, len(arriving))
	var result waits
	result.cost = t.measure(name, func() {
		ticks := time.Tick(churnPeriod)
		for i, pod := range arriving {
			deletePods(t.cluster, leaving[i])
			created[i] = time.Now()
			t.create(pod)
			<-ticks
		}
	})
	t.watcher.Wait(namesOf(arriving), apicluster.Outcome.Bound, churnLimit)

	times := make([]time.Duration, len(arriving))
	for i, pod := range arriving {
		if outcome := t.watcher.Outcome(pod.Name); outcome.Bound() {
			times[i] = outcome.At.Sub(created[i])
		} else {
			times[i] = time.Since(created[i])
			result.unbound++
		}
	}
	slices.Sort(times)
	result.median, result.worst = times[len(times)/2], times[len(times)-1]
	result.report(t.b, name)
	return result
}

func (w waits) report(b *testing.B, name string) {
	b.Helper()
	bound := ""
	if w.unbound > 0 {
		bound = "-at-least"
		report(b, float64(w.unbound), name+"-unbound")
	}
	report(b, milliseconds(w.median), name+"-median-wait-ms"+bound)
	report(b, milliseconds(w.worst), name+"-worst-wait-ms"+bound)
	report(b, w.cpu.Seconds(), name+"-cpu-s")
	report(b, float64(w.attempts), name+"-attempts")
	report(b, milliseconds(w.perAttempt()), name+"-cpu-ms/attempt")
}

// everyNth returns count pods from all over a list, beginning with the one at offset.
func everyNth(pods []gpuPod, count, offset int) []gpuPod {
	return makePods(count, func(i int) gpuPod { return pods[offset+i*(len(pods)/count)] })
}
