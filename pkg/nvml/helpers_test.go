package nvml_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

const testTimeout = time.Minute

// node is a simulated machine and a client of it.
type node struct {
	*nvml.Client
	t   testing.TB
	dir string
}

func must(tb testing.TB, errs ...error) {
	tb.Helper()
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
}

func equal[T any](tb testing.TB, what string, want, got T) {
	tb.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		tb.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(testTimeout); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("timed out waiting until %s", what)
		}
	}
}

func newNode(tb testing.TB, machine string) *node {
	tb.Helper()
	n := &node{t: tb, dir: tb.TempDir()}
	n.edit(machine)
	return n.process()
}

func (n *node) backend() nvml.Backend {
	n.t.Helper()
	backend, err := sim.New(sim.Options{
		File: filepath.Join(n.dir, "machine.yaml"), StateDir: filepath.Join(n.dir, "state"), NodeName: "node",
		OnError: func(err error) { n.t.Error(err) },
	})
	must(n.t, err)
	return backend
}

// process returns another client of the machine, as another process would have.
func (n *node) process() *node { return n.processOn(n.backend()) }

func (n *node) processOn(backend nvml.Backend) *node {
	other := &node{Client: nvml.New(backend), t: n.t, dir: n.dir}
	other.SetPollWait(testTimeout)
	other.SetSilenceLimit(testTimeout)
	n.t.Cleanup(func() { must(n.t, other.Close()) })
	return other
}

func (n *node) edit(machine string) {
	n.t.Helper()
	next := filepath.Join(n.dir, "next.yaml")
	must(n.t, os.WriteFile(next, []byte(machine), 0o600), os.Rename(next, filepath.Join(n.dir, "machine.yaml")))
}

func (n *node) discover() *gpu.Machine {
	n.t.Helper()
	machine, err := n.Discover(n.t.Context())
	must(n.t, err)
	return machine
}

// await polls until the machine meets a condition.
func (n *node) await(what string, holds func(*gpu.Machine) bool) (machine *gpu.Machine) {
	n.t.Helper()
	eventually(n.t, what, func() bool {
		machine = n.discover()
		return holds(machine)
	})
	return machine
}

// next returns the next XID or reset.
func (n *node) next() gpu.Event {
	n.t.Helper()
	for timeout := time.After(testTimeout); ; {
		select {
		case event := <-n.Events():
			if event.Kind != gpu.EventChanged {
				return event
			}
		case <-timeout:
			n.t.Fatal("no event")
		}
	}
}

func xidEvent(uuid string, xid int) gpu.Event {
	return gpu.Event{Kind: gpu.EventXID, UUID: uuid, XID: xid, GPUInstanceID: gpu.WholeGPU}
}

func resetEvent(uuid string) gpu.Event {
	return gpu.Event{Kind: gpu.EventReset, UUID: uuid, GPUInstanceID: gpu.WholeGPU}
}

// h100s is a machine of four H100s, with settings for GPU 1.
func h100s(settings string) string {
	return "model: H100-80GB\ncount: 4\ngpus: [{index: 1, " + settings + "}]\n"
}
