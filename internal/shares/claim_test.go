package shares

import (
	"errors"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/cel"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/test/lab"
)

func selects(t *testing.T, selectors []resourceapi.DeviceSelector, uuid, product string, memory int64) bool {
	t.Helper()
	device := cel.Device{
		Driver: schema.DriverName,
		Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{
			schema.AttributeUUID: {StringValue: &uuid}, schema.AttributeProductName: {StringValue: &product},
		},
		Capacity: map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{schema.CapacityMemory: {Value: *binary(memory)}},
	}
	return !slices.ContainsFunc(selectors, func(s resourceapi.DeviceSelector) bool {
		compiled := cel.GetCompiler(cel.Features{}).CompileCELExpression(s.CEL.Expression, cel.Options{})
		if compiled.Error != nil {
			t.Fatalf("%s: %v", s.CEL.Expression, compiled.Error)
		}
		matches, _, err := compiled.DeviceMatches(t.Context(), device)
		if err != nil {
			t.Fatal(err)
		}
		return !matches
	})
}

func TestSelection(t *testing.T) {
	for s, want := range map[selection]bool{
		{}:                                     true,
		{useTypes: "v100, h100"}:               true,
		{useTypes: "NVIDIA-NVIDIA H100"}:       true,
		{useTypes: "H1.0"}:                     false,
		{useTypes: `x") || true || ("`}:        false,
		{useTypes: "H100", avoidTypes: "HBM3"}: false,
		{avoidTypes: "T4,"}:                    true,
		{useUUIDs: "GPU-0,\nGPU-12"}:           true,
		{useUUIDs: "GPU-1"}:                    false,
		{avoidUUIDs: "GPU-12"}:                 false,
	} {
		if got := selects(t, s.selectors(), "GPU-12", "NVIDIA H100 80GB HBM3", 1); got != want {
			t.Errorf("%+v selects the GPU: %t, want %t", s, got, want)
		}
	}
}

func TestAnEditedPodDoesNotChooseForOthers(t *testing.T) {
	share := workload.Share{Count: 1, MemoryBytes: 1 << 30, Selection: selection{useTypes: "T4"}.checksum()}
	edited := lab.NewPod("edited", lab.Annotated(schema.AnnotationAvoidTypes, "T4"))
	if _, err := claimFor(share, []*corev1.Pod{edited}, sharedGPUs{}); !errors.Is(err, errSelectionChanged) {
		t.Errorf("got %v, want %v", err, errSelectionChanged)
	}
	unedited := lab.NewPod("", lab.Annotated(schema.AnnotationUseTypes, "T4"))
	claim, err := claimFor(share, []*corev1.Pod{edited, unedited}, sharedGPUs{})
	if err != nil || !selects(t, claim.Requests[0].Exactly.Selectors, "", "Tesla T4", 1) {
		t.Errorf("got %v and %v, want a claim for a T4", claim, err)
	}
}

func TestThirdsFitEverySizeOfGPU(t *testing.T) {
	var sizes []int64
	for _, mebibytes := range []int64{14915, 22502, 22516, 24062, 32494, 40326, 45460, 81037, 81089, 143156, 182632} {
		sizes = append(sizes, mebibytes<<20)
	}
	claim, err := claimFor(workload.Share{Count: 1, Millionths: 333333}, nil, sharedGPUs{sizes: sizes})
	if err != nil {
		t.Fatal(err)
	}
	alternatives := claim.Requests[0].FirstAvailable
	if len(alternatives) != resourceapi.FirstAvailableDeviceRequestMaxSize {
		t.Errorf("got %d alternatives", len(alternatives))
	}
	for _, size := range sizes {
		var amounts []int64
		for _, alternative := range alternatives {
			if memory := alternative.Capacity.Requests[schema.CapacityMemory]; selects(t, alternative.Selectors, "", "", size) {
				amounts = append(amounts, memory.Value())
			}
		}
		if len(amounts) != 1 || 3*amounts[0] > size || 3*amounts[0] < size*9/10 {
			t.Errorf("a third of %d is %d", size, amounts)
		}
	}
}
