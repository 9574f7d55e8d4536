package placement_test

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/objects"
)

// pinned returns a pod's one claim as Kubernetes' allocator gets it for a plan.
func pinned(
	resolver *placement.Resolver, p *corev1.Pod, c *resourceapi.ResourceClaim, plan *placement.Plan,
) *resourceapi.ResourceClaim {
	if spec, has := resolver.PinnedSpecs(p, plan)[c.Name]; has {
		return &resourceapi.ResourceClaim{ObjectMeta: c.ObjectMeta, Spec: spec}
	}
	return c
}

func TestRequestForAllSharesKeepsAnotherDriversDevices(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 2\n")
	nic := &node.slices[len(node.slices)-1].Spec.Devices[0]
	nic.Capacity = map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{
		schema.CapacityMemory: {Value: resource.MustParse("8Gi")},
	}
	all := gibibytes(1)
	all.DeviceClassName, all.AllocationMode, all.Count = anyDeviceClass, resourceapi.DeviceAllocationModeAll, 0
	c := claim(all, gibibytes(1))
	p, r, resolver := node.ask(podClaims{c})
	plan := r.Plan(t.Context(), node.node(), bestFit)

	want := node.try(node.slices, node.allocated(), c)
	got := node.try(node.slices, node.allocated(), pinned(resolver, p, c, &plan))
	if len(got) != len(want) || len(want) != 4 {
		t.Errorf("the claim gets %d devices by the plan and %d without, want 4", len(got), len(want))
	}
}

func TestKeepingReplicasApartCostsNoAlternative(t *testing.T) {
	node := newDRANode(t, "model: T4\ncount: 4\n")
	first, r, _ := node.ask(podClaims{claim(objects.Share("1Gi", objects.Index(0)))})
	first.OwnerReferences = []metav1.OwnerReference{
		{APIVersion: "apps/v1", Kind: "ReplicaSet", UID: "owner", Controller: new(true)},
	}
	model := node.node()
	model = r.Assume(model, first, new(r.Plan(t.Context(), model, bestFit)))

	// The last request makes the planner search, wherever it has put the first two.
	for last := 1; last < 4; last++ {
		c := claim(gibibytes(1), objects.GPUs(1), objects.GPUs(1, objects.Index(last)))
		c.Spec.Devices.Requests[0] = firstAvailable(objects.Share("1Gi", objects.Index(0)), gibibytes(1)).
			Spec.Devices.Requests[0]
		c.Spec.Devices.Requests[0].Name = "either"
		p, r, resolver := node.ask(podClaims{c})
		plan := r.PlanReplica(t.Context(), model, bestFit, "owner")

		wanted := placement.Alternatives(c.Spec.Devices.Requests[0])[0].Name
		got := node.try(node.slices, node.allocated(), pinned(resolver, p, c, &plan))
		if !slices.ContainsFunc(got, func(result clusterstate.Result) bool { return result.Request == wanted }) {
			t.Errorf("with GPU %d last, the first alternative is possible but not taken: %v", last, got)
		}
	}
}
