package upstreamhooks

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/client-go/kubernetes/scheme"
	eventsv1 "k8s.io/client-go/kubernetes/typed/events/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/events"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/framework"
)

const (
	// maxEventWrites at a time each wait up to maxEventDelay, so some Events flow even while the bindings never pause.
	maxEventWrites = 8
	maxEventDelay  = time.Second
)

// eventTransport lets bindings go first. An Event costs the API server about as much as a
// binding, and keeps the time at which it happened however late it is sent.
type eventTransport struct {
	next     http.RoundTripper
	slots    *semaphore.Weighted
	bindings *writeLimiter
}

func (t eventTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if t.slots.Acquire(request.Context(), 1) == nil {
		defer t.slots.Release(1)
		t.bindings.waitForLull(request.Context(), maxEventDelay)
	}
	return t.next.RoundTrip(request)
}

// recordEventsAfter has the Events of scheduling attempts yield to the writes of a limiter.
func recordEventsAfter(ctx context.Context, bindings *writeLimiter, sched *scheduler.Scheduler, config *rest.Config) error {
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return eventTransport{next, semaphore.NewWeighted(maxEventWrites), bindings}
	})
	client, err := eventsv1.NewForConfig(config)
	if err != nil {
		return fmt.Errorf("making a client for Events: %w", err)
	}
	broadcaster := events.NewBroadcaster(&events.EventSinkImpl{Interface: client})
	if err := broadcaster.StartRecordingToSinkWithContext(ctx); err != nil {
		return fmt.Errorf("recording Events: %w", err)
	}
	context.AfterFunc(ctx, broadcaster.Shutdown)
	for name, profile := range sched.Profiles {
		sched.Profiles[name] = recordingProfile{profile, broadcaster.NewRecorder(scheme.Scheme, name)}
	}
	return nil
}

// recordingProfile gives the scheduler another recorder. The profile's plugins keep upstream's.
type recordingProfile struct {
	framework.Framework
	recorder events.EventRecorderLogger
}

func (p recordingProfile) EventRecorder() events.EventRecorderLogger { return p.recorder }
