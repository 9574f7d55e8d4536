package apicluster

import (
	"fmt"
	"maps"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// stallLimit ends a wait during which no pod has been decided for that long.
const stallLimit = 3 * time.Minute

// Watcher notes each decision on a pod as it is made.
type Watcher struct {
	progress chan struct{}

	mutex sync.Mutex
	// outcomes is by name, and keeps pods that have been deleted.
	outcomes map[string]Outcome
}

// NewWatcher watches the pods until the test ends.
func (c *Cluster) NewWatcher() *Watcher {
	c.tb.Helper()
	w := &Watcher{progress: make(chan struct{}, 1), outcomes: map[string]Outcome{}}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(c.protobuf().CoreV1().RESTClient(),
			"pods", Namespace, fields.Everything()),
		ObjectType: &corev1.Pod{},
		Handler:    cache.ResourceEventHandlerFuncs{AddFunc: w.note, UpdateFunc: func(_, object any) { w.note(object) }},
	})
	go informer.RunWithContext(c.tb.Context())
	cache.WaitForCacheSync(c.tb.Context().Done(), informer.HasSynced)
	return w
}

func (w *Watcher) note(object any) {
	pod, isPod := object.(*corev1.Pod)
	if !isPod {
		return
	}
	outcome, decided := outcomeOf(pod)
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if !decided || w.outcomes[pod.Name].Bound() {
		return
	}
	w.outcomes[pod.Name] = outcome
	select {
	case w.progress <- struct{}{}:
	default:
	}
}

// Outcome returns the last decision on a pod, which is zero if there is none.
func (w *Watcher) Outcome(name string) Outcome {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.outcomes[name]
}

// Wait reports whether the outcomes of all the named pods become final within a time limit.
func (w *Watcher) Wait(names []string, final func(Outcome) bool, limit time.Duration) bool {
	timeout := time.After(limit)
	for _, name := range names {
		for !final(w.Outcome(name)) {
			select {
			case <-w.progress:
			case <-timeout:
				return false
			}
		}
	}
	return true
}

func (w *Watcher) decided() int {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return len(w.outcomes)
}

// Watch starts watching the pods. The function that it returns waits until count pods are bound or
// marked unschedulable, and returns their outcomes by name.
func (c *Cluster) Watch(count int) (wait func() map[string]Outcome) {
	c.tb.Helper()
	w := c.NewWatcher()
	return func() map[string]Outcome {
		c.tb.Helper()
		for w.decided() < count {
			select {
			case <-w.progress:
			case <-time.After(stallLimit):
				c.Must(fmt.Errorf("only %d of %d pods were decided", w.decided(), count))
			}
		}
		w.mutex.Lock()
		defer w.mutex.Unlock()
		return maps.Clone(w.outcomes)
	}
}

// protobuf returns a client that uses protobuf, so that decoding takes little CPU from the scheduler under test.
func (c *Cluster) protobuf() kubernetes.Interface {
	config := rest.CopyConfig(c.Config)
	config.ContentType = runtime.ContentTypeProtobuf
	kube, err := kubernetes.NewForConfig(config)
	c.Must(err)
	return kube
}
