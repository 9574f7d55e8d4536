package placement_test

import (
	"encoding/json"
	"regexp"
	"testing"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// tinyQuantity stalls the decoder, so the API server never stores one.
var tinyQuantity = regexp.MustCompile(`[eE]-\d{5}`)

// FuzzClaim plans claims that no API server has checked, on devices of which one
// has odd numbers.
func FuzzClaim(f *testing.F) {
	all := objects.GPUs(0)
	all.AllocationMode = resourceapi.DeviceAllocationModeAll
	constrained := claim(objects.GPUs(1), objects.MIG("1g.10gb"))
	constrained.Spec.Devices.Constraints = []resourceapi.DeviceConstraint{
		{MatchAttribute: new(resourceapi.FullyQualifiedName(schema.AttributeIndex))}, {},
	}
	allocated := claim(objects.GPUs(1))
	allocated.Status.Allocation = &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{
		Results: []resourceapi.DeviceRequestAllocationResult{
			{Driver: schema.DriverName, Pool: "node", Device: "gpu-1"}, {Driver: schema.DriverName, Pool: "node"},
		},
	}}
	odd := []int64{0, -1, 63, 1 << 62}
	for _, seed := range []*resourceapi.ResourceClaim{
		claim(), claim(objects.GPUs(2)), claim(objects.GPUs(-1), objects.GPUs(1<<40)), claim(all, all), constrained,
		allocated,
		claim(objects.Share("30Gi"), objects.Share("-1"), objects.Share("1n")), claim(objects.Share("9E")),
		claim(objects.Share("1e2000000000")), claim(objects.Share("0e2000000000")),
		claim(objects.Devices("absent", 1, "(")),
		{Spec: resourceapi.ResourceClaimSpec{Devices: resourceapi.DeviceClaim{Requests: []resourceapi.DeviceRequest{{}}}}},
	} {
		text, err := json.Marshal(seed)
		if err != nil {
			f.Fatal(err)
		}
		for i, number := range odd {
			f.Add(text, uint8(i), number, odd[(i+1)%len(odd)], i%2 == 0)
		}
	}
	f.Fuzz(func(t *testing.T, text []byte, device uint8, place, memory int64, linked bool) {
		var c resourceapi.ResourceClaim
		if tinyQuantity.Match(text) || json.Unmarshal(text, &c) != nil {
			return
		}
		n := newDRANode(t, "model: H100-80GB\ncount: 2\n")
		for _, slice := range n.slices {
			if devices := slice.Spec.Devices; len(devices) > 0 && slice.Spec.Driver == schema.DriverName {
				d := &devices[int(device)%len(devices)]
				d.Attributes[schema.AttributePlacementStart] = resourceapi.DeviceAttribute{IntValue: &place}
				d.Attributes[schema.AttributePlacementSize] = resourceapi.DeviceAttribute{IntValue: &memory}
				d.Capacity[schema.CapacityMemory] = resourceapi.DeviceCapacity{
					Value: *resource.NewQuantity(memory, resource.BinarySI),
				}
			}
		}
		p := pod("p", lab.Claim("c"), lab.GPUs(int(device%2)))
		if linked {
			nvlink(p)
		}
		objs := store{claim: &c, limitsThrough: true}
		plan, _ := n.plan(p, objs)
		if plan.GPUs.Len() > 2 {
			t.Errorf("the plan has %d of 2 GPUs", plan.GPUs.Len())
		}
		resolver := n.resolver(objs)
		d := resolver.Request(t.Context(), p)
		resolver.Shape(t.Context(), d)
		job := placement.Job{Waiting: []placement.PodSet{{Pod: p, Request: d, Count: 3}}}
		room := job.Room(t.Context(), []*placement.Host{{Node: n.node()}})
		if (room > 0) != (plan.Reason == placement.Fits) {
			t.Errorf("there is room for %d, but the reason is %v", room, plan.Reason)
		}
	})
}
