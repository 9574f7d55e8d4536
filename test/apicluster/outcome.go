package apicluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/gpupack/gpupack/test/lab"
)

// stallLimit ends a wait during which no pod has been decided for that long.
const stallLimit = 3 * time.Minute

// Outcome is a scheduler's decision on a pod.
type Outcome struct {
	// Node is empty for a pod that is unschedulable, and Reason says why.
	Node, Reason string
	// At is when it was seen.
	At time.Time
}

func outcomeOf(pod *corev1.Pod) (Outcome, bool) {
	outcome := Outcome{Node: pod.Spec.NodeName, At: time.Now()}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
			outcome.Reason = c.Message
		}
	}
	return outcome, outcome.Node != "" || outcome.Reason != ""
}

// Place creates a pod and waits until it is bound or marked unschedulable.
func (c *Cluster) Place(pod *corev1.Pod) Outcome {
	c.tb.Helper()
	c.Create(pod)
	return c.wait(pod.Name, func(Outcome) bool { return true })
}

// WaitBound waits until a pod is bound, and returns its node.
func (c *Cluster) WaitBound(name string) string {
	c.tb.Helper()
	return c.wait(name, func(o Outcome) bool { return o.Node != "" }).Node
}

func (c *Cluster) wait(name string, final func(Outcome) bool) Outcome {
	c.tb.Helper()
	var outcome Outcome
	c.Must(lab.Poll(c.tb.Context(), "a decision on pod "+name, func(ctx context.Context) error {
		pod, err := c.Kube.CoreV1().Pods(Namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		var decided bool
		outcome, decided = outcomeOf(pod)
		if !decided || !final(outcome) {
			return errors.New("it is pending: " + outcome.Reason)
		}
		return nil
	}))
	return outcome
}

// Watch starts watching the pods. The function that it returns waits until count pods are bound or
// marked unschedulable, and returns their outcomes by name.
func (c *Cluster) Watch(count int) (wait func() map[string]Outcome) {
	c.tb.Helper()
	ctx, cancel := context.WithCancel(c.tb.Context())
	outcomes, progress, done := map[string]Outcome{}, make(chan struct{}, 1), make(chan struct{})
	note := func(object any) {
		pod, ok := object.(*corev1.Pod)
		if !ok || ctx.Err() != nil || outcomes[pod.Name].Node != "" {
			return
		}
		if outcome, decided := outcomeOf(pod); decided {
			outcomes[pod.Name] = outcome
			select {
			case progress <- struct{}{}:
			default:
			}
		}
		if len(outcomes) == count {
			cancel()
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(c.protobuf().CoreV1().RESTClient(),
			"pods", Namespace, fields.Everything()),
		ObjectType: &corev1.Pod{},
		Handler:    cache.ResourceEventHandlerFuncs{AddFunc: note, UpdateFunc: func(_, object any) { note(object) }},
	})
	go func() {
		defer close(done)
		informer.RunWithContext(ctx)
	}()
	cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)

	return func() map[string]Outcome {
		c.tb.Helper()
		for {
			select {
			case <-progress:
			case <-time.After(stallLimit):
				cancel()
			case <-done:
				if len(outcomes) < count {
					c.Must(fmt.Errorf("only %d of %d pods were decided", len(outcomes), count))
				}
				return outcomes
			}
		}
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
