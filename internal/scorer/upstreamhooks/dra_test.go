package upstreamhooks

import (
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/dynamic-resource-allocation/structured"
	"k8s.io/klog/v2"
	configv1 "k8s.io/kube-scheduler/config/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/dynamicresources"

	"github.com/gpupack/gpupack/internal/scorer"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// nicResource is the extended resource that the NICs' DeviceClass serves.
const nicResource = corev1.ResourceName(resourceapi.ResourceDeviceClassPrefix + objects.NICDriver)

func (h *harness) devicesOf(claim string) []string {
	h.t.Helper()
	var devices []string
	for _, result := range h.claim(claim).Status.Allocation.Devices.Results {
		devices = append(devices, result.Device)
	}
	return devices
}

func nodeInfo(name string) fwk.NodeInfo {
	info := framework.NewNodeInfo()
	info.SetNode(objects.Node(name, 0))
	return info
}

// The framework finds a plugin's extension points by its methods, so one that the
// interface lacks would silently not run.
func TestDRAPluginHasEveryExtensionPoint(t *testing.T) {
	for method := range reflect.TypeFor[*dynamicresources.DynamicResources]().Methods() {
		// NormalizeScore is reached through ScoreExtensions.
		if _, ok := reflect.TypeFor[scorer.DRAPlugin]().MethodByName(method.Name); !ok && method.Name != "NormalizeScore" {
			t.Errorf("scorer.DRAPlugin lacks %s", method.Name)
		}
	}
}

func TestQueueGetsEveryClaimAndSliceEvent(t *testing.T) {
	h := newHarness(t)
	h.create(nicClaim("old"), objects.NICSlice("a"))
	h.sync()
	initial := slices.Sorted(slices.Values(h.logged(startsWith("claim", "slice"))))
	want := []string{"claim old unallocated", "slice a-nics with 0 taints"}
	if !slices.Equal(slices.Compact(initial), want) {
		t.Errorf("once the handlers had synced, the calls were %q, want %q", initial, want)
	}

	h.create(&resourceapi.DeviceTaintRule{ObjectMeta: metav1.ObjectMeta{Name: "rule"}, Spec: resourceapi.DeviceTaintRuleSpec{
		DeviceSelector: &resourceapi.DeviceTaintSelector{Driver: new(objects.NICDriver)},
		Taint:          resourceapi.DeviceTaint{Key: "broken", Effect: resourceapi.DeviceTaintEffectNoSchedule},
	}})
	h.waitForCall("slice a-nics with 1 taints")
	h.must(h.client.ResourceV1().ResourceSlices().Delete(h.ctx, "a-nics", metav1.DeleteOptions{}))
	h.waitForCall("slice a-nics deleted")
	h.must(h.client.ResourceV1().ResourceClaims(namespace).Delete(h.ctx, "old", metav1.DeleteOptions{}))
	h.waitForCall("claim old deleted")
}

func TestAllocationIsStoredBeforeItStopsBeingPending(t *testing.T) {
	for name, request := range map[string]lab.PodOption{"a claim": lab.Claim("nic"), "a limit": lab.Limit(nicResource, 1)} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.create(objects.Node("a", 0), objects.NICSlice("a"), nicClaim("nic"), newPod("pod", request))
			h.start()
			h.waitBound("pod")
			// The stored claim is reported by PreBind, and again by the informer.
			calls := slices.Compact(h.logged(startsWith("allocation")))
			want := []string{"allocation pending with 1 devices", "allocation stored", "allocation settled"}
			if len(calls) < len(want) || !slices.Equal(calls[:len(want)], want) {
				t.Errorf("the calls were %q, want %q", calls, want)
			}
		})
	}
}

func TestFailedBindingLeavesTheClaimAllocated(t *testing.T) {
	h := newHarness(t)
	var failed atomic.Bool
	h.client.PrependReactor("create", "pods", func(clienttesting.Action) (bool, runtime.Object, error) {
		return !failed.Swap(true), nil, errors.New("the binding fails once")
	})
	h.create(objects.Node("a", 0), objects.NICSlice("a"), nicClaim("nic"), newPod("pod", lab.Claim("nic")))
	h.start()
	h.waitBound("pod")
	calls := h.logged(startsWith("allocation stored", "claim"))
	if afterStore := calls[slices.Index(calls, "allocation stored"):]; slices.ContainsFunc(afterStore, startsWith("claim")) {
		t.Errorf("the claim was shown as unallocated after it was stored: %q", calls)
	}
}

func TestReserveTakesTheSwappedStateAndTheFirstDeviceOfASlice(t *testing.T) {
	for want, steer := range map[string]func(*scorer.DeviceSource){
		"nic-1": nil,
		"nic-0": func(source *scorer.DeviceSource) { slices.Reverse(source.Slices[0].Spec.Devices) },
	} {
		t.Run(want, func(t *testing.T) {
			h := newHarness(t)
			h.steer = steer
			h.create(objects.Node("a", 0), objects.NICSlice("a"), nicClaim("nic"), newPod("pod", lab.Claim("nic")))
			h.start()
			h.waitBound("pod")
			if got := h.devicesOf("nic"); !slices.Equal(got, []string{want}) {
				t.Errorf("the claim got %v, want %s", got, want)
			}
		})
	}
}

func TestOverrideIsAllocatedButNotStored(t *testing.T) {
	h := newHarness(t)
	claim := nicClaim("nic")
	twoNICs := objects.Claim("", objects.Devices(objects.NICDriver, 2)).Spec
	h.steer = func(source *scorer.DeviceSource) {
		source.Overrides = []scorer.ClaimOverride{{Claim: claim, Spec: twoNICs}}
	}
	h.create(objects.Node("a", 0), objects.NICSlice("a"), claim, newPod("pod", lab.Claim("nic")))
	h.start()
	h.waitBound("pod")
	if got := h.devicesOf("nic"); len(got) != 2 {
		t.Errorf("the claim got %v, want the override's two devices", got)
	}
	if diff := cmp.Diff(nicClaim("nic").Spec, h.claim("nic").Spec); diff != "" {
		t.Errorf("the stored spec has changed:\n%s", diff)
	}
}

// The state that gpupack passes lists no share IDs, since the allocator would scan them
// all for each device that it tries.
func TestAllocatorNeedsNoShareIDs(t *testing.T) {
	const bandwidth = "bandwidth"
	amount := func(n int) map[resourceapi.QualifiedName]resource.Quantity {
		return map[resourceapi.QualifiedName]resource.Quantity{bandwidth: objects.Count(n)}
	}
	for name, test := range map[string]struct {
		used int
		fits bool
	}{
		// The device's counter is taken already. Counting it again would leave no room.
		"beside a share": {used: 5, fits: true},
		"too little":     {used: 6},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			devices, counters, claim := objects.NICSlice("a"), objects.NICSlice("a"), nicClaim("nic")
			port := map[string]resourceapi.Counter{"port": {Value: objects.Count(1)}}
			devices.Spec.Pool.ResourceSliceCount, counters.Spec.Pool.ResourceSliceCount = 2, 2
			devices.Spec.Devices = []resourceapi.Device{{
				Name: "nic-0", AllowMultipleAllocations: new(true),
				Capacity: map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{
					bandwidth: {Value: objects.Count(10)},
				},
				ConsumesCounters: []resourceapi.DeviceCounterConsumption{{CounterSet: "card", Counters: port}},
			}}
			counters.Name, counters.Spec.Devices = "counters", nil
			counters.Spec.SharedCounters = []resourceapi.CounterSet{{Name: "card", Counters: port}}
			claim.Spec.Devices.Requests[0].Exactly.Capacity = &resourceapi.CapacityRequirements{Requests: amount(5)}
			h.create(claim)
			h.sync()

			allocated := &structured.AllocatedState{AggregatedCapacity: structured.NewConsumedCapacityCollection()}
			id := structured.MakeDeviceID(objects.NICDriver, "a", "nic-0")
			allocated.AggregatedCapacity.Insert(structured.NewDeviceConsumedCapacity(id, amount(test.used)))
			source := scorer.DeviceSource{Slices: []*resourceapi.ResourceSlice{devices, counters}, Allocated: allocated}
			pod := newPod("pod", lab.Claim("nic"))
			_, status := h.dra.Allocate(h.ctx, framework.NewCycleState(), pod, nodeInfo("a"), source)
			if status.IsSuccess() != test.fits || status.Code() == fwk.Error {
				t.Errorf("got status %v, want it to fit: %t", status, test.fits)
			}
		})
	}
}

// pausingState stops upstream's PreFilter at its first write.
type pausingState struct {
	fwk.CycleState
	paused, resume chan struct{}
}

func (s pausingState) Write(key fwk.StateKey, data fwk.StateData) {
	close(s.paused)
	<-s.resume
	s.CycleState.Write(key, data)
}

// With this gate, upstream's Filter lists the slices to find the CPU that devices take.
func TestFilterSeesTheClusterWhileAnotherNodeIsSteered(t *testing.T) {
	h := newHarness(t, features.DRANodeAllocatableResources)
	tooMuchCPU := objects.NICSlice("b")
	for i := range tooMuchCPU.Spec.Devices {
		tooMuchCPU.Spec.Devices[i].NodeAllocatableResources = map[corev1.ResourceName]resourceapi.NodeAllocatableResource{
			corev1.ResourceCPU: {Mapping: &resourceapi.NodeAllocatableMapping{DeviceMultiplier: new(objects.Count(1000))}},
		}
	}
	h.create(objects.NICSlice("a"), tooMuchCPU, nicClaim("nic"))
	h.sync()
	pod, state := newPod("pod", lab.Claim("nic")), framework.NewCycleState()
	_, status := h.dra.PreFilterOn(h.ctx, state, pod, h.clusterSource())
	h.must(status.AsError())

	onlyA := h.clusterSource()
	onlyA.Slices = []*resourceapi.ResourceSlice{objects.NICSlice("a")}
	pausing := pausingState{framework.NewCycleState(), make(chan struct{}), make(chan struct{})}
	var steering sync.WaitGroup
	steering.Go(func() { h.dra.PreFilterOn(h.ctx, pausing, pod, onlyA) })
	defer steering.Wait()
	defer close(pausing.resume)
	<-pausing.paused

	if status := h.dra.Filter(h.ctx, state, pod, nodeInfo("a")); !status.IsSuccess() {
		t.Errorf("node a got status %v, want success", status)
	}
	if status := h.dra.Filter(h.ctx, state, pod, nodeInfo("b")); !status.IsRejected() {
		t.Errorf("node b got status %v, want it rejected for the CPU of its devices", status)
	}
}

func TestGangMembersJoinAPendingClaim(t *testing.T) {
	h := newHarness(t, features.GenericWorkload)
	threeNICs := objects.NICSlice("a")
	threeNICs.Spec.Devices = append(threeNICs.Spec.Devices, resourceapi.Device{Name: "nic-2"})
	h.create(objects.Node("a", 0), threeNICs, nicClaim("shared"), nicClaim("first"), nicClaim("second"))
	// A job's members are told from its waiting pods by this field.
	h.onPreFilter = func(nodes []fwk.NodeInfo) {
		if slices.ContainsFunc(nodes[0].GetPods(), func(info fwk.PodInfo) bool { return info.GetPod().Spec.NodeName == "" }) {
			t.Error("an assumed pod has no node name")
		}
	}
	h.createGang(0,
		newPod("first", lab.Claim("shared"), lab.Claim("first")),
		newPod("second", lab.Claim("shared"), lab.Claim("second")))
	h.start()
	h.waitBound("first")
	h.waitBound("second")
	devices := slices.Concat(h.devicesOf("shared"), h.devicesOf("first"), h.devicesOf("second"))
	if sets.New(devices...).Len() != 3 {
		t.Errorf("the claims got %v, want a device each", devices)
	}
	if consumers := h.claim("shared").Status.ReservedFor; len(consumers) != 2 {
		t.Errorf("the shared claim is reserved for %v, want both pods", consumers)
	}
	if attempts := h.logged(startsWith("attempt")); len(attempts) != 2 {
		t.Errorf("the gang took the attempts %q, want one for each pod", attempts)
	}
}

func TestDeletionOfAnUnnamedClaimWakesWaitingPods(t *testing.T) {
	h := newHarness(t)
	h.create(objects.Node("a", 0), nicClaim("nic"), newPod("pod", lab.Claim("nic")))
	h.start()
	h.waitFor("the pod to be unschedulable", func() bool { return len(h.sched.SchedulingQueue.UnschedulablePods()) == 1 })
	before := len(h.logged(startsWith("attempt")))
	h.dra.WakeWaitingPods(klog.FromContext(h.ctx))
	h.waitFor("another attempt", func() bool { return len(h.logged(startsWith("attempt"))) > before })
}

func TestUnwrappedProfilesPendingAllocationsAreGathered(t *testing.T) {
	h := newHarness(t)
	unwrapped := &configv1.Plugins{MultiPoint: configv1.PluginSet{Disabled: []configv1.Plugin{{Name: scorer.PackName}}}}
	h.config.Profiles = []configv1.KubeSchedulerProfile{
		{SchedulerName: new("gpupack")}, {SchedulerName: new("unwrapped"), Plugins: unwrapped},
	}
	claim := nicClaim("nic")
	h.create(claim)
	h.sync()
	claim.Status.Allocation = &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{
		Results: []resourceapi.DeviceRequestAllocationResult{{Driver: objects.NICDriver, Pool: "a", Device: "nic-0"}},
	}}
	h.must(h.sched.Profiles["unwrapped"].SharedDRAManager().ResourceClaims().SignalClaimPendingAllocation(claim.UID, claim))

	pending := structured.MakeDeviceID(objects.NICDriver, "a", "nic-0")
	known := structured.MakeDeviceID(objects.NICDriver, "a", "nic-1")
	state, err := h.hooks.AllocatedState(h.ctx, &structured.AllocatedState{AllocatedDevices: sets.New(known)})
	h.must(err)
	if !state.AllocatedDevices.HasAll(pending, known) {
		t.Errorf("the allocated devices are %v, want %v and %v", state.AllocatedDevices, pending, known)
	}
}

// The API server refuses the empty claim, so gpupack hides such limits from upstream's
// plugin. Once this test fails, that workaround can go.
func TestUpstreamMakesAnEmptyClaimForADevicePluginsLimit(t *testing.T) {
	h := newHarness(t)
	node := objects.Node("a", 0)
	node.Status.Allocatable[nicResource] = objects.Count(1)
	h.create(node, objects.NICSlice("a"), nicClaim("nic"), newPod("pod", lab.Claim("nic"), lab.Limit(nicResource, 1)))
	h.start()
	h.waitForCall("allocation pending with 0 devices")
}

func TestPreFilterFindsTheClaimThatAnEarlierAttemptMadeForLimits(t *testing.T) {
	h := newHarness(t)
	pod, leftover := newPod("pod", lab.Limit(nicResource, 1)), nicClaim("leftover")
	h.create(objects.Node("a", 0), objects.NICSlice("a"), pod)
	leftover.Annotations = map[string]string{resourceapi.ExtendedResourceClaimAnnotation: "true"}
	leftover.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))}
	h.create(leftover)
	h.start()
	h.waitForCall("claim leftover deleted")
	h.waitFor("the index to forget it", func() bool { return len(h.hooks.extendedClaims.of(pod.UID)) == 0 })
}
