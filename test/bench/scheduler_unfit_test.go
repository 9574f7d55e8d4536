package bench

import (
	"slices"
	"testing"
	"time"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	unfitNodes = 100
	// unfitLimit is how long a scheduler gets to decide. Its CPU time is a lower bound if it has not.
	unfitLimit = 15 * time.Second
)

// unfitCase is a claim that has the same request many times, and fits no node.
type unfitCase struct {
	name     string
	kind     nodeKind
	request  objects.Request
	requests int
	// oneGPUHeld takes a GPU of each node.
	oneGPUHeld bool
	oneParent  bool
}

// BenchmarkSchedulerUnfit measures what it costs to turn down a pod on which Kubernetes' allocator tries
// every order of the devices.
func BenchmarkSchedulerUnfit(b *testing.B) {
	for _, u := range []unfitCase{
		{name: "8x1", kind: draNodes, request: objects.GPUs(1), requests: 8, oneGPUHeld: true},
		{name: "9x1", kind: draNodes, request: objects.GPUs(1), requests: 9},
		{name: "17-shares", kind: draNodes, request: objects.Share("30Gi"), requests: 17},
		{name: "8-mig", kind: migNodes, request: objects.MIG("1g.10gb"), requests: 8, oneParent: true},
	} {
		b.Run(u.name, func(b *testing.B) {
			c := startCluster(b, u.kind, unfitNodes)
			if u.oneGPUHeld {
				createPods(c.Cluster, makePods(unfitNodes, func(node int) gpuPod { return c.holder(b, node, 0, 1) })...)
			}
			compare(b, func(b *testing.B, scheduler apicluster.Scheduler) time.Duration {
				b.Helper()
				return u.measure(b, c, scheduler)
			}, func(b *testing.B, ours, stock time.Duration) {
				b.Helper()
				wantAtMost(b, ratio(ours, stock), 0.01, "x-stock-cpu")
			})
		})
	}
}

func (u unfitCase) measure(b *testing.B, c *gpuCluster, scheduler apicluster.Scheduler) time.Duration {
	b.Helper()
	t := c.startTurn(b, scheduler, c.podWithClaim([]objects.Request{u.request}))
	defer t.end()
	pod := c.podWithClaim(slices.Repeat([]objects.Request{u.request}, u.requests))
	if u.oneParent {
		parent := resourceapi.FullyQualifiedName(schema.DriverName + "/" + schema.AttributeParentUUID)
		pod.claim.Spec.Devices.Constraints = []resourceapi.DeviceConstraint{{MatchAttribute: &parent}}
	}
	// The window is one attempt, which should not pay for the garbage of start-up.
	t.scheduler.HeapProfile()
	t.waitIdle()
	spent := t.measure("pod", func() {
		t.create(pod)
		t.watcher.Wait([]string{pod.Name}, apicluster.Outcome.Decided, unfitLimit)
	})

	outcome, unit := t.watcher.Outcome(pod.Name), "cpu-ms"
	unschedulable := outcome.Decided() && !outcome.Bound() && !outcome.Failed
	if !unschedulable {
		unit += "-at-least"
	}
	report(b, milliseconds(spent.cpu), unit)
	if outcome.Bound() || !scheduler.Stock && !unschedulable {
		b.Errorf("the pod's outcome is %+v, want it marked Unschedulable", outcome)
	}
	return spent.cpu
}
