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
	"k8s.io/dynamic-resource-allocation/resourceslice"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/schema"
)

const (
	// probeInterval is how soon a cluster upgrade is noticed.
	probeInterval = 10 * time.Minute
	// retryInterval cuts short the slice controller's back-off, which grows to
	// a quarter of an hour.
	retryInterval = 5 * time.Second
)

// offer is what should be published.
type offer struct {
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

// slicePublisher is the kubeletplugin helper.
type slicePublisher interface {
	PublishResources(ctx context.Context, resources resourceslice.DriverResources) error
}

// publisher keeps the node's slices in line with an offer. It has its own
// goroutine, because it waits for the API server and Sync must not.
type publisher struct {
	client   kubernetes.Interface
	nodeName string
	shares   bool
	wake     func()
	kicks    chan struct{}

	mutex sync.Mutex
	// wanted is nil until there is an offer, and replaced when that changes.
	wanted   *offer
	wantedAt time.Time
	// handled is the last offer that was published, or that failed to be withdrawn.
	handled *offer
	// recheckUntil is how long the helper is asked to compare the slices with
	// an offer that has not changed.
	recheckUntil time.Time

	features  catalog.Features
	probedAt  time.Time
	err       error
	errAt     time.Time
	published bool
}

func newPublisher(client kubernetes.Interface, nodeName string, shares bool, wake func()) *publisher {
	return &publisher{client: client, nodeName: nodeName, shares: shares, wake: wake, kicks: make(chan struct{}, 1)}
}

func (p *publisher) set(o offer) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if !reflect.DeepEqual(p.wanted, &o) {
		p.wanted, p.wantedAt = &o, time.Now()
		p.kick()
	}
}

// recheck restores the slices soon if someone has deleted them.
func (p *publisher) recheck() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.recheckUntil = time.Now().Add(2 * retryInterval)
	p.kick()
}

func (p *publisher) kick() {
	select {
	case p.kicks <- struct{}{}:
	default:
	}
}

func (p *publisher) status() publishStatus {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	// The helper can wait for the API server for ever, and a handover must not.
	pending := p.handled != p.wanted && time.Since(p.wantedAt) < 2*apiTimeout
	status := publishStatus{features: p.features, withdrawing: pending && p.wanted.withdrawn}
	switch {
	// The slice controller tells of failures only. It is then asked again at
	// every retryInterval, so silence for longer means success.
	case p.err != nil && (!p.published || time.Since(p.errAt) < 2*retryInterval):
		status.problem = &node.Problem{Reason: v1alpha1.ReasonCannotPublish, Message: "cannot publish ResourceSlices: " + p.err.Error()}
	case !p.published:
		status.problem = &node.Problem{Reason: v1alpha1.ReasonPublishing, Message: "the ResourceSlices are not published yet"}
	}
	return status
}

// failed takes an error from the slice controller.
func (p *publisher) failed(err error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.recheckUntil = time.Now().Add(2 * retryInterval)
	if dropped, ok := errors.AsType[*resourceslice.DroppedFieldsError](err); ok {
		// API servers can differ during an upgrade, so believe the worst.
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
		p.probedAt = time.Now()
		p.kick()
	} else if isRefusal(err) {
		p.err, p.errAt = err, time.Now()
	}
}

// isRefusal tells slices that the API server or the helper's own validation
// rejects from a conflict or an outage, which pass by themselves.
func isRefusal(err error) bool {
	if errors.As(err, new(apierrors.APIStatus)) {
		return apierrors.IsInvalid(err) || apierrors.IsForbidden(err)
	}
	return !errors.As(err, new(net.Error))
}

func (p *publisher) run(ctx context.Context, helper slicePublisher) {
	ticker := time.NewTicker(retryInterval)
	defer ticker.Stop()
	var last layout
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.kicks:
		case <-ticker.C:
		}
		before := p.status()
		if err := p.reconcile(ctx, helper, &last); err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot update the ResourceSlices")
		}
		if !reflect.DeepEqual(before, p.status()) {
			p.wake()
		}
	}
}

// layout is what the helper was last given, and what that was made from.
type layout struct {
	offer     *offer
	features  catalog.Features
	resources resourceslice.DriverResources
}

func (p *publisher) reconcile(ctx context.Context, helper slicePublisher, last *layout) error {
	p.mutex.Lock()
	wanted, recheck := p.wanted, time.Now().Before(p.recheckUntil)
	p.mutex.Unlock()
	if wanted == nil || wanted.withdrawn && last.offer == wanted {
		return nil
	}
	if wanted.withdrawn {
		return p.withdraw(ctx, helper, wanted, last)
	}

	features, err := p.currentFeatures(ctx)
	if err != nil {
		return err
	}
	if last.offer != wanted || last.features != features {
		*last = layout{offer: wanted, features: features}
		features.Shares = features.Shares && p.shares
		if slices := wanted.inventory.Slices(wanted.faults, features); len(slices) > 0 {
			last.resources.Pools = map[string]resourceslice.Pool{p.nodeName: {Slices: slices}}
		}
	} else if !recheck {
		return nil
	}
	if err := helper.PublishResources(ctx, last.resources); err != nil {
		last.offer = nil
		return err
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.handled, p.published = wanted, true
	return nil
}

// currentFeatures fails only until the first probe has succeeded.
func (p *publisher) currentFeatures(ctx context.Context) (catalog.Features, error) {
	p.mutex.Lock()
	features, probedAt := p.features, p.probedAt
	p.mutex.Unlock()
	if time.Since(probedAt) < probeInterval {
		return features, nil
	}
	probed, err := probeFeatures(ctx, p.client, p.nodeName)

	p.mutex.Lock()
	defer p.mutex.Unlock()
	switch {
	case err == nil:
		if probedAt.IsZero() || probed != features {
			klog.FromContext(ctx).Info("Found the cluster's DRA features", "shares", probed.Shares, "counters", probed.Counters, "taints", probed.Taints)
		}
		p.features, p.probedAt, p.err = probed, time.Now(), nil
	case probedAt.IsZero():
		p.err, p.errAt = err, time.Now()
		return features, err
	}
	return p.features, nil
}

// withdraw deletes the slices itself, because the helper does not say when it
// has. If that fails the handover goes on, and the kubelet removes them later.
func (p *publisher) withdraw(ctx context.Context, helper slicePublisher, wanted *offer, last *layout) error {
	var err error
	if len(last.resources.Pools) > 0 {
		err = helper.PublishResources(ctx, resourceslice.DriverResources{})
		*last = layout{}
	}
	ctx, cancel := context.WithTimeout(ctx, retryInterval)
	defer cancel()
	ours := fields.Set{resourceapi.ResourceSliceSelectorDriver: schema.DriverName, resourceapi.ResourceSliceSelectorNodeName: p.nodeName}
	err = errors.Join(err, p.client.ResourceV1().ResourceSlices().DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{FieldSelector: ours.String()}))
	if err == nil {
		last.offer = wanted
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.handled, p.published = wanted, false
	p.recheckUntil = time.Now().Add(2 * retryInterval)
	return err
}
