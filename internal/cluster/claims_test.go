package cluster_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

var celFeatures = cel.Features{EnableConsumableCapacity: true}

// store holds the one claim that a pod has, and the usual classes.
type store struct {
	claim         *resourceapi.ResourceClaim
	limitsThrough bool
}

func (s store) Claim(_, _ string) *resourceapi.ResourceClaim { return s.claim }

func (store) Class(name string) *resourceapi.DeviceClass {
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

func demand(t *testing.T, p *corev1.Pod) *cluster.Demand {
	t.Helper()
	return cluster.NewInventory(celFeatures).Demand(t.Context(), p, store{})
}

// draNode allocates with Kubernetes' own allocator, steered as in the scheduler.
type draNode struct {
	t         *testing.T
	slices    []*resourceapi.ResourceSlice
	report    *cluster.Report
	inventory *cluster.Inventory
	allocated structured.AllocatedState
	celCache  *cel.Cache
	policy    allocator.Policy
}

func newDRANode(t *testing.T, machine string) *draNode {
	t.Helper()
	return &draNode{
		t:         t,
		slices:    append(objects.Slices("node", objects.Machine(t, machine), true), objects.NICSlice("node")),
		report:    report(t, machine, v1alpha1.ModeDRA, nil),
		inventory: cluster.NewInventory(celFeatures),
		allocated: structured.AllocatedState{AllocatedDevices: sets.New[structured.DeviceID](), AggregatedCapacity: structured.NewConsumedCapacityCollection()},
		celCache:  cel.NewCache(10, celFeatures),
		policy:    allocator.BestFit,
	}
}

func (n *draNode) plan(p *corev1.Pod, objs store) (cluster.Plan, []*resourceapi.ResourceSlice) {
	n.inventory.SetSlices(n.slices)
	n.inventory.SetAllocated(&n.allocated)
	node := cluster.NewNode(objects.Node("node", 0), nil, n.report, n.inventory.Devices("node"))
	d := n.inventory.Demand(n.t.Context(), p, objs)
	plan := node.Plan(n.t.Context(), d, cluster.Strategy{Policy: n.policy})
	if steered, ok := node.Slices(d, &plan); ok {
		return plan, steered
	}
	return plan, n.slices
}

func (n *draNode) try(view []*resourceapi.ResourceSlice, claim *resourceapi.ResourceClaim) []resourceapi.DeviceRequestAllocationResult {
	n.t.Helper()
	features := structured.Features{AdminAccess: true, PrioritizedList: true, PartitionableDevices: true, DeviceTaints: true, ConsumableCapacity: true}
	upstream, err := structured.NewAllocator(n.t.Context(), features, n.allocated, store{}, view, n.celCache)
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
func (n *draNode) place(claim *resourceapi.ResourceClaim, options ...lab.PodOption) (cluster.Plan, []string) {
	n.t.Helper()
	plan, view := n.plan(pod("p", append(options, lab.Claim("c"))...), store{claim: claim})
	if plan.Verdict == cluster.Unlinked {
		return plan, nil
	}
	var names []string
	for _, result := range n.try(view, claim) {
		names = append(names, result.Device)
		if id := structured.MakeDeviceID(result.Driver, result.Pool, result.Device); result.ShareID != nil {
			n.allocated.AggregatedCapacity.Insert(structured.NewDeviceConsumedCapacity(id, result.ConsumedCapacity))
		} else {
			n.allocated.AllocatedDevices.Insert(id)
		}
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

func firstAvailable(requests ...objects.Request) *resourceapi.ResourceClaim {
	var options []resourceapi.DeviceSubRequest
	for i, r := range requests {
		options = append(options, resourceapi.DeviceSubRequest{
			Name: fmt.Sprint("o", i), DeviceClassName: r.DeviceClassName, Selectors: r.Selectors, AllocationMode: r.AllocationMode, Count: r.Count,
		})
	}
	c := claim()
	c.Spec.Devices.Requests = []resourceapi.DeviceRequest{{Name: "r", FirstAvailable: options}}
	return c
}

func TestChosenDevices(t *testing.T) {
	type requests = []objects.Request
	on := objects.Index
	all := objects.GPUs(0)
	all.AllocationMode = resourceapi.DeviceAllocationModeAll
	for name, test := range map[string]struct {
		before  requests
		claim   *resourceapi.ResourceClaim
		policy  allocator.Policy
		links   bool
		verdict cluster.Verdict
		want    []string
	}{
		"linked pair":            {claim: claim(objects.GPUs(2)), want: []string{"gpu-0", "gpu-2"}},
		"the pair that is left":  {before: requests{objects.GPUs(1, on(2))}, claim: claim(objects.GPUs(2)), want: []string{"gpu-1", "gpu-3"}},
		"one spares a pair":      {before: requests{objects.GPUs(1, on(1))}, claim: claim(objects.GPUs(1)), want: []string{"gpu-3"}},
		"two requests, one pair": {before: requests{objects.GPUs(1, on(0))}, claim: claim(objects.GPUs(1), objects.GPUs(1)), want: []string{"gpu-1", "gpu-3"}},
		"a pair each":            {claim: claim(objects.GPUs(2), objects.GPUs(2)), want: []string{"gpu-0", "gpu-2", "gpu-1", "gpu-3"}},
		"best of the selected":   {claim: claim(objects.GPUs(2, "device.attributes['gpupack.io'].index != 2")), want: []string{"gpu-1", "gpu-3"}},
		"all":                    {claim: claim(all), want: []string{"gpu-0", "gpu-1", "gpu-2", "gpu-3"}},
		"fullest that holds it": {
			before: requests{objects.Share("10Gi", on(0)), objects.Share("60Gi", on(1)), objects.Share("40Gi", on(3))},
			claim:  claim(objects.Share("30Gi")), want: []string{"gpu-3"},
		},
		"spread takes the emptiest": {
			before: requests{objects.Share("10Gi", on(0)), objects.Share("10Gi", on(1)), objects.Share("10Gi", on(2))},
			claim:  claim(objects.Share("30Gi")), policy: allocator.Spread, want: []string{"gpu-3"},
		},
		"second alternative": {
			before: requests{objects.GPUs(1, on(0))}, claim: firstAvailable(objects.GPUs(4), objects.GPUs(2)), want: []string{"gpu-1", "gpu-3"},
		},
		"constraint": {
			before: requests{objects.GPUs(1, on(0))},
			claim:  matching("gpupack.io/nvlinkGroup", claim(objects.Share("1Gi", "device.attributes['gpupack.io'].index < 3"), objects.GPUs(1, on(3)))),
			want:   []string{"gpu-1", "gpu-3"},
		},
		"beside another driver's": {claim: claim(objects.Devices(objects.NICDriver, 1), objects.GPUs(2)), want: []string{"nic-1", "gpu-0", "gpu-2"}},
		"only another driver's":   {claim: claim(objects.Devices(objects.NICDriver, 2)), want: []string{"nic-1", "nic-0"}},
		"share of no memory":      {claim: claim(objects.Share("0")), verdict: cluster.NoDevices},
		"too many":                {claim: claim(objects.GPUs(5)), verdict: cluster.NoDevices},
		"absurd share":            {claim: claim(objects.Share("1e30")), verdict: cluster.NoDevices},
		"no linked pair": {
			before: requests{objects.GPUs(1, on(0)), objects.Share("1Gi", on(1))}, claim: claim(objects.GPUs(2)), links: true, verdict: cluster.Unlinked,
		},
		"unlike requests, one pair": {
			before: requests{objects.GPUs(1, on(2))}, claim: claim(objects.GPUs(1), objects.Share("50Gi")), links: true, want: []string{"gpu-1", "gpu-3"},
		},
		"MIG has no links": {claim: claim(objects.MIG("1g.10gb"), objects.MIG("1g.10gb")), links: true, verdict: cluster.Unlinked},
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
			if test.verdict == cluster.NoDevices {
				if plan, _ := node.plan(pod("p", lab.Claim("c")), store{claim: test.claim}); plan.Verdict != test.verdict {
					t.Errorf("verdict %d, want NoDevices", plan.Verdict)
				}
				return
			}
			plan, got := node.place(test.claim, options...)
			if diff := cmp.Diff(test.want, got); diff != "" || plan.Verdict != test.verdict {
				t.Errorf("verdict %d, want %d; devices (-want +got):\n%s", plan.Verdict, test.verdict, diff)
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
	together := matching("gpu.nvidia.com/parentUUID", claim(objects.MIG("1g.10gb"), objects.MIG("2g.20gb"), objects.MIG("3g.40gb")))
	if plan, got := node.place(together); len(got) != 3 || plan.GPUs != allocator.SetOf(1) {
		t.Errorf("three on one GPU were planned on %b and got %v", plan.GPUs, got)
	}
}

func TestWhatMIGDevicesLeaveOfAGPU(t *testing.T) {
	for name, test := range map[string]struct {
		machine, profile string
		want             int
	}{
		"seven slices": {"model: H100-80GB\ncount: 1\n", "2g.20gb", 715},
		"four slices":  {"model: A30\ncount: 1\ngpus: [{index: 0, mig: []}]\n", "2g.12gb", 500},
	} {
		t.Run(name, func(t *testing.T) {
			n := newDRANode(t, test.machine)
			if _, got := n.place(claim(objects.MIG(test.profile))); len(got) != 1 {
				t.Fatalf("%s got %v, want one device", test.profile, got)
			}
			n.inventory.SetAllocated(&n.allocated)
			node := cluster.NewNode(objects.Node("node", 0), nil, n.report, n.inventory.Devices("node"))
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
	if plan, _ := newDRANode(t, objects.Pairs).plan(pod("p", lab.Claim("c")), store{claim: c}); plan.Verdict != cluster.NoPlan {
		t.Errorf("verdict %d, want NoPlan", plan.Verdict)
	}
}

func TestToleratedTaints(t *testing.T) {
	node := newDRANode(t, objects.Pairs)
	for i := range node.slices[0].Spec.Devices {
		node.slices[0].Spec.Devices[i].Taints = []resourceapi.DeviceTaint{{Key: "reserved", Effect: resourceapi.DeviceTaintEffectNoSchedule}}
	}
	request := objects.GPUs(2)
	request.Tolerations = []resourceapi.DeviceToleration{{Key: "reserved", Operator: resourceapi.DeviceTolerationOpExists}}
	if plan, got := node.place(claim(request), nvlink); plan.Verdict != cluster.Fits || !slices.Equal(got, []string{"gpu-0", "gpu-2"}) {
		t.Errorf("verdict %d with %v, want the first linked pair", plan.Verdict, got)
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

func TestAllocatedClaimTiesPodToItsDevices(t *testing.T) {
	node := newDRANode(t, objects.Pairs)
	for name, test := range map[string]struct {
		pool, second string
		want         cluster.Verdict
	}{
		"linked":    {"node", "gpu-2", cluster.Fits},
		"unlinked":  {"node", "gpu-1", cluster.Unlinked},
		"elsewhere": {"other", "gpu-2", cluster.NoPlan},
	} {
		c := claim(objects.GPUs(2))
		c.Status.Allocation = &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{Results: []resourceapi.DeviceRequestAllocationResult{
			{Driver: schema.DriverName, Pool: test.pool, Device: "gpu-0"}, {Driver: schema.DriverName, Pool: test.pool, Device: test.second},
		}}}
		if plan, _ := node.plan(pod("p", lab.Claim("c"), nvlink), store{claim: c}); plan.Verdict != test.want || plan.Allocates() {
			t.Errorf("%s: plan is %+v, want verdict %d and no new device", name, plan, test.want)
		}
	}
}

func TestChangedSlicesAreRead(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 2\n")
	node.place(claim(objects.Share("1Gi")))
	tainted := node.slices[0].DeepCopy()
	tainted.Spec.Devices[0].Taints = []resourceapi.DeviceTaint{{Key: "sick", Effect: resourceapi.DeviceTaintEffectNoSchedule}}
	node.slices[0] = tainted
	if plan, _ := node.place(claim(objects.Share("1Gi"))); plan.GPUs != allocator.SetOf(1) {
		t.Errorf("planned %b, want the GPU that has no taint", plan.GPUs)
	}
	node.slices = nil
	if plan, _ := node.place(claim(objects.Share("1Gi"))); plan.Verdict != cluster.NoDevices || node.inventory.HasGPUs() {
		t.Errorf("verdict %d with no slices left", plan.Verdict)
	}
}

func TestBrokenSelectorIsLeftToKubernetes(t *testing.T) {
	for _, expression := range []string{"device.attributes['x.io'].missing == 1", "not CEL"} {
		plan, _ := newDRANode(t, objects.Pairs).plan(pod("p", lab.Claim("c")), store{claim: claim(objects.GPUs(1, expression))})
		if plan.Verdict != cluster.NoPlan {
			t.Errorf("verdict for %q is %d, want NoPlan", expression, plan.Verdict)
		}
	}
}

func TestShape(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 2\ngpus: [{index: 1, model: H100-80GB}]\n")
	node.inventory.SetSlices(node.slices)
	onT4 := func(p *corev1.Pod) { p.Spec.NodeSelector = map[string]string{"nvidia.com/gpu.product": "Tesla-T4"} }
	for name, test := range map[string]struct {
		pod     *corev1.Pod
		request objects.Request
		want    *allocator.Request
	}{
		"limit":          {pod: pod("p", objects.Sidecar(1), lab.GPUs(2), onT4), want: &allocator.Request{CPU: 10, GPUs: []int{3}, Models: []string{"Tesla-T4"}}},
		"share":          {pod: pod("p", lab.Claim("c")), request: objects.Share("1Gi"), want: &allocator.Request{CPU: 10, GPUs: []int{1}, ShareBytes: 1 << 30}},
		"selected model": {pod: pod("p", lab.Claim("c")), request: objects.GPUs(2, "device.attributes['gpu.nvidia.com'].architecture == 'Turing'"), want: &allocator.Request{CPU: 10, GPUs: []int{2}, Models: []string{"Tesla-T4"}}},
		"MIG":            {pod: pod("p", lab.Claim("c")), request: objects.MIG("1g.10gb")},
	} {
		t.Run(name, func(t *testing.T) {
			got, _ := node.inventory.Shape(t.Context(), node.inventory.Demand(t.Context(), test.pod, store{claim: claim(test.request)}))
			if diff := cmp.Diff(test.want, got); diff != "" {
				t.Errorf("shape (-want +got):\n%s", diff)
			}
		})
	}
}

// The scheduler skips Kubernetes' allocator on NoDevices, and ranks by the plan.
func TestPlansAgreeWithKubernetes(t *testing.T) {
	choices := []objects.Request{
		objects.GPUs(1), objects.GPUs(2), objects.Share("10Gi"), objects.Share("30Gi"), objects.Share("45Gi"),
		objects.MIG("1g.10gb"), objects.MIG("1g.20gb"), objects.MIG("2g.20gb"), objects.MIG("3g.40gb"), objects.MIG("4g.40gb"),
	}
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		node := newDRANode(t, migPairs)
		node.policy = []allocator.Policy{allocator.BestFit, allocator.Spread}[seed%2]
		for range 14 {
			c := claim(choices[random.IntN(len(choices))])
			fits := len(node.try(node.slices, c)) > 0
			plan, devices := node.place(c)
			var got allocator.Set
			for _, name := range devices {
				got |= allocator.SetOf(int(name[len("gpu-")] - '0'))
			}
			if fits != (plan.Verdict == cluster.Fits) || got != plan.GPUs {
				t.Fatalf("seed %d: %v fits: %t, and got %v, but the plan is %+v", seed, c.Spec.Devices.Requests, fits, devices, plan)
			}
		}
	}
}
