// Package recovery replaces the GPU pods that can never work: those whose GPU is
// dead, and bound ones that cannot start. It also keeps the Node condition
// GPUFailed, marks a GPUNode whose agent is gone, and frees abandoned claims.
//
// The [Controller] looks at one node at a time, and only at API objects. It acts on
// a cause once that has stood for a while. All that it remembers is since when, so
// a new leader merely starts those waits again.
package recovery

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/informer"
)

const (
	// component is the source of Events, and the manager of the fields written.
	component = "gpupack-recovery"
	// draGate decides whether the scheduler watches claims and slices.
	draGate = "DynamicResourceAllocation"

	workers     = 4
	passTimeout = time.Minute
)

var gpuNodeResource = v1alpha1.GroupVersion.WithResource("gpunodes")

// evictor is an [evict.Evictor].
type evictor interface {
	Evict(ctx context.Context, r evict.Request) evict.Outcome
}

// Controller runs in the scheduler's leader.
type Controller struct {
	opts     Options
	clock    clock.WithTicker
	client   kubernetes.Interface
	gpuNodes dynamic.ResourceInterface
	evictor  evictor
	caches   *caches
	brake    *brake

	podsOnFailedGPUs prometheus.Gauge

	// Run sets these.
	events       record.EventRecorder
	leadingSince time.Time

	mutex sync.Mutex
	// memories is by node, and lacks those on which nothing is amiss.
	memories map[string]*memory
}

// memory is what one pass over a node leaves for the next.
type memory struct {
	timers map[cause]*timer
	// evicted has the pods whose eviction the cache may not show yet.
	evicted sets.Set[types.UID]
	// linked tells, for a new pod that needs NVLink, whether it had that at first.
	linked map[types.UID]bool
	// agentMarks counts how often the GPUNode was marked since its agent last ran.
	agentMarks       int
	podsOnFailedGPUs int
}

func (m *memory) isEmpty() bool {
	return len(m.timers)+len(m.evicted)+len(m.linked)+m.agentMarks+m.podsOnFailedGPUs == 0
}

// NewController must be called before the factory is started. The caller starts that and gpuNodes.
func NewController(
	opts *Options, config *rest.Config, factory informers.SharedInformerFactory, gpuNodes *informer.Optional,
	metrics prometheus.Registerer,
) (*Controller, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	// Clients of its own keep recovery from using up the scheduler's rate limit.
	config = rest.AddUserAgent(rest.CopyConfig(config), component)
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	untyped, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	evictor := evict.New(client, evict.Options{Component: component, DryRun: opts.DryRun, PerMinute: opts.EvictionsPerMinute})
	caches := newCaches(factory, gpuNodes, utilfeature.DefaultFeatureGate.Enabled(draGate))
	c := newController(opts, clock.RealClock{}, client, untyped, evictor, caches)
	return c, errors.Join(
		metrics.Register(evictor.Metric(evictionReasons...)), metrics.Register(c.podsOnFailedGPUs), metrics.Register(c.brake.metric()))
}

func newController(opts *Options, clock clock.WithTicker, client kubernetes.Interface, untyped dynamic.Interface, evictor evictor, caches *caches) *Controller {
	return &Controller{
		opts: *opts, clock: clock, client: client, gpuNodes: untyped.Resource(gpuNodeResource), evictor: evictor, caches: caches,
		brake: newBrake(opts.MassFailurePercent), memories: map[string]*memory{},
		podsOnFailedGPUs: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "gpupack_pods_on_failed_gpus",
			Help: "Pods that hold a dead GPU, terminating ones included. It is 0 on a standby.",
		}),
	}
}

// Run works until the context ends.
func (c *Controller) Run(ctx context.Context) {
	logger := klog.LoggerWithName(klog.FromContext(ctx), "recovery")
	ctx = klog.NewContext(ctx, logger)
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.client.CoreV1().Events("")})
	c.events, c.leadingSince = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component}), c.clock.Now()

	queue := workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[string]{Name: component, Clock: c.clock})
	var running sync.WaitGroup
	defer running.Wait()
	defer queue.ShutDown()
	if err := c.caches.start(ctx, queue.Add, c.brake.set); err != nil {
		if ctx.Err() == nil {
			logger.Error(err, "Cannot watch the cluster, so no pod will be recovered")
		}
		return
	}
	for range workers {
		running.Go(func() { c.work(ctx, queue) })
	}
	<-ctx.Done()
}

func (c *Controller) work(ctx context.Context, queue workqueue.TypedDelayingInterface[string]) {
	for {
		name, shutDown := queue.Get()
		if shutDown || ctx.Err() != nil {
			return
		}
		if wake := c.reconcile(ctx, name); !wake.IsZero() {
			queue.AddAfter(name, wake.Sub(c.clock.Now()))
		}
		queue.Done(name)
	}
}

// reconcile does what is due on a node. It returns when to look again, or the
// zero time if only a change can give it work.
func (c *Controller) reconcile(ctx context.Context, name string) time.Time {
	ctx, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	p := &pass{Controller: c, name: name, node: c.caches.node(name), last: c.recall(name), now: c.clock.Now()}
	if p.node != nil {
		p.run(ctx)
	}
	c.podsOnFailedGPUs.Add(float64(p.next.podsOnFailedGPUs - p.last.podsOnFailedGPUs))
	c.remember(name, p.next)
	return p.wake
}

func (c *Controller) recall(name string) memory {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if m := c.memories[name]; m != nil {
		return *m
	}
	return memory{}
}

func (c *Controller) remember(name string, m memory) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if m.isEmpty() {
		delete(c.memories, name)
	} else {
		c.memories[name] = &m
	}
}
