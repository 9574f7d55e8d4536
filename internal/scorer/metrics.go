package scorer

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpupack/gpupack/internal/version"
)

// The values of the label "call".
const (
	callPlan  = "plan"
	callSteer = "steer"
	callJob   = "job"
)

// The values of the label "result".
const (
	resultHit    = "hit"
	resultMissed = "missed"
)

var (
	buildInfo = prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "gpupack_build_info", Help: "Always 1. The labels say which program and version runs.",
		ConstLabels: prometheus.Labels{"component": "scheduler", "version": version.String()},
	})
	callDuration = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "gpupack_scheduler_call_duration_seconds",
		Help: "Time taken to plan a pod on all nodes (plan), to choose its DRA devices (steer) " +
			"or to choose its job's domain (job).",
		Buckets: prometheus.ExponentialBuckets(0.0001, 4, 10),
	}, []string{"call"})
	callErrors = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "gpupack_scheduler_call_errors_total", Help: "Those calls that failed or ran out of time.",
	}, []string{"call"})
	predictionResults = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "gpupack_scheduler_predictions_total",
		Help: "Pods on device-plugin nodes that got the GPUs for which their node was chosen (hit), or others (missed).",
	}, []string{"result"})
)

func registerMetrics(registry prometheus.Registerer, cluster prometheus.Collector) {
	registry.MustRegister(buildInfo, callDuration, callErrors, predictionResults, cluster)
	buildInfo.Set(1)
	// A series must exist before its first event for a rate to show that event.
	for _, call := range []string{callPlan, callSteer, callJob} {
		callDuration.WithLabelValues(call)
		callErrors.WithLabelValues(call)
	}
	predictionResults.WithLabelValues(resultHit)
	predictionResults.WithLabelValues(resultMissed)
}

func observeCall(call string, start time.Time, err error) {
	callDuration.WithLabelValues(call).Observe(time.Since(start).Seconds())
	if err != nil {
		callErrors.WithLabelValues(call).Inc()
	}
}
