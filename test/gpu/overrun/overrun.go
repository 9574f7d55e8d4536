// Package overrun checks per-process memory and the watchdog's verdict with CUDA allocations
// of its own. The same code runs on real GPUs and on the stand-in driver.
package overrun

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/clock"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/test/gpu/cuda"
)

const (
	// offenderBytes is more than offenderShare by more than the watchdog tolerates, even with no context.
	offenderBytes, offenderShare = 1 << 30, 256 << 20
	neighbourBytes               = 64 << 20
	// maxContextBytes is well above the contexts of known drivers, and contextSlack how much two may differ.
	maxContextBytes, contextSlack = 2 << 30, 64 << 20
	// enoughChecks is twice what the watchdog needs for a verdict.
	enoughChecks = 6
)

// Check runs on one idle GPU, which the client has discovered. It returns the size of a CUDA context.
func Check(t *testing.T, client *nvml.Client, g gpu.GPU, common specs.ContainerEdits) (contextBytes int64) {
	t.Helper()
	offender, neighbour := hold(t, g, common, offenderBytes), hold(t, g, common, neighbourBytes)
	contextBytes = memoryOf(t, client, g, offender) - offenderBytes
	otherContext := memoryOf(t, client, g, neighbour) - neighbourBytes
	difference := max(contextBytes-otherContext, otherContext-contextBytes)
	if contextBytes < 0 || contextBytes > maxContextBytes || difference > contextSlack {
		t.Errorf("the driver lists %d and %d bytes more than were allocated, want one context's size", contextBytes, otherContext)
	}

	host := &childrenOnly{
		Host: watchdog.NewHost("/proc"), pods: map[int]types.UID{offender.PID: "offender", neighbour.PID: "neighbour"},
	}
	events := record.NewFakeRecorder(100)
	dog := watchdog.New(watchdog.Options{
		Policy: watchdog.Protect, Host: host, Events: events, Node: &corev1.ObjectReference{Kind: "Node", Name: "this"},
		Metrics: prometheus.NewRegistry(), Clock: clock.RealClock{}, Changed: func() {},
	})
	watch := func(neighbourShare int64) {
		dog.Watch(client, []watchdog.GPU{{UUID: g.UUID, Index: g.Index, Shares: []watchdog.Share{
			share("offender", offenderShare), share("neighbour", neighbourShare),
		}}})
	}

	watch(neighbourBytes + otherContext + contextSlack)
	eventually(t, client, "the excess is reported", func() bool {
		dog.Check(t.Context())
		return len(events.Events) > 0
	})
	for range enoughChecks {
		dog.Check(t.Context())
	}
	if event := <-events.Events; !strings.Contains(event, watchdog.ReasonExceeded+" Claim offender ") || len(host.killed) > 0 {
		t.Fatalf("an excess that harms nobody: got the Event %q and the kills %v, want only a report", event, host.killed)
	}

	watch(g.MemoryBytes - g.ReservedBytes - offenderShare)
	eventually(t, client, "a process is killed, now that the rest of the GPU is promised", func() bool {
		dog.Check(t.Context())
		return len(host.killed) > 0
	})
	if state := offender.Release(); state.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		t.Errorf("the offender ended with %v, want it killed", state)
	}
	eventually(t, client, "the driver forgets the offender", func() bool {
		list, err := client.Processes(t.Context(), g.UUID)
		return err == nil && !slices.ContainsFunc(list.Processes, func(p nvml.Process) bool { return p.PID == offender.PID })
	})
	if state := neighbour.Release(); !state.Success() {
		t.Errorf("the neighbour ended with %v, want it to live until it is released", state)
	}
	return contextBytes
}

func hold(t *testing.T, g gpu.GPU, common specs.ContainerEdits, size int64) *cuda.Holder {
	t.Helper()
	holder, err := cuda.Hold(t.Context(), t.TempDir(), g.UUID, common, size)
	if errors.Is(err, cuda.ErrReserved) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { holder.Release() })
	return holder
}

func memoryOf(t *testing.T, client *nvml.Client, g gpu.GPU, holder *cuda.Holder) int64 {
	t.Helper()
	var list nvml.ProcessList
	var err error
	eventually(t, client, "the GPU is read", func() bool {
		list, err = client.Processes(t.Context(), g.UUID)
		return !errors.Is(err, nvml.ErrSkipped)
	})
	i := slices.IndexFunc(list.Processes, func(p nvml.Process) bool { return p.PID == holder.PID })
	if i < 0 || list.Processes[i].MemoryBytes == nil {
		t.Fatalf("the driver gives no size for process %d: got %+v and %v", holder.PID, list.Processes, err)
	}
	return *list.Processes[i].MemoryBytes
}

// eventually polls the GPUs too, as an agent does, or one that was slow once would stay skipped.
func eventually(t *testing.T, client *nvml.Client, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(50 * time.Millisecond) {
		if _, err := client.Discover(t.Context()); err != nil || time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s; the driver's error: %v", what, err)
		}
	}
}

func share(name string, bytes int64) watchdog.Share {
	object := watchdog.Object{Name: name, UID: types.UID(name)}
	return watchdog.Share{Claim: object, Bytes: bytes, Users: []watchdog.User{{Pod: object}}}
}

// childrenOnly is the real host, but puts each of the test's children in a pod, and can kill no other process.
type childrenOnly struct {
	watchdog.Host
	pods   map[int]types.UID
	killed []int
}

// CheckKill has no objection, since a process needs no capability to kill its children.
func (*childrenOnly) CheckKill() error { return nil }

func (h *childrenOnly) Identify(pid int) (holders.Process, error) {
	p, err := h.Host.Identify(pid)
	p.Pod = h.pods[pid]
	return p, err
}

func (h *childrenOnly) Kill(p holders.Process) error {
	actual, err := h.Host.Identify(p.PID)
	if err != nil || h.pods[p.PID] == "" {
		return errors.Join(fmt.Errorf("process %d is not one of the test's", p.PID), err)
	}
	p.Pod = actual.Pod
	if err := h.Host.Kill(p); err != nil {
		return err
	}
	h.killed = append(h.killed, p.PID)
	return nil
}
