package publish

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/gfd"
)

// testWorker runs a Cluster's worker on a fake clock, and counts its writes. It
// must be made in a synctest bubble, which tells when the worker is waiting.
type testWorker struct {
	*Cluster

	t      *testing.T
	clock  *clocktesting.FakeClock
	writes int
	err    error
}

func startWorker(t *testing.T) *testWorker {
	t.Helper()
	clock := clocktesting.NewFakeClock(time.Now())
	w := &testWorker{Cluster: &Cluster{nodeName: "node", clock: clock, queue: newQueue(clock)}, t: t, clock: clock}
	w.syncHandler = func(context.Context) error {
		w.writes++
		return w.err
	}
	go w.runWorker(t.Context())
	return w
}

func (w *testWorker) publishDriver(version string) {
	w.Publish(&Publication{Status: v1alpha1.GPUNodeStatus{DriverVersion: version}})
}

// wantWritesAfter moves the clock, and checks how many writes there were since the last check.
func (w *testWorker) wantWritesAfter(d time.Duration, want int, when string) {
	w.t.Helper()
	synctest.Wait()
	w.clock.Step(d)
	synctest.Wait()
	if w.writes != want {
		w.t.Fatalf("%s: %d writes, want %d", when, w.writes, want)
	}
	w.writes = 0
}

func TestBurstOfChangesCostsTwoWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := startWorker(t)
		w.publishDriver("1")
		w.wantWritesAfter(0, 1, "the first change")
		w.publishDriver("2")
		w.publishDriver("3")
		w.wantWritesAfter(minWriteGap-time.Millisecond, 0, "in the gap")
		w.wantWritesAfter(time.Millisecond, 1, "after the gap")
		w.publishDriver("3")
		w.wantWritesAfter(time.Hour, 0, "with no change")
	})
}

func TestFailedWriteIsRetriedWithBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := startWorker(t)
		w.err = errors.New("the API server is away")
		w.publishDriver("1")
		w.wantWritesAfter(0, 1, "the first attempt")
		for retry := range 8 {
			delay := min(minRetryDelay<<retry, maxRetryDelay)
			w.wantWritesAfter(delay-time.Millisecond, 0, "before "+delay.String())
			w.wantWritesAfter(time.Millisecond, 1, "after "+delay.String())
		}

		// Schedulers must hear of a shutdown within seconds, so a change does not wait for the backoff.
		w.err = nil
		w.PublishStopping()
		w.wantWritesAfter(minWriteGap, 1, "a change during the backoff")
		if failures := w.queue.NumRequeues(w.nodeName); failures != 0 {
			t.Errorf("a success left %d failures counted", failures)
		}
	})
}

func TestTimestampFollowsEveryChangeOfLabels(t *testing.T) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Labels: map[string]string{"a": "1", "b": "1", "another's": "1", gfd.LabelTimestamp: "100"},
		ManagedFields: []metav1.ManagedFieldsEntry{{
			Manager:  fieldManager,
			FieldsV1: metav1.NewFieldsV1(`{"f:metadata":{"f:labels":{"f:a":{},"f:b":{},"f:` + gfd.LabelTimestamp + `":{}}}}`),
		}},
	}}
	for name, test := range map[string]struct {
		labels map[string]string
		want   string
	}{
		"the same": {map[string]string{"a": "1", "b": "1"}, "100"},
		"added":    {map[string]string{"a": "1", "b": "1", "c": "1"}, "200"},
		"changed":  {map[string]string{"a": "1", "b": "2"}, "200"},
		"removed":  {map[string]string{"a": "1"}, "200"},
	} {
		if got := timestampFor(node, test.labels, time.Unix(200, 0)); got != test.want {
			t.Errorf("%s: the timestamp is %s, want %s", name, got, test.want)
		}
	}
}
