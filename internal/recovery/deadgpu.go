package recovery

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// confirmation gives a mass failure the time to show before the first eviction.
	confirmation = 20 * time.Second
	// longestGraceSeconds leaves a replacement the rest of two minutes in which to start.
	longestGraceSeconds = 60

	eventPaused  = "GPURecoveryPaused"
	pausedFormat = "Evictions are paused for %s, as %d GPUs of the cluster failed at about the same time"
)

// deadDevicesOf returns the dead devices that a pod holds or has been allocated.
func (p *pass) deadDevicesOf(pod *corev1.Pod) []*deadDevice {
	var held []*deadDevice
	for i := range p.report.dead {
		if dead := &p.report.dead[i]; p.dependsOn(pod, dead) {
			held = append(held, dead)
		}
	}
	return held
}

// dependsOn reads both the allocations and the agent's list of holders. The first
// lack plugin pods and unpublished devices, and the second pods that have not started.
func (p *pass) dependsOn(pod *corev1.Pod, dead *deadDevice) bool {
	var consenting []string
	for _, claim := range p.caches.claimsOf(pod) {
		listed := slices.ContainsFunc(dead.holders, func(h v1alpha1.Holder) bool { return h.UID == pod.UID && h.Claim == claim.Name })
		for result := range clusterstate.GPUResults(claim) {
			onDead := listed
			if device := p.devices().Pool.DeviceOf(result); device != nil {
				onDead = p.devices().GPUs[device.GPU].UUID == dead.uuid && overlap(device.Placement, dead.placement)
			}
			switch {
			case !onDead:
			case consents(result, dead.taint):
				consenting = append(consenting, claim.Name)
			default:
				return true
			}
		}
	}
	return slices.ContainsFunc(dead.holders, func(h v1alpha1.Holder) bool { return h.UID == pod.UID && !slices.Contains(consenting, h.Claim) })
}

// overlap takes the zero placement for the whole GPU.
func overlap(a, b gpu.Placement) bool {
	return a == gpu.Placement{} || b == gpu.Placement{} || a.Overlaps(b)
}

// consents reports whether a claim wants the device even with that taint.
func consents(result *resourceapi.DeviceRequestAllocationResult, taint resourceapi.DeviceTaint) bool {
	return ptr.Deref(result.AdminAccess, false) ||
		slices.ContainsFunc(result.Tolerations, func(t resourceapi.DeviceToleration) bool { return resourceclaim.ToleratesTaint(t, taint) })
}

func (p *pass) evictFromDeadDevice(ctx context.Context, pod *corev1.Pod, devices []*deadDevice) {
	for _, dead := range devices {
		if p.isLeaving(pod) {
			return
		}
		held := cause{pod.UID, dead.description}
		p.await(held, confirmation, longestEvictionRetry, func() {
			if together, mass := p.brake.check(dead.since); mass {
				p.announcePause(held, pod, dead, together)
				return
			}
			// What sent this pod to a GPU that was already dead may send the next one there.
			recurs := boundAt(pod).After(dead.since)
			p.evict(ctx, evict.Request{
				Pod: pod, Reason: reasonFailedGPU, Message: dead.description + " has failed", MayRecur: recurs,
				MaxGraceSeconds: maxGraceSeconds(pod),
			})
		})
	}
	// The node's Event must be remembered between its pods' retries.
	p.timerOf(cause{p.node.UID, eventPaused})
}

// maxGraceSeconds bounds the wait for a program that hangs on its dead GPU. A ReplicaSet
// replaces a pod at once, but a StatefulSet or a Job may wait until it has ended.
func maxGraceSeconds(pod *corev1.Pod) int64 {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "ReplicaSet" {
		return 0
	}
	return longestGraceSeconds
}

func (p *pass) announcePause(held cause, pod *corev1.Pod, dead *deadDevice, together int) {
	if t := p.timerOf(held); !t.announced {
		t.announced = true
		p.events.Eventf(pod, corev1.EventTypeWarning, eventPaused, pausedFormat, dead.description, together)
	}
	if t := p.timerOf(cause{p.node.UID, eventPaused}); !t.announced {
		t.announced = true
		p.events.Eventf(p.node, corev1.EventTypeWarning, eventPaused, pausedFormat, dead.description, together)
	}
}
