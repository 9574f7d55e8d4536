package sampler

import (
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

var (
	utilizationDesc = prometheus.NewDesc("gpupack_gpu_utilization_ratio",
		"Part of the time in which a kernel ran on the GPU, over the last second before the sample. Absent in MIG mode.",
		[]string{"gpu", "uuid", "model"}, nil)
	memoryUsedDesc = prometheus.NewDesc("gpupack_gpu_memory_used_bytes",
		"GPU memory that is allocated.", []string{"gpu", "uuid", "model"}, nil)
	memoryTotalDesc = prometheus.NewDesc("gpupack_gpu_memory_total_bytes",
		"The GPU's memory, with what the driver reserves.", []string{"gpu", "uuid", "model"}, nil)
	powerDesc = prometheus.NewDesc("gpupack_gpu_power_watts",
		"Power that the GPU draws.", []string{"gpu", "uuid", "model"}, nil)
	temperatureDesc = prometheus.NewDesc("gpupack_gpu_temperature_celsius",
		"Temperature of the GPU's die.", []string{"gpu", "uuid", "model"}, nil)
	throttledDesc = prometheus.NewDesc("gpupack_gpu_throttled",
		"1 while the GPU's clocks are lowered for the reason, else 0: power, heat, power-brake or hardware.",
		[]string{"gpu", "uuid", "model", "reason"}, nil)
	outsideMemoryDesc = prometheus.NewDesc("gpupack_gpu_outside_memory_bytes",
		"GPU memory of the processes that are in no pod.", []string{"gpu", "uuid", "model"}, nil)

	podUtilizationDesc = prometheus.NewDesc("gpupack_pod_gpu_utilization_ratio",
		"Part of the time in which a kernel of the pod ran on a GPU that it holds.",
		[]string{"tenant_namespace", "tenant_pod", "gpu", "uuid", "model"}, nil)
	podMemoryDesc = prometheus.NewDesc("gpupack_pod_gpu_memory_used_bytes",
		"Memory of the pod's processes on a GPU that it holds.",
		[]string{"tenant_namespace", "tenant_pod", "gpu", "uuid", "model"}, nil)
	podIdleDesc = prometheus.NewDesc("gpupack_pod_gpu_idle_seconds",
		"For how long the pod has not used a GPU that it holds. 0 while it does, and absent if that is unknown.",
		[]string{"tenant_namespace", "tenant_pod", "gpu", "uuid", "model"}, nil)
)

// Describe implements [prometheus.Collector].
func (s *Sampler) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		utilizationDesc, memoryUsedDesc, memoryTotalDesc, powerDesc, temperatureDesc, throttledDesc, outsideMemoryDesc,
		podUtilizationDesc, podMemoryDesc, podIdleDesc,
	} {
		descs <- desc
	}
	for _, field := range dcgmFields {
		descs <- field.desc
	}
}

// Collect implements [prometheus.Collector]. It reads the latest sample, so a scrape never waits for the driver.
func (s *Sampler) Collect(metrics chan<- prometheus.Metric) {
	last := s.latest()
	if last == nil {
		return
	}
	for _, g := range last.gpus {
		g.collect(metrics)
		if s.opts.DCGMNames {
			g.collectDCGM(metrics, s.nodeName, last.node)
		}
	}
}

func (g *gpuSample) collect(metrics chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value *float64, labels []string) {
		if value != nil {
			metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, *value, labels...)
		}
	}
	labels := []string{strconv.Itoa(int(g.status.Index)), g.status.UUID, clusterstate.ModelName(g.status.Product)}
	gauge(utilizationDesc, divide(g.usage.Utilization, percentPerWhole), labels)
	gauge(memoryUsedDesc, float(g.usage.MemoryUsedBytes), labels)
	gauge(memoryTotalDesc, float(g.usage.MemoryTotalBytes), labels)
	gauge(powerDesc, divide(g.usage.PowerMilliwatts, milliwattsPerWatt), labels)
	gauge(temperatureDesc, float(g.usage.TemperatureCelsius), labels)
	gauge(outsideMemoryDesc, float(g.outsideMemory()), labels)
	for reason, throttled := range g.usage.Throttled {
		value := 0.0
		if throttled {
			value = 1
		}
		gauge(throttledDesc, &value, slices.Concat(labels, []string{string(reason)}))
	}
	for _, p := range g.pods {
		// A pod that was deleted by force can hold a GPU beside its replacement. Their series
		// would have the same labels, which fails the whole scrape.
		isNamesake := func(other podSample) bool {
			return other.namespace == p.namespace && other.name == p.name && other.uid != p.uid
		}
		if slices.ContainsFunc(g.pods, isNamesake) {
			continue
		}
		podLabels := slices.Concat([]string{p.namespace, p.name}, labels)
		gauge(podUtilizationDesc, divide(p.utilization, percentPerWhole), podLabels)
		gauge(podMemoryDesc, float(p.memoryBytes), podLabels)
		gauge(podIdleDesc, divide(p.idleFor, float64(time.Second)), podLabels)
	}
}
