package recovery

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	runtimeschema "k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	testingclock "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	nodeName  = "node"
	namespace = "tenant"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// world is one node and a controller with a clock that the test moves. A test
// changes the objects in place, and the next run shows them to the controller.
type world struct {
	t             testing.TB
	controller    *Controller
	clock         *testingclock.FakeClock
	client        *fake.Clientset
	dynamicClient *dynamicfake.FakeDynamicClient
	events        *record.FakeRecorder

	node    *corev1.Node
	gpuNode *v1alpha1.GPUNode
	agent   *corev1.Pod
	pods    []*corev1.Pod
	claims  []*resourceapi.ResourceClaim
	slices  []*resourceapi.ResourceSlice

	// refused has the pods that the evictor does not evict.
	refused []string
	tries   int
	// evicted has entries such as "pod FailedGPU 20s".
	evicted  []string
	requests []evict.Request
}

func newFakeDynamicClient() *dynamicfake.FakeDynamicClient {
	return dynamicfake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(),
		map[runtimeschema.GroupVersionResource]string{gpuNodeResource: "GPUNodeList"})
}

// newWorld has four GPUs, of which 0-2 and 1-3 are linked, and an agent that runs.
func newWorld(tb testing.TB, mode v1alpha1.Mode) *world {
	tb.Helper()
	// An H100 needs no reset to enter MIG mode, so its slices are published too.
	machine := objects.Machine(tb, strings.Replace(objects.Pairs, "A100", "H100", 1))
	w := &world{
		t: tb, clock: testingclock.NewFakeClock(start), client: fake.NewSimpleClientset(),
		dynamicClient: newFakeDynamicClient(), events: record.NewFakeRecorder(100),
		node: objects.Node(nodeName, 0), gpuNode: objects.GPUNode(nodeName, machine, mode),
	}
	w.node.UID = nodeName
	w.node.Status.Conditions = []corev1.NodeCondition{
		{Type: corev1.NodeReady, Status: corev1.ConditionTrue}, desiredCondition(nil),
	}
	w.gpuNode.Status.Agent = &v1alpha1.Agent{Namespace: "system", Pod: "agent", ContainerID: "first"}
	component := "device-plugin"
	if mode == v1alpha1.ModeDRA {
		component, w.slices = "dra-driver", objects.Slices(nodeName, machine, true)
	}
	w.agent = &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "system", Name: "agent", Labels: map[string]string{"app.kubernetes.io/component": component},
		},
		Spec: corev1.PodSpec{NodeName: nodeName},
	}
	running(w.agent)
	w.agent.Status.ContainerStatuses[0].ContainerID = "first"

	listers := newListers(informers.NewSharedInformerFactory(w.client, 0), nil, true)
	w.must(listers.addIndexes())
	w.controller = newController(NewOptions(), w.clock, w.client, w.dynamicClient, w, listers)
	w.controller.events, w.controller.leadingSince = w.events, start
	return w
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) Evict(_ context.Context, r evict.Request) evict.Outcome {
	w.tries++
	if slices.Contains(w.refused, r.Pod.Name) {
		return evict.Outcome{Result: evict.Budget}
	}
	w.evicted = append(w.evicted, fmt.Sprint(r.Pod.Name, " ", r.Reason, " ", w.clock.Since(start)))
	w.requests = append(w.requests, r)
	return evict.Outcome{Result: evict.Evicted}
}

func toUnstructured(tb testing.TB, gpuNode *v1alpha1.GPUNode) *unstructured.Unstructured {
	tb.Helper()
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(gpuNode)
	if err != nil {
		tb.Fatal(err)
	}
	raw := &unstructured.Unstructured{Object: content}
	raw.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind("GPUNode"))
	return raw
}

func fill[T any](w *world, informer cache.SharedIndexInformer, list ...*T) {
	var items []any
	for _, item := range list {
		if item != nil {
			items = append(items, item)
		}
	}
	if informer != nil {
		w.must(informer.GetStore().Replace(items, ""))
	}
}

// run syncs the node once, and then whenever the controller requeues it, until the duration has passed.
func (w *world) run(duration time.Duration) {
	listers := w.controller.listers
	var gpuNode *informer.GPUNode
	if w.gpuNode != nil {
		gpuNode = informer.DecodeGPUNode(klog.Background(), toUnstructured(w.t, w.gpuNode))
	}
	old := &informer.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: nodeName}}
	w.controller.massFailures.set(nodeName, listers.storeStatus(old, gpuNode))
	fill(w, listers.nodes, w.node)
	fill(w, listers.pods, append(slices.Clone(w.pods), w.agent)...)
	fill(w, listers.claims, w.claims...)
	fill(w, listers.slices, w.slices...)

	end := w.clock.Now().Add(duration)
	requeueAt := w.clock.Now()
	for !requeueAt.IsZero() && !requeueAt.After(end) {
		w.clock.SetTime(requeueAt)
		requeueAt = w.controller.reconcile(w.t.Context(), nodeName)
	}
	w.clock.SetTime(end)
}

func (w *world) wantEvicted(want ...string) {
	w.t.Helper()
	if diff := cmp.Diff(want, w.evicted, cmpopts.SortSlices(func(a, b string) bool { return a < b })); diff != "" {
		w.t.Errorf("evictions (-want +got):\n%s", diff)
	}
}

// scenario is run for an hour after its setup.
type scenario struct {
	setup func(*world)
	want  []string
}

func runScenarios(t *testing.T, mode v1alpha1.Mode, scenarios map[string]scenario) {
	t.Helper()
	for name, test := range scenarios {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, mode)
			test.setup(w)
			w.run(time.Hour)
			w.wantEvicted(test.want...)
		})
	}
}

func evicts(entries ...string) []string { return entries }

func (w *world) addPod(name string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: namespace, Name: name, UID: types.UID(name), CreationTimestamp: metav1.NewTime(w.clock.Now()),
		},
		Spec: corev1.PodSpec{NodeName: nodeName, Containers: []corev1.Container{{Name: "main"}}},
	}
	w.pods = append(w.pods, pod)
	return pod
}

// addPluginPod adds a pod that holds the given GPUs, and has not started.
func (w *world) addPluginPod(name string, gpus ...int) *corev1.Pod {
	pod := w.addPod(name)
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{schema.ResourceGPU: objects.Count(max(len(gpus), 1))}
	for _, index := range gpus {
		w.hold(pod, index, "")
	}
	return pod
}

func (w *world) hold(pod *corev1.Pod, index int, claim string) {
	g := &w.gpuNode.Status.GPUs[index]
	g.Holders = append(g.Holders, v1alpha1.Holder{Namespace: namespace, Name: pod.Name, UID: pod.UID, Claim: claim})
}

// addClaimPod adds a pod that has not started, with an allocated claim of its name.
func (w *world) addClaimPod(name, device, memory string) (*corev1.Pod, *resourceapi.DeviceRequestAllocationResult) {
	pod, claim := w.addPod(name), objects.Claim(name, objects.GPUs(1))
	claim.Namespace, claim.UID = namespace, types.UID("claim-"+name)
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimName: &name}}
	objects.Allocate(claim, pod, device, memory)
	w.claims = append(w.claims, claim)
	return pod, &claim.Status.Allocation.Devices.Results[0]
}

func (w *world) addRunningClaimPod(name, device, memory string) *corev1.Pod {
	pod, _ := w.addClaimPod(name, device, memory)
	return running(pod)
}

func running(pod *corev1.Pod) *corev1.Pod {
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{
		{State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
	}
	return pod
}

func waiting(pod *corev1.Pod, reason, message string) *corev1.Pod {
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{
		{State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: message}}},
	}
	return pod
}

func terminating(pod *corev1.Pod) { pod.DeletionTimestamp = new(metav1.NewTime(start)) }

func (w *world) fatalFault() *v1alpha1.Fault {
	return &v1alpha1.Fault{Reason: "XID", XID: 79, Fatal: true, Since: metav1.NewTime(w.clock.Now())}
}

func (w *world) kill(gpus ...int) {
	for _, index := range gpus {
		w.gpuNode.Status.GPUs[index].Fault = w.fatalFault()
	}
}

func (w *world) taint(name string) {
	for _, slice := range w.slices {
		for i := range slice.Spec.Devices {
			if device := &slice.Spec.Devices[i]; device.Name == name {
				device.Taints = []resourceapi.DeviceTaint{
					{Key: schema.TaintFault, Effect: resourceapi.DeviceTaintEffectNoSchedule},
				}
			}
		}
	}
}

func (w *world) setReady(status metav1.ConditionStatus, reason string) {
	w.gpuNode.Status.Conditions = []metav1.Condition{
		{Type: v1alpha1.ConditionIsolated}, {Type: v1alpha1.ConditionReady, Status: status, Reason: reason},
	}
}
