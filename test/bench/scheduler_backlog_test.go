package bench

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	backlogPods, backlogShapes = 2000, 60
	// firstPassLimit is how long the stock scheduler gets to turn the backlog down once. With claims
	// it needs minutes, so its small pods then wait for only a part of a pass.
	firstPassLimit = 30 * time.Second
)

// BenchmarkSchedulerBacklog measures the wait of small pods that fit, behind a backlog that does not.
func BenchmarkSchedulerBacklog(b *testing.B) {
	for _, kind := range []nodeKind{pluginNodes, draNodes} {
		b.Run(string(kind), func(b *testing.B) {
			compare(b, func(b *testing.B, scheduler apicluster.Scheduler) backlogResult {
				b.Helper()
				return measureBacklog(b, kind, scheduler)
			}, func(b *testing.B, ours, stock backlogResult) {
				b.Helper()
				wantAtMost(b, ratio(ours.churn.median, stock.churn.median), 0.1, "churn-x-stock-wait")
				wantAtMost(b, ratio(ours.turnover.median, stock.turnover.median), 0.1, "turnover-x-stock-wait")
				perAttempt := ratio(ours.firstPass.perAttempt(), stock.firstPass.perAttempt())
				wantAtMost(b, perAttempt, 0.2, "first-pass-x-stock-cpu/attempt")
				// From then on gpupack tries only the pods that fit, so all of its work falls on a few attempts.
				wantAtMost(b, ratio(ours.churn.cpu, stock.churn.cpu), 0.2, "churn-x-stock-cpu")
				wantAtMost(b, ratio(ours.turnover.cpu, stock.turnover.cpu), 0.2, "turnover-x-stock-cpu")
			})
		})
	}
}

type backlogResult struct {
	// firstPass is the cost of turning the backlog down.
	firstPass cost
	// churn is while the pods that leave make no room for the backlog, and turnover while they do.
	churn, turnover waits
}

func measureBacklog(b *testing.B, kind nodeKind, scheduler apicluster.Scheduler) backlogResult {
	b.Helper()
	c := startBusyCluster(b, kind)
	t := c.startTurn(b, scheduler, c.podWithGPUs(1))
	defer t.stop()

	backlog := makePods(backlogPods, func(i int) gpuPod {
		shape := i % backlogShapes
		return c.podWithGPUs([]int{2, 4, 8}[shape%3], cpus(1+shape/3))
	})
	limit := patience
	if scheduler.Stock {
		limit = firstPassLimit
	}
	firstPass := t.measure("first-pass", func() {
		t.create(backlog...)
		t.watcher.Wait(namesOf(backlog), apicluster.Outcome.Decided, limit)
	})
	report(b, float64(firstPass.attempts), "first-pass-attempts")
	report(b, milliseconds(firstPass.perAttempt()), "first-pass-cpu-ms/attempt")

	// One free GPU on a node is no room for any pod of the backlog. Seven are.
	small, large := everyNth(c.small, 30, 0), everyNth(c.large, 20, 1)
	result := backlogResult{firstPass, c.churn(t, "churn", small), c.churn(t, "turnover", large)}
	if scheduler.Stock {
		return result
	}

	gone := slices.Concat(namesOf(small), namesOf(large))
	pods := slices.DeleteFunc(slices.Concat(c.large, c.small, t.pods), func(pod gpuPod) bool {
		return slices.Contains(gone, pod.Name)
	})
	c.Must(lab.Poll(b.Context(), "every pod that fits to be bound", func(context.Context) error {
		return checkNoneFits(t.watcher, pods)
	}))
	return result
}

// checkNoneFits returns an error if a Pending pod fits a node, or a node has more pods than fit.
func checkNoneFits(watcher *apicluster.Watcher, pods []gpuPod) error {
	type room struct{ gpus, cpus int64 }
	cpusOf := func(resources corev1.ResourceList) int64 { return resources.Cpu().Value() }
	free := map[string]room{}
	for i := range busyNodes {
		free[nodeName(i)] = room{gpusPerNode, cpusOf(objects.Node("", 0).Status.Allocatable)}
	}
	pending := map[room]string{}
	for _, pod := range pods {
		need := room{int64(pod.gpus()), cpusOf(pod.Spec.Containers[0].Resources.Requests)}
		if node := watcher.Outcome(pod.Name).Node; node != "" {
			free[node] = room{free[node].gpus - need.gpus, free[node].cpus - need.cpus}
		} else {
			pending[need] = pod.Name
		}
	}
	for node, left := range free {
		if left.gpus < 0 || left.cpus < 0 {
			return lab.Abort(fmt.Errorf("%s is left with %+v", node, left))
		}
		for need, pod := range pending {
			if need.gpus <= left.gpus && need.cpus <= left.cpus {
				return fmt.Errorf("%s needs %+v and is Pending, but %s has %+v", pod, need, node, left)
			}
		}
	}
	return nil
}
