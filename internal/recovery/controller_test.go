package recovery

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/informer"
)

// runWithInformers runs a whole controller on the world's clients, in the time of
// a synctest bubble. It calls meanwhile after a minute, and ends a minute later.
func (w *world) runWithInformers(meanwhile func(context.Context)) {
	factory := informers.NewSharedInformerFactory(w.client, 0)
	gpuNodes, err := informer.NewGPUNodes(klog.Background(), w.dynamicClient)
	w.must(err)
	c := newController(NewOptions(), clock.RealClock{}, w.client,
		w.dynamicClient, w, newListers(factory, gpuNodes, true))
	ctx, cancel := context.WithCancel(w.t.Context())
	factory.Start(ctx.Done())
	w.must(gpuNodes.Start(ctx))
	var running sync.WaitGroup
	running.Go(func() { c.Run(ctx) })
	time.Sleep(time.Minute)
	meanwhile(ctx)
	time.Sleep(time.Minute)
	cancel()
	running.Wait()
	factory.Shutdown()
}

func TestEventsTriggerSyncs(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*world) error
		want   string
	}{
		"of a GPUNode": {func(w *world) error {
			w.kill(0)
			return w.dynamicClient.Tracker().Update(gpuNodeResource, toUnstructured(w.t, w.gpuNode), "")
		}, reasonFailedGPU},
		"of a slice": {func(w *world) error {
			w.taint("gpu-0")
			_, err := w.client.ResourceV1().ResourceSlices().Update(w.t.Context(), w.slices[0], metav1.UpdateOptions{})
			return err
		}, reasonWithdrawn},
		"of a claim": {func(w *world) error {
			return w.client.ResourceV1().ResourceClaims(namespace).Delete(w.t.Context(), "pod", metav1.DeleteOptions{})
		}, reasonStaleClaim},
		"of a pod": {func(w *world) error {
			_, err := w.client.CoreV1().Pods(namespace).Update(w.t.Context(),
				running(w.pods[1]), metav1.UpdateOptions{})
			return err
		}, reasonOverbooked},
	} {
		t.Run(name, func(t *testing.T) {
			newWorld(t, v1alpha1.ModeDRA) // The simulated hardware is read outside the bubble.
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, v1alpha1.ModeDRA)
				w.addLimitPod("nvidia.com/gpu")
				w.addClaimPod("rival", "gpu-0", "")
				malformed := toUnstructured(t, w.gpuNode)
				malformed.SetName("malformed")
				malformed.Object["status"] = map[string]any{"gpus": "many"}
				w.must(w.dynamicClient.Tracker().Add(malformed))
				w.must(w.dynamicClient.Tracker().Add(toUnstructured(t, w.gpuNode)))
				for _, object := range []runtime.Object{
					w.node, w.agent, w.pods[0], w.pods[1], w.claims[0], w.claims[1],
				} {
					w.must(w.client.Tracker().Add(object))
				}
				for _, slice := range w.slices {
					w.must(w.client.Tracker().Add(slice))
				}
				w.runWithInformers(func(context.Context) { w.must(test.change(w)) })
				if len(w.requests) == 0 || w.requests[0].Reason != test.want {
					t.Errorf("the evictions are %v, want one for %s", w.evicted, test.want)
				}
			})
		})
	}
}

// Without the CRD no GPUNode exists. Without the right to list them, nothing is known.
func TestUnreadableGPUNodes(t *testing.T) {
	for name, test := range map[string]struct {
		err  error
		want corev1.ConditionStatus
	}{
		"no CRD":    {apierrors.NewNotFound(gpuNodeResource.GroupResource(), ""), ""},
		"forbidden": {apierrors.NewForbidden(gpuNodeResource.GroupResource(), "", nil), corev1.ConditionTrue},
	} {
		t.Run(name, func(t *testing.T) {
			newWorld(t, v1alpha1.ModeDRA) // The simulated hardware is read outside the bubble.
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, v1alpha1.ModeDRA)
				w.node.Status.Conditions[1].Status = corev1.ConditionTrue
				w.must(w.client.Tracker().Add(w.node))
				w.dynamicClient.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
					return true, nil, test.err
				})
				w.runWithInformers(func(ctx context.Context) {
					node, err := w.client.CoreV1().Nodes().Get(ctx, nodeName, metav1.GetOptions{})
					if got := nodeCondition(node, conditionGPUFailed).Status; err != nil || got != test.want {
						t.Errorf("the condition is %q, want %q: %v", got, test.want, err)
					}
				})
			})
		})
	}
}

func TestValidate(t *testing.T) {
	if err := NewOptions().Validate(); err != nil {
		t.Errorf("the defaults: %v", err)
	}
	for want, opts := range map[string]Options{
		"--evictions-per-minute is 0":   {MassFailurePercent: 20},
		"--mass-failure-percent is -1":  {EvictionsPerMinute: 1, MassFailurePercent: -1},
		"--mass-failure-percent is 101": {EvictionsPerMinute: 1, MassFailurePercent: 101},
	} {
		if _, err := NewController(&opts, nil, nil, nil, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// BenchmarkReconcile is the cost of an event of a GPU pod on a full, healthy node.
func BenchmarkReconcile(b *testing.B) {
	w := newWorld(b, v1alpha1.ModeDRA)
	for _, name := range strings.Fields("a b c d e f g h") {
		w.addRunningClaimPod(name, "gpu-0", "1Gi")
	}
	w.run(0)
	for b.Loop() {
		w.controller.reconcile(b.Context(), nodeName)
	}
}
