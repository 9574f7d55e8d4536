package bench

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// speedCase is a cluster of 8-GPU nodes and a queue of pods.
type speedCase struct {
	nodes, pods int
	// request returns a pod's claim. Without it, pods have limits of 1, 2, 1 and
	// 4 GPUs in turn, on nodes with the device plugin.
	request    func(pod int) objects.Request
	dynamicMIG bool
	// podsPerNode is how many fit one node, on average.
	podsPerNode int
}

// shareOf30Gi fits an 80GB GPU twice.
func shareOf30Gi(int) objects.Request { return objects.Share("30Gi") }

// migInTurn fills an H100 with every three pods.
func migInTurn(pod int) objects.Request {
	return objects.MIG([]string{"4g.40gb", "2g.20gb", "1g.10gb"}[pod%3])
}

// twoCPUs is enough for the stock scorers to tell nodes apart.
func twoCPUs(pod *corev1.Pod) {
	pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = objects.Count(2)
}

func BenchmarkSchedulerLimits(b *testing.B) {
	compareSpeed(b, speedCase{nodes: 1000, pods: 2000, podsPerNode: 4}, 1)
}

func BenchmarkSchedulerClaims(b *testing.B) {
	compareSpeed(b, speedCase{nodes: 1000, pods: 800, request: shareOf30Gi, podsPerNode: 16}, 2)
}

func BenchmarkSchedulerMIG(b *testing.B) {
	compareSpeed(b, speedCase{nodes: 100, pods: 96, request: migInTurn, dynamicMIG: true, podsPerNode: 24}, 0)
}

func BenchmarkScheduler5000Nodes(b *testing.B) {
	b.Run("limits", func(b *testing.B) {
		measureSpeed(b, speedCase{nodes: 5000, pods: 2000, podsPerNode: 4}, apicluster.Scheduler{})
	})
	b.Run("claims", func(b *testing.B) {
		measureSpeed(b, speedCase{nodes: 5000, pods: 800, request: shareOf30Gi, podsPerNode: 16}, apicluster.Scheduler{})
	})
}

// compareSpeed gives each scheduler a new control plane with the same objects.
func compareSpeed(b *testing.B, c speedCase, leastRatio float64) {
	b.Helper()
	var stock float64
	b.Run("stock", func(b *testing.B) { stock = measureSpeed(b, c, apicluster.Scheduler{Stock: true}) })
	b.Run("gpupack", func(b *testing.B) {
		ours := measureSpeed(b, c, apicluster.Scheduler{})
		if stock == 0 {
			return // It was not selected.
		}
		b.ReportMetric(ours/stock, "x-stock")
		if ours/stock < leastRatio {
			b.Errorf("%.0f pods/s is %.2f times stock's, want at least %.1f", ours, ours/stock, leastRatio)
		}
	})
}

// measureSpeed starts a scheduler on a full queue, and returns the pods per
// second from its first binding to its last. CPU time includes start-up.
func measureSpeed(b *testing.B, c speedCase, scheduler apicluster.Scheduler) float64 {
	b.Helper()
	cluster := apicluster.Start(b)
	cluster.Create(c.objects(b)...)
	wait := cluster.Watch(c.pods)
	started := time.Now()
	stop := cluster.Run(scheduler)
	outcomes := slices.SortedFunc(maps.Values(wait()), func(x, y apicluster.Outcome) int { return x.At.Compare(y.At) })
	usage := stop()

	used := map[string]bool{}
	for _, outcome := range outcomes {
		if outcome.Node == "" {
			b.Fatalf("a pod was turned down: %s", outcome.Reason)
		}
		used[outcome.Node] = true
	}
	// One more, since the queue's order is not quite that of the names.
	if most := c.pods/c.podsPerNode + 1; !scheduler.Stock && len(used) > most {
		b.Errorf("the pods took %d nodes, want at most %d", len(used), most)
	}
	speed := float64(c.pods-1) / outcomes[c.pods-1].At.Sub(outcomes[0].At).Seconds()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(speed, "pods/s")
	b.ReportMetric(outcomes[0].At.Sub(started).Seconds(), "s-to-first-pod")
	b.ReportMetric(usage.CPU.Seconds(), "cpu-s")
	b.ReportMetric(float64(usage.PeakBytes>>20), "peak-MiB")
	b.ReportMetric(float64(len(used)), "nodes-used")
	return speed
}

func (c speedCase) objects(b *testing.B) []client.Object {
	b.Helper()
	machine := objects.Machine(b, objects.Switched)
	var list []client.Object
	for i := range c.nodes {
		name := fmt.Sprintf("node-%04d", i)
		if c.request == nil {
			list = append(list, objects.Node(name, len(machine.GPUs)),
				objects.GPUNode(name, machine, v1alpha1.ModeDevicePlugin))
			continue
		}
		list = append(list, objects.Node(name, 0), objects.GPUNode(name, machine, v1alpha1.ModeDRA))
		list = append(list, apicluster.AsObjects(objects.Slices(name, machine, c.dynamicMIG))...)
	}
	for i := range c.pods {
		name := fmt.Sprintf("pod-%04d", i)
		if c.request == nil {
			list = append(list, lab.NewPod(name, lab.Packed, twoCPUs, lab.GPUs([]int{1, 2, 1, 4}[i%4])))
		} else {
			list = append(list, objects.Claim(name, c.request(i)),
				lab.NewPod(name, lab.Packed, twoCPUs, lab.Claim(name)))
		}
	}
	return list
}
