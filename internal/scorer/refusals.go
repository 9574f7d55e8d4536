package scorer

import (
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
)

// The reasons follow a count in the pod's FailedScheduling Event.
const (
	reasonUnserved  = "node(s) had no agent serving their GPUs (see kubectl get gpunodes)"
	reasonWithdrawn = "node(s) had too few healthy GPUs (see kubectl get gpunodes)"
)

// refusals remembers which pods each node turned away because its agent offers less
// than Kubernetes does. The queue hears of no event when that ends.
type refusals struct {
	activate func(map[string]*corev1.Pod)

	mutex  sync.Mutex
	byNode map[string]map[types.UID]*corev1.Pod
}

func newRefusals(logger klog.Logger, handle fwk.Handle) (*refusals, error) {
	r := &refusals{
		activate: func(pods map[string]*corev1.Pod) { handle.Activate(logger, pods) },
		byNode:   map[string]map[types.UID]*corev1.Pod{},
	}
	// A mere heartbeat counts, as it can show that another plugin has taken over.
	changed := func(object any) {
		if name, err := cache.DeletionHandlingObjectToName(object); err == nil {
			r.retry(name.Name)
		}
	}
	_, err := handle.SharedInformerFactory().Core().V1().Nodes().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		UpdateFunc: func(_, object any) { changed(object) },
		DeleteFunc: changed,
	})
	return r, err
}

func (r *refusals) add(node string, pod *corev1.Pod) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.byNode[node] == nil {
		r.byNode[node] = map[types.UID]*corev1.Pod{}
	}
	r.byNode[node][pod.UID] = pod
}

// retry has the pods that a node refused tried again.
func (r *refusals) retry(node string) {
	r.mutex.Lock()
	refused := r.byNode[node]
	delete(r.byNode, node)
	r.mutex.Unlock()
	if len(refused) == 0 {
		return
	}
	pods := make(map[string]*corev1.Pod, len(refused))
	for uid, pod := range refused {
		pods[string(uid)] = pod
	}
	r.activate(pods)
}
