package snapshot

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/informer"
)

// changesTo starts the gap of a resource that was listed, but cannot be watched.
const changesTo Resource = "changes to "

// follower keeps the objects of one source up to date.
type follower struct {
	source
	informer cache.Controller
	store    cache.Store
	// failure holds the outcome of the latest request.
	failure atomic.Pointer[error]
}

// Pace says how often [Client.Watch] shows the cluster.
type Pace struct {
	// Interval is the least time between two answers.
	Interval time.Duration
	// Always is for an answer that changes even if no object does.
	Always bool
}

// Watch shows the whole cluster, and then again after each change. It returns when ctx ends or show fails.
func (c *Client) Watch(ctx context.Context, pace Pace, show func(*Objects) error) error {
	first, err := c.Read(ctx, "")
	if err != nil {
		return err
	}
	if err := show(first); err != nil {
		return err
	}

	watches := startWatches(ctx, c.sources(""))
	defer watches.stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pace.Interval):
		}
		if watches.areLoading() || !watches.changed.Swap(false) && !pace.Always {
			continue
		}
		if err := show(watches.objects()); err != nil {
			return err
		}
	}
}

// watches keeps the objects of several sources up to date.
type watches struct {
	followers []*follower
	// changed is set at each change, and cleared by whoever takes the objects.
	changed atomic.Bool
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func startWatches(ctx context.Context, sources []source) *watches {
	w := &watches{}
	// Failures become gaps, and a log would spoil the screen.
	ctx, w.cancel = context.WithCancel(klog.NewContext(ctx, klog.Logger{}))
	for _, s := range sources {
		f := newFollower(s, func() { w.changed.Store(true) })
		w.followers = append(w.followers, f)
		w.running.Go(func() { f.informer.RunWithContext(ctx) })
	}
	return w
}

func (w *watches) stop() {
	w.cancel()
	w.running.Wait()
}

func (w *watches) areLoading() bool { return slices.ContainsFunc(w.followers, (*follower).isLoading) }

func (w *watches) objects() *Objects {
	objects := &Objects{}
	for _, f := range w.followers {
		f.addTo(objects)
	}
	return objects
}

func newFollower(s source, changed func()) *follower {
	f := &follower{source: s}
	f.failure.Store(new(error))
	note := func(err error) {
		if before := *f.failure.Swap(&err); (before == nil) != (err == nil) {
			changed()
		}
	}
	f.store, f.informer = cache.NewInformerWithOptions(cache.InformerOptions{
		Logger:     &klog.Logger{},
		ObjectType: s.example,
		Transform:  informer.PackGPUSlices,
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				list, err := s.request(options).Do(ctx).Get()
				note(err)
				return list, err
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.Watch = true
				events, err := s.request(options).Watch(ctx)
				// A server that cannot stream the first list is asked for a plain one next.
				if options.SendInitialEvents == nil || !apierrors.IsInvalid(err) {
					note(err)
				}
				return events, err
			},
		},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(any) { changed() },
			UpdateFunc: func(_, _ any) { changed() },
			DeleteFunc: func(any) { changed() },
		},
	})
	return f
}

func (f *follower) isLoading() bool { return !f.informer.HasSynced() && *f.failure.Load() == nil }

func (f *follower) addTo(objects *Objects) {
	for _, item := range f.store.List() {
		if object, ok := item.(runtime.Object); ok {
			objects.Add(object)
		}
	}
	err := *f.failure.Load()
	if failed := new(url.Error); errors.As(err, &failed) {
		err = failed.Err // Without the address, all sources give one message.
	}
	switch {
	case err == nil, apierrors.IsNotFound(err):
	case f.informer.HasSynced():
		objects.Gaps.Note(changesTo+f.resource, err)
	default:
		objects.Gaps.Note(f.resource, err)
	}
}
