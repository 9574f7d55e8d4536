package prepare

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// These tests have no time limit of their own. A call that waits for the wrong GPU never returns.

const (
	threeH100s = "model: H100-80GB\ncount: 3\n"
	gpu1MIG1g  = "gpu-1-mig-1g10gb-19-6"
	gpu1MIG3g  = "gpu-1-mig-3g40gb-9-0"
)

// hangingGPU blocks the MIG changes of one GPU until resume is called.
type hangingGPU struct {
	Hardware

	uuid string
	// hanging gets a value from each call that blocks.
	hanging chan struct{}
	resumed chan struct{}
	resume  func()
}

// hang makes the MIG changes of a GPU block from now on.
func (n *testNode) hang(index int) *hangingGPU {
	h := &hangingGPU{
		Hardware: n.hardware, uuid: n.Snapshot().Machine.GPUs[index].UUID,
		hanging: make(chan struct{}, 100), resumed: make(chan struct{}),
	}
	h.resume = sync.OnceFunc(func() { close(h.resumed) })
	n.t.Cleanup(h.resume)
	n.conditions.Hardware = h
	n.observe()
	return h
}

func (h *hangingGPU) wait(ctx context.Context, uuid string) error {
	if uuid != h.uuid {
		return nil
	}
	h.hanging <- struct{}{}
	select {
	case <-h.resumed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (h *hangingGPU) CreateMIG(ctx context.Context, uuid string, id int, at gpu.Placement) (gpu.MIGInstance, error) {
	if err := h.wait(ctx, uuid); err != nil {
		return gpu.MIGInstance{}, err
	}
	return h.Hardware.CreateMIG(ctx, uuid, id, at)
}

func (h *hangingGPU) DestroyMIG(ctx context.Context, uuid string, id int, at gpu.Placement) error {
	if err := h.wait(ctx, uuid); err != nil {
		return err
	}
	return h.Hardware.DestroyMIG(ctx, uuid, id, at)
}

func (n *testNode) prepareInBackground(ctx context.Context, claim *resourceapi.ResourceClaim) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := n.Prepare(ctx, claim)
		result <- err
	}()
	return result
}

func TestHangingGPUDoesNotBlockTheOthers(t *testing.T) {
	// The second claim also has a device on GPU 1, which must stay usable for other claims.
	for _, devices := range [][]string{{mig1g}, {gpu1MIG3g, mig1g}} {
		t.Run(fmt.Sprint(devices), func(t *testing.T) {
			n := newNode(t, threeH100s)
			gpu0 := n.hang(0)
			slow := claimFor("slow", devices...)
			result := n.prepareInBackground(t.Context(), slow)
			<-gpu0.hanging

			slice, whole := claimFor("slice", gpu1MIG1g), claimFor("whole", "gpu-2")
			n.prepare(slice)
			n.prepare(whole)
			n.unprepare(slice, whole)
			if _, exists := n.layout()["1:1g.10gb@6"]; exists {
				t.Error("the instance on GPU 1 was not destroyed")
			}
			gpu2 := n.Snapshot().Machine.GPUs[2].UUID
			n.conditions.Faults = health.Faults{gpu2: {{Reason: v1alpha1.FaultXID, XID: 79, Message: "XID 79"}}}
			n.Observe(t.Context(), n.conditions)
			n.wantRefusal(whole, "XID 79")
			if snapshot := n.Snapshot(); len(snapshot.Claims) > 0 || len(snapshot.Busy) != 1 {
				t.Errorf("got claims %v and busy %v; a claim in progress must block a handover, but is not prepared",
					snapshot.Claims, snapshot.Busy)
			}

			gpu0.resume()
			n.must(<-result)
			n.unprepare(slow)
			n.wantNothingLeft()
		})
	}
}

func (n *testNode) eventually(what string, condition func() bool) {
	n.t.Helper()
	err := wait.PollUntilContextTimeout(n.t.Context(), time.Millisecond, time.Minute, true,
		func(context.Context) (bool, error) { return condition(), nil })
	if err != nil {
		n.t.Fatalf("waiting until %s: %v", what, err)
	}
}

func TestHangingCleanupDoesNotBlockTheOthers(t *testing.T) {
	n := newNode(t, twoH100s)
	claim := claimFor("both", mig1g, gpu1MIG1g)
	n.prepare(claim)
	gpu0 := n.hang(0)

	// Unprepare stops waiting for GPU 0 when its time is up, and the pod can end.
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-gpu0.hanging
		cancel()
	}()
	n.must(n.Unprepare(ctx, refOf(claim)))
	n.wantEvent("MIGCleanupDelayed")

	n.eventually("only GPU 0 is left to clean up", func() bool {
		n.Observe(t.Context(), n.conditions)
		return slices.Equal(n.Snapshot().Busy, []string{"the removal of MIG changes from " + gpu0.uuid})
	})
	<-gpu0.hanging
	n.wantLayout("0:mig", "0:1g.10gb@6")
	if len(gpu0.hanging) > 0 {
		t.Error("more than one cleanup is waiting for GPU 0")
	}
	if !n.offers("gpu-0-mig-3g40gb-9-4") { // It overlaps that instance.
		t.Error("the instance that is being destroyed looks fixed")
	}

	// The next user of the placement waits for the cleanup, and gets a new instance.
	old, next := n.layout()["0:1g.10gb@6"], claimFor("next", mig1g)
	result := n.prepareInBackground(t.Context(), next)
	gpu0.resume()
	n.must(<-result)
	if got := n.layout()["0:1g.10gb@6"]; got == old {
		t.Errorf("the next claim was given the earlier claim's instance %s", got)
	}
	n.unprepare(next)
	n.wantNothingLeft()
}

func TestHardwareIsTakenFromAHangingCall(t *testing.T) {
	n := newNode(t, twoH100s)
	gpu0 := n.hang(0)
	result := n.prepareInBackground(t.Context(), claimFor("a", mig1g))
	<-gpu0.hanging

	observed := make(chan struct{})
	go func() {
		defer close(observed)
		n.Observe(t.Context(), Conditions{Inventory: n.conditions.Inventory})
	}()
	n.eventually("Observe waits for the call", n.clock.HasWaiters)
	n.clock.Step(drainTimeout)
	<-observed
	if err := <-result; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the call to be canceled", err)
	}
	gpu0.resume()
	n.observe()
	n.wantNothingLeft()
}

func TestConcurrentClaimsCannotBothPassTheGuard(t *testing.T) {
	for name, test := range map[string]struct {
		devices []string
		want    int
	}{
		"one GPU":                  {[]string{"gpu-0"}, 1},
		"shares":                   {[]string{"gpu-0=30Gi"}, 2},
		"overlapping slices":       {[]string{mig1g, "gpu-0-mig-3g40gb-9-4", "gpu-0"}, 1},
		"two GPUs in either order": {[]string{mig1g + " " + gpu1MIG1g, gpu1MIG3g + " " + mig3g}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, twoH100s)
			var claims []*resourceapi.ResourceClaim
			var results []<-chan error
			for i := range 12 {
				claims = append(claims, claimFor(fmt.Sprint(i), strings.Fields(test.devices[i%len(test.devices)])...))
				results = append(results, n.prepareInBackground(t.Context(), claims[i]))
			}
			got := 0
			for _, result := range results {
				n.Observe(t.Context(), n.conditions)
				if <-result == nil {
					got++
				}
			}
			if got != test.want {
				t.Errorf("%d claims were prepared, want %d", got, test.want)
			}
			n.unprepare(claims...)
			n.wantNothingLeft()
		})
	}
}
