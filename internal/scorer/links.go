package scorer

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// reasonUnlinked follows a count in the pod's FailedScheduling Event.
const reasonUnlinked = "node(s) had no free NVLinked set of GPUs, which " + schema.AnnotationLinks + " requires"

// waitingIndex finds the unscheduled pods that need NVLink.
const waitingIndex = "gpupack-waiting-for-nvlink"

// linksAnnotationEvent wakes a pod whose owner has given up on NVLink.
var linksAnnotationEvent = fwk.ClusterEventWithHint{
	Event:          fwk.ClusterEvent{Resource: fwk.TargetPod, ActionType: fwk.Update},
	QueueingHintFn: annotationChanged[corev1.Pod](schema.AnnotationLinks),
}

// EventsToRegister lists what can free GPUs, or a claim that is on a withdrawn one.
// A linkWatcher and the refusals add changes of GPUNodes.
func (*packPlugin) EventsToRegister(context.Context) ([]fwk.ClusterEventWithHint, error) {
	return []fwk.ClusterEventWithHint{
		{Event: fwk.ClusterEvent{Resource: fwk.AssignedPod, ActionType: fwk.Delete}, QueueingHintFn: queueIf(freedGPUs)},
		{Event: fwk.ClusterEvent{Resource: fwk.Node, ActionType: fwk.Add | fwk.UpdateNodeAllocatable}},
		{Event: fwk.ClusterEvent{Resource: fwk.ResourceSlice, ActionType: fwk.Add | fwk.Update}},
		linksAnnotationEvent,
		claimReplacedEvent,
		claimLeftEvent,
	}, nil
}

func freedGPUs(_, deleted, _ *corev1.Pod) bool {
	return deleted == nil || cluster.LastingGPUs(deleted) > 0 || len(deleted.Spec.InitContainers) > 0
}

// linkWatcher wakes the pods that need NVLink when a GPUNode changes.
type linkWatcher struct {
	logger klog.Logger
	handle fwk.Handle
	pods   cache.Indexer
}

func newLinkWatcher(logger klog.Logger, handle fwk.Handle) (*linkWatcher, error) {
	pods := handle.SharedInformerFactory().Core().V1().Pods().Informer()
	err := pods.AddIndexers(cache.Indexers{waitingIndex: func(object any) ([]string, error) {
		if pod, ok := object.(*corev1.Pod); ok && pod.Spec.NodeName == "" && needsNVLink(pod) {
			return []string{waitingIndex}, nil
		}
		return nil, nil
	}})
	return &linkWatcher{logger: logger, handle: handle, pods: pods.GetIndexer()}, err
}

func needsNVLink(pod *corev1.Pod) bool {
	needed, _ := cluster.NeedsNVLink(pod) // A bad value asks for nothing.
	return needed
}

// reportChanged retries the waiting pods for which the node now has a linked set.
// Activating skips their back-off, so a change that cannot help them wakes nobody.
// Claims that end are events of their own, and are not in the report.
func (w *linkWatcher) reportChanged(old, report *cluster.Report, mispredicted bool) {
	objects, err := w.pods.ByIndex(waitingIndex, waitingIndex)
	if err != nil {
		w.logger.Error(err, "Cannot list the pods that wait for NVLink")
		return
	}
	surprising := mispredicted || !report.OffersAlike(old)
	helps := map[int]bool{}
	waiting := map[string]*corev1.Pod{}
	for _, object := range objects {
		pod, ok := object.(*corev1.Pod)
		if !ok {
			continue
		}
		// A pod with claims needs at least a pair.
		size := max(cluster.LastingGPUs(pod), 2)
		if _, known := helps[size]; !known {
			helps[size] = report.HasIdleNVLinked(size) && (surprising || !old.HasIdleNVLinked(size))
		}
		if helps[size] {
			waiting[string(pod.UID)] = pod
		}
	}
	if len(waiting) > 0 {
		w.handle.Activate(w.logger, waiting)
	}
}
