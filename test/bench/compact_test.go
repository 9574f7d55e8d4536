package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/cli/moves"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	// churnLoad is the part of the GPUs that is asked for. In each of churnRounds, pods arrive
	// until it is reached, and then churnLeaving of all pods end.
	churnLoad, churnLeaving = 0.85, 0.1
	churnRounds             = 20
	immovable               = 0.4
	settleLimit             = 5 * time.Minute
)

// churnSizes has the GPUs of the pods, each as often as it is drawn.
var churnSizes = []int{1, 1, 1, 1, 1, 2, 2, 4, 4, 8}

// BenchmarkCompact runs compact after churn under the real scheduler and ReplicaSet controller.
func BenchmarkCompact(b *testing.B) {
	b.Run("after-departures", func(b *testing.B) { startChurnedCluster(b, 100).measureCompact() })
	// Arrivals fill the gaps by themselves, which leaves compact the least to do.
	b.Run("after-arrivals", func(b *testing.B) {
		c := startChurnedCluster(b, 100)
		c.arrive()
		c.measureCompact()
	})
	b.Run("plan", func(b *testing.B) {
		c := startChurnedCluster(b, 1000)
		plan, usage := c.compact()
		b.Logf("before: %s", c.census())
		report(b, float64(len(plan.Moves)), "moves")
		report(b, float64(len(plan.Empties)), "nodes-freed")
		report(b, mebibytes(usage.PeakBytes), "peak-MiB")
		wantAtMost(b, usage.CPU.Seconds(), 5, "plan-cpu-s")
	})
}

func (c *churnedCluster) measureCompact() {
	b, before, started := c.b, c.census(), time.Now()
	plan, _ := c.compact("--yes")
	report(b, time.Since(started).Seconds(), "s")
	after := c.census()
	b.Logf("before: %s; after: %s", before, after)
	report(b, float64(len(plan.Outcome.Evicted)), "moves")
	report(b, float64(before.inUse-after.inUse), "nodes-freed")
	wantAtMost(b, float64(after.partlyUsed)/float64(before.partlyUsed), 0.8, "partly-used-ratio")
	if !after.immovable.IsSuperset(before.immovable) || after.running < before.running {
		b.Errorf("an immovable pod was replaced, or a pod was lost")
	}
}

// churnedCluster runs ReplicaSets of one pod each.
type churnedCluster struct {
	*gpuCluster
	b      *testing.B
	random *rand.Rand
	sets   []*appsv1.ReplicaSet
}

func startChurnedCluster(b *testing.B, nodes int) *churnedCluster {
	b.Helper()
	c := &churnedCluster{gpuCluster: startCluster(b, pluginNodes, nodes), b: b, random: rand.New(rand.NewPCG(1, 2))}
	c.RunControllers()
	c.Run(apicluster.Scheduler{})
	for range churnRounds {
		c.arrive()
		c.leave()
	}
	return c
}

func (c *churnedCluster) arrive() {
	free := int(churnLoad * float64(c.nodes*gpusPerNode))
	for _, set := range c.sets {
		free -= workload.LongRunningGPUCount(&corev1.Pod{Spec: set.Spec.Template.Spec})
	}
	var arriving []client.Object
	for free > 0 {
		pod := c.podWithGPUs(churnSizes[c.random.IntN(len(churnSizes))])
		if c.random.Float64() < immovable {
			lab.Annotated(schema.AnnotationDoNotEvict, "true")(pod.Pod)
		}
		d := objects.Deployment(pod.Pod, 1)
		set := &appsv1.ReplicaSet{
			ObjectMeta: d.ObjectMeta, Spec: appsv1.ReplicaSetSpec{Selector: d.Spec.Selector, Template: d.Spec.Template},
		}
		c.sets, arriving, free = append(c.sets, set), append(arriving, set), free-pod.gpus()
	}
	c.Create(arriving...)
	c.census()
}

func (c *churnedCluster) leave() {
	c.random.Shuffle(len(c.sets), func(i, j int) { c.sets[i], c.sets[j] = c.sets[j], c.sets[i] })
	leaving := int(churnLeaving * float64(len(c.sets)))
	c.Delete(apicluster.AsObjects(c.sets[:leaving])...)
	c.sets = c.sets[leaving:]
	c.census()
}

// census counts what the API server has, without the code under test.
type census struct {
	running, waiting, gpus int
	inUse, partlyUsed      int
	immovable              sets.Set[types.UID]
}

func (c census) String() string {
	return fmt.Sprintf("%d pods, %d of them immovable, hold %d GPUs on %d nodes, of which %d are partly used; %d wait",
		c.running, len(c.immovable), c.gpus, c.inUse, c.partlyUsed, c.waiting)
}

// census waits until each ReplicaSet has one pod, which runs or has been refused.
func (c *churnedCluster) census() (count census) {
	c.Must(lab.PollFor(c.b.Context(), settleLimit, "the pods to settle", func(ctx context.Context) error {
		pods, err := c.Kube.CoreV1().Pods(apicluster.Namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		count = takeCensus(pods.Items)
		if settled := count.running + count.waiting; settled != len(c.sets) || settled != len(pods.Items) {
			return fmt.Errorf("%d of %d pods have settled, want %d", settled, len(pods.Items), len(c.sets))
		}
		return nil
	}))
	return count
}

func takeCensus(pods []corev1.Pod) census {
	count, used := census{immovable: sets.New[types.UID]()}, map[string]int{}
	for i := range pods {
		pod := &pods[i]
		if _, waits := workload.UnschedulableSince(pod); waits {
			count.waiting++
		}
		if pod.Status.Phase != corev1.PodRunning {
			continue
		}
		count.running++
		used[pod.Spec.NodeName] += gpuPod{Pod: pod}.gpus()
		if metav1.HasAnnotation(pod.ObjectMeta, schema.AnnotationDoNotEvict) {
			count.immovable.Insert(pod.UID)
		}
	}
	for _, gpus := range used {
		count.gpus, count.inUse = count.gpus+gpus, count.inUse+1
		if gpus < gpusPerNode {
			count.partlyUsed++
		}
	}
	return count
}

func (c *churnedCluster) compact(flags ...string) (*moves.CompactReport, apicluster.Usage) {
	cmd := c.Command(c.b.Context(), c.Repo(".lab", "build", "bin", "kubectl-gpu"),
		append([]string{"compact", "-o", "json"}, flags...)...)
	var output, steps strings.Builder
	cmd.Stdout, cmd.Stderr = &output, &steps
	usage, err := apicluster.RunAndMeasure(cmd)
	if err != nil {
		c.b.Fatalf("%v:\n%s", err, &steps)
	}
	plan := &moves.CompactReport{}
	c.Must(json.Unmarshal([]byte(output.String()), plan))
	if len(plan.Moves) == 0 {
		c.b.Fatalf("compact moves no pod where %s", c.census())
	}
	return plan, usage
}
