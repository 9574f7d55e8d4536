package soak

import (
	"bytes"
	"context"
	"flag"
	"os"
	"testing"

	"github.com/gpupack/gpupack/test/lab"
)

// The defaults make a short run, with each fault once.
var (
	seed   = flag.Uint64("seed", 1, "The seed of the jobs and faults.")
	pods   = flag.Int("pods", 45, "How many pods must run.")
	faults = flag.Int("faults", len(mild)+len(harsh), "How many faults to inject.")
)

// The soak has a lab of its own, so that it need not put the release back.
var shared = lab.Shared{
	Options: lab.Options{Dir: "../../.lab/soak", Values: values, NodeStatusUpdateFrequency: statusPeriod},
}

func TestMain(m *testing.M) { os.Exit(shared.Run(m)) }

func newEnv(t *testing.T, need lab.Need) *lab.Env {
	t.Helper()
	need.Machine = machine
	return shared.Lab(t).Env(t, need)
}

func TestSoak(t *testing.T) {
	if *pods < 1 || *faults < 0 {
		t.Fatalf("-pods is %d and -faults is %d, but they must be at least 1 and 0", *pods, *faults)
	}
	run(newEnv(t, lab.Need{Cluster: true}), plan{seed: *seed, pods: *pods, faults: *faults})
}

// A seed must be lucky to damage the record of a GPU that has an XID.
func TestXIDOutlivesTheHealthRecord(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{Plugin: 1})
	broken := unhealthyGPU{b.node, 0, xid}
	b.setDefect(broken)
	b.Must(b.node.signal(t.Context(), lab.DevicePlugin, "STOP"))
	record := b.node.DiskPath(stateDir + "/health.json")
	b.Must(os.Remove(record))
	b.Must(b.node.RestartAgent(t.Context(), lab.DevicePlugin))
	var stored []byte
	b.Eventually("a new record", func(context.Context) (err error) {
		stored, err = os.ReadFile(record)
		return err
	})
	if !bytes.Contains(stored, []byte("XID 79")) {
		t.Errorf("the new record has no XID:\n%s", stored)
	}
	b.repairAndWait(broken)
}
