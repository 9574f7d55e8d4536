package scorer

import (
	"sync"

	corev1 "k8s.io/api/core/v1"
)

// podsByUID is the form in which the queue takes pods to activate.
type podsByUID = map[string]*corev1.Pod

// rejectedPods remembers the pods for which Filter rejected each node because its agent
// offers less than Kubernetes does, or for a nominated pod, and those that wait for a place on it.
// The queue gets no event when that ends.
type rejectedPods struct {
	mutex  sync.Mutex
	byNode map[string]podsByUID
}

func newRejectedPods() *rejectedPods { return &rejectedPods{byNode: map[string]podsByUID{}} }

func (r *rejectedPods) add(node string, pod *corev1.Pod) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.byNode[node] == nil {
		r.byNode[node] = podsByUID{}
	}
	r.byNode[node][string(pod.UID)] = pod
}

// take returns a node's pods and forgets them.
func (r *rejectedPods) take(node string) podsByUID {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	pods := r.byNode[node]
	delete(r.byNode, node)
	return pods
}
