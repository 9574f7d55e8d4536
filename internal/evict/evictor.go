// Package evict is the one way in which gpupack removes a pod. Callers choose the
// pods. The [Evictor] honours opt-outs, disruption budgets and rate limits, and
// says what it did in an Event and a metric.
//
// It uses the Eviction API, which gives the pod the condition DisruptionTarget.
// A Job's podFailurePolicy can so tell an eviction from a failure.
package evict

import (
	"context"
	"fmt"
	"slices"
	"sync"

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
	// Reason is a CamelCase word, for the metric. Message completes "Evicted, as".
	Reason, Message string
	// EvenIfBare allows evicting a pod that no controller would replace.
	EvenIfBare bool
	// MayRecur is set if the pod's replacement could meet the same end. Such
	// evictions are also limited by workload, so that they cannot become a loop.
	MayRecur bool
	// MaxGraceSeconds shortens a longer grace period of the pod's. Zero means no limit.
	MaxGraceSeconds int64
}

// Result is what became of a request.
type Result string

// The results. They are the values of the metric's label "result".
const (
	// Evicted is also what [Evictor.Check] returns for a pod that could be.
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
	// Failed is any other refusal or error of the API server.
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
	// DryRun has the API server only check each eviction.
	DryRun bool
	// PerMinute limits the evictions. Zero means no limit.
	PerMinute int
	// Clock is the real one if nil.
	Clock clock.PassiveClock
}

// rememberedPods bounds the record of which Events each pod has had.
const rememberedPods = 1 << 14

// Evictor evicts pods. It is safe for concurrent use.
type Evictor struct {
	client kubernetes.Interface
	opts   Options

	// mutex is held through a whole eviction, so that the limits are exact.
	mutex  sync.Mutex
	limits *limits
	// reported has the results that each pod has had, by UID.
	reported  *lru.Cache
	evictions *prometheus.CounterVec
}

// New returns an Evictor that acts with the client's rights.
func New(client kubernetes.Interface, opts Options) *Evictor {
	if opts.Clock == nil {
		opts.Clock = clock.RealClock{}
	}
	return &Evictor{
		client: client, opts: opts, limits: newLimits(opts.PerMinute), reported: lru.New(rememberedPods),
		evictions: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "gpupack_evictions_total",
			Help: "Pods that gpupack set out to evict, by why and by what came of it. A pod counts once for each result.",
		}, []string{"reason", "result"}),
	}
}

// Metric returns the counter of evictions, for the caller to register. Its series
// for the given reasons start at zero, so that a rate shows the first eviction.
func (e *Evictor) Metric(reasons ...string) prometheus.Collector {
	for _, reason := range reasons {
		for _, result := range []Result{Evicted, DryRun, NoController, OptedOut, Budget, RateLimited, Failed} {
			e.evictions.WithLabelValues(reason, string(result))
		}
	}
	return e.evictions
}

// Check says what Evict would do at present, rate limits aside. It changes nothing.
func (e *Evictor) Check(ctx context.Context, r Request) Outcome {
	if outcome, refused := e.refusal(r); refused {
		return outcome
	}
	return e.send(ctx, r, true)
}

// Evict evicts a pod if it may. A caller may ask again for as long as the pod
// stays: it gets one Event for each result.
func (e *Evictor) Evict(ctx context.Context, r Request) Outcome {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	cached, _ := e.reported.Get(r.Pod.UID)
	earlier, _ := cached.([]Result) // Nil when absent.
	switch {
	case slices.Contains(earlier, Evicted): // The caller's cache is behind.
		return Outcome{Result: Gone}
	case slices.Contains(earlier, DryRun):
		return Outcome{Result: DryRun}
	}
	outcome := e.evict(ctx, r)
	if outcome.Result != Gone && !slices.Contains(earlier, outcome.Result) {
		e.reported.Add(r.Pod.UID, append(earlier, outcome.Result))
		e.evictions.WithLabelValues(r.Reason, string(outcome.Result)).Inc()
		e.report(ctx, r, outcome)
	}
	return outcome
}

func (e *Evictor) evict(ctx context.Context, r Request) Outcome {
	if outcome, refused := e.refusal(r); refused {
		return outcome
	}
	now := e.opts.Clock.Now()
	if limit := e.limits.reached(r, now); limit != "" {
		return Outcome{RateLimited, limit}
	}
	outcome := e.send(ctx, r, e.opts.DryRun)
	if outcome.Result == Evicted {
		e.limits.spend(r, now)
		if e.opts.DryRun {
			outcome.Result = DryRun
		}
	}
	return outcome
}

// refusal applies the rules that need only the pod.
func (e *Evictor) refusal(r Request) (Outcome, bool) {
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

func (e *Evictor) send(ctx context.Context, r Request, dryRun bool) Outcome {
	pod := r.Pod
	// A StatefulSet's next pod has the same name.
	options := &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
	if own := pod.Spec.TerminationGracePeriodSeconds; r.MaxGraceSeconds > 0 && own != nil && *own > r.MaxGraceSeconds {
		options.GracePeriodSeconds = &r.MaxGraceSeconds
	}
	if dryRun {
		options.DryRun = []string{metav1.DryRunAll}
	}
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: options}
	// client-go would otherwise obey a budget's Retry-After ten times, and hold up all other pods.
	err := e.client.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
		SubResource("eviction").MaxRetries(0).Body(eviction).Do(ctx).Error()
	cause, byBudget := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause)
	switch {
	case err == nil:
		return Outcome{Result: Evicted}
	case apierrors.IsNotFound(err), apierrors.IsConflict(err) && e.isReplaced(ctx, pod):
		return Outcome{Result: Gone}
	case byBudget:
		return Outcome{Budget, fmt.Sprintf("its disruption budget does not allow it (%s)", cause.Message)}
	}
	return Outcome{Failed, err.Error()}
}

// isReplaced tells a failed precondition from a conflict with another writer.
func (e *Evictor) isReplaced(ctx context.Context, pod *corev1.Pod) bool {
	current, err := e.client.CoreV1().Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
	return apierrors.IsNotFound(err) || err == nil && current.UID != pod.UID
}
