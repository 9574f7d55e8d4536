package placement_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

var celFeatures = cel.Features{EnableConsumableCapacity: true}

// anyDeviceClass has no selector.
const anyDeviceClass = "any"

// store holds the one claim that a pod has, the usual classes and anyDeviceClass.
type store struct {
	claim         *resourceapi.ResourceClaim
	limitsThrough bool
}

func (s store) Claim(_, _ string) *resourceapi.ResourceClaim { return s.claim }

func (store) Class(name string) *resourceapi.DeviceClass {
	if name == anyDeviceClass {
		return &resourceapi.DeviceClass{}
	}
	for _, class := range objects.Classes() {
		if class.Name == name {
			return class
		}
	}
	return nil
}

func (s store) ClassOfResource(name corev1.ResourceName) *resourceapi.DeviceClass {
	if s.limitsThrough && name == schema.ResourceGPU {
		return s.Class(schema.ClassGPU)
	}
	return nil
}

func (store) List() ([]*resourceapi.DeviceClass, error)           { return objects.Classes(), nil }
func (s store) Get(name string) (*resourceapi.DeviceClass, error) { return s.Class(name), nil }

func request(t *testing.T, p *corev1.Pod) *placement.Request {
	t.Helper()
	empty := clusterstate.NewCache(clusterstate.Options{}).Snapshot()
	return placement.NewResolver(empty, store{}, celFeatures).Request(t.Context(), p)
}

// draNode allocates with Kubernetes' own allocator, steered as in the scheduler.
type draNode struct {
	t        testing.TB
	slices   []*resourceapi.ResourceSlice
	report   *clusterstate.AgentStatus
	claims   []*resourceapi.ResourceClaim
	celCache *cel.Cache
	policy   allocator.Policy
}

func newDRANode(tb testing.TB, machine string) *draNode {
	tb.Helper()
	return &draNode{
		t:        tb,
		slices:   append(objects.Slices("node", objects.Machine(tb, machine), true), objects.NICSlice("node")),
		report:   report(tb, machine, v1alpha1.ModeDRA, nil),
		celCache: cel.NewCache(10, celFeatures),
		policy:   allocator.BestFit,
	}
}

func (n *draNode) snapshot() *clusterstate.Snapshot {
	cache := clusterstate.NewCache(clusterstate.Options{})
	cache.UpdateNode(nil, objects.Node("node", 0))
	cache.SetAgentStatus("node", n.report)
	for _, slice := range n.slices {
		cache.UpdateSlice(nil, compact.Pack(slice))
	}
	for _, c := range n.claims {
		cache.UpdateClaim(nil, c)
	}
	return cache.Snapshot()
}

func (n *draNode) node() *clusterstate.Node { return n.snapshot().Nodes()[0] }

func (n *draNode) allocated() *structured.AllocatedState { return n.snapshot().Allocated() }

func (n *draNode) resolver(objs store) *placement.Resolver {
	return placement.NewResolver(n.snapshot(), objs, celFeatures)
}

func (n *draNode) plan(p *corev1.Pod, objs store) (placement.Plan, []*resourceapi.ResourceSlice) {
	node, r := n.node(), n.resolver(objs).Request(n.t.Context(), p)
	plan := r.Plan(n.t.Context(), node, placement.Strategy{Policy: n.policy})
	if ordered, ok := r.OrderedSlices(node, &plan); ok {
		return plan, ordered
	}
	return plan, n.slices
}

func (n *draNode) try(
	view []*resourceapi.ResourceSlice, allocated *structured.AllocatedState, claim *resourceapi.ResourceClaim,
) []resourceapi.DeviceRequestAllocationResult {
	n.t.Helper()
	features := structured.Features{
		AdminAccess: true, PrioritizedList: true, PartitionableDevices: true, DeviceTaints: true, ConsumableCapacity: true,
	}
	upstream, err := structured.NewAllocator(n.t.Context(), features, *allocated, store{}, view, n.celCache)
	if err != nil {
		n.t.Fatal(err)
	}
	results, err := upstream.Allocate(n.t.Context(), objects.Node("node", 0), []*resourceapi.ResourceClaim{claim})
	if err != nil {
		n.t.Fatal(err)
	}
	if len(results) == 0 {
		return nil
	}
	return results[0].Devices.Results
}

// place returns the devices that a claim gets.
func (n *draNode) place(claim *resourceapi.ResourceClaim, options ...lab.PodOption) (placement.Plan, []string) {
	n.t.Helper()
	plan, view := n.plan(pod("p", append(options, lab.Claim("c"))...), store{claim: claim})
	if plan.Reason == placement.NotNVLinked || plan.Reason == placement.InvalidClaim {
		return plan, nil
	}
	results := n.try(view, n.allocated(), claim)
	allocated := claim.DeepCopy()
	allocated.Name = fmt.Sprint("claim-", len(n.claims))
	allocated.Status.Allocation = &resourceapi.AllocationResult{
		Devices: resourceapi.DeviceAllocationResult{Results: results},
	}
	n.claims = append(n.claims, allocated)
	var names []string
	for _, result := range results {
		names = append(names, result.Device)
	}
	return plan, names
}

func claim(requests ...objects.Request) *resourceapi.ResourceClaim {
	return objects.Claim("c", requests...)
}

func matching(attribute resourceapi.FullyQualifiedName, c *resourceapi.ResourceClaim) *resourceapi.ResourceClaim {
	c.Spec.Devices.Constraints = []resourceapi.DeviceConstraint{{MatchAttribute: &attribute}}
	return c
}

func distinct(attribute resourceapi.FullyQualifiedName, c *resourceapi.ResourceClaim) *resourceapi.ResourceClaim {
	c.Spec.Devices.Constraints = []resourceapi.DeviceConstraint{{DistinctAttribute: &attribute}}
	return c
}

func firstAvailable(requests ...objects.Request) *resourceapi.ResourceClaim {
	return objects.FirstAvailable("c", requests...)
}

func TestChosenDevices(t *testing.T) {
	type requests = []objects.Request
	on := objects.Index
	all := objects.GPUs(0)
	all.AllocationMode = resourceapi.DeviceAllocationModeAll
	for name, test := range map[string]struct {
		before requests
		claim  *resourceapi.ResourceClaim
		policy allocator.Policy
		links  bool
		reason placement.Reason
		want   []string
	}{
		"linked pair": {claim: claim(objects.GPUs(2)), want: []string{"gpu-0", "gpu-2"}},
		"the pair that is left": {
			before: requests{objects.GPUs(1, on(2))}, claim: claim(objects.GPUs(2)), want: []string{"gpu-1", "gpu-3"},
		},
		"one spares a pair": {
			before: requests{objects.GPUs(1, on(1))}, claim: claim(objects.GPUs(1)), want: []string{"gpu-3"},
		},
		"two requests, one pair": {
			before: requests{objects.GPUs(1, on(0))}, claim: claim(objects.GPUs(1), objects.GPUs(1)),
			want: []string{"gpu-1", "gpu-3"},
		},
		"a pair each": {
			claim: claim(objects.GPUs(2), objects.GPUs(2)), want: []string{"gpu-0", "gpu-2", "gpu-1", "gpu-3"},
		},
		"best of the selected": {
			claim: claim(objects.GPUs(2, "device.attributes['gpupack.io'].index != 2")),
			want:  []string{"gpu-1", "gpu-3"},
		},
		"all": {claim: claim(all), want: []string{"gpu-0", "gpu-1", "gpu-2", "gpu-3"}},
		"fullest that holds it": {
			before: requests{objects.Share("10Gi", on(0)), objects.Share("60Gi", on(1)), objects.Share("40Gi", on(3))},
			claim:  claim(objects.Share("30Gi")), want: []string{"gpu-3"},
		},
		"spread takes the emptiest": {
			before: requests{objects.Share("10Gi", on(0)), objects.Share("10Gi", on(1)), objects.Share("10Gi", on(2))},
			claim:  claim(objects.Share("30Gi")), policy: allocator.Spread, want: []string{"gpu-3"},
		},
		"second alternative": {
			before: requests{objects.GPUs(1, on(0))}, claim: firstAvailable(objects.GPUs(4), objects.GPUs(2)),
			want: []string{"gpu-1", "gpu-3"},
		},
		"constraint": {
			before: requests{objects.GPUs(1, on(0))},
			claim: matching("gpupack.io/nvlinkGroup",
				claim(objects.Share("1Gi", "device.attributes['gpupack.io'].index < 3"), objects.GPUs(1, on(3)))),
			want: []string{"gpu-1", "gpu-3"},
		},
		"beside another driver's": {
			claim: claim(objects.Devices(objects.NICDriver, 1), objects.GPUs(2)),
			want:  []string{"nic-1", "gpu-0", "gpu-2"},
		},
		"only another driver's": {claim: claim(objects.Devices(objects.NICDriver, 2)), want: []string{"nic-1", "nic-0"}},
		"share of no memory":    {claim: claim(objects.Share("0")), reason: placement.InvalidClaim},
		"too many":              {claim: claim(objects.GPUs(5)), reason: placement.ClaimsUnsatisfiable},
		"absurd share":          {claim: claim(objects.Share("1e30")), reason: placement.InvalidClaim},
		"no linked pair": {
			before: requests{objects.GPUs(1, on(0)), objects.Share("1Gi", on(1))}, claim: claim(objects.GPUs(2)),
			links: true, reason: placement.NotNVLinked,
		},
		"unlike requests, one pair": {
			before: requests{objects.GPUs(1, on(2))}, claim: claim(objects.GPUs(1), objects.Share("50Gi")), links: true,
			want: []string{"gpu-1", "gpu-3"},
		},
		"a later request needs the best": {
			claim: claim(objects.GPUs(1), objects.GPUs(1, on(0))), want: []string{"gpu-1", "gpu-0"},
		},
		"two requests for one GPU": {
			claim: claim(objects.GPUs(1, on(0)), objects.Share("1Gi", on(0))), reason: placement.ClaimsUnsatisfiable,
		},
		"distinct groups": {
			claim: distinct("gpupack.io/nvlinkGroup", claim(objects.GPUs(2))), want: []string{"gpu-0", "gpu-1"},
		},
		"too few distinct groups": {
			claim: distinct("gpupack.io/nvlinkGroup", claim(objects.GPUs(3))), reason: placement.ClaimsUnsatisfiable,
		},
		"shares on distinct GPUs": {
			claim: distinct("gpu.nvidia.com/uuid", claim(objects.Share("1Gi"), objects.Share("1Gi"))),
			want:  []string{"gpu-0", "gpu-2"},
		},
		"media engines for one instance": {
			before: requests{objects.GPUs(3), objects.MIG("1g.10gb+me")},
			claim:  claim(objects.MIG("1g.10gb+me")), reason: placement.ClaimsUnsatisfiable,
		},
		"MIG has no links": {
			claim: claim(objects.MIG("1g.10gb"), objects.MIG("1g.10gb")), links: true, reason: placement.NotNVLinked,
		},
	} {
		t.Run(name, func(t *testing.T) {
			node := newDRANode(t, migPairs)
			for _, request := range test.before {
				node.place(claim(request))
			}
			if test.policy != "" {
				node.policy = test.policy
			}
			var options []lab.PodOption
			if test.links {
				options = append(options, nvlink)
			}
			plan, got := node.place(test.claim, options...)
			if diff := cmp.Diff(test.want, got); diff != "" || plan.Reason != test.reason {
				t.Errorf("reason %v, want %v; devices (-want +got):\n%s", plan.Reason, test.reason, diff)
			}
		})
	}
}

// migPairs is objects.Pairs with GPUs that can enter MIG mode on demand.
var migPairs = strings.Replace(objects.Pairs, "A100-80GB", "H100-80GB", 1)

func TestMIGKeepsLargeProfilesPossible(t *testing.T) {
	node := newDRANode(t, "model: H100-80GB\ncount: 2\n")
	for _, profile := range []string{"1g.10gb", "1g.10gb", "1g.10gb", "4g.40gb"} {
		if _, got := node.place(claim(objects.MIG(profile))); len(got) != 1 || !strings.HasPrefix(got[0], "gpu-0-") {
			t.Fatalf("%s got %v, want a part of GPU 0", profile, got)
		}
	}
	together := matching("gpu.nvidia.com/parentUUID",
		claim(objects.MIG("1g.10gb"), objects.MIG("2g.20gb"), objects.MIG("3g.40gb")))
	if plan, got := node.place(together); len(got) != 3 || plan.GPUs != allocator.SetOf(1) {
		t.Errorf("three on one GPU were planned on %b and got %v", plan.GPUs, got)
	}
}

func TestWhatMIGDevicesLeaveOfAGPU(t *testing.T) {
	for name, test := range map[string]struct {
		machine, profile string
		want             int
	}{
		"seven slices": {"model: H100-80GB\ncount: 1\n", "2g.20gb", 714},
		"more memory":  {"model: H100-80GB\ncount: 1\n", "1g.20gb", 750},
		"four slices":  {"model: A30\ncount: 1\ngpus: [{index: 0, mig: []}]\n", "2g.12gb", 500},
	} {
		t.Run(name, func(t *testing.T) {
			n := newDRANode(t, test.machine)
			if _, got := n.place(claim(objects.MIG(test.profile))); len(got) != 1 {
				t.Fatalf("%s got %v, want one device", test.profile, got)
			}
			node := n.node()
			if got := node.Free().GPUs[0].Free; got != test.want {
				t.Errorf("%d thousandths are free, want %d", got, test.want)
			}
		})
	}
}

func TestRepeatedConstraintsEnd(t *testing.T) {
	c := matching("example.com/absent", claim(objects.GPUs(1)))
	repeated := matching("gpu.nvidia.com/uuid", claim()).Spec.Devices.Constraints
	c.Spec.Devices.Constraints = append(slices.Repeat(repeated, 31), c.Spec.Devices.Constraints...)
	if plan, _ := newDRANode(t, objects.Pairs).plan(pod("p", lab.Claim("c")),
		store{claim: c}); plan.Reason != placement.ClaimsUnsatisfiable {
		t.Errorf("reason %v, want ClaimsUnsatisfiable", plan.Reason)
	}
}

func TestToleratedTaints(t *testing.T) {
	node := newDRANode(t, objects.Pairs)
	for i := range node.slices[0].Spec.Devices {
		node.slices[0].Spec.Devices[i].Taints = []resourceapi.DeviceTaint{
			{Key: "reserved", Effect: resourceapi.DeviceTaintEffectNoSchedule},
		}
	}
	request := objects.GPUs(2)
	request.Tolerations = []resourceapi.DeviceToleration{{Key: "reserved", Operator: resourceapi.DeviceTolerationOpExists}}
	if plan, got := node.place(claim(request), nvlink); plan.Reason != placement.Fits ||
		!slices.Equal(got, []string{"gpu-0", "gpu-2"}) {
		t.Errorf("reason %v with %v, want the first linked pair", plan.Reason, got)
	}
}

func TestLimitThroughDRA(t *testing.T) {
	node := newDRANode(t, objects.Pairs)
	node.place(claim(objects.GPUs(1, objects.Index(0))))
	plan, _ := node.plan(pod("p", objects.Init(2), lab.GPUs(1)), store{limitsThrough: true})
	if plan.GPUs != allocator.SetOf(1, 3) || !plan.UsesDRA {
		t.Errorf("plan is %+v, want GPUs 1 and 3 through DRA", plan)
	}
}

// Kubernetes makes a request for each container, and those can share a device as any others can.
func TestContainersShareAGPUThatIsSharedByDefault(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 1\n")
	node.slices[0].Spec.Devices[0].Capacity[schema.CapacityMemory].RequestPolicy.Default = new(resource.MustParse("6Gi"))
	for containers, want := range map[int]bool{2: true, 3: false} {
		if fits, err := node.kubernetesAllocates(podClaims{claim(times(containers, objects.GPUs(1))...)}); fits != want {
			t.Fatalf("with %d containers Kubernetes says %t, %v", containers, fits, err)
		}
		p := pod("p", lab.GPUs(1))
		for range containers - 1 {
			objects.Container(1)(p)
		}
		resolver := node.resolver(store{limitsThrough: true})
		r := resolver.Request(t.Context(), p)
		if fits, err := resolver.Feasible(t.Context(), p, r, node.node()); fits != want {
			t.Errorf("with %d containers Feasible says %t, %v, and the reason is %v",
				containers, fits, err, r.Plan(t.Context(), node.node(), bestFit).Reason)
		}
	}
}

func TestAllocatedClaimTiesPodToItsDevices(t *testing.T) {
	node := newDRANode(t, objects.Pairs)
	for name, test := range map[string]struct {
		pool, second string
		want         placement.Reason
	}{
		"linked":    {"node", "gpu-2", placement.Fits},
		"unlinked":  {"node", "gpu-1", placement.NotNVLinked},
		"elsewhere": {"other", "gpu-2", placement.AllocatedElsewhere},
	} {
		c := claim(objects.GPUs(2))
		c.Status.Allocation = &resourceapi.AllocationResult{}
		c.Status.Allocation.Devices.Results = []clusterstate.Result{
			{Driver: schema.DriverName, Pool: test.pool, Device: "gpu-0"},
			{Driver: schema.DriverName, Pool: test.pool, Device: test.second},
		}
		if plan, _ := node.plan(pod("p", lab.Claim("c"), nvlink), store{claim: c}); plan.Reason != test.want ||
			plan.Allocates() {
			t.Errorf("%s: plan is %+v, want reason %v and no new device", name, plan, test.want)
		}
	}
}

func TestChangedSlicesAreRead(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 2\n")
	node.place(claim(objects.Share("1Gi")))
	tainted := node.slices[0].DeepCopy()
	tainted.Spec.Devices[0].Taints = []resourceapi.DeviceTaint{
		{Key: "unhealthy", Effect: resourceapi.DeviceTaintEffectNoSchedule},
	}
	node.slices[0] = tainted
	if plan, _ := node.place(claim(objects.Share("1Gi"))); plan.GPUs != allocator.SetOf(1) {
		t.Errorf("planned %b, want the GPU that has no taint", plan.GPUs)
	}
	node.slices = nil
	if plan, _ := node.place(claim(objects.Share("1Gi"))); plan.Reason != placement.ClaimsUnsatisfiable {
		t.Errorf("reason %v with no slices left", plan.Reason)
	}
}

func TestBrokenSelector(t *testing.T) {
	for _, expression := range []string{"device.attributes['x.io'].missing == 1", "not CEL"} {
		plan, _ := newDRANode(t, objects.Pairs).plan(pod("p", lab.Claim("c")),
			store{claim: claim(objects.GPUs(1, expression))})
		if plan.Reason != placement.InvalidClaim || plan.Err == nil {
			t.Errorf("for %q the reason is %v and the error %v, want InvalidClaim", expression, plan.Reason, plan.Err)
		}
	}
}

func TestShape(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 2\ngpus: [{index: 1, model: H100-80GB}]\n")
	onT4 := func(p *corev1.Pod) { p.Spec.NodeSelector = map[string]string{"nvidia.com/gpu.product": "Tesla-T4"} }
	for name, test := range map[string]struct {
		pod     *corev1.Pod
		request objects.Request
		want    *allocator.Request
	}{
		"limit": {
			pod:  pod("p", objects.Sidecar(1), lab.GPUs(2), onT4),
			want: &allocator.Request{CPU: 10, GPUs: []int{3}, Models: []string{"Tesla-T4"}},
		},
		"share": {
			pod: pod("p", lab.Claim("c")), request: objects.Share("1Gi"),
			want: &allocator.Request{CPU: 10, GPUs: []int{1}, ShareBytes: 1 << 30},
		},
		"selected model": {
			pod:     pod("p", lab.Claim("c")),
			request: objects.GPUs(2, "device.attributes['gpu.nvidia.com'].architecture == 'Turing'"),
			want:    &allocator.Request{CPU: 10, GPUs: []int{2}, Models: []string{"Tesla-T4"}},
		},
		"MIG": {pod: pod("p", lab.Claim("c")), request: objects.MIG("1g.10gb")},
	} {
		t.Run(name, func(t *testing.T) {
			resolver := node.resolver(store{claim: claim(test.request)})
			got, _ := resolver.Shape(t.Context(), resolver.Request(t.Context(), test.pod))
			if diff := cmp.Diff(test.want, got); diff != "" {
				t.Errorf("shape (-want +got):\n%s", diff)
			}
		})
	}
}

// The scheduler skips Kubernetes' allocator on ClaimsUnsatisfiable, and ranks by the plan.
func TestPlansAgreeWithKubernetes(t *testing.T) {
	choices := []objects.Request{
		objects.GPUs(1), objects.GPUs(2), objects.Share("10Gi"), objects.Share("30Gi"), objects.Share("45Gi"),
		objects.MIG("1g.10gb"), objects.MIG("1g.10gb+me"), objects.MIG("1g.20gb"), objects.MIG("2g.20gb"),
		objects.MIG("3g.40gb"), objects.MIG("4g.40gb"),
	}
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		node := newDRANode(t, migPairs)
		node.policy = []allocator.Policy{allocator.BestFit, allocator.Spread}[seed%2]
		for range 14 {
			c := claim(choices[random.IntN(len(choices))])
			fits := len(node.try(node.slices, node.allocated(), c)) > 0
			plan, devices := node.place(c)
			var got allocator.Set
			for _, name := range devices {
				got |= allocator.SetOf(int(name[len("gpu-")] - '0'))
			}
			if fits != (plan.Reason == placement.Fits) || got != plan.GPUs {
				t.Fatalf("seed %d: %v fits: %t, and got %v, but the plan is %+v", seed, c.Spec.Devices.Requests, fits,
					devices, plan)
			}
		}
	}
}

func TestShortage(t *testing.T) {
	const t4Reserved = 448 << 20
	type requests = []objects.Request
	const gi = 1 << 30
	for name, test := range map[string]struct {
		before, claim requests
		want          placement.Shortage
	}{
		"whole GPUs": {
			requests{objects.Share("1Gi")}, requests{objects.GPUs(2)},
			placement.Shortage{Request: "r0", Needed: 2, Matching: 2, Free: 1, Whole: true},
		},
		"requests that compete": {
			nil, requests{objects.GPUs(1), objects.GPUs(1), objects.GPUs(1)},
			placement.Shortage{Request: "r0", Needed: 3, Matching: 2, Free: 2, Whole: true},
		},
		"requests that compete on a full node": {
			requests{objects.GPUs(2)}, requests{objects.GPUs(1), objects.GPUs(1), objects.GPUs(1)},
			placement.Shortage{Request: "r0", Needed: 3, Matching: 2, Whole: true},
		},
		"scattered memory": {
			requests{objects.Share("10Gi"), objects.Share("11Gi")}, requests{objects.Share("6Gi")},
			placement.Shortage{Request: "r0", Needed: 1, Matching: 2, ShareBytes: 6 * gi,
				FreeBytes: 9*gi - 2*t4Reserved, MostBytes: 5*gi - t4Reserved},
		},
		"no such device comes first": {
			nil, requests{objects.GPUs(3), objects.MIG("1g.10gb")}, placement.Shortage{Request: "r1", Needed: 1},
		},
	} {
		t.Run(name, func(t *testing.T) {
			node := newDRANode(t, "model: T4\ncount: 2\n")
			for _, request := range test.before {
				node.place(claim(request))
			}
			plan, _ := node.place(claim(test.claim...))
			if diff := cmp.Diff(&test.want, plan.Shortage); diff != "" {
				t.Errorf("shortage (-want +got):\n%s", diff)
			}
		})
	}
}

// Where the planner cannot see all of a claim's choices, it must leave the answer to Kubernetes' allocator.
func TestFeasibleBeyondThePlanner(t *testing.T) {
	gpuOrNIC := func(expressions ...string) resourceapi.DeviceRequest {
		c := firstAvailable(objects.GPUs(1, expressions...), objects.Devices(objects.NICDriver, 1))
		return c.Spec.Devices.Requests[0]
	}
	after := func(first objects.Request, second resourceapi.DeviceRequest) *resourceapi.ResourceClaim {
		c := claim(first)
		c.Spec.Devices.Requests = append(c.Spec.Devices.Requests, second)
		return c
	}
	matchingDerived := func(expression string) *resourceapi.ResourceClaim {
		request := objects.GPUs(2)
		request.DerivedAttributes = []resourceapi.DeviceDerivedAttribute{{Name: "derived/key", Expression: expression}}
		return matching("derived/key", claim(request))
	}
	const index = "device.attributes['gpupack.io'].index"
	for name, test := range map[string]struct {
		claim *resourceapi.ResourceClaim
		want  bool
	}{
		"another driver's, as all GPUs are taken": {after(objects.GPUs(4), gpuOrNIC()), true},
		"another driver's, as the one GPU is taken": {
			after(objects.Share("1Gi", objects.Index(0)), gpuOrNIC(objects.Index(0))), true,
		},
		"a derived attribute that two GPUs share": {matchingDerived(index + " % 2"), true},
		"a derived attribute that none share":     {matchingDerived(index), false},
	} {
		t.Run(name, func(t *testing.T) {
			node, p := newDRANode(t, objects.Pairs), pod("p", lab.Claim("c"))
			resolver := node.resolver(store{claim: test.claim})
			r := resolver.Request(t.Context(), p)
			if got, err := resolver.Feasible(t.Context(), p, r, node.node()); got != test.want || err != nil {
				reason := r.Plan(t.Context(), node.node(), placement.Strategy{}).Reason
				t.Errorf("feasible: %t, %v, with the reason %v; want %t", got, err, reason, test.want)
			}
		})
	}
}
