package recovery

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// linkWindow is how long after its binding a pod may be evicted for unlinked GPUs. Later it would lose
// too much work.
const linkWindow = 5 * time.Minute

// checkLinks handles a pod that needs NVLink but was given unlinked GPUs by the kubelet. Only the links
// that the GPUs had when the pod was first seen with them count, so a link that fails later evicts
// nothing. Pods bound before this leader started are skipped, because those links are unknown.
func (s *nodeSync) checkLinks(ctx context.Context, pod *corev1.Pod) {
	needed := workload.NeedsNVLink(pod)
	bound := boundAt(pod)
	if !needed || s.now.Sub(bound) > linkWindow || bound.Before(s.leadingSince.Truncate(time.Second)) {
		return
	}
	pods := s.status.multiGPUPods
	i := slices.IndexFunc(pods, func(p multiGPUPod) bool { return p.pod == pod.UID })
	// Wait until all containers have their GPUs, since a further GPU may connect the others.
	complete := i >= 0 && pods[i].gpus.Len() >= workload.LongRunningGPUCount(pod)
	linked, seen := s.last.linked[pod.UID]
	if !seen && !complete {
		return
	}
	if !seen {
		linked = pods[i].linked
	}
	if s.next.linked == nil {
		s.next.linked = map[types.UID]bool{}
	}
	s.next.linked[pod.UID] = linked
	if linked || !complete || pods[i].linked {
		return
	}

	what := fmt.Sprintf("kubelet of %s chose GPUs %v, which are not NVLinked as %s asks",
		s.name, slices.Collect(pods[i].gpus.All()), schema.AnnotationLinks)
	if !seen {
		s.events.Eventf(pod, corev1.EventTypeWarning, reasonNotNVLinked, "The %s; a new pod may get a linked set", what)
	}
	// Evicting helps only our scheduler's pods: another would not look for linked GPUs for the replacement.
	if s.opts.UnstartablePods && pod.Spec.SchedulerName == schema.SchedulerName {
		s.evictAfter(ctx, cacheLagDelay,
			evict.Request{Pod: pod, Reason: reasonNotNVLinked, Message: "the " + what, MayRecur: true})
	}
}
