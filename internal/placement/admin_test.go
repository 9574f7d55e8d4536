package placement_test

import (
	"slices"
	"testing"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func withAdminAccess(request objects.Request) objects.Request {
	request.AllocationMode, request.Count, request.AdminAccess = resourceapi.DeviceAllocationModeAll, 0, new(true)
	return request
}

// placeWithAdminAccess returns the devices that a claim sees and holds, sorted.
func (n *draNode) placeWithAdminAccess(c *resourceapi.ResourceClaim) (seen, held []string) {
	n.t.Helper()
	ctx, p := n.t.Context(), pod("p", lab.Claim("c"))
	node, r := n.node(), n.resolver(store{claim: c}).Request(ctx, p)
	if !r.NeedsAdminAccess(ctx, node) {
		n.t.Fatal("the node does not serve the claim")
	}
	plan := r.Plan(ctx, node, bestFit)
	view, allocated := r.SlicesForAdminAccess(node, &plan, n.snapshot().Allocated())
	for _, result := range n.try(view, allocated, r.ClaimForAdminAccess(ctx, node, c)) {
		if result.AdminAccess != nil {
			seen = append(seen, result.Device)
		} else {
			held = append(held, result.Device)
		}
	}
	return slices.Sorted(slices.Values(seen)), slices.Sorted(slices.Values(held))
}

func TestAdminAccess(t *testing.T) {
	type requests = []objects.Request
	const machine = "model: H100-80GB\ncount: 3\ngpus: [{index: 2, mig: [7g.80gb]}]\n"
	on, monitor, both := objects.Index, withAdminAccess(objects.GPUs(1)), []string{"gpu-0", "gpu-1"}
	slice := func(profile string, index int) objects.Request {
		return objects.Devices(schema.ClassMIG, 1, on(index),
			"device.attributes['gpu.nvidia.com'].profile == '"+profile+"'")
	}
	for name, test := range map[string]struct {
		before, claim requests
		seen          []string
		held          int
	}{
		"whole and sliced GPUs": {
			before: requests{objects.GPUs(1, on(0)), slice("1g.10gb", 1)}, claim: requests{monitor}, seen: both,
		},
		"twice": {claim: requests{monitor, monitor}, seen: []string{"gpu-0", "gpu-0", "gpu-1", "gpu-1"}},
		"memory is a minimum": {
			before: requests{objects.GPUs(2)}, claim: requests{withAdminAccess(objects.Share("70Gi"))}, seen: both,
		},
		"more than a GPU has": {claim: requests{withAdminAccess(objects.Share("90Gi"))}},
		"only fixed MIG devices": {
			before: requests{slice("1g.10gb", 1), slice("7g.80gb", 2)},
			claim:  requests{withAdminAccess(objects.Devices(schema.ClassMIG, 1))}, seen: []string{"gpu-2-mig-7g80gb-0-0"},
		},
		"and a free GPU": {
			before: requests{slice("1g.10gb", 0)}, claim: requests{monitor, objects.GPUs(1)}, seen: both, held: 1,
		},
		"and a new slice": {claim: requests{monitor, slice("3g.40gb", 0)}, seen: both, held: 1},
		"and a second slice": {
			before: requests{slice("3g.40gb", 0)}, claim: requests{monitor, slice("3g.40gb", 0)}, seen: both, held: 1,
		},
		"and a GPU that is held": {
			before: requests{objects.GPUs(1, on(0))}, claim: requests{monitor, objects.Share("1Gi", on(0))},
		},
		"and a sliced GPU": {
			before: requests{slice("1g.10gb", 0)}, claim: requests{monitor, objects.Share("1Gi", on(0))},
		},
		"and a shared GPU sliced": {
			before: requests{objects.Share("1Gi", on(0))}, claim: requests{monitor, slice("1g.10gb", 0)},
		},
		"and an overlap":        {before: requests{slice("1g.10gb", 0)}, claim: requests{monitor, slice("7g.80gb", 0)}},
		"and one GPU both ways": {claim: requests{monitor, slice("1g.10gb", 0), objects.GPUs(1, on(0))}},
	} {
		t.Run(name, func(t *testing.T) {
			node := newDRANode(t, machine)
			for _, request := range test.before {
				if _, got := node.place(claim(request)); len(got) == 0 {
					t.Fatalf("%v does not fit", request)
				}
			}
			if seen, held := node.placeWithAdminAccess(claim(test.claim...)); !slices.Equal(seen, test.seen) ||
				len(held) != test.held {
				t.Errorf("the claim sees %v and holds %v, want it to see %v and hold %d", seen, held, test.seen, test.held)
			}
		})
	}
}

func TestAdminAccessNeedsTheDriver(t *testing.T) {
	node := newDRANode(t, objects.Pairs)
	node.report = report(t, objects.Pairs, v1alpha1.ModeDevicePlugin, nil)
	if plan, _ := node.plan(pod("p", lab.Claim("c")),
		store{claim: claim(withAdminAccess(objects.GPUs(1)))}); plan.Reason != placement.AgentNotServing {
		t.Errorf("reason %v on a node that the driver has left, want Unserved", plan.Reason)
	}
}
