package sampler

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/test/fakenode"
)

func TestWhoIsIdle(t *testing.T) {
	t.Parallel()
	const (
		mig          = "mig: [3g.40gb, 3g.40gb], "
		noProcessUse = "unsupported: [process-utilization], "
	)
	for name, tc := range map[string]struct {
		gpu, holders string
		hidden       bool
		idle         string
	}{
		"no process":                   {gpu: running(), holders: "a", idle: "a"},
		"a process that does nothing":  {gpu: running(pidA, 0), holders: "a", idle: "a"},
		"one of two processes works":   {gpu: running(pidA, 0, pidA2, 1), holders: "a"},
		"a neighbour works":            {gpu: running(pidA, 0, pidB, 90), holders: "a b", idle: "a"},
		"a host process works":         {gpu: running(pidA, 0, pidHost, 90), holders: "a", idle: "a"},
		"a pod that holds none works":  {gpu: running(pidA, 0, pidB, 90), holders: "a", idle: "a"},
		"work of no listed process":    {gpu: "utilization: 40", holders: "a b"},
		"work that no process owns to": {gpu: "utilization: 40, " + running(pidA, 0), holders: "a b", idle: "b"},
		"an MPS server works":          {gpu: running(pidA, 0, pidMPSServer, 50), holders: "a b", idle: "b"},
		"an MPS server rests":          {gpu: running(pidA, 0, pidMPSServer, 0), holders: "a b", idle: "a b"},
		"MIG":                          {gpu: mig + running(pidA, 0), holders: "a b", idle: "b"},
		"no use by process, at work":   {gpu: noProcessUse + running(pidA, 0, pidB, 50), holders: "a b"},
		"no use by process, at rest":   {gpu: noProcessUse + running(pidA, 0, pidB, 0), holders: "a b", idle: "a b"},
		"no utilization":               {gpu: "unsupported: [utilization], " + running(pidA, 0), holders: "a b", idle: "b"},
		"no reading at all":            {gpu: "unsupported: [utilization, processes]", holders: "a"},
		"the list fails, shared":       {gpu: "processListFails: true", holders: "a b"},
		"memory of no listed process":  {gpu: "processes: [{pid: 11, memoryMiB: 9000, unlisted: true}]", holders: "a b"},
		"hidden, alone at rest":        {gpu: running(pidA, 0), holders: "a", hidden: true, idle: "a"},
		"hidden, alone at work":        {gpu: running(pidA, 5), holders: "a", hidden: true},
		"hidden, shared":               {gpu: running(), holders: "a b", hidden: true},
		"hidden, MIG":                  {gpu: mig + running(), holders: "a", hidden: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newTestNode(t, tc.gpu, strings.Fields(tc.holders)...)
			if tc.hidden {
				n.hideProcesses()
			}
			equal(t, "idle too early", "", idleHolders(n.sampleFor(idleAfter)))
			equal(t, "idle", tc.idle, idleHolders(n.sampleFor(interval)))
		})
	}
}

func TestIdleSinceChangesOnlyWithUse(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, running(pidA, 0), "a")
	firstSample := n.clock.Now().Add(interval).Truncate(time.Second)
	marked := n.sampleFor(idleAfter + interval)
	equal(t, "idleSince", firstSample, marked.Holders[0].IdleSince.Time)
	equal(t, "the service's own list is marked", true, n.holders[0].IdleSince.IsZero())
	equal(t, "later", marked, n.sampleFor(idleAfter))

	n.clock.Step(time.Hour)
	n.restart([]v1alpha1.GPUStatus{marked})
	equal(t, "before the first sample of a new process", marked, n.reconcile())
	equal(t, "after its samples", marked, n.sampleFor(idleAfter))

	n.setGPU(running(pidA, 1))
	equal(t, "idle after use", "", idleHolders(n.sampleFor(interval)))
	n.setGPU(running(pidA, 0))
	equal(t, "idle again too early", "", idleHolders(n.sampleFor(idleAfter)))
	equal(t, "idle again", "a", idleHolders(n.sampleFor(interval)))

	n.holders[0].UID = fakenode.UID(9)
	equal(t, "a new pod of the same name is idle", "", idleHolders(n.sampleFor(interval)))
}

func TestFailedReadingsProveNoIdleness(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, running(), "a")
	n.sampleFor(idleAfter)
	n.setGPU("lost: true")
	equal(t, "idle by failed readings", "", idleHolders(n.sampleFor(2*interval)))
	equal(t, "metrics of a lost GPU", nil, n.metrics("gpupack_"))
	n.setGPU(running())
	equal(t, "idle after a short gap", "a", idleHolders(n.sampleFor(interval)))

	n.setGPU("lost: true")
	equal(t, "idle in a short gap", "a", idleHolders(n.sampleFor(2*interval)))
	equal(t, "idle in a long gap", "", idleHolders(n.sampleFor(time.Minute)))
	n.setGPU(running())
	equal(t, "idle after a long gap", "", idleHolders(n.sampleFor(idleAfter)))
}

func TestAProcessOnAMIGDeviceEndsIdleness(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, "mig: [7g.80gb]", "a")
	equal(t, "idle with no process", "a", idleHolders(n.sampleFor(2*idleAfter)))
	n.setGPU("mig: [7g.80gb], " + running(pidA, 0))
	equal(t, "idle with a process", "", idleHolders(n.sampleFor(interval)))
	equal(t, "idle seconds", nil, n.metrics("gpupack_pod_gpu_idle_seconds"))
}

func TestAStaticPodIsFoundByTheKubeletsUID(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, running(pidA, 50), "a")
	n.pods = []holders.Pod{{UID: n.holders[0].UID, ObjectUID: "mirror"}}
	n.holders[0].UID = "mirror"
	equal(t, "idle", "", idleHolders(n.sampleFor(2*idleAfter)))
	equal(t, "utilization", new(0.5), n.report().GPUs[0].Pods[0].Utilization)
}

// lingering is a driver that still has a sample of a process that has ended.
type lingering struct {
	Hardware
	pid int
}

func (l lingering) Usage(ctx context.Context, uuid string) (nvml.Usage, error) {
	usage, err := l.Hardware.Usage(ctx, uuid)
	usage.Active = map[int]uint32{l.pid: 20}
	return usage, err
}

func TestWorkOfAProcessThatHasEnded(t *testing.T) {
	t.Parallel()
	const neverSeen = 99
	for pid, wantIdle := range map[int]string{pidB: "a", neverSeen: ""} {
		n := newTestNode(t, running(pidA, 0, pidB, 0), "a", "b")
		n.sampleFor(2 * idleAfter)
		n.end[pidB]()
		n.term.node.Hardware = lingering{n.client, pid}
		n.takeSample(t.Context())
		equal(t, "idle", wantIdle, idleHolders(n.reconcile()))
	}
}
