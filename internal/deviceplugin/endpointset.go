package deviceplugin

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node"
)

// retireAfter is how long a replaced endpoint stays open, so that calls in flight can finish.
const retireAfter = time.Second

// listing is what the kubelet should be told of one resource.
type listing struct {
	devices []*pluginapi.Device
	guarded bool
}

// endpointSet keeps a registered endpoint for each resource that it was last given.
// It is safe for concurrent use.
type endpointSet struct {
	dir string
	// kubeletSocket is empty if the endpoints are not to be registered.
	kubeletSocket string
	newServer     func(name corev1.ResourceName, guarded bool) *server
	clock         clock.Clock
	measure       grpc.UnaryServerInterceptor
	wake          func()
	// disconnects has a value when the kubelet has closed a stream.
	disconnects chan struct{}

	mutex     sync.Mutex
	wanted    map[corev1.ResourceName]listing
	endpoints map[corev1.ResourceName]*endpoint
	// retiring has the endpoints that were replaced while they worked, and when.
	retiring map[*endpoint]time.Time
	// started is set by the first serve that wants an endpoint. watching is set if inotify could watch dir then.
	started, watching bool
	suspended         bool
	// superseded is set if another process may have registered after this one.
	superseded bool
}

// serve reconciles the endpoints with the wanted ones, and says why one of them is not registered.
func (s *endpointSet) serve(ctx context.Context, wanted map[corev1.ResourceName]listing) *node.Problem {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if !s.started && len(wanted) > 0 {
		s.started, s.watching = true, s.watchKubelet(ctx)
		removeDeadSockets(ctx, s.dir)
	}
	s.wanted, s.suspended = wanted, false
	return s.reconcile(ctx)
}

// reconcile starts, replaces and stops endpoints. The caller holds the mutex.
func (s *endpointSet) reconcile(ctx context.Context) *node.Problem {
	s.stopRetired(s.clock.Now().Add(-retireAfter))
	for name, e := range s.endpoints {
		switch want, ok := s.wanted[name]; {
		case !ok || e.broken():
			e.stop()
			delete(s.endpoints, name)
		case s.superseded || e.server.guarded != want.guarded:
			// The kubelet uses the endpoint that registered last, and reads its options only at registration.
			s.retiring[e] = s.clock.Now()
			delete(s.endpoints, name)
		}
	}
	s.superseded = false
	var problem *node.Problem
	for _, name := range slices.Sorted(maps.Keys(s.wanted)) {
		if err := s.serveResource(ctx, name, s.wanted[name]); err != nil && problem == nil {
			problem = &node.Problem{Reason: v1alpha1.ReasonNotRegistered, Message: fmt.Sprintf("%s: %v", name, err)}
		}
	}
	return problem
}

func (s *endpointSet) serveResource(ctx context.Context, name corev1.ResourceName, want listing) (err error) {
	e := s.endpoints[name]
	if e == nil {
		if e, err = listen(ctx, s.dir, s.newServer(name, want.guarded), s.measure); err != nil {
			return err
		}
		s.endpoints[name] = e
	}
	e.server.list.set(want.devices)
	if s.kubeletSocket == "" {
		return nil
	}
	return e.register(ctx, s.kubeletSocket)
}

// stopRetired stops the endpoints that were replaced by the given time.
func (s *endpointSet) stopRetired(by time.Time) {
	for e, since := range s.retiring {
		if !since.After(by) {
			e.stop()
			delete(s.retiring, e)
		}
	}
}

func (s *endpointSet) resources() []corev1.ResourceName {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.Collect(maps.Keys(s.endpoints))
}

// suspend leaves the endpoints open, but replaces none until the next serve:
// registering again would take the kubelet away from the process that serves now.
func (s *endpointSet) suspend() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.suspended, s.superseded = true, !s.watching
}

func (s *endpointSet) stop() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.stopRetired(s.clock.Now())
	for _, e := range s.endpoints {
		e.stop()
	}
	clear(s.endpoints)
	s.wanted = nil
}
