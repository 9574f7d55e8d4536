package gpusettings

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

const uuid = "GPU-00000000-0000-0000-0000-000000000001"

var (
	defaults = Settings{nvml.ComputeDefault, nvml.TimeSliceDefault}
	operator = Settings{nvml.ComputeProhibited, "Short"}
	tenant   = Settings{nvml.ComputeExclusiveProcess, "Long"}
)

type testNode struct {
	*nvml.Client

	t   *testing.T
	dir string
}

// newNode has a GPU with an operator's settings.
func newNode(t *testing.T) *testNode {
	t.Helper()
	n := &testNode{t: t, dir: t.TempDir()}
	n.boot("boot-1")
	backend, err := sim.New(sim.Options{File: filepath.Join(n.dir, "machine.yaml"), StateDir: n.dir})
	n.must(err)
	n.Client = nvml.New(backend)
	n.force(operator)
	return n
}

func (n *testNode) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *testNode) boot(id string) {
	machine := "model: T4\ncount: 1\ngpus: [{index: 0, uuid: " + uuid + "}]\nbootID: " + id
	n.must(os.WriteFile(filepath.Join(n.dir, "machine.yaml"), []byte(machine), 0o600))
}

func (n *testNode) force(s Settings) {
	n.must(errors.Join(n.SetComputeMode(n.t.Context(), uuid, s.ComputeMode), n.SetTimeSlice(n.t.Context(), uuid, s.TimeSlice)))
}

// set is done by a new process.
func (n *testNode) set(want Settings) error {
	bootID, err := n.BootID()
	n.must(err)
	return NewKeeper(n.dir, bootID).Set(n.t.Context(), n, uuid, want)
}

func (n *testNode) want(want Settings, recorded bool) {
	n.t.Helper()
	mode, modeErr := n.ComputeMode(n.t.Context(), uuid)
	slice, err := n.TimeSlice(n.t.Context(), uuid)
	n.must(errors.Join(modeErr, err))
	if got, changed := (Settings{mode, slice}), NewKeeper(n.dir, "").Changed(); got != want || (len(changed) > 0) != recorded {
		n.t.Errorf("the GPU has %v and the records are %v, want %v and a record: %t", got, changed, want, recorded)
	}
}

func (n *testNode) overwriteRecord(content string) {
	n.must(os.WriteFile(NewKeeper(n.dir, "").file(uuid).Path, []byte(content), 0o600))
}

func TestRestoresWhatTheGPUHad(t *testing.T) {
	n := newNode(t)
	n.must(n.set(tenant))
	n.want(tenant, true)
	n.must(n.set(Settings{TimeSlice: "Medium"}))
	n.want(Settings{operator.ComputeMode, "Medium"}, true)
	n.must(n.set(Settings{}))
	n.want(operator, false)
}

func TestReadsVersion1(t *testing.T) {
	n := newNode(t)
	n.force(tenant)
	n.must(os.CopyFS(n.dir, os.DirFS("testdata/v1")))
	n.must(n.set(Settings{}))
	n.want(operator, false)
}

func TestARebootOutdatesTheRecord(t *testing.T) {
	n := newNode(t)
	n.must(n.set(tenant))
	n.boot("boot-2")
	n.must(n.set(Settings{}))
	n.want(defaults, false)
}

func TestADamagedRecordRestoresTheDefaults(t *testing.T) {
	n := newNode(t)
	n.must(n.set(tenant))
	n.overwriteRecord(`{"version": 1, "da`)
	n.must(n.set(tenant))
	n.must(n.set(Settings{}))
	n.want(defaults, false)
}

func TestANewerRecordIsLeftAlone(t *testing.T) {
	n := newNode(t)
	n.must(n.set(tenant))
	n.overwriteRecord(`{"version": 2, "data": {}}`)
	if err := n.set(Settings{}); !errors.Is(err, record.ErrNewerVersion) {
		t.Errorf("got %v, want %v", err, record.ErrNewerVersion)
	}
	n.want(tenant, true)
}

// deaf accepts a time slice and ignores it.
type deaf struct{ *testNode }

func (deaf) SetTimeSlice(context.Context, string, nvml.TimeSlice) error { return nil }

func TestAChangeIsReadBack(t *testing.T) {
	n := newNode(t)
	keeper := NewKeeper(n.dir, "boot-1")
	if err := keeper.Set(t.Context(), deaf{n}, uuid, tenant); err == nil || keeper.Has(uuid, tenant) {
		t.Errorf("got %v, want the ignored change to fail", err)
	}
	n.must(n.set(Settings{}))
	n.want(operator, false)
}
