// Package informer has the informers that topo-scorer runs beside kube-scheduler's, and
// gives types to their events.
package informer

import (
	"context"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

const syncPollInterval = 20 * time.Millisecond

// Optional is an informer for a resource that the cluster may lack or forbid. It cannot
// be in kube-scheduler's factory, because that waits forever for each of its informers.
type Optional struct {
	cache.SharedIndexInformer
	// consequence is logged once if the resource is missing or forbidden.
	consequence string

	failed, notServed atomic.Bool
}

// NewOptional wraps an informer that has not been started. The transform decides what is stored of each object.
func NewOptional(
	informer cache.SharedIndexInformer, transform cache.TransformFunc, consequence string,
) (*Optional, error) {
	o := &Optional{SharedIndexInformer: informer, consequence: consequence}
	if err := informer.SetTransform(transform); err != nil {
		return nil, err
	}
	return o, informer.SetWatchErrorHandlerWithContext(o.handleError)
}

func (o *Optional) handleError(ctx context.Context, reflector *cache.Reflector, err error) {
	o.notServed.Store(apierrors.IsNotFound(err))
	failedBefore := o.failed.Swap(true)
	switch {
	case !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err):
		cache.DefaultWatchErrorHandler(ctx, reflector, err)
	case !failedBefore:
		klog.FromContext(ctx).Error(err, o.consequence)
	}
}

// Start returns once the objects have been listed or listing has failed. The informer
// runs, and keeps trying, until the context ends.
func (o *Optional) Start(ctx context.Context) error {
	go o.RunWithContext(ctx)
	return wait.PollUntilContextCancel(ctx, syncPollInterval, true, func(context.Context) (bool, error) {
		return o.HasSynced() || o.failed.Load(), nil
	})
}

// NotServed reports whether the latest failure said that the cluster lacks the resource.
func (o *Optional) NotServed() bool { return o.notServed.Load() }
