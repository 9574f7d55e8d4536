package bench

import (
	"maps"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/test/apicluster"
)

// speedCase is an empty cluster and a queue of typical pods.
type speedCase struct {
	kind        nodeKind
	nodes, pods int
	// podsPerNode is how many fit one node, on average.
	podsPerNode int
	// leastRatio is the floor for pods per second over the stock scheduler's.
	leastRatio float64
}

func BenchmarkSchedulerLimits(b *testing.B) {
	speedCase{kind: pluginNodes, nodes: 1000, pods: 2000, podsPerNode: 4, leastRatio: 2}.compare(b)
}

func BenchmarkSchedulerClaims(b *testing.B) {
	speedCase{kind: draNodes, nodes: 1000, pods: 800, podsPerNode: 16, leastRatio: 5}.compare(b)
}

func BenchmarkSchedulerMIG(b *testing.B) {
	speedCase{kind: migNodes, nodes: 100, pods: 96, podsPerNode: 24}.compare(b)
}

func (s speedCase) compare(b *testing.B) {
	b.Helper()
	compare(b, s.measure, func(b *testing.B, ours, stock float64) {
		b.Helper()
		report(b, ours/stock, "x-stock")
		if ours/stock < s.leastRatio {
			b.Errorf("%.0f pods/s is %.2f times stock's, want at least %.1f", ours, ours/stock, s.leastRatio)
		}
	})
}

// measure starts a scheduler on a new control plane with a full queue, and returns the pods per
// second from when it is ready to its last binding. The first binding would be no fair start, since
// many run at once. CPU time and profiles include start-up.
func (s speedCase) measure(b *testing.B, scheduler apicluster.Scheduler) float64 {
	b.Helper()
	c := startCluster(b, s.kind, s.nodes)
	createPods(c.Cluster, makePods(s.pods, func(i int) gpuPod { return c.typicalPod(i) })...)
	wait := c.Watch(s.pods)
	started := time.Now()
	monitor := c.Monitor(scheduler)
	stopProfile := startProfile(b, monitor, "queue")
	ready := monitor.WaitReady()
	if ready.IsZero() {
		ready = started
	}
	outcomes := slices.SortedFunc(maps.Values(wait()), func(x, y apicluster.Outcome) int { return x.At.Compare(y.At) })
	eventsDone := waitForScheduledEvents(b, c.Cluster, monitor, s.pods)
	stopProfile()
	usage := monitor.Stop()

	used := map[string]bool{}
	for _, outcome := range outcomes {
		if !outcome.Bound() {
			b.Fatalf("a pod was turned down: %s", outcome.Reason)
		}
		used[outcome.Node] = true
	}
	// One more, since the queue's order is not quite that of the names.
	if most := s.pods/s.podsPerNode + 1; !scheduler.Stock && len(used) > most {
		b.Errorf("the pods took %d nodes, want at most %d", len(used), most)
	}
	speed := float64(s.pods) / outcomes[s.pods-1].At.Sub(ready).Seconds()
	report(b, speed, "pods/s")
	report(b, eventsDone.Sub(outcomes[s.pods-1].At).Seconds(), "s-to-last-event-at-most")
	report(b, ready.Sub(started).Seconds(), "s-to-ready")
	report(b, outcomes[0].At.Sub(started).Seconds(), "s-to-first-pod")
	report(b, usage.CPU.Seconds(), "cpu-s")
	report(b, mebibytes(usage.PeakBytes), "peak-MiB")
	report(b, float64(len(used)), "nodes-used")
	return speed
}

// waitForScheduledEvents returns when the scheduler came to rest, having sent the Events that follow the bindings.
func waitForScheduledEvents(b *testing.B, cluster *apicluster.Cluster, monitor *apicluster.Monitor, pods int) time.Time {
	b.Helper()
	monitor.WaitIdle(patience)
	idle := time.Now()
	list, err := cluster.Kube.CoreV1().Events(apicluster.Namespace).List(b.Context(),
		metav1.ListOptions{FieldSelector: "reason=Scheduled"})
	cluster.Must(err)
	if len(list.Items) != pods {
		b.Errorf("%d of %d pods have an Event", len(list.Items), pods)
	}
	return idle
}
