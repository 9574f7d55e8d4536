package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	preemptionNodes = 400
	// The single preemptors have half a node each, and the gang's pods a whole one.
	singlePreemptors, gangPreemptors = 20, 16
	// Each of the surgeNodes gets a nominee, and then come the surplusPreemptors.
	surgeNodes, surplusPreemptors = 100, 50

	urgentClass = "urgent"
)

func urgent(pod *corev1.Pod) { pod.Spec.PriorityClassName = urgentClass }

// startFullCluster has each GPU held by a pod of its own.
func startFullCluster(b *testing.B, kind nodeKind, nodes int) *gpuCluster {
	b.Helper()
	c := startCluster(b, kind, nodes)
	c.Create(&schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: urgentClass}, Value: 1000})
	createPods(c.Cluster, makePods(nodes*gpusPerNode, func(i int) gpuPod {
		pod := c.holder(b, i/gpusPerNode, i%gpusPerNode, 1)
		if pod.claim != nil {
			pod.claim.Finalizers = []string{resourceapi.Finalizer}
		}
		return pod
	})...)
	return c
}

// preemptionCost is the CPU time until all preemptors are nominated.
type preemptionCost struct{ pod, gang time.Duration }

// BenchmarkSchedulerPreemption compares with the stock scheduler, which preempts only for limits.
func BenchmarkSchedulerPreemption(b *testing.B) {
	var stock *preemptionCost
	b.Run("stock", func(b *testing.B) { stock = new(measurePreemption(b, pluginNodes, true)) })
	for _, kind := range []nodeKind{pluginNodes, draNodes} {
		b.Run(string(kind), func(b *testing.B) {
			ours := measurePreemption(b, kind, false)
			if stock != nil {
				report(b, ratio(ours.pod, stock.pod), "x-stock-cpu/pod")
				report(b, ratio(ours.gang, stock.gang), "x-stock-cpu/gang")
			}
		})
	}
}

func measurePreemption(b *testing.B, kind nodeKind, stock bool) preemptionCost {
	b.Helper()
	c := startFullCluster(b, kind, preemptionNodes)
	gang := objects.Gang("gang", gangPreemptors)
	gang.Spec.PriorityClassName = urgentClass
	c.Create(gang)
	t := c.startTurn(
		b,
		apicluster.Scheduler{Stock: stock, Flags: []string{"--feature-gates=GenericWorkload=true"}},
		c.newPod(),
	)
	defer t.stop()

	inGang := func(pod *corev1.Pod) { pod.Spec.SchedulingGroup = &corev1.PodSchedulingGroup{PodGroupName: &gang.Name} }
	singles := makePods(singlePreemptors, func(int) gpuPod { return c.podWithGPUs(gpusPerNode/2, urgent) })
	members := makePods(gangPreemptors, func(int) gpuPod { return c.podWithGPUs(gpusPerNode, urgent, inGang) })
	spent := preemptionCost{pod: t.cpuToNominate("pod", singles) / singlePreemptors, gang: t.cpuToNominate("gang", members)}
	report(b, milliseconds(spent.pod), "cpu-ms/pod")
	report(b, milliseconds(spent.gang), "cpu-ms/gang")
	return spent
}

// BenchmarkSchedulerSurge has more urgent pods than the cluster could hold, while all victims are terminating.
func BenchmarkSchedulerSurge(b *testing.B) {
	var stock time.Duration
	b.Run("stock", func(b *testing.B) { stock = measureSurge(b, pluginNodes, true) })
	for _, kind := range []nodeKind{pluginNodes, draNodes} {
		b.Run(string(kind), func(b *testing.B) {
			if ours := measureSurge(b, kind, false); stock > 0 {
				report(b, ratio(ours, stock), "x-stock-cpu/surplus")
			}
		})
	}
}

// measureSurge returns the CPU time of an attempt for a pod that finds all room kept for nominees.
func measureSurge(b *testing.B, kind nodeKind, stock bool) time.Duration {
	b.Helper()
	c := startFullCluster(b, kind, surgeNodes)
	t := c.startTurn(b, apicluster.Scheduler{Stock: stock}, c.newPod())
	defer t.stop()
	wholeNode := func(int) gpuPod { return c.podWithGPUs(gpusPerNode, urgent) }
	report(b, milliseconds(t.cpuToNominate("nominee", makePods(surgeNodes, wholeNode))/surgeNodes), "cpu-ms/nominee")

	t.waitIdle()
	surplus := makePods(surplusPreemptors, wholeNode)
	spent := t.measure("surplus", func() {
		t.create(surplus...)
		if !t.watcher.Wait(namesOf(surplus), func(o apicluster.Outcome) bool { return o.Reason != "" }, patience) {
			b.Fatal("some of the surplus pods have not been tried")
		}
	})
	report(b, milliseconds(spent.perAttempt()), "cpu-ms/surplus")
	return spent.perAttempt()
}

// cpuToNominate leaves the victims terminating, as no kubelet runs.
func (t *turn) cpuToNominate(name string, pods []gpuPod) time.Duration {
	t.b.Helper()
	t.waitIdle()
	return t.measure(name, func() {
		t.create(pods...)
		for _, name := range namesOf(pods) {
			t.cluster.Must(lab.PollFor(t.b.Context(), patience, "the nomination of "+name, func(ctx context.Context) error {
				pod, err := t.cluster.Kube.CoreV1().Pods(apicluster.Namespace).Get(ctx, name, metav1.GetOptions{})
				if err == nil && pod.Status.NominatedNodeName == "" {
					return fmt.Errorf("it has none: %s", t.watcher.Outcome(name).Reason)
				}
				return err
			}))
		}
	}).cpu
}
