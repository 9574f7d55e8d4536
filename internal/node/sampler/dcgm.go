package sampler

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// dcgmLabels has the node's name twice, since dcgm-exporter has changed that label's spelling.
var dcgmLabels = []string{
	"gpu", "UUID", "pci_bus_id", "device", "modelName", "Hostname", "hostname", "DCGM_FI_DRIVER_VERSION",
	"namespace", "pod", "container",
}

// dcgmField is one of dcgm-exporter's metrics, in its unit.
type dcgmField struct {
	desc  *prometheus.Desc
	kind  prometheus.ValueType
	value func(*nvml.Usage) *float64
}

func dcgmGauge(name, help string, value func(*nvml.Usage) *float64) dcgmField {
	return dcgmField{prometheus.NewDesc(name, help, dcgmLabels, nil), prometheus.GaugeValue, value}
}

var dcgmFields = []dcgmField{
	dcgmGauge("DCGM_FI_DEV_GPU_UTIL", "Percentage of the time in which a kernel ran.",
		func(u *nvml.Usage) *float64 { return float(u.Utilization) }),
	dcgmGauge("DCGM_FI_DEV_MEM_COPY_UTIL", "Percentage of the time in which memory was read or written.",
		func(u *nvml.Usage) *float64 { return float(u.MemoryUtilization) }),
	dcgmGauge("DCGM_FI_DEV_FB_USED", "Memory that is allocated, in MiB.",
		func(u *nvml.Usage) *float64 { return wholeMiB(u.MemoryUsedBytes) }),
	dcgmGauge("DCGM_FI_DEV_FB_FREE", "Memory that is free, in MiB.",
		func(u *nvml.Usage) *float64 { return wholeMiB(u.MemoryFreeBytes) }),
	dcgmGauge("DCGM_FI_DEV_FB_RESERVED", "Memory that the driver reserves, in MiB.",
		func(u *nvml.Usage) *float64 { return wholeMiB(u.MemoryReservedBytes) }),
	dcgmGauge("DCGM_FI_DEV_POWER_USAGE", "Power that the GPU draws, in watts.",
		func(u *nvml.Usage) *float64 { return divide(u.PowerMilliwatts, milliwattsPerWatt) }),
	dcgmGauge("DCGM_FI_DEV_GPU_TEMP", "Temperature of the GPU's die, in degrees Celsius.",
		func(u *nvml.Usage) *float64 { return float(u.TemperatureCelsius) }),
	dcgmGauge("DCGM_FI_DEV_SM_CLOCK", "Clock of the multiprocessors, in MHz.",
		func(u *nvml.Usage) *float64 { return float(u.SMClockMHz) }),
	dcgmGauge("DCGM_FI_DEV_MEM_CLOCK", "Clock of the memory, in MHz.",
		func(u *nvml.Usage) *float64 { return float(u.MemoryClockMHz) }),
	{
		prometheus.NewDesc("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
			"Energy used since the driver started the GPU, in millijoules.", dcgmLabels, nil),
		prometheus.CounterValue,
		func(u *nvml.Usage) *float64 { return float(u.EnergyMillijoules) },
	},
}

func wholeMiB(bytes *uint64) *float64 {
	if bytes == nil {
		return nil
	}
	return new(math.Floor(float64(*bytes) / bytesPerMiB))
}

// collectDCGM emits one series of each metric. It names a pod only if that is the GPU's
// one holder, since a series for each of several would count the GPU several times.
func (g *gpuSample) collectDCGM(metrics chan<- prometheus.Metric, nodeName string, node *Node) {
	var pod podRef
	if len(g.pods) == 1 && !g.status.MIGEnabled {
		pod = g.pods[0].podRef
	}
	device, _ := node.Machine.Find(g.status.UUID)
	labels := []string{
		strconv.Itoa(int(g.status.Index)), g.status.UUID, busID(g.status.PCIAddress), fmt.Sprint("nvidia", device.Minor),
		g.status.Product, nodeName, nodeName, node.Status.DriverVersion,
		pod.namespace, pod.name, containerWith(g.status.UUID, pod, node.Pods),
	}
	for _, field := range dcgmFields {
		if value := field.value(&g.usage); value != nil {
			metrics <- prometheus.MustNewConstMetric(field.desc, field.kind, *value, labels...)
		}
	}
}

// busID writes a PCI address as NVML does: in upper case, with a domain of eight digits.
func busID(address string) string {
	if address == "" {
		return ""
	}
	return fmt.Sprintf("%016s", strings.ToUpper(address))
}

// containerWith names the pod's container to which the device plugin gave a GPU. It returns ""
// for a claim, whose containers the agent does not know, and if several containers got the GPU.
func containerWith(uuid string, ref podRef, pods []holders.Pod) string {
	name := ""
	for _, pod := range pods {
		if ref.uid == "" || pod.ObjectUID != ref.uid {
			continue
		}
		for _, device := range pod.Devices {
			if !strings.HasPrefix(device.ID, uuid) {
				continue
			}
			if name != "" && name != device.Container {
				return ""
			}
			name = device.Container
		}
	}
	return name
}
