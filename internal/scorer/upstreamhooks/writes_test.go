package upstreamhooks

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/framework"
)

// stalledServer answers no request until it is told to.
type stalledServer struct {
	received atomic.Int32
	answer   chan struct{}
}

func (s *stalledServer) RoundTrip(*http.Request) (*http.Response, error) {
	s.received.Add(1)
	<-s.answer
	return httptest.NewRecorder().Result(), nil
}

func TestWritesOfAllGroupsHoldBackTheNextPodButNotForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, server := t.Context(), &stalledServer{answer: make(chan struct{})}
		defer close(server.answer)
		config := &rest.Config{Transport: server, QPS: -1}
		client, err := kubernetes.NewForConfig(config)
		if err != nil {
			t.Fatal(err)
		}
		var popped atomic.Bool
		sched := &scheduler.Scheduler{NextEntity: func(klog.Logger) (framework.QueuedEntityInfo, error) {
			popped.Store(true)
			return &framework.QueuedPodInfo{}, nil
		}}
		if err := PaceWrites(ctx, sched, client, config); err != nil {
			t.Fatal(err)
		}
		want := func(when string, received int32, wantPopped bool) {
			t.Helper()
			synctest.Wait()
			if got := server.received.Load(); got != received || popped.Load() != wantPopped {
				t.Errorf("%s, the server has %d requests and a pod was taken: %t; want %d and %t",
					when, got, popped.Load(), received, wantPopped)
			}
		}

		claims, pods := client.ResourceV1().ResourceClaims(namespace), client.CoreV1().Pods(namespace)
		for range maxWrites {
			go func() { _, _ = claims.Create(ctx, &resourceapi.ResourceClaim{}, metav1.CreateOptions{}) }()
		}
		go func() { _, _ = pods.Create(ctx, &corev1.Pod{}, metav1.CreateOptions{}) }()
		want("with one write too many", maxWrites, false)
		go func() { _, _ = sched.NextEntity(klog.Logger{}) }()
		go func() { _, _ = pods.Get(ctx, "pod", metav1.GetOptions{}) }()
		want("after a read", maxWrites+1, false)
		server.answer <- struct{}{}
		want("after one answer", maxWrites+2, false)
		time.Sleep(slowWrite)
		want("once the writes count as slow", maxWrites+2, true)
	})
}

func TestEventsWaitForALullInTheBindingsButNotForever(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &stalledServer{answer: make(chan struct{})}
		close(server.answer)
		bindings := newWriteLimiter(nil)
		transport := eventTransport{server, semaphore.NewWeighted(maxEventWrites), bindings}
		bindings.slots.TryAcquire(maxWrites)
		for range maxEventWrites + 1 {
			go func() {
				request := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil)
				if response, err := transport.RoundTrip(request); err == nil {
					response.Body.Close()
				}
			}()
		}
		wantSent := func(after time.Duration, want int32) {
			t.Helper()
			time.Sleep(after)
			synctest.Wait()
			if got := server.received.Load(); got != want {
				t.Errorf("%d Events were sent, want %d", got, want)
			}
		}
		wantSent(maxEventDelay/2, 0)
		wantSent(maxEventDelay/2, maxEventWrites)
		bindings.slots.Release(maxWrites)
		wantSent(lullPollInterval, maxEventWrites+1)
	})
}
