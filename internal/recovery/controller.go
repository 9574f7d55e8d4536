// Package recovery replaces the GPU pods that can never work: those whose GPU is
// dead, and bound ones that cannot start. It also keeps the Node condition
// GPUFailed, marks a GPUNode whose agent is gone, frees abandoned claims, and keeps
// old kubelets from starting pods without their GPUs.
//
// The [Controller] reconciles one node at a time, from API objects alone. It acts on a problem only once
// that has lasted for a while. Its state is in memory and is mostly those timers, so a new leader simply
// restarts them.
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
	// draGate is the feature gate without which the scheduler watches no claims or slices.
	draGate = "DynamicResourceAllocation"

	workers     = 4
	syncTimeout = time.Minute
)

var gpuNodeResource = v1alpha1.GroupVersion.WithResource("gpunodes")

// evictor is the part of [evict.Evictor] that the controller uses.
type evictor interface {
	Evict(ctx context.Context, r evict.Request) evict.Outcome
}

// Controller is the recovery controller. It runs only in the scheduler's leader.
type Controller struct {
	opts         Options
	clock        clock.WithTicker
	client       kubernetes.Interface
	gpuNodes     dynamic.ResourceInterface
	evictor      evictor
	listers      *listers
	massFailures *massFailureDetector

	podsOnFailedGPUs prometheus.Gauge

	// Run sets these.
	events       record.EventRecorder
	leadingSince time.Time

	mutex sync.Mutex
	// states is keyed by node name. A node with nothing to track has no entry.
	states map[string]*nodeState
}

// nodeState is what one sync of a node hands to the next.
type nodeState struct {
	timers map[problem]*timer
	// evicted has the pods whose eviction the cache may not show yet.
	evicted sets.Set[types.UID]
	// linked records, for each new pod that needs NVLink, whether its GPUs were linked when it got them.
	linked map[types.UID]bool
	// agentMarks counts how often the GPUNode was marked as not ready since its agent last ran.
	agentMarks       int
	podsOnFailedGPUs int
}

func (state *nodeState) isEmpty() bool {
	return len(state.timers)+len(state.evicted)+len(state.linked)+state.agentMarks+state.podsOnFailedGPUs == 0
}

// NewController must be called before the factory is started. The caller starts the factory and gpuNodes.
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
	dynamicClient, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	evictor := evict.New(client,
		evict.Options{Component: component, DryRun: opts.DryRun, PerMinute: opts.EvictionsPerMinute})
	listers := newListers(factory, gpuNodes, utilfeature.DefaultFeatureGate.Enabled(draGate))
	c := newController(opts, clock.RealClock{}, client, dynamicClient, evictor, listers)
	return c, errors.Join(
		evictor.Register(metrics, evictionReasons...),
		metrics.Register(c.podsOnFailedGPUs),
		metrics.Register(c.massFailures.metric()))
}

func newController(
	opts *Options, clock clock.WithTicker, client kubernetes.Interface,
	dynamicClient dynamic.Interface, evictor evictor, listers *listers,
) *Controller {
	return &Controller{
		opts: *opts, clock: clock, client: client,
		gpuNodes: dynamicClient.Resource(gpuNodeResource), evictor: evictor, listers: listers,
		massFailures: newMassFailureDetector(opts.MassFailurePercent), states: map[string]*nodeState{},
		podsOnFailedGPUs: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "gpupack_pods_on_failed_gpus",
			Help: "Pods that hold a dead GPU, terminating ones included. It is 0 on a standby.",
		}),
	}
}

// Run runs the controller until the context is cancelled.
func (c *Controller) Run(ctx context.Context) {
	logger := klog.LoggerWithName(klog.FromContext(ctx), "recovery")
	ctx = klog.NewContext(ctx, logger)
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.client.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component})
	c.leadingSince = c.clock.Now()

	queue := workqueue.NewTypedDelayingQueueWithConfig(
		workqueue.TypedDelayingQueueConfig[string]{Name: component, Clock: c.clock})
	var running sync.WaitGroup
	defer running.Wait()
	defer queue.ShutDown()
	if err := c.listers.start(ctx, queue.Add, c.massFailures.set); err != nil {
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
		if requeueAt := c.reconcile(ctx, name); !requeueAt.IsZero() {
			queue.AddAfter(name, requeueAt.Sub(c.clock.Now()))
		}
		queue.Done(name)
	}
}

// reconcile syncs one node. It returns when to requeue it, or the zero time if only an event can give it work.
func (c *Controller) reconcile(ctx context.Context, name string) time.Time {
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	s := &nodeSync{Controller: c, name: name, node: c.listers.node(name), last: c.loadState(name), now: c.clock.Now()}
	if s.node != nil {
		s.run(ctx)
	}
	c.podsOnFailedGPUs.Add(float64(s.next.podsOnFailedGPUs - s.last.podsOnFailedGPUs))
	c.storeState(name, s.next)
	return s.requeueAt
}

func (c *Controller) loadState(name string) nodeState {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if state := c.states[name]; state != nil {
		return *state
	}
	return nodeState{}
}

func (c *Controller) storeState(name string, state nodeState) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if state.isEmpty() {
		delete(c.states, name)
	} else {
		c.states[name] = &state
	}
}
