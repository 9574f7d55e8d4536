package upstreamhooks

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/framework"
)

const (
	// maxWrites leaves room for the watches and Events among the 100 streams that an API server
	// allows on one connection. Past those, client-go opens a connection for each request.
	maxWrites = 32
	// slowWrite is how long a write counts. One that waits for a webhook must not hold up other pods.
	slowWrite        = 250 * time.Millisecond
	lullPollInterval = 20 * time.Millisecond
)

// PaceWrites keeps the scheduler from placing pods faster than the API server binds them. It must be
// called before the client is used.
//
// Upstream starts each binding in a goroutine and goes on. A full queue would then become thousands
// of requests at once, and a pod of higher priority that arrives meanwhile would wait for them all.
func PaceWrites(ctx context.Context, sched *scheduler.Scheduler, client kubernetes.Interface, config *rest.Config) error {
	restClient, ok := client.CoreV1().RESTClient().(*rest.RESTClient)
	if !ok || restClient.Client == nil {
		return errors.New("the scheduler's client has no HTTP client whose writes could be paced")
	}
	// The clientset's groups share this client.
	writes := newWriteLimiter(restClient.Client.Transport)
	restClient.Client.Transport = writes

	next := sched.NextEntity
	sched.NextEntity = func(logger klog.Logger) (framework.QueuedEntityInfo, error) {
		writes.waitForTurn(ctx)
		return next(logger)
	}
	return recordEventsAfter(ctx, writes, sched, config)
}

// writeLimiter sends at most maxWrites writes at a time, in the order in which they come.
type writeLimiter struct {
	next  http.RoundTripper
	slots *semaphore.Weighted
}

func newWriteLimiter(next http.RoundTripper) *writeLimiter {
	return &writeLimiter{next: next, slots: semaphore.NewWeighted(maxWrites)}
}

func (l *writeLimiter) RoundTrip(request *http.Request) (*http.Response, error) {
	// A request whose context has ended is left to the transport, which closes its body.
	if request.Method == http.MethodGet || l.slots.Acquire(request.Context(), 1) != nil {
		return l.next.RoundTrip(request)
	}
	release := sync.OnceFunc(func() { l.slots.Release(1) })
	defer release()
	defer time.AfterFunc(slowWrite, release).Stop()
	return l.next.RoundTrip(request)
}

// WrappedRoundTripper lets client-go find the TLS settings and idle connections.
func (l *writeLimiter) WrappedRoundTripper() http.RoundTripper { return l.next }

// waitForTurn returns once the writes that are waiting now have been sent.
func (l *writeLimiter) waitForTurn(ctx context.Context) {
	if l.slots.Acquire(ctx, 1) == nil {
		l.slots.Release(1)
	}
}

// waitForLull returns once at most half of the slots are in use, or after a time.
func (l *writeLimiter) waitForLull(ctx context.Context, limit time.Duration) {
	_ = wait.PollUntilContextTimeout(ctx, lullPollInterval, limit, true, func(context.Context) (bool, error) {
		if !l.slots.TryAcquire(maxWrites / 2) {
			return false, nil
		}
		l.slots.Release(maxWrites / 2)
		return true, nil
	}) // It fails only when the time is up.
}
