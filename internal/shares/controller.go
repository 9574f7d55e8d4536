// Package shares makes the ResourceClaimTemplates behind one-line shares.
//
// An admission policy cannot create objects. So the chart's policy gives a pod a claim from a template whose name
// says what the pod asks for, and this controller, in the scheduler's leader, creates that template. Kubernetes
// then makes the claim, as for any other pod.
package shares

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/informers"
	resourceinformers "k8s.io/client-go/informers/resource/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	resourcelisters "k8s.io/client-go/listers/resource/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// Component is the source of the controller's Events.
const Component = "gpupack-shares"

const (
	// byTemplate indexes pods by the keys of their shares' templates.
	byTemplate = "gpupack.io/share-template"
	// bySharedSize indexes slices by their shared GPUs' memory and number of equal shares, in sizeFormat.
	bySharedSize = "gpupack.io/shared-size"
	sizeFormat   = "%d/%d"
	// settleTime lets a burst of changes to pods or nodes cause one look at a template that exists.
	settleTime = time.Second
	// maxRetryDelay bounds the wait of a pod whose template the API server has refused.
	maxRetryDelay = 30 * time.Second
)

// Controller keeps a template for each share that some pod names. It runs only in the scheduler's leader.
type Controller struct {
	client                  kubernetes.Interface
	clock                   clock.WithTicker
	pods, slices, templates cache.SharedIndexInformer
	claims                  resourcelisters.ResourceClaimLister

	// Run sets these.
	events record.EventRecorder
	// queue has the keys of templates.
	queue workqueue.TypedRateLimitingInterface[cache.ObjectName]

	// unusedSince has the templates that no pod names. Only the worker uses it.
	unusedSince map[cache.ObjectName]time.Time
	// warned has the UIDs of the pods that have lately had an Event.
	warned *utilcache.Expiring
}

// NewController must be called before the factory is started.
func NewController(
	client kubernetes.Interface, factory informers.SharedInformerFactory, clock clock.WithTicker,
) (*Controller, error) {
	c := &Controller{
		client: client, clock: clock, pods: factory.Core().V1().Pods().Informer(),
		slices: factory.Resource().V1().ResourceSlices().Informer(), claims: factory.Resource().V1().ResourceClaims().Lister(),
		// This one is not the factory's, so that a standby replica does not keep all templates.
		templates:   resourceinformers.NewResourceClaimTemplateInformer(client, corev1.NamespaceAll, 0, nil),
		unusedSince: map[cache.ObjectName]time.Time{}, warned: utilcache.NewExpiringWithClock(clock),
	}
	return c, errors.Join(
		c.pods.AddIndexers(cache.Indexers{byTemplate: templateKeys}),
		c.slices.AddIndexers(cache.Indexers{bySharedSize: sharedSizes}))
}

// Run runs the controller until the context is cancelled. The factory's informers must have synced.
func (c *Controller) Run(ctx context.Context) {
	logger := klog.LoggerWithName(klog.FromContext(ctx), "shares")
	ctx = klog.NewContext(ctx, logger)
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.client.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: Component})
	c.queue = workqueue.NewTypedRateLimitingQueueWithConfig(
		workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](50*time.Millisecond, maxRetryDelay),
		workqueue.TypedRateLimitingQueueConfig[cache.ObjectName]{Clock: c.clock})
	context.AfterFunc(ctx, c.queue.ShutDown)

	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { c.templates.RunWithContext(ctx) })
	if err := c.watch(); err != nil {
		logger.Error(err, "Cannot watch the cluster, so pods will not get their shares")
		return
	}
	if !cache.WaitFor(ctx, "templates", c.templates.HasSyncedChecker()) {
		return
	}
	for c.processNext(ctx) {
	}
}

func (c *Controller) processNext(ctx context.Context) bool {
	key, stopped := c.queue.Get()
	if stopped {
		return false
	}
	defer c.queue.Done(key)
	if err := c.reconcile(ctx, key); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot bring a share's template up to date", "template", key)
		c.queue.AddRateLimited(key)
	} else {
		c.queue.Forget(key)
	}
	return true
}

func (c *Controller) watch() error {
	var known sharedGPUs
	return errors.Join(
		onChange(c.pods, func(pod *corev1.Pod) {
			for _, share := range workload.Shares(&pod.Spec) {
				if key := cache.NewObjectName(pod.Namespace, share.Template); c.template(key) == nil {
					c.queue.Add(key)
				} else {
					c.queue.AddAfter(key, settleTime)
				}
			}
		}),
		onChange(c.templates, func(template *resourceapi.ResourceClaimTemplate) {
			if _, isShare := workload.ParseShare(template.Name); isShare {
				c.queue.Add(cache.MetaObjectToName(template))
			}
		}),
		onChange(c.slices, func(*resourceapi.ResourceSlice) {
			gpus := c.sharedGPUs()
			if !slices.Equal(gpus.sizes, known.sizes) || !slices.Equal(gpus.shareCounts, known.shareCounts) {
				known = gpus
				for _, text := range c.pods.GetIndexer().ListIndexFuncValues(byTemplate) {
					key, _ := cache.ParseObjectName(text) // templateKeys wrote it.
					c.queue.AddAfter(key, settleTime)
				}
			}
		}))
}

// onChange calls handle, from one goroutine, with each object that is added, changed or deleted.
func onChange[T any](informer cache.SharedIndexInformer, handle func(*T)) error {
	changed := func(object any) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		if typed, ok := object.(*T); ok {
			handle(typed)
		}
	}
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: changed, UpdateFunc: func(_, object any) { changed(object) }, DeleteFunc: changed,
	})
	return err
}

func templateKeys(object any) ([]string, error) {
	pod, ok := object.(*corev1.Pod)
	if !ok {
		return nil, fmt.Errorf("%T is no pod", object)
	}
	var keys []string
	for _, share := range workload.Shares(&pod.Spec) {
		keys = append(keys, cache.NewObjectName(pod.Namespace, share.Template).String())
	}
	return keys, nil
}

func sharedSizes(object any) ([]string, error) {
	slice, ok := object.(*resourceapi.ResourceSlice)
	if !ok || slice.Spec.Driver != schema.DriverName {
		return nil, nil
	}
	var sizes []string
	devices := compact.Read(slice).Devices
	for i := range devices {
		if d, ok := schema.ParseSliceDevice(&devices[i]); ok && d.Shareable && d.Profile == "" && d.MemoryBytes > 0 {
			shares, _ := devices[i].Capacity(schema.CapacityShares)
			sizes = append(sizes, fmt.Sprintf(sizeFormat, d.MemoryBytes, max(shares.Value.Value(), 1)))
		}
	}
	return sizes, nil
}

func (c *Controller) sharedGPUs() sharedGPUs {
	var sizes, shareCounts []int64
	for _, text := range c.slices.GetIndexer().ListIndexFuncValues(bySharedSize) {
		var size, shares int64
		_, _ = fmt.Sscanf(text, sizeFormat, &size, &shares) // sharedSizes wrote it.
		sizes, shareCounts = append(sizes, size), append(shareCounts, shares)
	}
	slices.Sort(sizes)
	slices.Sort(shareCounts)
	return sharedGPUs{sizes: slices.Compact(sizes), shareCounts: slices.Compact(shareCounts)}
}

// template returns nil if there is none.
func (c *Controller) template(key cache.ObjectName) *resourceapi.ResourceClaimTemplate {
	lister := resourcelisters.NewResourceClaimTemplateLister(c.templates.GetIndexer())
	template, _ := lister.ResourceClaimTemplates(key.Namespace).Get(key.Name)
	return template
}

// podsOf returns the pods that name a template.
func (c *Controller) podsOf(key cache.ObjectName) []*corev1.Pod {
	objects, _ := c.pods.GetIndexer().ByIndex(byTemplate, key.String()) // It fails only for an unknown index.
	pods := make([]*corev1.Pod, 0, len(objects))
	for _, object := range objects {
		if pod, ok := object.(*corev1.Pod); ok {
			pods = append(pods, pod)
		}
	}
	return pods
}
