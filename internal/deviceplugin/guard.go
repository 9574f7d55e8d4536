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
	// guardTimeout is shorter than the kubelet's timeout, so that the pod's Event
	// has our reason. The kubelet then tries again.
	guardTimeout  = (pluginapi.KubeletPreStartContainerRPCTimeoutInSecs - 5) * time.Second
	guardInterval = 500 * time.Millisecond
	// startLimit is how long the kubelet gives the runtime, by default, to create
	// a container and then to start it.
	startLimit = 4 * time.Minute
)

// These errors end up in a tenant's Events, so they do not name the other pod.
var (
	errHeldByDeletedPod = errors.New(
		"a GPU is still in use by a pod that the kubelet has forgotten, as after a forced deletion; " +
			"this container starts when that pod has ended")
	errGivenTwice = errors.New(schema.MessageGivenTwice + "; this container starts when the other has ended")
)

// guard keeps a container from starting on a GPU that another pod's container still has. The kubelet calls
// PreStartContainer before each start, but passes only the device IDs, so the guard cannot tell which pod asks.
type guard struct {
	holders *holders.Tracker
	clock   clock.PassiveClock

	mutex sync.Mutex
	// starting has, by UUID, when the guard last admitted a container. For any
	// other device, an earlier process may have admitted one as late as created.
	starting map[string]time.Time
	created  time.Time
	// suspended is set while another process of the plugin may be admitting containers.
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
	// lastErr tells the user more than the timeout would.
	_ = wait.PollUntilContextTimeout(ctx, guardInterval, guardTimeout, true, func(ctx context.Context) (bool, error) {
		conflicting, lastErr = g.admit(ctx, machine, resource, ids)
		return lastErr == nil, nil
	})
	if lastErr != nil {
		klog.FromContext(ctx).Error(lastErr, "Not starting a container yet",
			"devices", ids, "holders", fmt.Sprint(conflicting))
	}
	return lastErr
}

// admit decides whether a container may start with the devices now. If not, it returns the pods that conflict.
func (g *guard) admit(
	ctx context.Context, machine *gpu.Machine, resource corev1.ResourceName, ids []string,
) ([]holders.Pod, error) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	pods, err := g.holders.Verified(ctx)
	if err != nil {
		return nil, err
	}
	overlaps := func(held holders.Device) bool {
		return slices.ContainsFunc(ids, func(id string) bool { return conflicts(machine, held.ID, id) })
	}
	requested := func(held holders.Device) bool { return held.Resource == resource && slices.Contains(ids, held.ID) }
	conflicting := slices.DeleteFunc(slices.Clone(pods), func(pod holders.Pod) bool {
		return !slices.ContainsFunc(pod.Devices, overlaps)
	})

	switch {
	case slices.ContainsFunc(conflicting, func(pod holders.Pod) bool { return !pod.Allocated }):
		return conflicting, errHeldByDeletedPod
	case len(conflicting) == 0:
		// The devices are time-sliced replicas, which conflict with no pod's.
	case len(conflicting) == 1 && slices.ContainsFunc(conflicting[0].Devices, requested) &&
		!g.holders.GivenTwice(overlaps):
		// The devices' only holder is the pod that asks.
	case g.suspended, g.mayBeStarting(conflicting, overlaps), g.holders.AnyRuns(conflicting, overlaps):
		// Several pods were given the devices and any of them may be asking, so one container runs at a time.
		return conflicting, errGivenTwice
	}
	for _, id := range ids {
		uuid, _ := splitID(id)
		g.starting[uuid] = g.clock.Now()
	}
	return nil, nil
}

// mayBeStarting reports whether a container that was admitted to a matching device may not have a process yet.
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
