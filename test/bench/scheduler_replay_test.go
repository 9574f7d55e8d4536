package bench

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/replay"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	// mibPerThousandth gives every GPU a size of which the trace's shares are
	// whole MiB.
	mibPerThousandth = 16
	// mostPointsFromReplay is in percent of all GPUs.
	mostPointsFromReplay = 0.5
)

// BenchmarkSchedulerFollowsReplay gives the default openb list, in file order, to
// topo-scorer. Every node is a DRA node, and every GPU request a claim.
func BenchmarkSchedulerFollowsReplay(b *testing.B) {
	data := os.Getenv("GPUPACK_DATA")
	if data == "" {
		b.Skip("GPUPACK_DATA does not name the folder of the traces")
	}
	nodes, err := replay.ReadNodes(filepath.Join(data, "openb", "openb_node_list_gpu_node.csv"))
	if err != nil {
		b.Fatal(err)
	}
	pods, err := replay.ReadPods(filepath.Join(data, "openb", "openb_pod_list_default.csv"))
	if err != nil {
		b.Fatal(err)
	}
	for _, policy := range []replay.Policy{replay.BestFit, replay.Lookahead} {
		b.Run(string(policy), func(b *testing.B) { followReplay(b, nodes, pods, policy) })
	}
}

func followReplay(b *testing.B, nodes []replay.Node, pods []replay.Pod, policy replay.Policy) {
	b.Helper()
	report, err := replay.Comparison{Nodes: nodes, Policies: []replay.Policy{policy}}.InOrder(b.Context(), pods)
	if err != nil {
		b.Fatal(err)
	}
	want := report.Results[0]

	cluster := apicluster.Start(b)
	cluster.Create(slices.Concat(traceNodes(b, nodes), traceClaims(pods))...)
	wait := cluster.Watch(len(pods))
	stop := cluster.Run(apicluster.Scheduler{Policy: string(policy)})
	// Once the first is placed, the queue has the rest in order of creation.
	cluster.Place(tracePod(&pods[0]))
	for i := range pods[1:] {
		cluster.Create(tracePod(&pods[i+1]))
	}
	outcomes := wait()
	usage := stop()

	allocated, same := 0, 0
	for i := range pods {
		node := outcomes[pods[i].Name].Node
		if node != "" {
			allocated += pods[i].GPUs * pods[i].Share
		}
		replayed := want.Placements[i].Node
		if replayed < 0 && node == "" || replayed >= 0 && nodes[replayed].Name == node {
			same++
		}
	}
	got := 100 * float64(allocated) / float64(report.GPUs*allocator.Whole)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(got, "%allocated")
	b.ReportMetric(want.AllocatedPercent, "%allocated-by-replay")
	b.ReportMetric(100*float64(same)/float64(len(pods)), "%same-node")
	b.ReportMetric(usage.CPU.Seconds(), "cpu-s")
	b.ReportMetric(float64(usage.PeakBytes>>20), "peak-MiB")
	if math.Abs(got-want.AllocatedPercent) > mostPointsFromReplay {
		b.Errorf("allocated %.2f%%, more than %.1f points from replay's %.2f%%",
			got, mostPointsFromReplay, want.AllocatedPercent)
	}
}

func traceNodes(b *testing.B, nodes []replay.Node) []client.Object {
	b.Helper()
	full := objects.Machine(b, "model: T4\ncount: 8\n")
	var list []client.Object
	for _, n := range nodes {
		machine := *full
		machine.GPUs, machine.Topology = slices.Clone(full.GPUs[:n.GPUs]), nil
		for i := range machine.GPUs {
			machine.GPUs[i].Product, machine.GPUs[i].MemoryBytes = n.Model, allocator.Whole*mibPerThousandth<<20
		}
		node := objects.Node(n.Name, 0)
		setCPUAndMemory(node.Status.Allocatable, n.CPU, n.Memory)
		list = append(append(list, node), apicluster.AsObjects(objects.Slices(n.Name, &machine, false))...)
	}
	return list
}

func traceClaims(pods []replay.Pod) []client.Object {
	var list []client.Object
	for i := range pods {
		switch pod := &pods[i]; {
		case pod.GPUs == 0:
		case pod.Share < allocator.Whole:
			list = append(list, objects.Claim(pod.Name, objects.Share(fmt.Sprint(pod.Share*mibPerThousandth, "Mi"))))
		default:
			list = append(list, objects.Claim(pod.Name, objects.GPUs(pod.GPUs)))
		}
	}
	return list
}

func tracePod(p *replay.Pod) *corev1.Pod {
	pod := lab.NewPod(p.Name, lab.Packed)
	if p.GPUs > 0 {
		lab.Claim(p.Name)(pod)
	}
	setCPUAndMemory(pod.Spec.Containers[0].Resources.Requests, p.CPU, p.Memory)
	return pod
}

func setCPUAndMemory(resources corev1.ResourceList, millicores, bytes int64) {
	resources[corev1.ResourceCPU] = *resource.NewMilliQuantity(millicores, resource.DecimalSI)
	resources[corev1.ResourceMemory] = *resource.NewQuantity(bytes, resource.BinarySI)
}
