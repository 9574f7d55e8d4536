package recovery

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// deadGPUDelay gives a mass failure time to become visible before the first eviction.
	deadGPUDelay = 20 * time.Second
	// gracePeriodCapSeconds is short enough that a replacement pod can start within two minutes of the fault.
	gracePeriodCapSeconds = 60

	eventPaused  = "GPURecoveryPaused"
	pausedFormat = "Evictions are paused for %s because %d GPUs of the cluster failed at about the same time"
)

// deadDevicesOf returns the dead devices that a pod holds or has been allocated.
func (s *nodeSync) deadDevicesOf(pod *corev1.Pod) []*deadDevice {
	var held []*deadDevice
	for i := range s.status.dead {
		if dead := &s.status.dead[i]; s.dependsOn(pod, dead) {
			held = append(held, dead)
		}
	}
	return held
}

// dependsOn reports whether a pod uses a dead device without tolerating that. It needs two sources. The
// claims' allocations lack device plugin pods and unpublished devices, and the agent's holders lack pods
// that have not started.
func (s *nodeSync) dependsOn(pod *corev1.Pod, dead *deadDevice) bool {
	var tolerating []string
	for _, claim := range s.listers.claimsOf(pod) {
		listed := slices.ContainsFunc(dead.holders, func(h v1alpha1.Holder) bool {
			return h.UID == pod.UID && h.Claim == claim.Name
		})
		for result := range clusterstate.GPUResults(claim) {
			onDead := listed
			if device := s.devices().Pool.DeviceOf(result); device != nil {
				onDead = s.devices().GPUs[device.GPU].UUID == dead.uuid && overlap(device.Placement, dead.placement)
			}
			switch {
			case !onDead:
			case tolerates(result, dead.taint):
				tolerating = append(tolerating, claim.Name)
			default:
				return true
			}
		}
	}
	return slices.ContainsFunc(dead.holders, func(h v1alpha1.Holder) bool {
		return h.UID == pod.UID && !slices.Contains(tolerating, h.Claim)
	})
}

// overlap reports whether a fault at one placement affects the other. The zero placement is the whole GPU.
func overlap(a, b gpu.Placement) bool {
	return a == gpu.Placement{} || b == gpu.Placement{} || a.Overlaps(b)
}

// tolerates reports whether a claim accepts the device despite the taint, by a toleration or by admin access.
func tolerates(result *resourceapi.DeviceRequestAllocationResult, taint resourceapi.DeviceTaint) bool {
	matches := func(t resourceapi.DeviceToleration) bool { return resourceclaim.ToleratesTaint(t, taint) }
	return !clusterstate.Holds(result) || slices.ContainsFunc(result.Tolerations, matches)
}

func (s *nodeSync) evictFromDeadDevice(ctx context.Context, pod *corev1.Pod, devices []*deadDevice) {
	for _, dead := range devices {
		if s.isTerminating(pod) {
			return
		}
		key := problem{pod.UID, dead.description}
		s.actAfter(key, deadGPUDelay, maxEvictionBackoff, func() {
			if together, mass := s.massFailures.check(dead.since); mass {
				s.recordPauseEvents(key, pod, dead, together)
				return
			}
			// Whatever put this pod on a GPU that was already dead may put its replacement there too.
			recurs := boundAt(pod).After(dead.since)
			s.evict(ctx, evict.Request{
				Pod: pod, Reason: reasonFailedGPU, Message: dead.description + " has failed", MayRecur: recurs,
				MaxGraceSeconds: maxGraceSeconds(pod),
			})
		})
	}
	// Keep the node's timer in syncs where no pod is due for a retry, or its Event would be written again.
	s.timerFor(problem{s.node.UID, eventPaused})
}

// maxGraceSeconds caps the grace period, since a program may hang on its dead GPU and a StatefulSet or a
// Job may not replace a pod until it has ended. A ReplicaSet replaces it at once, so needs no cap.
func maxGraceSeconds(pod *corev1.Pod) int64 {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "ReplicaSet" {
		return 0
	}
	return gracePeriodCapSeconds
}

func (s *nodeSync) recordPauseEvents(key problem, pod *corev1.Pod, dead *deadDevice, together int) {
	if t := s.timerFor(key); !t.eventRecorded {
		t.eventRecorded = true
		s.events.Eventf(pod, corev1.EventTypeWarning, eventPaused, pausedFormat, dead.description, together)
	}
	if t := s.timerFor(problem{s.node.UID, eventPaused}); !t.eventRecorded {
		t.eventRecorded = true
		s.events.Eventf(s.node, corev1.EventTypeWarning, eventPaused, pausedFormat, dead.description, together)
	}
}
