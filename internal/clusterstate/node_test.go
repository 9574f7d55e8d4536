package clusterstate_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	twoH100s = "model: H100-80GB\ncount: 2\n"
	allGPUs  = ^allocator.Set(0)
)

type states = []clusterstate.GPUState

// fixture is the objects of one node, which a test may change.
type fixture struct {
	t       *testing.T
	object  *corev1.Node
	gpuNode *v1alpha1.GPUNode
	slices  []*resourceapi.ResourceSlice
	pods    []*corev1.Pod
	claims  []*resourceapi.ResourceClaim
	unread  clusterstate.Unread
}

func pluginNode(t *testing.T, machine string) *fixture {
	t.Helper()
	m := objects.Machine(t, machine)
	return &fixture{
		t: t, object: objects.Node("node", len(m.GPUs)), gpuNode: objects.GPUNode("node", m, v1alpha1.ModeDevicePlugin),
	}
}

func draNode(t *testing.T, machine string, dynamicMIG bool) *fixture {
	t.Helper()
	m := objects.Machine(t, machine)
	return &fixture{
		t: t, object: objects.Node("node", 0), gpuNode: objects.GPUNode("node", m, v1alpha1.ModeDRA),
		slices: objects.Slices("node", m, dynamicMIG),
	}
}

func newPod(name string, options ...lab.PodOption) *corev1.Pod {
	pod := lab.NewPod(name, append(options, objects.BoundTo("node"))...)
	pod.Namespace, pod.UID = "team", types.UID(name)
	return pod
}

// hold adds a pod that the device plugin has given one GPU.
func (f *fixture) hold(name string, gpu int) *corev1.Pod {
	pod := newPod(name, lab.GPUs(1))
	f.pods = append(f.pods, pod)
	f.gpuNode.Status.GPUs[gpu].Holders = []v1alpha1.Holder{{Namespace: pod.Namespace, Name: name, UID: pod.UID}}
	return pod
}

// claim adds a pod whose claim has a device, or some of its memory.
func (f *fixture) claim(name, device, memory string) (*corev1.Pod, *resourceapi.ResourceClaim) {
	pod, claim := newPod(name, lab.Claim(name)), objects.Claim(name, objects.GPUs(1))
	claim.Namespace = pod.Namespace
	objects.Allocate(claim, pod, device, memory)
	f.pods, f.claims = append(f.pods, pod), append(f.claims, claim)
	return pod, claim
}

// fail gives GPU 0 a fault, of which the kubelet has heard.
func (f *fixture) fail(reason string) {
	f.gpuNode.Status.GPUs[0].Fault = &v1alpha1.Fault{Reason: reason}
	if count, offered := f.object.Status.Allocatable[schema.ResourceGPU]; offered {
		f.object.Status.Allocatable[schema.ResourceGPU] = objects.Count(workload.Count(count) - 1)
	}
}

func (f *fixture) node() *clusterstate.Node {
	f.t.Helper()
	inventory := &clusterstate.Inventory{Claims: f.claims, Unread: f.unread}
	if f.gpuNode != nil {
		var err error
		if inventory.Status, err = clusterstate.NewAgentStatus(f.gpuNode); err != nil {
			f.t.Fatal(err)
		}
	}
	if f.slices != nil {
		inventory.Pool = clusterstate.NewPool("node", f.slices)
	}
	return clusterstate.NewNode(f.object, f.pods, inventory)
}

func wantStates(t *testing.T, what string, n *clusterstate.Node, want ...clusterstate.GPUState) {
	t.Helper()
	if got := n.States(); !slices.Equal(got, want) {
		t.Errorf("%s: the states are %v, want %v", what, got, want)
	}
}

func TestStates(t *testing.T) {
	const (
		free, allocated, unhealthy = clusterstate.Free, clusterstate.Allocated, clusterstate.Unhealthy
		unavailable, cordoned      = clusterstate.Unavailable, clusterstate.Cordoned
	)
	for name, test := range map[string]struct {
		setUp func(*fixture)
		want  states
	}{
		"held":            {func(f *fixture) { f.hold("a", 1) }, states{free, allocated}},
		"cordoned":        {func(f *fixture) { f.fail(v1alpha1.FaultCordoned) }, states{cordoned, free}},
		"no device files": {func(f *fixture) { f.fail(v1alpha1.FaultDeviceFilesMissing) }, states{unhealthy, free}},
		"a cordoned node": {func(f *fixture) { f.object.Spec.Unschedulable = true }, states{unavailable, unavailable}},
		"failed while held": {
			func(f *fixture) { f.hold("a", 0); f.fail(v1alpha1.FaultXID) }, states{unhealthy, unavailable},
		},
		"held under an old config": {
			func(f *fixture) { f.hold("a", 0); f.fail(v1alpha1.FaultHeldUnderOldConfig) },
			states{allocated, unavailable},
		},
		"only counted": {func(f *fixture) { f.hold("a", 1); f.gpuNode = nil }, states{allocated, free}},
		"pods unread":  {func(f *fixture) { f.hold("a", 1); f.pods, f.unread.Pods = nil, true }, states{free, allocated}},
		"all unread": {
			func(f *fixture) { f.gpuNode, f.unread.Pods = nil, true }, states{clusterstate.Unknown, clusterstate.Unknown},
		},
	} {
		f := pluginNode(t, twoH100s)
		test.setUp(f)
		wantStates(t, name, f.node(), test.want...)
	}
}

func TestEveryFullMIGLayoutIsOneGPU(t *testing.T) {
	for _, machine := range []string{
		"model: H100-80GB\ncount: 1\n",
		"model: A100-80GB\ncount: 1\ngpus: [{index: 0, mig: []}]\n",
		"model: A30\ncount: 1\ngpus: [{index: 0, mig: []}]\n",
	} {
		full := 0
		var fill func(n *clusterstate.Node, from int)
		fill = func(n *clusterstate.Node, from int) {
			devices, hasRoom := n.Pool.Devices(), false
			for i, d := range devices {
				if !d.IsMIG() || !n.Usage().HasRoom(d, nil) {
					continue
				}
				hasRoom = true
				if i >= from {
					fill(n.With(newPod(d.API.Name), &workload.Requests{}, []clusterstate.ClaimedDevice{{Device: d}}), i+1)
				}
			}
			held, free := n.SharesByNamespace()["team"], n.Free().GPUs[0].Free
			if hasRoom == (held == 1) || held > 1 || hasRoom == (free == 0) {
				t.Fatalf("%v: room is %t, with %v held and %d thousandths free", n.MIGDevices(0), hasRoom, held, free)
			}
			if !hasRoom {
				full++
			}
		}
		fill(draNode(t, machine, true).node(), 0)
		if full < 5 {
			t.Errorf("only %d full layouts were tried on %q", full, machine)
		}
	}
}

func TestShareOfMIGDevices(t *testing.T) {
	for layout, want := range map[string][]float64{
		"1g.20gb, 1g.20gb, 1g.20gb, 1g.20gb": {0.25, 0.25, 0.25, 0.25},
		"3g.40gb":                            {0.5},
		"1g.10gb":                            {0.143},
		"4g.40gb, 3g.40gb":                   {0.533, 0.467},
	} {
		n := draNode(t, fmt.Sprintf("model: H100-80GB\ncount: 1\ngpus: [{index: 0, mig: [%s]}]\n", layout), false).node()
		var got []float64
		for _, d := range n.MIGDevices(0) {
			got = append(got, clusterstate.Rounded(n.DeviceShare(d)))
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: the shares are %v, want %v", layout, got, want)
		}
	}
}

func TestShareOfCountedMIGDevices(t *testing.T) {
	const name = "nvidia.com/mig-1g.20gb"
	f := &fixture{t: t, object: objects.Node("node", 0), pods: []*corev1.Pod{newPod("a", lab.Limit(name, 4))}}
	f.object.Labels["nvidia.com/gpu.memory"], f.object.Status.Allocatable[name] = "81559", objects.Count(4)
	if got := f.node().SharesByNamespace()["team"]; got != 1 {
		t.Errorf("four 1g.20gb of an 80 GB GPU are %v, want 1", got)
	}
}

func TestWithoutFreesAClaimWithItsLastPod(t *testing.T) {
	f := draNode(t, twoH100s, false)
	first, shared := f.claim("first", "gpu-0", "")
	second := newPod("second", lab.Claim("first"))
	f.pods = append(f.pods, second)
	shared.Status.ReservedFor = append(shared.Status.ReservedFor,
		resourceapi.ResourceClaimConsumerReference{Resource: "pods", Name: second.Name, UID: second.UID})
	member, ofGroup := f.claim("member", "gpu-1", "")
	ofGroup.Status.ReservedFor = []resourceapi.ResourceClaimConsumerReference{
		{APIGroup: "scheduling.k8s.io", Resource: "podgroups"},
	}

	n := f.node()
	wantStates(t, "without one pod", n.Without(first, member), clusterstate.Allocated, clusterstate.Allocated)
	wantStates(t, "without both", n.Without(first).Without(second), clusterstate.Free, clusterstate.Allocated)
	wantStates(t, "the original", n, clusterstate.Allocated, clusterstate.Allocated)
}

func TestWithoutKeepsPredictions(t *testing.T) {
	f := pluginNode(t, objects.Pairs)
	f.pods = []*corev1.Pod{newPod("a", lab.GPUs(2)), newPod("b", lab.GPUs(2))}
	n := f.node()
	if got := n.Without(f.pods[0]).FreeGPUs(); got != allocator.SetOf(0, 2) {
		t.Errorf("GPUs %b are free, want the pair that the first pod had", got)
	}
	requests := workload.RequestsOf(f.pods[0])
	again := n.Without(f.pods[0]).With(f.pods[0], &requests, nil)
	sameWiring := cmp.Comparer(func(a, b *allocator.Wiring) bool { return a == b })
	if diff := cmp.Diff(n.Free(), again.Free(), sameWiring); diff != "" {
		t.Errorf("With does not undo Without (-want +got):\n%s", diff)
	}
}

func TestAGPUHeldUnderAnOldConfigReturnsWithItsPod(t *testing.T) {
	f := pluginNode(t, "model: T4\ncount: 1\n")
	pod := f.hold("first", 0)
	f.fail(v1alpha1.FaultHeldUnderOldConfig)
	wantStates(t, "if healthy", f.node().AssumeHealthy(allGPUs), clusterstate.Allocated)
	wantStates(t, "without the pod", f.node().Without(pod), clusterstate.Free)
}

func TestAssumeHealthy(t *testing.T) {
	gpu0 := func(f *fixture) *resourceapi.Device { return &f.slices[0].Spec.Devices[0] }
	for name, setUp := range map[string]func() *fixture{
		"device plugin": func() *fixture {
			f := pluginNode(t, twoH100s)
			f.fail(v1alpha1.FaultXID)
			return f
		},
		"tainted by a rule": func() *fixture {
			f := draNode(t, twoH100s, false)
			gpu0(f).Taints = []resourceapi.DeviceTaint{{Key: "repair", Effect: resourceapi.DeviceTaintEffectNoSchedule}}
			return f
		},
		"left out of the slices": func() *fixture {
			f := draNode(t, twoH100s, false)
			f.fail(v1alpha1.FaultXID)
			f.slices[0].Spec.Devices = f.slices[0].Spec.Devices[1:]
			return f
		},
	} {
		n := setUp().node()
		wantStates(t, name, n, clusterstate.Unhealthy, clusterstate.Free)
		wantStates(t, name+", another GPU repaired", n.AssumeHealthy(allocator.SetOf(1)), clusterstate.Unhealthy,
			clusterstate.Free)
		wantStates(t, name+", repaired", n.AssumeHealthy(allocator.SetOf(0)), clusterstate.Free, clusterstate.Free)
	}

	f := draNode(t, twoH100s, false)
	f.slices = nil
	wantStates(t, "no slices", f.node(), clusterstate.Unavailable, clusterstate.Unavailable)
	wantStates(t, "slices again", f.node().AssumeHealthy(0), clusterstate.Free, clusterstate.Free)
}

func TestConflicts(t *testing.T) {
	type device struct{ name, memory string }
	const first1g, second1g, first3g = "gpu-0-mig-1g10gb-19-0", "gpu-0-mig-1g10gb-19-1", "gpu-0-mig-3g40gb-9-0"
	for name, test := range map[string]struct {
		own, other device
		want       bool
	}{
		"two GPUs":             {device{"gpu-0", ""}, device{"gpu-1", ""}, false},
		"one GPU":              {device{"gpu-0", ""}, device{"gpu-0", "1Gi"}, true},
		"shares that fit":      {device{"gpu-0", "30Gi"}, device{"gpu-0", "40Gi"}, false},
		"shares that do not":   {device{"gpu-0", "50Gi"}, device{"gpu-0", "40Gi"}, true},
		"a share and a slice":  {device{"gpu-0", "1Gi"}, device{first1g, ""}, true},
		"slices side by side":  {device{first1g, ""}, device{second1g, ""}, false},
		"slices that overlap":  {device{second1g, ""}, device{first3g, ""}, true},
		"one slice, two times": {device{first1g, ""}, device{first1g, ""}, true},
	} {
		f := draNode(t, twoH100s, true)
		f.claim("other", test.other.name, test.other.memory)
		beside := f.node()
		_, own := f.claim("own", test.own.name, test.own.memory)
		n := f.node()
		if got := len(n.Conflicts(&n.Allocations[1])) > 0; got != test.want {
			t.Errorf("%s: conflict is %t", name, got)
		}
		if _, obstacle := beside.CheckClaim(own); (obstacle == clusterstate.Overbooked) != test.want {
			t.Errorf("%s: the obstacle is %d", name, obstacle)
		}
	}
}

func TestStranded(t *testing.T) {
	cpus := func(count int) lab.PodOption {
		return func(p *corev1.Pod) {
			p.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = objects.Count(count)
		}
	}
	busy := pluginNode(t, objects.Switched)
	for i, count := range []int{2, 16, 16, 60} {
		busy.pods = append(busy.pods, newPod(fmt.Sprint(i), lab.GPUs(2), cpus(count)),
			newPod(fmt.Sprint("cpu", i), cpus(1)))
	}
	for used, want := range map[int]clusterstate.Totals{
		0:  {Free: 8, FreeNodes: 1},
		40: {Free: 8, Stranded: 5, FreeNodes: 1},
		70: {Free: 8, Stranded: 8, FreeNodes: 1},
	} {
		idle := pluginNode(t, objects.Switched)
		idle.pods = []*corev1.Pod{newPod("p", cpus(used))}
		if got := clusterstate.TotalsOf([]*clusterstate.Node{busy.node(), idle.node()}); got != want {
			t.Errorf("with %d CPUs in use the totals are %+v, want %+v", used, got, want)
		}
	}
}
