package placement_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

var (
	nvlink  = lab.Annotated(schema.AnnotationLinks, schema.LinksNVLink)
	bestFit = placement.Strategy{Policy: allocator.BestFit}
)

func pod(name string, options ...lab.PodOption) *corev1.Pod {
	p := lab.NewPod(name, options...)
	p.UID = types.UID(name + "-uid")
	return p
}

func boundAt(second int64) lab.PodOption {
	return func(p *corev1.Pod) {
		p.Status.Conditions = []corev1.PodCondition{{
			Type: corev1.PodScheduled, Status: corev1.ConditionTrue,
			LastTransitionTime: metav1.NewTime(time.Unix(second, 0)),
		}}
	}
}

func held(name string, uid types.UID, gpus ...int) func(*v1alpha1.GPUNodeStatus) {
	return func(status *v1alpha1.GPUNodeStatus) {
		for _, i := range gpus {
			status.GPUs[i].Holders = []v1alpha1.Holder{{Name: name, UID: uid}}
		}
	}
}

func notReady(reason string) func(*v1alpha1.GPUNodeStatus) {
	return func(status *v1alpha1.GPUNodeStatus) {
		status.Conditions = []metav1.Condition{{
			Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason,
			LastTransitionTime: metav1.NewTime(withdrawnAt),
		}}
	}
}

func report(
	tb testing.TB, machine string, mode v1alpha1.Mode, edit func(*v1alpha1.GPUNodeStatus),
) *clusterstate.AgentStatus {
	tb.Helper()
	gpuNode := objects.GPUNode("node", objects.Machine(tb, machine), mode)
	if edit != nil {
		edit(&gpuNode.Status)
	}
	r, err := clusterstate.NewAgentStatus(gpuNode)
	if err != nil {
		tb.Fatal(err)
	}
	return r
}

func newNode(object *corev1.Node, pods []*corev1.Pod, status *clusterstate.AgentStatus) *clusterstate.Node {
	return clusterstate.NewNode(object, pods, &clusterstate.Inventory{Status: status})
}

func TestWhichGPUsAreFree(t *testing.T) {
	type pods = []*corev1.Pod
	unhealthy := func(status *v1alpha1.GPUNodeStatus) { status.GPUs[0].Fault = &v1alpha1.Fault{Reason: "XID"} }
	for name, test := range map[string]struct {
		pods    pods
		status  func(*v1alpha1.GPUNodeStatus)
		missing int
		want    []int
	}{
		"as reported": {
			pods: pods{pod("a", lab.GPUs(2))}, status: held("a", "a-uid", 1, 2), want: []int{0, 3},
		},
		"reported without a UID": {
			pods: pods{pod("a", lab.GPUs(1))}, status: held("a", "", 3), want: []int{0, 1, 2},
		},
		"holder is gone": {status: held("a", "a-uid", 1), want: []int{0, 1, 2, 3}},
		"holder was an earlier namesake": {
			pods: pods{pod("a", lab.GPUs(1))}, status: held("a", "old", 3), want: []int{1, 2, 3},
		},
		"predicted": {pods: pods{pod("a", lab.GPUs(2))}, want: []int{1, 3}},
		"predicted around what's reported": {
			pods: pods{pod("a", lab.GPUs(1)), pod("b", lab.GPUs(1))}, status: held("b", "b-uid", 3), want: []int{0, 2},
		},
		"predicted in order of binding": {
			pods: pods{pod("a", lab.GPUs(1), boundAt(2)), pod("b", lab.GPUs(2), boundAt(1))}, want: []int{3},
		},
		"an assumed pod comes last": {
			pods: pods{pod("a", lab.GPUs(2)), pod("b", lab.GPUs(1), boundAt(1))}, want: []int{2},
		},
		"init container's are reused":    {pods: pods{pod("a", objects.Init(2), lab.GPUs(1))}, want: []int{1, 3}},
		"init container's are topped up": {pods: pods{pod("a", objects.Init(1), lab.GPUs(2))}, want: []int{1, 3}},
		"init container's go unreported": {
			pods: pods{pod("a", objects.Init(2), lab.GPUs(1))}, status: held("a", "a-uid", 3), want: []int{0, 2},
		},
		"sidecar keeps its own": {
			pods: pods{pod("a", objects.Sidecar(1), objects.Init(2), lab.GPUs(1))}, want: []int{2},
		},
		"several containers":        {pods: pods{pod("a", lab.GPUs(1), objects.Container(2))}, want: []int{2}},
		"more asked than there are": {pods: pods{pod("a", lab.GPUs(1<<40))}},
		"unhealthy":                 {status: unhealthy, missing: 1, want: []int{1, 2, 3}},
		"by counts if the kubelet differs": {
			pods: pods{pod("a", lab.GPUs(1))}, status: held("a", "a-uid", 1), missing: 1, want: []int{1, 2},
		},
		"unhealthy before the kubelet says so": {status: unhealthy, want: []int{1, 2, 3}},
		"none while the agent waits":           {status: notReady("Draining")},
		"by counts under NVIDIA's plugin": {
			pods: pods{pod("a", lab.GPUs(2))}, status: notReady(v1alpha1.ReasonNVIDIAAgentServing), want: []int{2, 3},
		},
	} {
		t.Run(name, func(t *testing.T) {
			node := newNode(objects.Node("node", 4-test.missing), test.pods,
				report(t, objects.Pairs, v1alpha1.ModeDevicePlugin, test.status))
			var got []int
			for i, g := range node.Free().GPUs {
				if g.Free > 0 && !g.Unhealthy {
					got = append(got, i)
				}
			}
			if diff := cmp.Diff(test.want, got); diff != "" {
				t.Errorf("free GPUs (-want +got):\n%s", diff)
			}
		})
	}
}

func TestCountedResources(t *testing.T) {
	const mig = "nvidia.com/mig-3g.40gb"
	replicas := func(status *v1alpha1.GPUNodeStatus) { status.GPUs[0].Replicas = 4 }
	halved := func(model, profile string) *clusterstate.AgentStatus {
		const machine = "model: %s\ncount: 2\ngpus: [{index: 0, mig: [%s, %[2]s]}, {index: 1, mig: [%[2]s, %[2]s]}]"
		return report(t, fmt.Sprintf(machine, model, profile), v1alpha1.ModeDevicePlugin, nil)
	}
	many := func(status *v1alpha1.GPUNodeStatus) { status.GPUs[0].Replicas = 2048 }
	manyOfMIG := func(status *v1alpha1.GPUNodeStatus) { status.GPUs[0].MIGDevices[0].Replicas = 500 }
	for name, test := range map[string]struct {
		resource corev1.ResourceName
		labels   map[string]string
		report   *clusterstate.AgentStatus
		share    int
	}{
		"reported MIG": {
			resource: mig,
			report:   halved("H100-80GB", "3g.40gb"),
			share:    500,
		},
		"reported replicas": {
			resource: schema.ResourceGPU,
			report:   report(t, "model: T4\ncount: 1", v1alpha1.ModeDevicePlugin, replicas), share: 250,
		},
		"MIG of an A30": {
			resource: "nvidia.com/mig-2g.12gb",
			report:   halved("A30", "2g.12gb"),
			share:    500,
		},
		"NVIDIA's MIG": {resource: mig, share: 500},
		"NVIDIA's replicas": {
			resource: "nvidia.com/gpu.shared", labels: map[string]string{"nvidia.com/gpu.replicas": "4"}, share: 250,
		},
		"NVIDIA's single": {
			resource: schema.ResourceGPU, labels: map[string]string{"nvidia.com/gpu.product": "A100-MIG-1g.5gb"},
			share: 142,
		},
		"many replicas": {
			resource: schema.ResourceGPU, report: report(t, "model: T4\ncount: 1", v1alpha1.ModeDevicePlugin, many),
			share: 1,
		},
		"many of a slice": {
			resource: mig,
			report: report(t, "model: H100-80GB\ncount: 1\ngpus: [{index: 0, mig: [3g.40gb]}]",
				v1alpha1.ModeDevicePlugin, manyOfMIG),
			share: 1,
		},
		"many of NVIDIA's": {
			resource: schema.ResourceGPU, labels: map[string]string{"nvidia.com/gpu.replicas": "2048"}, share: 1,
		},
		"NVIDIA's NICs": {resource: "nvidia.com/hostdev"},
	} {
		t.Run(name, func(t *testing.T) {
			object := objects.Node("node", 0)
			object.Labels, object.Status.Allocatable[test.resource] = test.labels, objects.Count(4)
			node := newNode(object, []*corev1.Pod{pod("a", lab.Limit(test.resource, 1))}, test.report)
			want := []allocator.Slots{{Name: string(test.resource), Count: 3, Share: test.share}}
			if diff := cmp.Diff(want, node.Free().Slots); diff != "" {
				t.Errorf("slots (-want +got):\n%s", diff)
			}
			for count, want := range map[int]placement.Reason{3: placement.Fits, 4: placement.InsufficientGPUs} {
				r := request(t, pod("b", lab.Limit(test.resource, count)))
				if got := r.Plan(t.Context(), node, bestFit).Reason; got != want {
					t.Errorf("reason for %d is %v, want %v", count, got, want)
				}
			}
		})
	}
}

func TestPlanOnDevicePluginNode(t *testing.T) {
	hungry := func(p *corev1.Pod) {
		p.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse("65")
	}
	for name, test := range map[string]struct {
		pod        *corev1.Pod
		taken      []int
		unreported bool
		want       placement.Reason
		gpus       []int
	}{
		"linked pair": {pod: pod("p", lab.GPUs(2), nvlink), taken: []int{0}, gpus: []int{1, 3}},
		"any pair":    {pod: pod("p", lab.GPUs(2)), taken: []int{0, 1}, gpus: []int{2, 3}},
		"no linked pair": {
			pod: pod("p", lab.GPUs(2), nvlink), taken: []int{0, 1}, want: placement.NotNVLinked, gpus: []int{2, 3},
		},
		"links span containers": {
			pod: pod("p", lab.GPUs(1), objects.Container(1), nvlink), taken: []int{0, 1}, want: placement.NotNVLinked,
			gpus: []int{2, 3},
		},
		"kubelet's order breaks set": {
			pod: pod("p", objects.Init(1), lab.GPUs(2), nvlink), taken: []int{0}, want: placement.NotNVLinked,
			gpus: []int{1, 2},
		},
		"one GPU needs no link": {pod: pod("p", lab.GPUs(1), nvlink), unreported: true, gpus: []int{0}},
		"unknown links do not count": {
			pod: pod("p", lab.GPUs(2), nvlink), unreported: true, want: placement.NotNVLinked, gpus: []int{0, 1},
		},
		"too few": {pod: pod("p", lab.GPUs(4)), taken: []int{0}, want: placement.InsufficientGPUs},
		"too little CPU": {
			pod: pod("p", lab.GPUs(2), hungry), want: placement.InsufficientResources, gpus: []int{0, 2},
		},
		"resource is not offered": {
			pod: pod("p", lab.Limit("nvidia.com/mig-1g.10gb", 1)), want: placement.InsufficientGPUs,
		},
		"no GPU": {pod: pod("p")},
	} {
		t.Run(name, func(t *testing.T) {
			var r *clusterstate.AgentStatus
			if !test.unreported {
				r = report(t, objects.Pairs, v1alpha1.ModeDevicePlugin, held("a", "a-uid", test.taken...))
			}
			node := newNode(objects.Node("node", 4), []*corev1.Pod{pod("a", lab.GPUs(len(test.taken)))}, r)
			plan := request(t, test.pod).Plan(t.Context(), node, bestFit)
			if gpus := slices.Collect(plan.GPUs.All()); plan.Reason != test.want || !slices.Equal(gpus, test.gpus) {
				t.Errorf("reason %v with GPUs %v, want %v with %v", plan.Reason, gpus, test.want, test.gpus)
			}
		})
	}
}

func TestPodWithoutGPUsAvoidsThem(t *testing.T) {
	d := request(t, pod("web"))
	cost := func(gpus, taken int) placement.Plan {
		node := newNode(objects.Node("node", gpus), []*corev1.Pod{pod("a", lab.GPUs(taken), cpus(gpus))}, nil)
		return d.Plan(t.Context(), node, bestFit)
	}
	if none, busy, idle := cost(0, 0), cost(4, 4), cost(4, 3); none.Compare(&busy) >= 0 || busy.Compare(&idle) >= 0 {
		t.Errorf("costs with no GPUs, busy ones and an idle one are %v, %v and %v: want them to rise", none, busy, idle)
	}
}

// Both sets are far worse than the machine's best, but one is worse still.
func TestPoorlyLinkedSetsAreRanked(t *testing.T) {
	machine := strings.NewReplacer("GPU1  NODE   X    NODE  NV12", "GPU1  NODE   X    NODE  NV2", "GPU3  NODE  NV12",
		"GPU3  NODE  NV2").Replace(objects.Pairs)
	cost := func(taken ...int) allocator.Cost {
		r := report(t, machine, v1alpha1.ModeDevicePlugin, held("a", "a-uid", taken...))
		node := newNode(objects.Node("node", 4), []*corev1.Pod{pod("a", lab.GPUs(2))}, r)
		return request(t, pod("p", lab.GPUs(2))).Plan(t.Context(), node, bestFit).Cost
	}
	if weak, none := cost(0, 2), cost(0, 1); weak.Compare(none) >= 0 {
		t.Errorf("a weak link costs %v and none %v", weak, none)
	}
}

// Kubernetes takes the failed GPU from allocatable, and still counts the request.
func TestGPUThatFailsInUseCountsTwice(t *testing.T) {
	r := report(t, objects.Pairs, v1alpha1.ModeDevicePlugin, func(status *v1alpha1.GPUNodeStatus) {
		held("a", "a-uid", 0)(status)
		status.GPUs[0].Fault = &v1alpha1.Fault{}
	})
	object := objects.Node("node", 3)
	node := newNode(object, []*corev1.Pod{pod("a", lab.GPUs(1))}, r)
	job := placement.Job{Waiting: []placement.PodSet{podSet(t, 4, lab.GPUs(1))}}
	room := job.Room(t.Context(), []*placement.Host{{Node: node}})
	if plan := request(t, pod("p", lab.GPUs(3))).Plan(t.Context(), node, bestFit); plan.HasGPUs() ||
		node.FreeGPUs().Len() != 2 || room != 2 {
		t.Errorf("three GPUs get reason %v, with %d free and room for %d: want no plan, 2 and 2", plan.Reason,
			node.FreeGPUs().Len(), room)
	}
}
