package defragmenter

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/hold"
)

// The values of the label "result".
const (
	resultStarted = "started"
	resultFailed  = "failed"
	resultDryRun  = "dry_run"
)

var (
	heldNodesDesc = prometheus.NewDesc("gpupack_scheduler_held_nodes",
		"Nodes that are held for certain pods, by reason. Only the leader reports it.", []string{"reason"}, nil)
	heldGPUsDesc = prometheus.NewDesc("gpupack_scheduler_held_idle_gpus",
		"Free GPUs of the held nodes, by reason. Only the leader reports it.", []string{"reason"}, nil)
	recentMovesDesc = prometheus.NewDesc("gpupack_scheduler_recent_moves",
		"Pods that the scheduler or kubectl gpu has moved in the last hour. Only the leader reports it.", nil, nil)
)

// metrics counts plans, and reads the holds and moves from the Nodes for each scrape.
type metrics struct {
	plans        *prometheus.CounterVec
	expiredHolds prometheus.Counter

	leading   atomic.Bool
	listers   *listers
	scheduler Scheduler
	clock     clock.PassiveClock
}

func newMetrics(listers *listers, scheduler Scheduler, clock clock.PassiveClock) *metrics {
	m := &metrics{
		listers: listers, scheduler: scheduler, clock: clock,
		plans: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "gpupack_scheduler_room_plans_total",
			Help: "Plans by which the scheduler has tried to make room for waiting pods, by result.",
		}, []string{"result"}),
		expiredHolds: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "gpupack_scheduler_expired_holds_total",
			Help: "Holds on nodes that the scheduler has ended because their writer had ceased to renew them.",
		}),
	}
	for _, result := range []string{resultStarted, resultFailed, resultDryRun} {
		m.plans.WithLabelValues(result)
	}
	return m
}

func (m *metrics) Describe(descs chan<- *prometheus.Desc) {
	m.plans.Describe(descs)
	m.expiredHolds.Describe(descs)
	for _, desc := range []*prometheus.Desc{heldNodesDesc, heldGPUsDesc, recentMovesDesc} {
		descs <- desc
	}
}

func (m *metrics) Collect(metrics chan<- prometheus.Metric) {
	m.plans.Collect(metrics)
	m.expiredHolds.Collect(metrics)
	if !m.leading.Load() {
		return
	}
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	nodes, snapshot, held := m.listers.allNodes(), m.scheduler.Snapshot(), map[hold.Reason][]*clusterstate.Node{}
	for _, node := range nodes {
		if h := hold.Of(node); h != nil {
			if n := snapshot.Node(node.Name); n != nil {
				held[h.Reason] = append(held[h.Reason], n)
			}
		}
	}
	for _, reason := range []hold.Reason{hold.MakeRoom, hold.Compact, hold.Reserve} {
		gauge(heldNodesDesc, len(held[reason]), string(reason))
		gauge(heldGPUsDesc, clusterstate.TotalsOf(held[reason]).Free, string(reason))
	}
	gauge(recentMovesDesc, movesInLastHour(nodes, m.clock.Now()))
}
