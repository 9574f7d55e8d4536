package scorer

import (
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	corev1 "k8s.io/api/core/v1"
)

// queueIf returns a queueing hint that requeues a pod if helps is true of the event's
// objects. The old one is nil for an addition, and the current one for a deletion.
func queueIf[T any](helps func(pod *corev1.Pod, old, current *T) bool) fwk.QueueingHintFn {
	return func(_ klog.Logger, pod *corev1.Pod, oldObject, newObject any) (fwk.QueueingHint, error) {
		old, current := objectAs[T](oldObject), objectAs[T](newObject)
		// An event that cannot be read may have helped.
		if old == nil && current == nil || helps(pod, old, current) {
			return fwk.Queue, nil
		}
		return fwk.QueueSkip, nil
	}
}

// objectAs returns an event's object, or nil if there is none of that type.
func objectAs[T any](object any) *T {
	if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = tombstone.Obj
	}
	typed, _ := object.(*T)
	return typed
}
