package scorer

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/workload"
)

var (
	freeGPUsDesc = prometheus.NewDesc("gpupack_scheduler_free_gpus",
		"Healthy, undivided GPUs that no pod holds and that a new pod could get. Only the leader reports it.", nil, nil)
	strandedDesc = prometheus.NewDesc("gpupack_scheduler_stranded_gpus",
		"Free GPUs for which their node lacks the CPU or memory that three in four GPU pods ask for each GPU. "+
			"Only the leader reports it.", nil, nil)
	freeNodesDesc = prometheus.NewDesc("gpupack_scheduler_free_nodes",
		"Nodes whose GPUs are all free. Only the leader reports it.", nil, nil)
	pendingDesc = prometheus.NewDesc("gpupack_scheduler_pending_pods",
		"Pods with GPU limits or with claims that a scheduler has marked Unschedulable. Only the leader reports it.",
		nil, nil)
	longestPendingDesc = prometheus.NewDesc("gpupack_scheduler_longest_pending_seconds",
		"How long the oldest of the pending pods has been Unschedulable, or 0. Only the leader reports it.", nil, nil)
)

// clusterCollector counts the cluster's free GPUs and pending pods for each scrape.
type clusterCollector struct {
	watcher *watcher
	clock   clock.PassiveClock
}

func (clusterCollector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{freeGPUsDesc, strandedDesc, freeNodesDesc, pendingDesc, longestPendingDesc} {
		descs <- desc
	}
}

func (c clusterCollector) Collect(metrics chan<- prometheus.Metric) {
	if !c.watcher.leading.Load() {
		return
	}
	totals := clusterstate.TotalsOf(c.watcher.cache.Snapshot().Nodes())
	pending, longest := c.pendingPods()
	for desc, value := range map[*prometheus.Desc]float64{
		freeGPUsDesc:       float64(totals.Free),
		strandedDesc:       float64(totals.Stranded),
		freeNodesDesc:      float64(totals.FreeNodes),
		pendingDesc:        float64(pending),
		longestPendingDesc: longest.Seconds(),
	} {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value)
	}
}

// pendingPods reads the informer, since a snapshot has only the pods that are bound.
func (c clusterCollector) pendingPods() (count int, longest time.Duration) {
	for _, object := range c.watcher.pods.List() {
		pod := informer.As[corev1.Pod](object)
		if since, unschedulable := workload.UnschedulableSince(pod); unschedulable && workload.AsksForDevices(pod) {
			count, longest = count+1, max(longest, c.clock.Since(since))
		}
	}
	return count, longest
}
