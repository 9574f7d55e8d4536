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

// linkWindow is how long after its binding a pod has done too little work to miss.
const linkWindow = 5 * time.Minute

// checkLinks acts on a pod that needs NVLink and got other GPUs from the kubelet.
// A pod is judged by the links that its GPUs had when it was first seen with them,
// so one that dies later evicts nothing. For a pod from before this leader's time,
// that is not known.
func (p *pass) checkLinks(ctx context.Context, pod *corev1.Pod) {
	needed := workload.NeedsNVLink(pod)
	bound := boundAt(pod)
	if !needed || p.now.Sub(bound) > linkWindow || bound.Before(p.leadingSince.Truncate(time.Second)) {
		return
	}
	i := slices.IndexFunc(p.report.sets, func(set heldSet) bool { return set.pod == pod.UID })
	// Until all containers have their GPUs, a missing one may join the rest.
	complete := i >= 0 && p.report.sets[i].gpus.Len() >= workload.LongRunningGPUCount(pod)
	linked, judged := p.last.linked[pod.UID]
	if !judged && !complete {
		return
	}
	if !judged {
		linked = p.report.sets[i].linked
	}
	if p.next.linked == nil {
		p.next.linked = map[types.UID]bool{}
	}
	p.next.linked[pod.UID] = linked
	if linked || !complete || p.report.sets[i].linked {
		return
	}

	what := fmt.Sprintf("kubelet of %s chose GPUs %v, which are not NVLinked as %s asks",
		p.name, slices.Collect(p.report.sets[i].gpus.All()), schema.AnnotationLinks)
	if !judged {
		p.events.Eventf(pod, corev1.EventTypeWarning, reasonNotNVLinked, "The %s; a new pod may get a linked set", what)
	}
	// Another scheduler would not look for a linked set the next time either.
	if p.opts.UnstartablePods && pod.Spec.SchedulerName == schema.SchedulerName {
		p.evictAfter(ctx, settling, evict.Request{Pod: pod, Reason: reasonNotNVLinked, Message: "the " + what, MayRecur: true})
	}
}
