package placement_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/structured"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

var randomNodes = flag.Int("nodes", 24, "how many random nodes the tests of the search try pods on")

const (
	byParent resourceapi.FullyQualifiedName = "gpu.nvidia.com/parentUUID"
	byIndex                                 = resourceapi.FullyQualifiedName(schema.AttributeIndex)
	byGroup                                 = resourceapi.FullyQualifiedName(schema.AttributeNVLinkGroup)
)

// podClaims is all the claims of one pod, which are named by their positions.
type podClaims []*resourceapi.ResourceClaim

func (c podClaims) String() string {
	var specs []resourceapi.DeviceClaim
	for _, claim := range c {
		specs = append(specs, claim.Spec.Devices)
	}
	text, _ := json.Marshal(specs) // API types always marshal.
	return string(text)
}

type manyClaims struct {
	store
	claims podClaims
}

func (m manyClaims) Claim(_, name string) *resourceapi.ResourceClaim {
	return m.claims[slices.IndexFunc(m.claims, func(c *resourceapi.ResourceClaim) bool { return c.Name == name })]
}

// ask returns a pod with the claims, its request, and the resolver that has read it.
func (n *draNode) ask(claims podClaims) (*corev1.Pod, *placement.Request, *placement.Resolver) {
	p := pod("p")
	for i := range claims {
		claims[i].Name = fmt.Sprint("c", i)
		lab.Claim(claims[i].Name)(p)
	}
	resolver := placement.NewResolver(n.snapshot(), manyClaims{claims: claims}, celFeatures)
	return p, resolver.Request(n.t.Context(), p), resolver
}

// kubernetesAllocates asks Kubernetes' allocator, with the slices as they are published.
func (n *draNode) kubernetesAllocates(claims podClaims) (bool, error) {
	features := structured.Features{
		PrioritizedList: true, PartitionableDevices: true, DeviceTaints: true, ConsumableCapacity: true,
	}
	upstream, err := structured.NewAllocator(n.t.Context(), features, *n.allocated(), store{}, n.slices, n.celCache)
	if err != nil {
		n.t.Fatal(err)
	}
	results, err := upstream.Allocate(n.t.Context(), objects.Node("node", 0), claims)
	return len(results) > 0, err
}

func times(count int, requests ...objects.Request) []objects.Request {
	return slices.Repeat(requests, count)
}

func each[T any](count int, makeOne func(i int) T) []T {
	list := make([]T, count)
	for i := range list {
		list[i] = makeOne(i)
	}
	return list
}

func gibibytes(count int) objects.Request { return objects.Share(fmt.Sprint(count, "Gi")) }

func notIndex(index int) string {
	return fmt.Sprintf("device.attributes['gpupack.io'].index != %d", index)
}

func eitherOf(count int, alternatives ...objects.Request) *resourceapi.ResourceClaim {
	c := claim()
	for i := range count {
		request := firstAvailable(alternatives...).Spec.Devices.Requests[0]
		request.Name = fmt.Sprint("r", i)
		c.Spec.Devices.Requests = append(c.Spec.Devices.Requests, request)
	}
	return c
}

// hardPods returns pods on which Kubernetes' allocator takes seconds to hours, on eight idle H100s.
// Each has a count of some request, and the most that fit is given.
func hardPods() map[string]struct {
	most   int
	claims func(count int) podClaims
} {
	one := func(requests ...[]objects.Request) podClaims { return podClaims{claim(slices.Concat(requests...)...)} }
	gpu, mig := objects.GPUs(1), objects.MIG
	return map[string]struct {
		most   int
		claims func(count int) podClaims
	}{
		"GPUs": {8, func(n int) podClaims { return one(times(n, gpu)) }},
		"a claim for each GPU": {8, func(n int) podClaims {
			return each(n, func(int) *resourceapi.ResourceClaim { return claim(gpu) })
		}},
		"GPUs by selectors": {8, func(n int) podClaims {
			return one(each(n, func(i int) objects.Request { return objects.GPUs(1, notIndex(i%8)) }))
		}},
		"GPUs among six": {6, func(n int) podClaims {
			return one(times(1, gpu), times(n, objects.GPUs(1, notIndex(0), notIndex(1))))
		}},
		"the first GPU last": {7, func(n int) podClaims {
			return one(times(n, gpu), times(1, objects.GPUs(1, objects.Index(0))))
		}},
		"shares": {16, func(n int) podClaims { return one(times(n, gibibytes(30))) }},
		"shares of all sizes": {16, func(n int) podClaims {
			return one(each(n, func(i int) objects.Request { return objects.Share(fmt.Sprint(28000+i*500, "Mi")) }))
		}},
		"small shares, then large": {8, func(n int) podClaims {
			return one(times(n, gibibytes(30)), times(8, gibibytes(45)))
		}},
		"shares beside GPUs": {8, func(n int) podClaims { return one(times(n, gibibytes(30)), times(4, gpu)) }},
		"shares on distinct GPUs": {8, func(n int) podClaims {
			return podClaims{distinct(byIndex, claim(times(n, gibibytes(1))...))}
		}},
		"shares on one GPU": {15, func(n int) podClaims {
			return podClaims{matching(byIndex, claim(times(n, gibibytes(5))...))}
		}},
		"MIG on one parent": {7, func(n int) podClaims {
			return podClaims{matching(byParent, claim(times(n, mig("1g.10gb"))...))}
		}},
		"mixed MIG on one parent": {3, func(n int) podClaims {
			return podClaims{matching(byParent, claim(append(times(n, mig("1g.10gb")), mig("4g.40gb"))...))}
		}},
		"MIG on distinct parents": {8, func(n int) podClaims {
			return podClaims{distinct(byParent, claim(times(n, mig("1g.10gb"))...))}
		}},
		"mixed MIG": {8, func(n int) podClaims {
			return one(times(n, mig("1g.10gb")), times(8, mig("2g.20gb"), mig("4g.40gb")))
		}},
		"MIG beside GPUs":        {14, func(n int) podClaims { return one(times(n, mig("1g.10gb")), times(6, gpu)) }},
		"MIG with media engines": {8, func(n int) podClaims { return one(times(n, mig("1g.10gb+me"))) }},
		"claims with a parent each": {8, func(n int) podClaims {
			return each(n, func(int) *resourceapi.ResourceClaim {
				return matching(byParent, claim(times(4, mig("1g.10gb"))...))
			})
		}},
		"alternatives":    {8, func(n int) podClaims { return podClaims{eitherOf(n, objects.GPUs(2), gpu)} }},
		"a GPU or a part": {16, func(n int) podClaims { return podClaims{eitherOf(n, gpu, mig("3g.40gb"))} }},
	}
}

func TestHardPodsAreDecided(t *testing.T) {
	node := newDRANode(t, objects.Switched)
	for name, test := range hardPods() {
		t.Run(name, func(t *testing.T) {
			for count, want := range map[int]placement.Reason{
				test.most: placement.Fits, test.most + 1: placement.ClaimsUnsatisfiable,
			} {
				p, r, resolver := node.ask(test.claims(count))
				if got := r.Plan(t.Context(), node.node(), placement.Strategy{}).Reason; got != want {
					t.Fatalf("with %d the reason is %v, want %v", count, got, want)
				}
				// Kubernetes' allocator would time out unless it is made to follow the plan.
				if fits, err := resolver.Feasible(t.Context(), p, r, node.node()); fits != (count == test.most) {
					t.Errorf("with %d Feasible says %t, %v", count, fits, err)
				}
			}
		})
	}
}

// Kubernetes' allocator ends in an error on this claim if the first two devices that it sees are free.
func TestFeasibleWithAllDevicesUnderAConstraint(t *testing.T) {
	node := newDRANode(t, "model: H100-80GB\ncount: 1\n")
	node.place(claim(objects.MIG("1g.10gb")))
	all := objects.MIG("1g.10gb")
	all.AllocationMode, all.Count = resourceapi.DeviceAllocationModeAll, 0
	node.claims[0].Status.Allocation.Devices.Results[0].Device = firstOfProfile(node, "1g.10gb")
	claims := podClaims{distinct(byParent, firstAvailable(all, objects.MIG("1g.10gb")))}
	p, r, resolver := node.ask(claims)
	if fits, err := node.kubernetesAllocates(claims); !fits {
		t.Fatalf("Kubernetes finds no allocation: %v", err)
	}
	if fits, err := resolver.Feasible(t.Context(), p, r, node.node()); !fits {
		t.Errorf("Feasible says no: %v", err)
	}
}

func firstOfProfile(n *draNode, profile string) string {
	devices := n.node().Pool.Devices()
	return devices[slices.IndexFunc(devices, func(d *clusterstate.Device) bool { return d.Profile == profile })].API.Name
}

// Once the request has a share of the first GPU, the second looks the same, and is its only choice.
func TestSearchTakesTheTwinOfAGPUThatTheRequestHas(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 2\n")
	node.place(claim(objects.Share("5Gi", objects.Index(1))))
	twice := gibibytes(5)
	twice.Count = 2
	_, r, _ := node.ask(podClaims{claim(twice)})
	if reason := r.PlanBySearch(t.Context(), node.node()).Reason; reason != placement.Fits {
		t.Errorf("the reason is %v, want Fits", reason)
	}
}

// hugePod has claims in which no two alternatives are alike, and each selects every MIG device.
func hugePod(claims int) podClaims {
	anyMIG := func(i int) objects.Request { return objects.Devices(schema.ClassMIG, 1+i) }
	return each(claims, func(int) *resourceapi.ResourceClaim {
		c := eitherOf(resourceapi.DeviceRequestsMaxSize, each(resourceapi.FirstAvailableDeviceRequestMaxSize, anyMIG)...)
		for _, request := range c.Spec.Devices.Requests {
			c.Spec.Devices.Constraints = append(c.Spec.Devices.Constraints,
				resourceapi.DeviceConstraint{Requests: []string{request.Name}, DistinctAttribute: new(byParent)})
		}
		return c
	})
}

func TestHugePodIsJudgedByItsFirstRequests(t *testing.T) {
	node := newDRANode(t, objects.Switched)
	for name, test := range map[string]struct {
		shares int
		want   placement.Reason
	}{
		"they do not fit": {9, placement.ClaimsUnsatisfiable},
		"they fit":        {1, placement.NoPlacementFound},
	} {
		_, r, _ := node.ask(append(podClaims{claim(times(test.shares, gibibytes(45))...)}, hugePod(20)...))
		if got := r.Plan(t.Context(), node.node(), placement.Strategy{}).Reason; got != test.want {
			t.Errorf("%s: the reason is %v, want %v", name, got, test.want)
		}
	}
}

func BenchmarkHugePods(b *testing.B) {
	node := newDRANode(b, objects.Switched)
	model := node.node()
	for _, claims := range []int{2, 20} {
		b.Run(fmt.Sprint(claims, " claims"), func(b *testing.B) {
			_, r, _ := node.ask(hugePod(claims))
			b.ReportAllocs()
			for b.Loop() {
				r.Plan(b.Context(), model, placement.Strategy{})
			}
		})
	}
}

func BenchmarkHardPods(b *testing.B) {
	node := newDRANode(b, objects.Switched)
	model := node.node()
	for name, test := range hardPods() {
		for _, count := range []int{test.most, test.most + 1} {
			b.Run(fmt.Sprint(name, "/", count), func(b *testing.B) {
				_, r, _ := node.ask(test.claims(count))
				for b.Loop() {
					r.Plan(b.Context(), model, placement.Strategy{})
				}
			})
		}
	}
}

// randomPods makes pods that are small enough for Kubernetes' allocator, and often only just fit or fail to.
type randomPods struct {
	*rand.Rand
	gpus int
}

func (r randomPods) request() objects.Request {
	var request objects.Request
	switch kind := r.IntN(20); {
	case kind < 3:
		request = objects.GPUs(1)
	case kind < 11:
		request = gibibytes([]int{10, 20, 25, 30, 35, 45, 50}[r.IntN(7)])
	case kind < 19:
		profiles := []string{"1g.10gb+me", "1g.20gb", "2g.20gb", "2g.20gb", "3g.40gb", "3g.40gb", "4g.40gb"}
		request = objects.MIG(profiles[r.IntN(len(profiles))])
	default:
		return objects.Devices(objects.NICDriver, 1+r.IntN(2))
	}
	switch r.IntN(12) {
	case 0, 1:
		request.Count = 2
	case 2:
		request.AllocationMode, request.Count = resourceapi.DeviceAllocationModeAll, 0
	case 3:
		request.Tolerations = []resourceapi.DeviceToleration{{Operator: resourceapi.DeviceTolerationOpExists}}
	}
	if r.IntN(4) == 0 || request.Count == 0 {
		expression := []func(int) string{objects.Index, notIndex}[r.IntN(2)](r.IntN(r.gpus))
		request.Selectors = slices.Concat(request.Selectors, objects.GPUs(1, expression).Selectors)
	}
	return request
}

func (r randomPods) claims() podClaims {
	// Equal requests are what the search takes its shortcuts on.
	var palette []resourceapi.DeviceRequest
	for range 1 + r.IntN(4) {
		c := claim(r.request())
		if r.IntN(4) == 0 {
			c = firstAvailable(r.request(), r.request())
		}
		palette = append(palette, c.Spec.Devices.Requests[0])
	}
	claims := podClaims{claim()}
	for i := range 2 + r.IntN(4) {
		if i > 0 && r.IntN(4) == 0 {
			claims = append(claims, claim())
		}
		request, devices := palette[r.IntN(len(palette))], &claims[len(claims)-1].Spec.Devices
		request.Name = fmt.Sprint("r", i)
		devices.Requests = append(devices.Requests, request)
	}
	for _, c := range claims {
		for r.IntN(3) == 0 {
			c.Spec.Devices.Constraints = append(c.Spec.Devices.Constraints, r.constraint(c))
		}
	}
	return claims
}

func (r randomPods) constraint(c *resourceapi.ResourceClaim) resourceapi.DeviceConstraint {
	attribute := new([]resourceapi.FullyQualifiedName{byIndex, byIndex, byParent, byGroup}[r.IntN(4)])
	constraint := resourceapi.DeviceConstraint{MatchAttribute: attribute}
	if r.IntN(2) == 0 {
		constraint = resourceapi.DeviceConstraint{DistinctAttribute: attribute}
	}
	if r.IntN(2) == 0 {
		return constraint
	}
	for _, request := range c.Spec.Devices.Requests {
		if alternatives := placement.Alternatives(request); r.IntN(3) > 0 {
			names := []string{request.Name, alternatives[r.IntN(len(alternatives))].Name}
			constraint.Requests = append(constraint.Requests, names[r.IntN(2)])
		}
	}
	return constraint
}

// node returns one of two to four GPUs, of which some are partly held and one may have a taint.
func (r *randomPods) node(t *testing.T) *draNode {
	t.Helper()
	r.gpus = 2 + r.IntN(3)
	machine := migPairs
	if r.gpus < 4 {
		machine = fmt.Sprintf("model: H100-80GB\ncount: %d\n", r.gpus)
	}
	n := newDRANode(t, machine)
	for range r.IntN(2 * r.gpus) {
		n.place(claim(r.request()))
	}
	if r.IntN(4) == 0 {
		n.slices[0].Spec.Devices[0].Taints = []resourceapi.DeviceTaint{
			{Key: "reserved", Effect: resourceapi.DeviceTaintEffectNoSchedule},
		}
	}
	return n
}

// The scheduler skips Kubernetes' allocator on ClaimsUnsatisfiable, so that must never be wrong.
func TestSearchAgreesWithKubernetes(t *testing.T) {
	seen := map[string]int{}
	for seed := range uint64(*randomNodes) {
		random := randomPods{Rand: rand.New(rand.NewPCG(seed, 0))}
		node := random.node(t)
		model := node.node()
		for range 25 {
			claims := random.claims()
			p, r, resolver := node.ask(claims)
			fits, err := node.kubernetesAllocates(claims)
			if err != nil {
				continue // It stops at a request for all devices that breaks a constraint, whatever else would do.
			}
			searched := r.PlanBySearch(t.Context(), model)
			for _, plan := range []placement.Plan{searched, r.Plan(t.Context(), model, placement.Strategy{})} {
				// Only Kubernetes knows whether another driver's devices are free.
				refused := plan.Reason == placement.ClaimsUnsatisfiable
				if refused == fits && (fits || !usesClass(claims, objects.NICDriver)) {
					t.Fatalf("seed %d: %v fits: %t, but the reason is %v", seed, claims, fits, plan.Reason)
				}
			}
			if feasible, err := resolver.Feasible(t.Context(), p, r, model); feasible != fits {
				t.Fatalf("seed %d: %v fits: %t, but Feasible says %t, %v", seed, claims, fits, feasible, err)
			}
			if searched.Shortage == nil {
				seen[searched.Reason.String()]++
			}
		}
	}
	t.Log(seen)
	if seen["Fits"] < *randomNodes || seen["ClaimsUnsatisfiable"] < *randomNodes {
		t.Errorf("too few pods got as far as the search: %v", seen)
	}
}

func usesClass(claims podClaims, class string) bool {
	for _, c := range claims {
		for _, request := range c.Spec.Devices.Requests {
			isOfClass := func(r resourceapi.DeviceSubRequest) bool { return r.DeviceClassName == class }
			if slices.ContainsFunc(placement.Alternatives(request), isOfClass) {
				return true
			}
		}
	}
	return false
}

// filling returns requests that leave a GPU no room for another like them.
func (r randomPods) filling() []objects.Request {
	switch r.IntN(5) {
	case 0:
		return times(1, objects.GPUs(1))
	case 1, 2:
		layouts := [][]string{
			{"4g.40gb", "3g.40gb"}, {"3g.40gb", "3g.40gb"}, {"4g.40gb", "2g.20gb", "1g.10gb"},
			{"2g.20gb", "2g.20gb", "3g.40gb"}, {"2g.20gb", "2g.20gb", "2g.20gb", "1g.20gb"},
			{"1g.10gb+me", "1g.10gb", "2g.20gb", "3g.40gb"},
		}
		layout := layouts[r.IntN(len(layouts))]
		return each(len(layout), func(i int) objects.Request { return objects.MIG(layout[i]) })
	}
	var shares []objects.Request
	for left := 79; left >= 10; {
		size := min(left, 10+5*r.IntN(9))
		shares, left = append(shares, gibibytes(size)), left-size
	}
	return shares
}

// Kubernetes' allocator is too slow to judge a pod that fills eight GPUs, so these are made from a solution.
func TestSearchNeverRefusesAPodThatFits(t *testing.T) {
	node := newDRANode(t, objects.Switched)
	model, seen := node.node(), map[placement.Reason]int{}
	for seed := range uint64(*randomNodes) {
		random := randomPods{Rand: rand.New(rand.NewPCG(seed, 1))}
		var claims podClaims
		var loose []objects.Request
		for range 8 {
			if requests := random.filling(); random.IntN(4) == 0 {
				claims = append(claims, matching(byIndex, claim(requests...)))
			} else {
				loose = append(loose, requests...)
			}
		}
		random.Shuffle(len(loose), func(i, j int) { loose[i], loose[j] = loose[j], loose[i] })
		for requests := range slices.Chunk(loose, resourceapi.DeviceRequestsMaxSize) {
			claims = append(claims, claim(requests...))
		}
		_, r, _ := node.ask(claims)
		reason := r.PlanBySearch(t.Context(), model).Reason
		if reason != placement.Fits && reason != placement.NoPlacementFound {
			t.Fatalf("seed %d: %v fits, but the reason is %v", seed, claims, reason)
		}
		seen[reason]++
	}
	t.Log(seen)
	if seen[placement.NoPlacementFound] > *randomNodes/4 {
		t.Errorf("the search gave up too often: %v", seen)
	}
}
