package bench

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	cliNodes, cliPodsPerNode = 1000, 8
	cliRuns                  = 5
	cliLimit                 = 3 * time.Second
)

// BenchmarkCLI times the whole program against a real API server. No node has
// more than three GPUs free, so `why` must search for room for a pod of six.
func BenchmarkCLI(b *testing.B) {
	b.Run("limits", func(b *testing.B) { measureCLI(b, v1alpha1.ModeDevicePlugin) })
	b.Run("claims", func(b *testing.B) { measureCLI(b, v1alpha1.ModeDRA) })
}

// BenchmarkCLIDynamicMIG measures the program on nodes of 208 devices each. One GPU of each is held, so
// that none has room for a pod of eight. A pod that fits costs `why` most, as every node's allocation is tried.
func BenchmarkCLIDynamicMIG(b *testing.B) {
	const nodes = 300
	c := startCluster(b, migNodes, nodes)
	waiting := c.podWithGPUs(gpusPerNode)
	createPods(c.Cluster, append(makePods(nodes, func(node int) gpuPod { return c.holder(b, node, 0, 1) }), waiting)...)
	fitting := c.podWithClaim([]objects.Request{objects.MIG("1g.10gb")})
	createPods(c.Cluster, fitting)
	for _, command := range []struct {
		name, line, want string
		mostCPUSeconds   float64
		mostMiB          float64
	}{
		{"top", "top", "2400 GPUs on 300 nodes", 1.65, 372},
		{"why", "why " + waiting.Name, "It would fit on", 1.85, 470},
		{"why-fitting", "why " + fitting.Name, "300 with room", 1.85, 470},
	} {
		_, usage := runCLI(b, c.Cluster, command.line, command.want)
		wantAtMost(b, usage.CPU.Seconds(), command.mostCPUSeconds, command.name+"-cpu-s")
		wantAtMost(b, mebibytes(usage.PeakBytes), command.mostMiB, command.name+"-peak-MiB")
	}
}

// runCLI runs a command several times. It returns the median time, the mean CPU time and the highest peak.
func runCLI(b *testing.B, cluster *apicluster.Cluster, command, want string) (time.Duration, apicluster.Usage) {
	b.Helper()
	var times []time.Duration
	var total apicluster.Usage
	for run := range cliRuns {
		cmd := cluster.Command(b.Context(), cluster.Repo(".lab", "build", "bin", "kubectl-gpu"), strings.Fields(command)...)
		var output strings.Builder
		cmd.Stdout, cmd.Stderr = &output, &output
		started := time.Now()
		usage, err := apicluster.RunAndMeasure(cmd)
		times = append(times, time.Since(started))
		if err != nil || !strings.Contains(strings.Join(strings.Fields(output.String()), " "), want) {
			b.Fatalf("kubectl gpu %s: %v; want %q in:\n%s", command, err, want, &output)
		}
		total.CPU += usage.CPU / cliRuns
		total.PeakBytes = max(total.PeakBytes, usage.PeakBytes)
		if run == 0 {
			b.Logf("$ kubectl gpu %s\n%s", command, &output)
		}
	}
	slices.Sort(times)
	return times[cliRuns/2], total
}

func measureCLI(b *testing.B, mode v1alpha1.Mode) {
	b.Helper()
	cluster := apicluster.Start(b)
	for first := 0; first < cliNodes; first += 100 {
		fillForCLI(b, cluster, mode, first, first+100)
	}
	waiting := lab.NewPod("waiting", lab.Packed, lab.GPUs(6))
	if mode == v1alpha1.ModeDRA {
		cluster.Create(objects.Claim("waiting", objects.GPUs(6)))
		waiting = lab.NewPod("waiting", lab.Packed, lab.Claim("waiting"))
	}
	cluster.Create(waiting)
	// For a pod that no scheduler has tried, `why` would plan no moves.
	waiting.Status.Conditions = []corev1.PodCondition{
		{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable},
	}
	cluster.UpdateStatus(waiting)
	for _, c := range []struct{ command, want string }{
		{"top", "8000 GPUs on 1000 nodes"},
		{"why waiting", "Moving pods would not help"},
		{"topo node-0500", "NV18"},
	} {
		median, usage := runCLI(b, cluster, c.command, c.want)
		name, _, _ := strings.Cut(c.command, " ")
		wantAtMost(b, median.Seconds(), cliLimit.Seconds(), name+"-s")
		report(b, usage.CPU.Seconds(), name+"-cpu-s")
	}
}

// fillForCLI adds nodes of eight pods. Five to eight of those hold a GPU each,
// and one node in 100 has a sick GPU.
func fillForCLI(b *testing.B, cluster *apicluster.Cluster, mode v1alpha1.Mode, from, to int) {
	b.Helper()
	machine := objects.Machine(b, objects.Switched)
	var list []client.Object
	var allocations []func() error
	for i := from; i < to; i++ {
		name := fmt.Sprintf("node-%04d", i)
		node, gpuNode := objects.Node(name, 0), objects.GPUNode(name, machine, mode)
		healthy := len(machine.GPUs)
		if i%100 == 42 {
			gpuNode.Status.GPUs[7].Fault = &v1alpha1.Fault{
				Reason: "XID", XID: 79, Message: "XID 79 (the GPU fell off the bus)",
			}
			healthy--
		}
		if mode == v1alpha1.ModeDRA {
			published := objects.Slices(name, machine, false)
			if devices := published[len(published)-1].Spec.Devices; healthy < len(machine.GPUs) {
				devices[len(devices)-1].Taints = []resourceapi.DeviceTaint{
					{Key: schema.TaintXID, Effect: resourceapi.DeviceTaintEffectNoSchedule},
				}
			}
			list = append(list, apicluster.AsObjects(published)...)
		} else {
			node = objects.Node(name, healthy)
		}
		list = append(list, node, gpuNode)
		for j := range cliPodsPerNode {
			pod := lab.NewPod(fmt.Sprintf("pod-%04d-%d", i, j), lab.Packed, twoCPUs, objects.BoundTo(name))
			list = append(list, pod)
			if j >= min(5+i*i%7, healthy) {
				continue
			}
			holder := v1alpha1.Holder{Namespace: apicluster.Namespace, Name: pod.Name}
			if mode == v1alpha1.ModeDRA {
				claim := objects.Claim(pod.Name, objects.GPUs(1))
				lab.Claim(claim.Name)(pod)
				list, holder.Claim = append(list, claim), claim.Name
				allocations = append(allocations, func() error {
					objects.Allocate(claim, pod, fmt.Sprint("gpu-", j), "")
					return cluster.Client.Status().Update(b.Context(), claim)
				})
			} else {
				lab.GPUs(1)(pod)
			}
			gpuNode.Status.GPUs[j].Holders = []v1alpha1.Holder{holder}
		}
	}
	cluster.Create(list...)
	var group errgroup.Group
	group.SetLimit(16)
	for _, allocate := range allocations {
		group.Go(allocate)
	}
	cluster.Must(group.Wait())
}
