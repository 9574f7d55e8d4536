package scorer

import (
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// podsByUID is the form in which the queue takes pods to activate.
type podsByUID = map[string]*corev1.Pod

// rejectedPods remembers the pods for which Filter rejected each node because its agent
// offers less than Kubernetes does, or for a nominated pod, and those that wait for a place on it.
// The queue gets no event when that ends.
type rejectedPods struct {
	mutex sync.Mutex
	pods  podsByUID
	// nodes has the same keys as pods.
	nodes map[string]sets.Set[string]
}

func newRejectedPods() *rejectedPods {
	return &rejectedPods{pods: podsByUID{}, nodes: map[string]sets.Set[string]{}}
}

func (r *rejectedPods) add(node string, pod *corev1.Pod) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	uid := string(pod.UID)
	if r.nodes[uid] == nil {
		r.nodes[uid] = sets.New[string]()
	}
	r.pods[uid] = pod
	r.nodes[uid].Insert(node)
}

// take returns a node's pods, and forgets them for all nodes. Their next attempt adds those that still reject them.
func (r *rejectedPods) take(node string) podsByUID {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	taken := podsByUID{}
	for uid, nodes := range r.nodes {
		if nodes.Has(node) {
			taken[uid] = r.pods[uid]
			delete(r.pods, uid)
			delete(r.nodes, uid)
		}
	}
	return taken
}
