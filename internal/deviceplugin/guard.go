package deviceplugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// guardTimeout ends before the kubelet's own wait, so that the pod's Event
	// gives our reason. The kubelet then tries again.
	guardTimeout  = (pluginapi.KubeletPreStartContainerRPCTimeoutInSecs - 5) * time.Second
	guardInterval = 500 * time.Millisecond
	// startLimit is how long the kubelet gives the runtime, by default, to create
	// a container and then to start it.
	startLimit = 4 * time.Minute
)

// These go to a tenant, so they do not name the other pod.
var (
	errHeldByDeletedPod = errors.New("a GPU is still in use by a pod that the kubelet has forgotten, as after a forced deletion; " +
		"this container starts when that pod has ended")
	errGivenTwice = errors.New(schema.MessageGivenTwice + "; this container starts when the other has ended")
)

// guard keeps a container from starting on a GPU that another pod's still has.
// The kubelet asks before each start, but gives only the device IDs.
type guard struct {
	holders *holders.Tracker
	clock   clock.PassiveClock

	mutex sync.Mutex
	// starting has, by UUID, when a container was last let through. For any other
	// device, an earlier process may have let one through until this one was created.
	starting map[string]time.Time
	created  time.Time
	// suspended is set while another process may be letting containers through.
	suspended bool
}

func newGuard(tracker *holders.Tracker, clock clock.PassiveClock) *guard {
	return &guard{holders: tracker, clock: clock, starting: map[string]time.Time{}, created: clock.Now()}
}

// suspend keeps the guard from choosing among pods that were given one GPU, since
// another process's guard may choose too.
func (g *guard) suspend() {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.suspended = true
}

// resume ends a suspension as if the guard were new.
func (g *guard) resume() {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	if g.suspended {
		g.suspended, g.created = false, g.clock.Now()
		clear(g.starting)
	}
}

// await returns nil as soon as a container may start with the devices.
func (g *guard) await(ctx context.Context, machine *gpu.Machine, resource corev1.ResourceName, ids []string) error {
	var (
		conflicting []holders.Pod
		lastErr     error
	)
	// The refusal says more than the timeout would.
	_ = wait.PollUntilContextTimeout(ctx, guardInterval, guardTimeout, true, func(ctx context.Context) (bool, error) {
		conflicting, lastErr = g.admit(ctx, machine, resource, ids)
		return lastErr == nil, nil
	})
	if lastErr != nil {
		klog.FromContext(ctx).Error(lastErr, "Holding a container back", "devices", ids, "holders", fmt.Sprint(conflicting))
	}
	return lastErr
}

// admit lets one container through, or returns the pods that share its devices.
func (g *guard) admit(ctx context.Context, machine *gpu.Machine, resource corev1.ResourceName, ids []string) ([]holders.Pod, error) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	pods, err := g.holders.Verified(ctx)
	if err != nil {
		return nil, err
	}
	conflictsWithRequest := func(held holders.Device) bool {
		return slices.ContainsFunc(ids, func(id string) bool { return conflicts(machine, held.ID, id) })
	}
	requested := func(held holders.Device) bool { return held.Resource == resource && slices.Contains(ids, held.ID) }
	conflicting := slices.DeleteFunc(slices.Clone(pods), func(pod holders.Pod) bool { return !slices.ContainsFunc(pod.Devices, conflictsWithRequest) })

	switch {
	case slices.ContainsFunc(conflicting, func(pod holders.Pod) bool { return !pod.Allocated }):
		return conflicting, errHeldByDeletedPod
	case len(conflicting) == 0:
		// The devices are shared.
	case len(conflicting) == 1 && slices.ContainsFunc(conflicting[0].Devices, requested) && !g.holders.GivenTwice(conflictsWithRequest):
		// Their one holder is the pod that asks.
	case g.suspended, g.mayBeStarting(conflicting, conflictsWithRequest), g.holders.AnyRuns(conflicting, conflictsWithRequest):
		// Any of the pods may be asking, so they take turns.
		return conflicting, errGivenTwice
	}
	for _, id := range ids {
		uuid, _ := splitID(id)
		g.starting[uuid] = g.clock.Now()
	}
	return nil, nil
}

// mayBeStarting reports whether a container that was let through may be yet to run.
func (g *guard) mayBeStarting(pods []holders.Pod, match func(holders.Device) bool) bool {
	for _, pod := range pods {
		for _, device := range pod.Devices {
			uuid, _ := splitID(device.ID)
			since, ok := g.starting[uuid]
			if !ok {
				since = g.created
			}
			if match(device) && g.clock.Since(since) < startLimit {
				return true
			}
		}
	}
	return false
}
