package clusterstate_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/structured/schedulerapi"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// describe lists all that a snapshot says.
func describe(s *clusterstate.Snapshot) []string {
	var lines []string
	for _, n := range s.Nodes() {
		lines = append(lines, fmt.Sprint(n.Name, n.Mode, n.States(), n.Free().GPUs, n.Free().CPU))
		for _, a := range n.Allocations {
			lines = append(lines, fmt.Sprint(n.Name, a.Device.GPU, a.Amount, a.Claim, a.Pods))
		}
	}
	for _, slice := range s.Slices((*compact.Slice).Expand) {
		lines = append(lines, slice.Name)
	}
	for id := range s.Allocated().AllocatedDevices {
		lines = append(lines, id.String())
	}
	for id, consumed := range s.Allocated().AggregatedCapacity {
		lines = append(lines, fmt.Sprint(id, consumed[schema.CapacityMemory].Value()))
	}
	return slices.Sorted(slices.Values(lines))
}

// apiServer holds objects by name, and tells a cache of each change.
type apiServer struct {
	nodes    map[string]*corev1.Node
	pods     map[string]*corev1.Pod
	slices   map[string]*resourceapi.ResourceSlice
	claims   map[string]*resourceapi.ResourceClaim
	statuses map[string]*clusterstate.AgentStatus
}

// put stores an object, or one time in three deletes it.
func put[T any](random *rand.Rand, store map[string]*T, name string, object *T, update func(old, object *T)) {
	old := store[name]
	store[name] = object
	if random.IntN(3) == 0 {
		object = nil
		delete(store, name)
	}
	if old != nil || object != nil {
		update(old, object)
	}
}

func (s *apiServer) change(t *testing.T, random *rand.Rand, cache *clusterstate.Cache) {
	t.Helper()
	node, name := fmt.Sprint("node-", random.IntN(3)), fmt.Sprint("object-", random.IntN(6))
	machine, pod := objects.Machine(t, twoH100s), newPod(name, lab.GPUs(1))
	pod.Spec.NodeName = node
	switch random.IntN(5) {
	case 0:
		put(random, s.nodes, node, objects.Node(node, 2*random.IntN(2)), cache.UpdateNode)
	case 1:
		pod.Status.Phase = []corev1.PodPhase{corev1.PodRunning, corev1.PodRunning, corev1.PodFailed}[random.IntN(3)]
		put(random, s.pods, name, pod, cache.UpdatePod)
	case 2:
		slice := objects.Slices(node, machine, false)[0]
		if random.IntN(4) == 0 {
			slice.Spec.NodeName = nil
		}
		put(random, s.slices, slice.Name, slice, cache.UpdateSlice)
	case 3:
		claim := objects.Claim(name, objects.GPUs(1))
		claim.UID = types.UID(fmt.Sprint(random.IntN(2)))
		objects.Allocate(claim, pod, fmt.Sprint("gpu-", random.IntN(2)), []string{"", "10Gi"}[random.IntN(2)])
		put(random, s.claims, name, claim, cache.UpdateClaim)
	default:
		mode := []v1alpha1.Mode{v1alpha1.ModeDRA, v1alpha1.ModeDevicePlugin}[random.IntN(2)]
		status, err := clusterstate.NewAgentStatus(objects.GPUNode(node, machine, mode))
		if err != nil {
			t.Fatal(err)
		}
		put(random, s.statuses, node, status,
			func(_, status *clusterstate.AgentStatus) { cache.SetAgentStatus(node, status) })
	}
}

func (s *apiServer) list() *clusterstate.Snapshot {
	cache := clusterstate.NewCache(clusterstate.Options{})
	for node := range maps.Values(s.nodes) {
		cache.UpdateNode(nil, node)
	}
	for pod := range maps.Values(s.pods) {
		cache.UpdatePod(nil, pod)
	}
	for slice := range maps.Values(s.slices) {
		cache.UpdateSlice(nil, slice)
	}
	for claim := range maps.Values(s.claims) {
		cache.UpdateClaim(nil, claim)
	}
	for node, status := range s.statuses {
		cache.SetAgentStatus(node, status)
	}
	return cache.Snapshot()
}

// After any events a cache says what a new one would, and its old snapshots what they said.
func TestCacheFollowsEvents(t *testing.T) {
	for seed := range uint64(10) {
		random, cache := rand.New(rand.NewPCG(seed, 0)), clusterstate.NewCache(clusterstate.Options{})
		server := &apiServer{
			nodes: map[string]*corev1.Node{}, pods: map[string]*corev1.Pod{},
			slices: map[string]*resourceapi.ResourceSlice{},
			claims: map[string]*resourceapi.ResourceClaim{}, statuses: map[string]*clusterstate.AgentStatus{},
		}
		for step := range 100 {
			old := cache.Snapshot()
			before := describe(old)
			// Under the race detector this shows that a snapshot shares nothing that the cache changes.
			var reader sync.WaitGroup
			reader.Go(func() { describe(old) })
			for range 1 + random.IntN(4) {
				server.change(t, random, cache)
			}
			reader.Wait()
			if diff := cmp.Diff(describe(server.list()), describe(cache.Snapshot())); diff != "" {
				t.Fatalf("seed %d, step %d (-listed +followed):\n%s", seed, step, diff)
			}
			if diff := cmp.Diff(before, describe(old)); diff != "" {
				t.Fatalf("seed %d, step %d: an old snapshot has changed:\n%s", seed, step, diff)
			}
		}
	}
}

func TestUnchangedInventoriesKeepTheirAddresses(t *testing.T) {
	f, cache := draNode(t, twoH100s, false), clusterstate.NewCache(clusterstate.Options{})
	cache.UpdateSlice(nil, f.slices[0])
	cache.SetAgentStatus("node", f.node().Status)
	before := cache.Snapshot().Inventory("node")

	pod, claim := f.claim("a", "gpu-0", "")
	cache.SetAgentStatus("node", f.node().Status)
	cache.UpdatePod(nil, pod)
	cache.UpdateNode(nil, f.object)
	if cache.Snapshot().Inventory("node") != before {
		t.Error("the inventory was made again, though it says the same")
	}
	cache.UpdateClaim(nil, claim)
	if after := cache.Snapshot().Inventory("node"); after == before || after.Pool != before.Pool {
		t.Error("a new claim must give a new inventory with the same pool")
	}
}

// The claim for a pod's limits has one UID while it is in flight, and another once it is stored.
func TestAShareCountsOnceWhileItIsStored(t *testing.T) {
	f, cache := draNode(t, twoH100s, false), clusterstate.NewCache(clusterstate.Options{})
	_, stored := f.claim("a", "gpu-0", "10Gi")
	stored.OwnerReferences = []metav1.OwnerReference{{UID: "a", Controller: new(true)}}
	inFlight := stored.DeepCopy()
	inFlight.UID = "in-flight"
	cache.UpdateNode(nil, f.object)
	cache.UpdateSlice(nil, f.slices[0])

	cache.SetClaimInFlight(inFlight.UID, inFlight)
	want := describe(cache.Snapshot())
	cache.UpdateClaim(nil, stored)
	both := describe(cache.Snapshot())
	cache.SetClaimInFlight(inFlight.UID, nil)
	if diff := cmp.Diff(want, both) + cmp.Diff(want, describe(cache.Snapshot())); diff != "" {
		t.Errorf("the cluster differs from when the claim was only in flight:\n%s", diff)
	}
	if allocations := cache.Snapshot().Nodes()[0].Allocations; len(allocations) != 1 {
		t.Errorf("the allocations are %v, want one", allocations)
	}
}

// A gang's dry run allocates the devices of its victims, whose claims are still stored.
func TestAClaimInFlightIsToldFromAnotherWithTheSameDevice(t *testing.T) {
	f, cache := draNode(t, twoH100s, false), clusterstate.NewCache(clusterstate.Options{})
	_, victim := f.claim("victim", "gpu-0", "")
	_, preemptor := f.claim("preemptor", "gpu-0", "")
	preemptor.UID = "in-flight"
	cache.UpdateClaim(nil, victim)
	cache.SetClaimInFlight(preemptor.UID, preemptor)

	snapshot := cache.Snapshot()
	inventory := snapshot.Inventory("node")
	if len(inventory.Claims) != 2 {
		t.Fatalf("the node has %d claims, want both", len(inventory.Claims))
	}
	for kept := range 3 {
		state := snapshot.AllocatedIf(snapshot.Allocated(), "node", inventory.WithClaims(inventory.Claims[:kept]))
		if got, want := state.AllocatedDevices.Len(), min(kept, 1); got != want {
			t.Errorf("with %d of the claims, %d devices are allocated, want %d", kept, got, want)
		}
	}
}

func TestCacheNoticesAnAgentEnding(t *testing.T) {
	var running []bool
	cache := clusterstate.NewCache(clusterstate.Options{
		OnStatusChange: func(_ string, _,
			status *clusterstate.AgentStatus) {
			running = append(running, status.AgentRuns())
		},
	})
	f, agent := pluginNode(t, twoH100s), newPod("agent")
	f.gpuNode.Status.Agent = &v1alpha1.Agent{Namespace: agent.Namespace, Pod: agent.Name, ContainerID: "first"}
	agent.Status.ContainerStatuses = []corev1.ContainerStatus{
		{ContainerID: "first", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
	}
	terminating := agent.DeepCopy()
	terminating.DeletionTimestamp = new(metav1.Now())

	cache.UpdateNode(nil, f.object)
	cache.UpdatePod(nil, agent)
	cache.SetAgentStatus("node", f.node().Status)
	cache.UpdatePod(agent, terminating)
	cache.UpdatePod(terminating, nil)
	if !slices.Equal(running, []bool{true, false}) {
		t.Errorf("the agent was said to run: %v, want once true and once false", running)
	}
	wantStates(t, "without an agent", cache.Snapshot().Nodes()[0], clusterstate.Unavailable, clusterstate.Unavailable)
}

func TestAdminAccessDoesNotHideAClaimInFlight(t *testing.T) {
	f, cache := draNode(t, twoH100s, false), clusterstate.NewCache(clusterstate.Options{})
	_, monitor := f.claim("monitor", "gpu-0", "")
	monitor.Status.Allocation.Devices.Results[0].AdminAccess = new(true)
	_, inFlight := f.claim("a", "gpu-0", "")
	cache.UpdateNode(nil, f.object)
	cache.UpdateSlice(nil, f.slices[0])
	cache.UpdateClaim(nil, monitor)
	cache.SetClaimInFlight("in-flight", inFlight)
	wantStates(t, "in flight", cache.Snapshot().Nodes()[0], clusterstate.Allocated, clusterstate.Free)
}

// While a driver replaces its slices, those of the old generation name the same devices.
func TestAllocatorInputBesideOutdatedSlices(t *testing.T) {
	f, cache := draNode(t, twoH100s, false), clusterstate.NewCache(clusterstate.Options{})
	sharer, share := f.claim("a", "gpu-0", "10Gi")
	holder, whole := f.claim("b", "gpu-1", "")
	outdated := f.slices[0].DeepCopy()
	outdated.Name = "outdated"
	outdated.Spec.Pool.Generation--
	cache.UpdateNode(nil, f.object)
	cache.UpdateSlice(nil, f.slices[0])
	cache.UpdateSlice(nil, outdated)
	cache.UpdateClaim(nil, share)
	cache.UpdateClaim(nil, whole)
	snapshot := cache.Snapshot()
	node, before := snapshot.Nodes()[0], describe(snapshot)

	_, state := snapshot.AllocatorInput(node, (*compact.Slice).Expand)
	consumed := state.AggregatedCapacity[schedulerapi.MakeDeviceID(schema.DriverName, "node", "gpu-0")]
	if got := consumed[schema.CapacityMemory]; got == nil || got.Value() != 10<<30 {
		t.Errorf("%v of the shared GPU is consumed, want 10Gi", got)
	}
	if diff := cmp.Diff(before, describe(snapshot)); diff != "" {
		t.Errorf("the snapshot has changed:\n%s", diff)
	}
	_, state = snapshot.AllocatorInput(node.Without(sharer, holder), (*compact.Slice).Expand)
	if len(state.AllocatedDevices)+len(state.AggregatedCapacity) > 0 {
		t.Errorf("without the pods, %v is still allocated", state)
	}
}
