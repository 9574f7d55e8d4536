package monitor

import (
	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

var (
	readyDesc = prometheus.NewDesc("gpupack_agent_ready",
		"1 while the agent serves its node or rightly stands by; otherwise 0, with the reason.", []string{"reason"}, nil)
	gpusDesc = prometheus.NewDesc("gpupack_gpus",
		"Physical GPUs of the node by state: free, allocated (in whole or part), sick, cordoned or hidden.", []string{"state"}, nil)
	faultsDesc = prometheus.NewDesc("gpupack_gpu_faults",
		"GPUs and MIG devices that are withdrawn, by reason.", []string{"reason"}, nil)
	allocatedDesc = prometheus.NewDesc("gpupack_allocated_gpus",
		"GPUs held by the pods of a namespace. A replica, memory share or MIG device counts as its part of a GPU.", []string{"tenant_namespace"}, nil)
)

// nodeCollector derives the node's metrics from the last pass.
type nodeCollector struct{ monitor *Monitor }

func (nodeCollector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{readyDesc, gpusDesc, faultsDesc, allocatedDesc} {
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
	states := map[string]float64{"free": 0, "allocated": 0, "sick": 0, "cordoned": 0, "hidden": 0}
	faults, allocated := map[string]float64{}, map[string]float64{}
	for i := range last.status.GPUs {
		g := &last.status.GPUs[i]
		states[stateOf(g)]++
		for j, device := range schema.Devices(g) {
			if device.Fault != nil && (j == 0 || g.Fault == nil) {
				faults[device.Fault.Reason]++
			}
		}
		addShares(allocated, g)
	}
	emit(gpusDesc, states)
	emit(faultsDesc, faults)
	emit(allocatedDesc, allocated)
}

func stateOf(g *v1alpha1.GPUStatus) string {
	if g.Hidden {
		return "hidden"
	}
	state := "free"
	for _, device := range schema.Devices(g) {
		switch {
		case device.Fault != nil && device.Fault.Reason == v1alpha1.FaultCordoned:
			return "cordoned"
		case device.Fault != nil && !v1alpha1.IsWithheld(device.Fault.Reason):
			return "sick"
		case len(device.Holders) > 0:
			state = "allocated"
		}
	}
	return state
}

// addShares adds each namespace's part of a GPU.
func addShares(allocated map[string]float64, g *v1alpha1.GPUStatus) {
	for i, device := range schema.Devices(g) {
		size := 1.0
		if i > 0 {
			size = float64(g.MIGDevices[i-1].Size) / float64(max(g.MemorySlices, g.MIGDevices[i-1].Size, 1))
		}
		// The pods that use one claim have one share between them.
		charged := map[[2]string]bool{}
		for _, holder := range device.Holders {
			claim := [2]string{holder.Namespace, holder.Claim}
			switch {
			case holder.Claim != "" && charged[claim]:
			case device.Replicas > 0 && holder.Replicas > 0:
				allocated[holder.Namespace] += size * float64(holder.Replicas) / float64(device.Replicas)
			case i == 0 && holder.Memory != nil && g.Memory != nil:
				allocated[holder.Namespace] += min(1, holder.Memory.AsApproximateFloat64()/g.Memory.AsApproximateFloat64())
			default:
				allocated[holder.Namespace] += size
			}
			charged[claim] = true
		}
	}
}
