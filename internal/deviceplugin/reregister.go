package deviceplugin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"
)

// The kubelet fails the GPU pods that it admits while no plugin is registered. So the plugin registers again at
// once with what it last offered, and does not wait for the agent's reconcile, which may be waiting for NVML.
const (
	// reregisterInterval lets the kubelet finish with a closed stream, or begin to listen.
	reregisterInterval = 10 * time.Millisecond
	// reregisterTimeout is how long a new kubelet is retried here. After that, the agent's reconciles retry.
	reregisterTimeout = time.Second
	// These limit the registrations with a kubelet that keeps closing the stream.
	reregisterQPS, reregisterBurst = 1, 5
)

func (s *endpointSet) disconnected() {
	select {
	case s.disconnects <- struct{}{}:
	default:
	}
}

// watchKubelet starts to handle the kubelet's restarts and disconnects. It
// reports whether inotify can watch for new sockets.
func (s *endpointSet) watchKubelet(ctx context.Context) bool {
	var events <-chan fsnotify.Event
	watcher, err := watchFolder(ctx, s.dir)
	if err == nil {
		events = watcher.Events
	} else {
		klog.FromContext(ctx).Error(err, "Cannot watch the kubelet's socket; polling will find a new one")
	}
	go s.handleKubeletEvents(ctx, events)
	return err == nil
}

// watchFolder returns a watcher that lasts as long as the context.
func watchFolder(ctx context.Context, dir string) (*fsnotify.Watcher, error) {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return nil, err
	}
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	if err := watcher.Add(dir); err != nil {
		return nil, errors.Join(err, watcher.Close())
	}
	context.AfterFunc(ctx, func() { _ = watcher.Close() })
	go func() {
		for err := range watcher.Errors {
			klog.FromContext(ctx).Error(err, "May have missed a new socket of the kubelet")
		}
	}()
	return watcher, nil
}

func (s *endpointSet) handleKubeletEvents(ctx context.Context, events <-chan fsnotify.Event) {
	limiter := flowcontrol.NewTokenBucketRateLimiterWithClock(reregisterQPS, reregisterBurst, s.clock)
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.disconnects:
			// A kubelet before 1.37 closes our stream when an earlier endpoint of the resource closes.
			if limiter.TryAccept() {
				s.clock.Sleep(reregisterInterval)
				s.reregister(ctx)
			}
			s.wake()
		case event := <-events:
			if event.Has(fsnotify.Create) && filepath.Ext(event.Name) == ".sock" {
				s.socketAppeared(ctx, event.Name)
			}
		}
	}
}

func (s *endpointSet) socketAppeared(ctx context.Context, path string) {
	s.mutex.Lock()
	s.superseded = s.superseded || s.suspended
	s.mutex.Unlock()
	if path == filepath.Clean(s.kubeletSocket) {
		done := func(context.Context) (bool, error) { return s.reregister(ctx), nil }
		// The agent's next reconcile reports a failure.
		_ = wait.PollUntilContextTimeout(ctx, reregisterInterval, reregisterTimeout, true, done)
		s.wake()
	}
}

// reregister replaces broken endpoints, and reports whether nothing is left to do.
func (s *endpointSet) reregister(ctx context.Context) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.suspended {
		return true
	}
	return s.reconcile(ctx) == nil
}
