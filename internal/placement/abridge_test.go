package placement_test

import (
	"slices"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestAbridgedSlicesAreAllocatedAsTheRealOnes(t *testing.T) {
	n := newDRANode(t, objects.Switched)
	n.place(claim(objects.Share("30Gi")))
	n.place(claim(objects.MIG("4g.40gb")))

	uuid := objects.Machine(t, objects.Switched).GPUs[5].UUID
	small := objects.MIG("1g.10gb")
	for name, c := range map[string]*resourceapi.ResourceClaim{
		"alternatives": firstAvailable(objects.GPUs(8), objects.MIG("4g.40gb")),
		"shares":       claim(objects.Share("30Gi"), objects.Share("30Gi")),
		"a UUID":       claim(objects.GPUs(1, "device.attributes['gpu.nvidia.com'].uuid == '"+uuid+"'")),
		"a capacity": claim(objects.Devices(schema.ClassMIG, 1,
			"device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('20Gi'))")),
		"matchAttribute":    matching("gpu.nvidia.com/parentUUID", claim(objects.MIG("4g.40gb"), small)),
		"distinctAttribute": distinct("gpu.nvidia.com/parentUUID", claim(small, small)),
		"another driver":    claim(objects.Devices(objects.NICDriver, 1)),
	} {
		t.Run(name, func(t *testing.T) {
			resolver := n.resolver(store{claim: c})
			abridged := resolver.Snapshot.Slices(resolver.Request(t.Context(), pod("p", lab.Claim("c"))).Expander())
			want, got := n.try(n.slices, resolver.Snapshot.Allocated(), c), n.try(abridged, resolver.Snapshot.Allocated(), c)
			if diff := cmp.Diff(want, got, cmpopts.IgnoreFields(clusterstate.Result{}, "ShareID")); diff != "" || len(want) == 0 {
				t.Errorf("%d devices were allocated (-want +got):\n%s", len(want), diff)
			}
			if _, has := abridged[0].Spec.Devices[0].Attributes[schema.AttributeBrand]; has {
				t.Error("a device has an attribute that nothing reads")
			}
		})
	}
}

// The scheduler filters nodes in parallel, and alike nodes share properties, maps and the results of selectors.
func TestAlikeNodesAreFilteredConcurrently(t *testing.T) {
	const machine = "model: H100-80GB\ncount: 2\n"
	claims := podClaims{claim(gibibytes(30), gibibytes(30)), matching(byParent, claim(times(2, objects.MIG("3g.40gb"))...))}
	p, r, resolver := newDRANode(t, machine).ask(claims)
	nodes := each(4, func(int) *clusterstate.Node { return newDRANode(t, machine).node() })
	var filtering sync.WaitGroup
	for _, n := range slices.Repeat(nodes, 2) {
		filtering.Go(func() {
			if fits, err := resolver.Feasible(t.Context(), p, r, n); !fits {
				t.Errorf("Feasible says no: %v", err)
			}
		})
	}
	filtering.Wait()
}
