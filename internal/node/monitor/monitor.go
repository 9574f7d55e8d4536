// Package monitor serves a node agent's probes and metrics.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"path"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/usage"
	"github.com/gpupack/gpupack/internal/version"
)

// stuckAfter is how long the liveness probe tolerates no reconcile. It is longer than the slowest, which opens
// a cold driver. Every call in a reconcile has a timeout, so a longer one is a bug that a restart fixes.
const stuckAfter = 5 * time.Minute

// Monitor holds the result of the agent's last reconcile. It is safe for concurrent use.
type Monitor struct {
	clock    clock.PassiveClock
	last     atomic.Pointer[result]
	registry *prometheus.Registry
	duration *prometheus.HistogramVec
	failures *prometheus.CounterVec
	usage    Usage
}

// Usage serves what the GPUs are doing, as metrics and as a report.
type Usage interface {
	prometheus.Collector
	http.Handler
}

type result struct {
	at    time.Time
	ready metav1.Condition
	// status is nil if the agent does not own the node.
	status *v1alpha1.GPUNodeStatus
}

// New returns a monitor that is not ready.
func New(mode v1alpha1.Mode, clock clock.PassiveClock) *Monitor {
	m := &Monitor{clock: clock, registry: prometheus.NewRegistry()}
	m.Set(metav1.Condition{
		Status: metav1.ConditionFalse, Reason: v1alpha1.ReasonStarting, Message: "the first reconcile has not finished",
	}, nil)
	m.registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), nodeCollector{m})
	factory := promauto.With(m.registry)
	factory.NewGauge(prometheus.GaugeOpts{
		Name: "gpupack_build_info", Help: "Always 1. The labels say which program and version runs.",
		ConstLabels: prometheus.Labels{"component": string(mode), "version": version.String()},
	}).Set(1)
	m.duration = factory.NewHistogramVec(prometheus.HistogramOpts{
		Name: "gpupack_kubelet_call_duration_seconds", Help: "Time taken to answer the kubelet.",
		Buckets: prometheus.ExponentialBuckets(0.0001, 4, 10),
	}, []string{"method"})
	m.failures = factory.NewCounterVec(prometheus.CounterOpts{
		Name: "gpupack_kubelet_call_errors_total", Help: "Calls of the kubelet that were answered with an error.",
	}, []string{"method"})
	return m
}

// AddUsage must be called before Serve.
func (m *Monitor) AddUsage(source Usage) {
	m.registry.MustRegister(source)
	m.usage = source
}

// Set records the result of a reconcile. The caller must not change the status afterwards.
func (m *Monitor) Set(ready metav1.Condition, status *v1alpha1.GPUNodeStatus) {
	m.last.Store(&result{at: m.clock.Now(), ready: ready, status: status})
}

// Registerer takes further metrics to serve.
func (m *Monitor) Registerer() prometheus.Registerer { return m.registry }

// Ready returns what was last set.
func (m *Monitor) Ready() metav1.Condition { return m.last.Load().ready }

// Measure is a [grpc.UnaryServerInterceptor].
func (m *Monitor) Measure(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	method, start := path.Base(info.FullMethod), m.clock.Now()
	response, err := handler(ctx, request)
	m.duration.WithLabelValues(method).Observe(m.clock.Since(start).Seconds())
	// The series must exist before the first failure for a rate to show it.
	failures := m.failures.WithLabelValues(method)
	if err != nil {
		failures.Inc()
	}
	return response, err
}

// Serve answers HTTP until the context ends.
func (m *Monitor) Serve(ctx context.Context, address string, profiling bool) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("--http-endpoint: %w", err)
	}
	server := &http.Server{Handler: m.Handler(profiling), ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve HTTP: %w", err)
	}
	return nil
}

// Handler serves the probes, the metrics and the usage report.
func (m *Monitor) Handler(profiling bool) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{DisableCompression: true}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		age := m.clock.Since(m.last.Load().at)
		answer(w, age < stuckAfter, fmt.Sprintf("last reconciled %s ago", age.Round(time.Second)))
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if ready := m.last.Load().ready; ready.Status == metav1.ConditionTrue {
			answer(w, true, ready.Message)
		} else {
			answer(w, false, ready.Reason+": "+ready.Message)
		}
	})
	if m.usage != nil {
		mux.Handle("GET "+usage.Path, m.usage)
	}
	if profiling {
		mux.HandleFunc("GET /debug/pprof/", pprof.Index)
		mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	}
	return mux
}

func answer(w http.ResponseWriter, ok bool, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	if !ok {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_, _ = fmt.Fprintln(w, text) // An error means that the client has gone.
}
