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
	"github.com/gpupack/gpupack/internal/workload"
)

// How long a problem must last before its pod is evicted.
const (
	// cacheLagDelay is longer than any lag between the informers, or between an agent and the API.
	cacheLagDelay = 30 * time.Second
	// agentAbsentDelay is longer than an agent's restart, or the gap between its old pod and its new one.
	agentAbsentDelay = 90 * time.Second
	// agentStartingDelay applies while an agent's new pod is starting, as it may be pulling its image.
	agentStartingDelay = 10 * time.Minute
)

// What the kubelet's device manager puts in a waiting container's message.
const (
	messageNoDevices   = "no devices found allocated in local cache"
	messageNoEndpoint  = "endpoint not found in cache for a registered resource: " + schema.ResourcePrefix
	messagePreStartRPC = "device plugin PreStartContainer rpc failed"
)

// evictUnstartable evicts a pod that cannot start, if a replacement would not have the same problem. A
// pod that waits for anything else, such as its image or a bad config, is left to its owner.
func (s *nodeSync) evictUnstartable(ctx context.Context, pod *corev1.Pod) {
	if s.status.mode == v1alpha1.ModeDevicePlugin {
		s.checkContainers(ctx, pod)
	}
	if s.listers.claims != nil && !hasStarted(pod) {
		s.checkClaims(ctx, pod)
	}
}

func (s *nodeSync) checkContainers(ctx context.Context, pod *corev1.Pod) {
	waitsWith := func(text string) bool {
		return anyContainer(pod, func(state *corev1.ContainerState) bool {
			return state.Waiting != nil && strings.Contains(state.Waiting.Message, text)
		})
	}
	switch {
	case waitsWith(schema.MessageGivenTwice) && s.isDoubleAllocated(pod):
		const why = "the kubelet gave its GPU to another pod too"
		s.evictAfter(ctx, cacheLagDelay, unstartable(pod, reasonGivenTwice, why))
	case waitsWith(messageNoDevices) && waitsWith("resource "+schema.ResourcePrefix):
		s.evictAfter(ctx, cacheLagDelay, unstartable(pod, reasonNoDevices, "the kubelet has no record of its GPUs"))
	case (waitsWith(messageNoEndpoint) || waitsWith(messagePreStartRPC) && hasGPULimit(pod)) && s.agentIsGone():
		s.evictNotServed(ctx, pod, "the node's device plugin is not running")
	}
}

func hasGPULimit(pod *corev1.Pod) bool {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for name := range c.Resources.Limits {
			if mayBeGPUResource(name) {
				return true
			}
		}
	}
	return false
}

// isDoubleAllocated reports whether another pod that is not terminating has one of this pod's devices.
// If two pods wait for each other, evicting the first therefore spares the second.
func (s *nodeSync) isDoubleAllocated(pod *corev1.Pod) bool {
	return slices.ContainsFunc(s.status.doubleAllocations, func(uids []types.UID) bool {
		return slices.Contains(uids, pod.UID) && slices.ContainsFunc(s.pods, func(other *corev1.Pod) bool {
			return other.UID != pod.UID && slices.Contains(uids, other.UID) && !s.isTerminating(other)
		})
	})
}

func (s *nodeSync) checkClaims(ctx context.Context, pod *corev1.Pod) {
	if r, found := s.checkExtendedResourceClaim(pod); found {
		s.evictAfter(ctx, cacheLagDelay, r)
		return
	}
	for _, claim := range s.listers.claimsOf(pod) {
		if s.devices().inUse.Has(claim.UID) || isPublishedByNVIDIA(s.devices().Pool) {
			continue
		}
		switch device, obstacle := s.devices().CheckClaim(claim); {
		case obstacle == clusterstate.Tainted:
			s.evictAfter(ctx, cacheLagDelay, unstartable(pod, reasonWithdrawn, "its device "+device+" is withdrawn"))
		case obstacle == clusterstate.Overbooked:
			why := "other pods leave it no room on its device " + device
			s.evictAfter(ctx, cacheLagDelay, unstartable(pod, reasonOverbooked, why))
		case s.status.mode == v1alpha1.ModeDRA && s.agentIsGone():
			s.evictNotServed(ctx, pod, "the node's DRA driver is not running")
		// A draining driver has withdrawn its slices, but still prepares what was allocated.
		case obstacle == clusterstate.Unpublished && !s.isDrainingDRA():
			s.evictNotServed(ctx, pod, "the node no longer offers its device "+device)
		}
	}
}

func (s *nodeSync) isDrainingDRA() bool {
	return s.status.mode == v1alpha1.ModeDRA && s.status.notReady.Reason == v1alpha1.ReasonDraining
}

// checkExtendedResourceClaim checks the claim that a scheduler made for the pod's GPU limits. It returns
// an eviction request if the pod cannot start with that claim.
func (s *nodeSync) checkExtendedResourceClaim(pod *corev1.Pod) (evict.Request, bool) {
	status := pod.Status.ExtendedResourceClaimStatus
	if status == nil {
		return evict.Request{}, false
	}
	i := slices.IndexFunc(status.RequestMappings, func(m corev1.ContainerExtendedResourceRequest) bool {
		return mayBeGPUResource(corev1.ResourceName(m.ResourceName))
	})
	if i < 0 {
		return evict.Request{}, false
	}
	name := corev1.ResourceName(status.RequestMappings[i].ResourceName)
	switch claim := s.listers.claim(pod.Namespace, status.ResourceClaimName); {
	// A failed binding deletes the claim, but its name cannot be removed from the pod's status.
	case claim == nil || claim.Status.Allocation == nil:
		why := fmt.Sprintf("the claim that was made for its %s limit is gone", name)
		return unstartable(pod, reasonStaleClaim, why), true
	// The kubelet counts the limit against the device plugin's GPUs. When it restarts, it may fail a running
	// pod because the node looks overcommitted.
	case s.status.mode == v1alpha1.ModeDevicePlugin &&
		workload.IsNVIDIAResource(name) && len(s.listers.claimsOf(pod)) > 0:
		why := fmt.Sprintf("its %s limit was allocated through DRA, but the device plugin now owns the node", name)
		r := unstartable(pod, reasonStrandedLimit, why)
		r.EvenIfBare = true
		return r, true
	}
	return evict.Request{}, false
}

// mayBeGPUResource reports whether a resource could stand for GPUs: any name that a config can give
// them, or the implicit name of their DeviceClasses.
func mayBeGPUResource(name corev1.ResourceName) bool {
	class, implicit := strings.CutPrefix(string(name), resourceapi.ResourceDeviceClassPrefix)
	return workload.IsNVIDIAResource(name) || implicit && (class == schema.ClassGPU || class == schema.ClassMIG)
}

func unstartable(pod *corev1.Pod, reason, why string) evict.Request {
	return evict.Request{Pod: pod, Reason: reason, Message: "it cannot start: " + why, MayRecur: true}
}

// evictNotServed evicts a pod that waits for an absent agent. The longer timer always runs, so that an
// agent that never finishes starting cannot keep the pod for ever.
func (s *nodeSync) evictNotServed(ctx context.Context, pod *corev1.Pod, why string) {
	r := unstartable(pod, reasonNotServed, why)
	if !s.agentIsStarting() {
		s.evictAfter(ctx, agentAbsentDelay, r)
	}
	s.evictAfter(ctx, agentStartingDelay, r)
}

func (s *nodeSync) evictAfter(ctx context.Context, delay time.Duration, r evict.Request) {
	if !s.isTerminating(r.Pod) {
		key := problem{r.Pod.UID, fmt.Sprint(r.Reason, " for ", delay)}
		s.actAfter(key, delay, maxEvictionBackoff, func() { s.evict(ctx, r) })
	}
}
