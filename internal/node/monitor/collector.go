package monitor

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
)

var (
	readyDesc = prometheus.NewDesc("gpupack_agent_ready",
		"1 while the agent serves its node or rightly stands by; otherwise 0, with the reason.",
		[]string{"reason"}, nil)
	gpusDesc = prometheus.NewDesc("gpupack_gpus",
		"Physical GPUs of the node by state: free, allocated (in whole or part), "+
			"sliced (into MIG devices, none held), sick, cordoned, hidden or unavailable.",
		[]string{"state"}, nil)
	faultsDesc = prometheus.NewDesc("gpupack_gpu_faults",
		"GPUs and MIG devices that are withdrawn, by reason.", []string{"reason"}, nil)
	allocatedDesc = prometheus.NewDesc("gpupack_allocated_gpus",
		"GPUs held by the pods of a namespace. A replica, memory share or MIG device counts as its part of a GPU.",
		[]string{"tenant_namespace"}, nil)
	podAllocatedDesc = prometheus.NewDesc("gpupack_pod_allocated_gpus",
		"The part of a GPU that a pod holds. Pods that share a claim have equal parts of it.",
		[]string{"tenant_namespace", "tenant_pod", "gpu", "uuid", "model"}, nil)
)

// stateLabels lacks clusterstate.Unknown, since an agent always knows its GPUs' holders.
var stateLabels = map[clusterstate.GPUState]string{
	clusterstate.Free: "free", clusterstate.Allocated: "allocated", clusterstate.Sliced: "sliced",
	clusterstate.Unhealthy: "sick", clusterstate.Cordoned: "cordoned", clusterstate.Hidden: "hidden",
	clusterstate.Unavailable: "unavailable",
}

// nodeCollector derives the node's metrics from the last reconcile.
type nodeCollector struct{ monitor *Monitor }

func (nodeCollector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{readyDesc, gpusDesc, faultsDesc, allocatedDesc, podAllocatedDesc} {
		descs <- desc
	}
}

func (c nodeCollector) Collect(metrics chan<- prometheus.Metric) {
	emit := func(desc *prometheus.Desc, values map[string]float64) {
		for label, value := range values {
			metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, label)
		}
	}
	last := c.monitor.last.Load()
	switch {
	case last.ready.Status != metav1.ConditionTrue:
		emit(readyDesc, map[string]float64{last.ready.Reason: 0})
	case last.status == nil:
		emit(readyDesc, map[string]float64{"StandingBy": 1})
	default:
		emit(readyDesc, map[string]float64{last.ready.Reason: 1})
	}
	if last.status == nil {
		return
	}
	node := clusterstate.FromStatus(*last.status, last.ready)
	states, faults := map[string]float64{}, map[string]float64{}
	for _, label := range stateLabels {
		states[label] = 0
	}
	for _, state := range node.States() {
		states[stateLabels[state]]++
	}
	for i := range last.status.GPUs {
		g := &last.status.GPUs[i]
		for j, device := range schema.Devices(g) {
			// A GPU's fault is also on its MIG devices, and counts once.
			if device.Fault != nil && (j == 0 || g.Fault == nil) {
				faults[device.Fault.Reason]++
			}
		}
	}
	emit(gpusDesc, states)
	emit(faultsDesc, faults)
	emit(allocatedDesc, node.SharesByNamespace())
	for held, share := range node.SharesByPod() {
		g := &node.GPUs[held.GPU]
		metrics <- prometheus.MustNewConstMetric(podAllocatedDesc, prometheus.GaugeValue, share,
			held.Namespace, held.Pod, strconv.Itoa(g.Index), g.UUID, g.Model)
	}
}
