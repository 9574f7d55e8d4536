// Package evict is the only way in which gpupack removes a pod. Callers choose the pods. The [Evictor]
// honours opt-outs, disruption budgets and rate limits, and records each result in an Event and a
// metric.
//
// It uses the Eviction API, which gives the pod the condition DisruptionTarget. That lets a Job's
// podFailurePolicy tell an eviction from a failure.
package evict

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/clock"
	"k8s.io/utils/lru"
)

// Request asks for one pod's eviction.
type Request struct {
	Pod *corev1.Pod
	// Reason is a CamelCase word, for the metric. Message completes the sentence "Evicted because".
	Reason, Message string
	// EvenIfBare allows evicting a pod that no controller would replace.
	EvenIfBare bool
	// MayRecur is set if the pod's replacement could be evicted for the same reason. Such evictions are also
	// rate-limited per workload, so that they cannot become a loop.
	MayRecur bool
	// MaxGraceSeconds caps the pod's termination grace period. Zero means no cap.
	MaxGraceSeconds int64
}

// Result is how a request ended.
type Result string

// The results. They are the values of the metric's label "result".
const (
	// Evicted is also what [Evictor.Check] returns for a pod that could be evicted.
	Evicted Result = "evicted"
	// DryRun stands for Evicted under [Options.DryRun].
	DryRun Result = "dry_run"
	// Gone means that the pod is terminating, or no longer exists.
	Gone         Result = "gone"
	NoController Result = "no_controller"
	OptedOut     Result = "opted_out"
	// Budget means that a PodDisruptionBudget does not allow it at present.
	Budget      Result = "budget"
	RateLimited Result = "rate_limited"
	// Failed is any other error from the API server.
	Failed Result = "error"
)

// Outcome is a result, and why the pod was not evicted if it was not.
type Outcome struct {
	Result Result
	Detail string
}

// Options configures an Evictor.
type Options struct {
	// Component is the source of the Events.
	Component string
	// DryRun makes each eviction a server-side dry run.
	DryRun bool
	// PerMinute limits the evictions. Zero means no limit.
	PerMinute int
	// Clock is the real one if nil.
	Clock clock.PassiveClock
}

const (
	// maxTrackedPods bounds the cache of past results.
	maxTrackedPods = 1 << 14
	lookUpTimeout  = 2 * time.Second
)

// Evictor evicts pods. It is safe for concurrent use.
type Evictor struct {
	client kubernetes.Interface
	opts   Options

	// mutex is held through a whole eviction, so that the limits are exact.
	mutex  sync.Mutex
	limits *limits
	// results holds each pod's past results by UID, so that no Event is written twice.
	results   *lru.Cache
	evictions *prometheus.CounterVec
}

// New returns an Evictor that acts with the client's permissions.
func New(client kubernetes.Interface, opts Options) *Evictor {
	if opts.Clock == nil {
		opts.Clock = clock.RealClock{}
	}
	return &Evictor{
		client: client, opts: opts, limits: newLimits(opts.PerMinute), results: lru.New(maxTrackedPods),
		evictions: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "gpupack_evictions_total",
			Help: "Pods that gpupack tried to evict, by reason and result. A pod counts once for each result.",
		}, []string{"reason", "result"}),
	}
}

// Register registers the counter of evictions, which a program's evictors share. Its series for the given
// reasons start at zero, so that a rate shows the first eviction. It must be called before any eviction.
func (e *Evictor) Register(registerer prometheus.Registerer, reasons ...string) error {
	err := registerer.Register(e.evictions)
	if already, ok := errors.AsType[prometheus.AlreadyRegisteredError](err); ok {
		if shared, ok := already.ExistingCollector.(*prometheus.CounterVec); ok {
			e.evictions, err = shared, nil
		}
	}
	for _, reason := range reasons {
		for _, result := range []Result{Evicted, DryRun, NoController, OptedOut, Budget, RateLimited, Failed} {
			e.evictions.WithLabelValues(reason, string(result))
		}
	}
	return err
}

// Check says what Evict would do at present, rate limits aside. It changes nothing.
func (e *Evictor) Check(ctx context.Context, r Request) Outcome {
	if outcome, refused := e.precheck(r); refused {
		return outcome
	}
	return e.postEviction(ctx, r, true)
}

// Evict evicts a pod unless a rule forbids it. A caller may retry for as long as the pod exists: the pod
// gets only one Event for each distinct result.
func (e *Evictor) Evict(ctx context.Context, r Request) Outcome {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	cached, _ := e.results.Get(r.Pod.UID)
	earlier, _ := cached.([]Result) // Nil when absent.
	switch {
	case slices.Contains(earlier, Evicted): // The caller's cache is stale.
		return Outcome{Result: Gone}
	case slices.Contains(earlier, DryRun):
		return Outcome{Result: DryRun}
	}
	outcome := e.evict(ctx, r)
	if outcome.Result != Gone && !slices.Contains(earlier, outcome.Result) {
		e.results.Add(r.Pod.UID, append(earlier, outcome.Result))
		e.evictions.WithLabelValues(r.Reason, string(outcome.Result)).Inc()
		e.recordEvent(ctx, r, outcome)
	}
	return outcome
}

func (e *Evictor) evict(ctx context.Context, r Request) Outcome {
	if outcome, refused := e.precheck(r); refused {
		return outcome
	}
	now := e.opts.Clock.Now()
	if limit := e.limits.exceeded(r, now); limit != "" {
		return Outcome{RateLimited, limit}
	}
	outcome := e.postEviction(ctx, r, e.opts.DryRun)
	if outcome.Result == Evicted {
		e.limits.record(r, now)
		if e.opts.DryRun {
			outcome.Result = DryRun
		}
	}
	return outcome
}

// precheck applies the rules that need no API call, and reports whether one of them forbids the eviction.
func (e *Evictor) precheck(r Request) (Outcome, bool) {
	annotation := OptOut(r.Pod, e.opts.Clock.Now())
	switch {
	case r.Pod.DeletionTimestamp != nil:
		return Outcome{Result: Gone}, true
	case annotation != "":
		return Outcome{OptedOut, "it has the annotation " + annotation}, true
	case isMirror(r.Pod):
		return Outcome{NoController, "it is a static pod"}, true
	case !hasController(r.Pod) && !r.EvenIfBare:
		return Outcome{NoController, "no controller would replace it"}, true
	}
	return Outcome{}, false
}

func (e *Evictor) postEviction(ctx context.Context, r Request, dryRun bool) Outcome {
	pod := r.Pod
	// The precondition protects a StatefulSet's replacement pod, which has the same name.
	options := &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
	if own := pod.Spec.TerminationGracePeriodSeconds; r.MaxGraceSeconds > 0 && own != nil && *own > r.MaxGraceSeconds {
		options.GracePeriodSeconds = &r.MaxGraceSeconds
	}
	if dryRun {
		options.DryRun = []string{metav1.DryRunAll}
	}
	eviction := &policyv1.Eviction{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: options,
	}
	// MaxRetries(0) stops client-go from obeying a budget's Retry-After ten times, which would hold up all
	// other evictions.
	err := e.client.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
		SubResource("eviction").MaxRetries(0).Body(eviction).Do(ctx).Error()
	cause, byBudget := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause)
	switch {
	case err == nil:
		return Outcome{Result: Evicted}
	// A conflict is a failed UID precondition, or comes from another writer.
	case apierrors.IsNotFound(err), apierrors.IsConflict(err) && e.isLeaving(ctx, pod):
		return Outcome{Result: Gone}
	case byBudget:
		return Outcome{Budget, fmt.Sprintf("its disruption budget does not allow it (%s)", cause.Message)}
	case !dryRun && mayHaveSucceeded(err) && e.isLeaving(ctx, pod):
		return Outcome{Result: Evicted}
	}
	return Outcome{Failed, err.Error()}
}

// mayHaveSucceeded tells a lost answer or a server's failure from a refusal.
func mayHaveSucceeded(err error) bool {
	status, answered := errors.AsType[*apierrors.StatusError](err)
	return !answered || status.Status().Code >= http.StatusInternalServerError
}

// isLeaving reports whether the pod is terminating, gone or replaced.
func (e *Evictor) isLeaving(ctx context.Context, pod *corev1.Pod) bool {
	// The eviction may have ended with ctx.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookUpTimeout)
	defer cancel()
	current, err := e.client.CoreV1().Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
	return apierrors.IsNotFound(err) || err == nil && (current.UID != pod.UID || current.DeletionTimestamp != nil)
}
