package node

import (
	"errors"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestReleasedInstructionsOpenWhole(t *testing.T) {
	store := newInstructionStore(t.TempDir())
	fixture, err := os.ReadFile("testdata/instructions-v1.json")
	if err := errors.Join(err, os.WriteFile(store.file.Path, fixture, 0o600), store.load()); err != nil {
		t.Fatal(err)
	}
	store.update(nil, nil)
	want := instructions{Config: "time-sliced", Workload: "container", Spec: v1alpha1.GPUNodeSpec{
		GPUs: []v1alpha1.GPUSpec{{UUID: "GPU-a", Cordoned: true, Clear: "ticket-1"}}, ReleaseDriver: true,
	}}
	if diff := cmp.Diff(want, store.current); diff != "" {
		t.Errorf("instructions (-want +got):\n%s", diff)
	}
}
