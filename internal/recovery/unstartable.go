package recovery

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/schema"
)

// How long a cause must stand before its pod is evicted.
const (
	// settling outlasts any lag between the informers, and between agent and API.
	settling = 30 * time.Second
	// absence outlasts an agent's restart, and the gap between two of its pods.
	absence = 90 * time.Second
	// upgrade is for an agent's pod that is starting, and may be pulling its image.
	upgrade = 10 * time.Minute
)

// What the kubelet's device manager puts in a waiting container's message.
const (
	messageNoDevices   = "no devices found allocated in local cache"
	messageNoEndpoint  = "endpoint not found in cache for a registered resource: " + schema.ResourcePrefix
	messagePreStartRPC = "device plugin PreStartContainer rpc failed"
)

// evictUnstartable knows only causes that a new pod would be spared. Any other pod
// that waits, as for its image or a bad config, is left to its owner.
func (p *pass) evictUnstartable(ctx context.Context, pod *corev1.Pod) {
	if p.report.mode == v1alpha1.ModeDevicePlugin {
		p.checkContainers(ctx, pod)
	}
	if p.caches.claims != nil && !hasStarted(pod) {
		p.checkClaims(ctx, pod)
	}
}

func (p *pass) checkContainers(ctx context.Context, pod *corev1.Pod) {
	waitsWith := func(text string) bool {
		return anyContainer(pod, func(state *corev1.ContainerState) bool {
			return state.Waiting != nil && strings.Contains(state.Waiting.Message, text)
		})
	}
	switch {
	case waitsWith(schema.MessageGivenTwice) && p.hasRival(pod):
		p.evictAfter(ctx, settling, unstartable(pod, reasonGivenTwice, "the kubelet gave its GPU to another pod too"))
	case waitsWith(messageNoDevices) && waitsWith("resource "+schema.ResourcePrefix):
		p.evictAfter(ctx, settling, unstartable(pod, reasonNoDevices, "the kubelet has no record of its GPUs"))
	case (waitsWith(messageNoEndpoint) || waitsWith(messagePreStartRPC) && hasGPULimit(pod)) && p.agentIsGone():
		p.evictNotServed(ctx, pod, "the node's device plugin is not running")
	}
}

func hasGPULimit(pod *corev1.Pod) bool {
	return slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(c corev1.Container) bool {
		for name := range c.Resources.Limits {
			if mayBeGPUs(string(name)) {
				return true
			}
		}
		return false
	})
}

// hasRival reports whether a pod that stays has one of this pod's devices. Of two
// that wait for each other, the second so loses its cause when the first is evicted.
func (p *pass) hasRival(pod *corev1.Pod) bool {
	return slices.ContainsFunc(p.report.rivals, func(rivals []types.UID) bool {
		return slices.Contains(rivals, pod.UID) && slices.ContainsFunc(p.pods, func(other *corev1.Pod) bool {
			return other.UID != pod.UID && slices.Contains(rivals, other.UID) && !p.isLeaving(other)
		})
	})
}

func (p *pass) checkClaims(ctx context.Context, pod *corev1.Pod) {
	if r, found := p.checkLimitClaim(pod); found {
		p.evictAfter(ctx, settling, r)
		return
	}
	for _, claim := range p.caches.claimsOf(pod) {
		if p.devices().inUse.Has(claim.UID) || isNVIDIAs(p.devices().Pool) {
			continue
		}
		switch device, obstacle := p.devices().CheckClaim(claim); {
		case obstacle == clusterstate.Tainted:
			p.evictAfter(ctx, settling, unstartable(pod, reasonWithdrawn, "its device "+device+" is withdrawn"))
		case obstacle == clusterstate.Overbooked:
			p.evictAfter(ctx, settling, unstartable(pod, reasonOverbooked, "other pods leave it no room on its device "+device))
		case p.report.mode == v1alpha1.ModeDRA && p.agentIsGone():
			p.evictNotServed(ctx, pod, "the node's DRA driver is not running")
		// A draining driver has withdrawn its slices, but still prepares what was allocated.
		case obstacle == clusterstate.Unpublished && !p.isDrainingDRA():
			p.evictNotServed(ctx, pod, "the node no longer offers its device "+device)
		}
	}
}

func (p *pass) isDrainingDRA() bool {
	return p.report.mode == v1alpha1.ModeDRA && p.report.notReady.Reason == v1alpha1.ReasonDraining
}

// checkLimitClaim looks at the claim that a scheduler made for the pod's GPU limits.
func (p *pass) checkLimitClaim(pod *corev1.Pod) (evict.Request, bool) {
	status := pod.Status.ExtendedResourceClaimStatus
	if status == nil {
		return evict.Request{}, false
	}
	i := slices.IndexFunc(status.RequestMappings, func(m corev1.ContainerExtendedResourceRequest) bool { return mayBeGPUs(m.ResourceName) })
	if i < 0 {
		return evict.Request{}, false
	}
	name := status.RequestMappings[i].ResourceName
	switch claim := p.caches.claim(pod.Namespace, status.ResourceClaimName); {
	// A failed binding deletes the claim, but nobody can clear its name from the pod.
	case claim == nil || claim.Status.Allocation == nil:
		return unstartable(pod, reasonStaleClaim, fmt.Sprintf("the claim that was made for its %s limit is gone", name)), true
	// The kubelet counts the limit against the plugin's GPUs. When it restarts, it may
	// end a running pod to make the sum fit.
	case p.report.mode == v1alpha1.ModeDevicePlugin && strings.HasPrefix(name, schema.ResourcePrefix) && len(p.caches.claimsOf(pod)) > 0:
		r := unstartable(pod, reasonStrandedLimit, fmt.Sprintf("DRA was to serve its %s limit, and the device plugin now owns the node", name))
		r.EvenIfBare = true
		return r, true
	}
	return evict.Request{}, false
}

// mayBeGPUs includes every name that a config can give GPUs, and the names of their DeviceClasses.
func mayBeGPUs(name string) bool {
	class, implicit := strings.CutPrefix(name, resourceapi.ResourceDeviceClassPrefix)
	return strings.HasPrefix(name, schema.ResourcePrefix) || implicit && (class == schema.ClassGPU || class == schema.ClassMIG)
}

func unstartable(pod *corev1.Pod, reason, why string) evict.Request {
	return evict.Request{Pod: pod, Reason: reason, Message: "it cannot start: " + why, MayRecur: true}
}

// evictNotServed runs two timers, so that an agent which is for ever starting
// does not keep the pod for ever.
func (p *pass) evictNotServed(ctx context.Context, pod *corev1.Pod, why string) {
	r := unstartable(pod, reasonNotServed, why)
	if !p.agentIsStarting() {
		p.evictAfter(ctx, absence, r)
	}
	p.evictAfter(ctx, upgrade, r)
}

func (p *pass) evictAfter(ctx context.Context, patience time.Duration, r evict.Request) {
	if !p.isLeaving(r.Pod) {
		p.await(cause{r.Pod.UID, fmt.Sprint(r.Reason, " for ", patience)}, patience, longestEvictionRetry, func() { p.evict(ctx, r) })
	}
}
