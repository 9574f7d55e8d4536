package evict

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record/util"
	"k8s.io/klog/v2"
)

// The reasons of the Events on pods.
const (
	EventEvicted    = "GPUPodEvicted"
	EventDryRun     = "GPUPodWouldBeEvicted"
	EventNotEvicted = "GPUPodNotEvicted"
)

// recordEvent logs an outcome and creates its Event. It calls the API directly because a broadcaster is
// asynchronous, and kubectl gpu exits right after it has evicted. A failure is only logged.
func (e *Evictor) recordEvent(ctx context.Context, r Request, outcome Outcome) {
	var reason, message string
	switch outcome.Result {
	case Evicted:
		reason, message = EventEvicted, "Evicted because "+r.Message
	case DryRun:
		reason, message = EventDryRun, "Dry run: this pod would be evicted because "+r.Message
	default:
		reason = EventNotEvicted
		message = fmt.Sprintf("This pod should be replaced because %s. It was not evicted: %s",
			r.Message, outcome.Detail)
	}
	logger, pod, now := klog.FromContext(ctx), r.Pod, metav1.NewTime(e.opts.Clock.Now())
	logger.Info("Eviction", "pod", klog.KObj(pod), "node", pod.Spec.NodeName,
		"reason", r.Reason, "result", outcome.Result, "message", message)

	event := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: util.GenerateEventName(pod.Name, now.UnixNano()),
		},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
		},
		Type: corev1.EventTypeWarning, Reason: reason, Message: message,
		Source:         corev1.EventSource{Component: e.opts.Component},
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	if _, err := e.client.CoreV1().Events(pod.Namespace).Create(ctx, event, metav1.CreateOptions{}); err != nil {
		logger.Error(err, "Cannot write the Event of an eviction", "pod", klog.KObj(pod))
	}
}
