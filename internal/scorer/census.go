package scorer

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

var (
	freeGPUsDesc = prometheus.NewDesc("gpupack_scheduler_free_gpus",
		"Healthy GPUs that are offered whole and are not in use, on nodes that are not cordoned. Only the leader reports it.", nil, nil)
	strandedDesc = prometheus.NewDesc("gpupack_scheduler_stranded_gpus",
		"Free GPUs for which their node lacks the CPU or memory that three in four GPU pods ask for each GPU. Only the leader reports it.", nil, nil)
	freeNodesDesc = prometheus.NewDesc("gpupack_scheduler_free_nodes",
		"Nodes whose GPUs are all free. Only the leader reports it.", nil, nil)
	pendingDesc = prometheus.NewDesc("gpupack_scheduler_pending_pods",
		"Pods with GPU limits or with claims that a scheduler has marked Unschedulable. Only the leader reports it.", nil, nil)
	longestPendingDesc = prometheus.NewDesc("gpupack_scheduler_longest_pending_seconds",
		"How long the oldest of the pending pods has been Unschedulable, or 0. Only the leader reports it.", nil, nil)
)

// census counts the cluster's GPUs for each scrape. It cannot use the view, which
// is brought up to date only when a pod is to be placed.
type census struct {
	logger  klog.Logger
	nodes   corelisters.NodeLister
	pods    corelisters.PodLister
	reports *reports

	mutex sync.Mutex
	dra   *draState
}

func newCensus(logger klog.Logger, handle fwk.Handle, reports *reports, dra *draState) *census {
	core := handle.SharedInformerFactory().Core().V1()
	return &census{logger: logger, nodes: core.Nodes().Lister(), pods: core.Pods().Lister(), reports: reports, dra: dra}
}

func (*census) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{freeGPUsDesc, strandedDesc, freeNodesDesc, pendingDesc, longestPendingDesc} {
		descs <- desc
	}
}

// Collect leaves out what it cannot count, as an error would fail the scrape of
// the scheduler's other metrics too.
func (c *census) Collect(metrics chan<- prometheus.Metric) {
	if !c.reports.leading.Load() {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), planTimeout)
	defer cancel()
	values, err := c.count(ctx)
	if err != nil {
		c.logger.Error(err, "Cannot count the GPUs")
	}
	for desc, value := range values {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value)
	}
}

func (c *census) count(ctx context.Context) (map[*prometheus.Desc]float64, error) {
	nodes, err := c.nodes.List(labels.Everything())
	if err != nil {
		return nil, err
	}
	pods, err := c.pods.List(labels.Everything())
	if err != nil {
		return nil, err
	}
	if err := c.dra.update(ctx); err != nil {
		return nil, err
	}

	values := map[*prometheus.Desc]float64{freeGPUsDesc: 0, strandedDesc: 0, freeNodesDesc: 0, pendingDesc: 0, longestPendingDesc: 0}
	byNode := map[string][]*corev1.Pod{}
	var demands []*cluster.Demand
	for _, pod := range pods {
		byNode[pod.Spec.NodeName] = append(byNode[pod.Spec.NodeName], pod)
		if !cluster.AsksForDevices(pod) {
			continue
		}
		if pod.Spec.NodeName != "" {
			demands = append(demands, c.dra.demand(ctx, pod))
		} else if since, ok := unschedulableSince(pod); ok {
			values[pendingDesc]++
			values[longestPendingDesc] = max(values[longestPendingDesc], time.Since(since).Seconds())
		}
	}
	appetite := cluster.AppetiteOf(slices.Values(demands))
	for _, object := range nodes {
		if object.Spec.Unschedulable {
			continue
		}
		node := cluster.NewNode(object, byNode[object.Name], c.reports.get(object.Name), c.dra.inventory.Devices(object.Name))
		values[freeGPUsDesc] += float64(node.FreeGPUs())
		values[strandedDesc] += float64(node.Stranded(appetite))
		if node.IsWhollyFree() {
			values[freeNodesDesc]++
		}
	}
	return values, nil
}

func unschedulableSince(pod *corev1.Pod) (time.Time, bool) {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Reason == corev1.PodReasonUnschedulable {
			return condition.LastTransitionTime.Time, true
		}
	}
	return time.Time{}, false
}
