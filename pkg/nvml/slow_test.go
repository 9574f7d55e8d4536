package nvml_test

import (
	"testing"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// shortWait stands for the seconds that a client waits for a slow driver.
const shortWait = 100 * time.Millisecond

// withShortTimeouts returns a client that has read the machine once, and that from now
// on waits only shortWait for it.
func withShortTimeouts(t *testing.T, machine string) (*node, *gpu.Machine) {
	t.Helper()
	n := newNode(t, machine)
	healthy := n.discover()
	must(t, n.Close())
	n.SetPollWait(shortWait)
	n.await("it is read again", func(m *gpu.Machine) bool { return fresh(m, 0, 1, 2, 3) })
	return n, healthy
}

func fresh(m *gpu.Machine, indexes ...int) bool {
	for _, i := range indexes {
		if m.GPUs[i].Lost || m.GPUs[i].Stale {
			return false
		}
	}
	return true
}

func TestSlowGPUIsNoFault(t *testing.T) {
	t.Parallel()
	n, healthy := withShortTimeouts(t, h100s(""))
	n.edit("model: H100-80GB\ncount: 4\ngpus: [{index: 1, hung: true}, {index: 2, uncorrectableECC: 1}]\n")
	for range 10 {
		machine := n.await("the others are read", func(m *gpu.Machine) bool { return fresh(m, 0, 2, 3) })
		want := healthy.GPUs[1]
		want.Stale = true
		equal(t, "the slow GPU", want, machine.GPUs[1])
		equal(t, "another's errors", 1, machine.GPUs[2].Vitals.UncorrectableECC)
		equal(t, "topology", healthy.Topology, machine.Topology)
		time.Sleep(shortWait / 2)
	}

	n.edit(h100s("hung: true, lost: true"))
	lost := n.await("it is lost", func(m *gpu.Machine) bool { return m.GPUs[1].Lost })
	equal(t, "lost for silence", false, lost.GPUs[1].Stale)
}

// A poll is about ten calls, so all of them together outlast the silence limit.
func TestGPUThatIsAlwaysSlowIsStillRead(t *testing.T) {
	t.Parallel()
	n, _ := withShortTimeouts(t, h100s(""))
	n.SetSilenceLimit(2 * time.Second)
	n.edit(h100s("latency: 300ms, uncorrectableECC: 1"))
	n.await("its errors are seen", func(m *gpu.Machine) bool {
		if m.GPUs[1].Lost {
			t.Fatal("it is lost, though it answers")
		}
		return m.GPUs[1].Vitals.UncorrectableECC == 1
	})
	n.edit(h100s(""))
}

func TestSlowSystemCalls(t *testing.T) {
	t.Parallel()
	n, _ := withShortTimeouts(t, h100s(""))
	n.edit(h100s("uncorrectableECC: 1") + "latency: {system: 1h}")
	n.await("the GPUs are read", func(m *gpu.Machine) bool { return m.GPUs[1].Vitals.UncorrectableECC == 1 })

	n.SetSilenceLimit(shortWait)
	eventually(t, "the driver counts as hung", func() bool {
		_, err := n.Discover(t.Context())
		return err != nil
	})
	n.edit(h100s(""))
	eventually(t, "it is back", func() bool {
		_, err := n.Discover(t.Context())
		return err == nil
	})
}

func TestDriversOwnTimeoutIsSilence(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s(""))
	backend := &interceptor{Backend: n.backend()}
	n = n.processOn(backend)
	n.discover()

	backend.uuidCode.Store(int32(gonvml.ERROR_TIMEOUT))
	g := n.discover().GPUs[0]
	equal(t, "at first: stale, lost", []bool{true, false}, []bool{g.Stale, g.Lost})
	n.SetSilenceLimit(0)
	g = n.discover().GPUs[0]
	equal(t, "past the limit: stale, lost", []bool{true, true}, []bool{g.Stale, g.Lost})
	backend.uuidCode.Store(int32(gonvml.SUCCESS))
	equal(t, "it answers again", true, fresh(n.discover(), 0))
}
