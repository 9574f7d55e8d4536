package dra

import (
	"context"
	"errors"
	"net"
	"reflect"
	"sync"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/dynamic-resource-allocation/resourceslice"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/schema"
)

const (
	// probeInterval is how soon a cluster upgrade is noticed.
	probeInterval = 10 * time.Minute
	// resyncInterval is the longest pause between two reconciles, and minRetryDelay the
	// first pause after one has failed.
	resyncInterval = 5 * time.Second
	minRetryDelay  = 500 * time.Millisecond
	// resyncPeriod is how long unchanged slices are published again after a sign of trouble.
	// That cuts short the slice controller's back-off, which grows to a quarter of an hour.
	resyncPeriod = 2 * resyncInterval
	// withdrawTimeout bounds how long a handover waits for the slices to be deleted.
	withdrawTimeout = 2 * apiTimeout
)

// desiredState is what should be published.
type desiredState struct {
	inventory catalog.Inventory
	faults    health.Faults
	withdrawn bool
}

type publishStatus struct {
	features catalog.Features
	problem  *node.Problem
	// withdrawing is set until the slices are gone, or the attempt has failed.
	withdrawing bool
}

// slicePublisher is the part of the kubeletplugin helper that a publisher uses.
type slicePublisher interface {
	PublishResources(ctx context.Context, resources resourceslice.DriverResources) error
}

// publisher reconciles the node's ResourceSlices with a desired state. It has its own
// goroutine, because it waits for the API server and Sync must not.
type publisher struct {
	client   kubernetes.Interface
	nodeName string
	shares   bool
	clock    clock.WithTicker
	wake     func()
	// queue has one key, the node's name.
	queue workqueue.TypedRateLimitingInterface[string]

	mutex sync.Mutex
	// desired is nil until the first set, and is replaced when it changes.
	desired   *desiredState
	desiredAt time.Time
	// reconciled is the last state that was published, or whose withdrawal was attempted.
	reconciled *desiredState
	// resyncUntil is the end of the current resyncPeriod.
	resyncUntil time.Time

	features  catalog.Features
	probedAt  time.Time
	err       error
	errAt     time.Time
	published bool
}

// newPublisher returns a publisher that must be stopped, even if it is never run.
func newPublisher(
	client kubernetes.Interface, nodeName string, shares bool, clock clock.WithTicker, wake func(),
) *publisher {
	return &publisher{
		client: client, nodeName: nodeName, shares: shares, clock: clock, wake: wake,
		queue: workqueue.NewTypedRateLimitingQueueWithConfig(
			workqueue.NewTypedItemExponentialFailureRateLimiter[string](minRetryDelay, resyncInterval),
			workqueue.TypedRateLimitingQueueConfig[string]{Clock: clock},
		),
	}
}

func (p *publisher) stop() { p.queue.ShutDown() }

func (p *publisher) set(desired desiredState) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if !reflect.DeepEqual(p.desired, &desired) {
		p.desired, p.desiredAt = &desired, p.clock.Now()
		p.queue.Add(p.nodeName)
	}
}

// resync restores the slices soon if someone has deleted them.
func (p *publisher) resync() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.resyncUntil = p.clock.Now().Add(resyncPeriod)
	p.queue.Add(p.nodeName)
}

func (p *publisher) status() publishStatus {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	// The helper can wait for the API server for ever, and a handover must not.
	pending := p.reconciled != p.desired && p.clock.Since(p.desiredAt) < withdrawTimeout
	status := publishStatus{features: p.features, withdrawing: pending && p.desired.withdrawn}
	switch {
	// The slice controller reports only failures. After one it is made to try again
	// throughout the resyncPeriod, so no further error in that time means success.
	case p.err != nil && (!p.published || p.clock.Since(p.errAt) < resyncPeriod):
		status.problem = &node.Problem{
			Reason: v1alpha1.ReasonCannotPublish, Message: "cannot publish ResourceSlices: " + p.err.Error(),
		}
	case !p.published:
		status.problem = &node.Problem{
			Reason: v1alpha1.ReasonPublishing, Message: "the ResourceSlices are not published yet",
		}
	}
	return status
}

// handleError takes an error from the slice controller.
func (p *publisher) handleError(err error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.resyncUntil = p.clock.Now().Add(resyncPeriod)
	if dropped, ok := errors.AsType[*resourceslice.DroppedFieldsError](err); ok {
		// API servers can differ during an upgrade. A feature is off if any of them drops it.
		for _, feature := range dropped.DisabledFeatures() {
			switch feature {
			case "DRAConsumableCapacity":
				p.features.Shares = false
			case "DRAPartitionableDevices":
				p.features.Counters = false
			case "DRADeviceTaints":
				p.features.Taints = false
			}
		}
		p.probedAt = p.clock.Now()
		p.queue.Add(p.nodeName)
	} else if isRefusal(err) {
		p.err, p.errAt = err, p.clock.Now()
	}
}

// isRefusal reports whether the API server or the helper's own validation rejects the
// slices. A conflict or an outage is no refusal, because it ends by itself.
func isRefusal(err error) bool {
	if errors.As(err, new(apierrors.APIStatus)) {
		return apierrors.IsInvalid(err) || apierrors.IsForbidden(err)
	}
	return !errors.As(err, new(net.Error))
}

// run reconciles until the publisher is stopped.
func (p *publisher) run(ctx context.Context, helper slicePublisher) {
	var last publication
	for {
		key, shutdown := p.queue.Get()
		if shutdown {
			return
		}
		before := p.status()
		if err := p.reconcile(ctx, helper, &last); err == nil {
			p.queue.Forget(key)
			p.queue.AddAfter(key, resyncInterval)
		} else if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot update the ResourceSlices")
			p.queue.AddRateLimited(key)
		}
		p.queue.Done(key)
		if !reflect.DeepEqual(before, p.status()) {
			p.wake()
		}
	}
}

// publication is what the helper's slices were last made from. The slices are made
// again for a resync, since a copy of them would take megabytes on every node.
type publication struct {
	state     *desiredState
	features  catalog.Features
	hasSlices bool
}

func (p *publisher) reconcile(ctx context.Context, helper slicePublisher, last *publication) error {
	p.mutex.Lock()
	desired, resync := p.desired, p.clock.Now().Before(p.resyncUntil)
	p.mutex.Unlock()
	if desired == nil || desired.withdrawn && last.state == desired {
		return nil
	}
	if desired.withdrawn {
		return p.withdraw(ctx, helper, desired, last)
	}

	features, err := p.currentFeatures(ctx)
	if err != nil {
		return err
	}
	if last.state == desired && last.features == features && !resync {
		return nil
	}
	*last = publication{state: desired, features: features}
	features.Shares = features.Shares && p.shares
	var resources resourceslice.DriverResources
	if slices := desired.inventory.Slices(desired.faults, features); len(slices) > 0 {
		resources.Pools = map[string]resourceslice.Pool{p.nodeName: {Slices: slices}}
		last.hasSlices = true
	}
	if err := helper.PublishResources(ctx, resources); err != nil {
		last.state = nil
		return err
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.reconciled, p.published = desired, true
	return nil
}

// currentFeatures fails only until the first probe has succeeded.
func (p *publisher) currentFeatures(ctx context.Context) (catalog.Features, error) {
	p.mutex.Lock()
	features, probedAt := p.features, p.probedAt
	p.mutex.Unlock()
	if p.clock.Since(probedAt) < probeInterval {
		return features, nil
	}
	probed, err := probeFeatures(ctx, p.client, p.nodeName)

	p.mutex.Lock()
	defer p.mutex.Unlock()
	switch {
	case err == nil:
		if probedAt.IsZero() || probed != features {
			klog.FromContext(ctx).Info("Found the cluster's DRA features",
				"shares", probed.Shares, "counters", probed.Counters, "taints", probed.Taints)
		}
		p.features, p.probedAt, p.err = probed, p.clock.Now(), nil
	case probedAt.IsZero():
		p.err, p.errAt = err, p.clock.Now()
		return features, err
	}
	return p.features, nil
}

// withdraw deletes the slices itself, because the helper does not say when it
// has. If that fails the handover goes on, and the kubelet removes them later.
func (p *publisher) withdraw(
	ctx context.Context, helper slicePublisher, desired *desiredState, last *publication,
) error {
	var err error
	if last.hasSlices {
		err = helper.PublishResources(ctx, resourceslice.DriverResources{})
		*last = publication{}
	}
	ctx, cancel := context.WithTimeout(ctx, resyncInterval)
	defer cancel()
	ours := metav1.ListOptions{FieldSelector: fields.Set{
		resourceapi.ResourceSliceSelectorDriver:   schema.DriverName,
		resourceapi.ResourceSliceSelectorNodeName: p.nodeName,
	}.String()}
	err = errors.Join(err, p.client.ResourceV1().ResourceSlices().DeleteCollection(ctx, metav1.DeleteOptions{}, ours))
	if err == nil {
		last.state = desired
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.reconciled, p.published = desired, false
	p.resyncUntil = p.clock.Now().Add(resyncPeriod)
	return err
}
