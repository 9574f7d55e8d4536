package sampler

import (
	"encoding/json"
	"net/http"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/usage"
)

// These convert the driver's units.
const (
	percentPerWhole   = 100
	milliwattsPerWatt = 1000
	bytesPerMiB       = 1 << 20
)

// ServeHTTP answers with the latest sample as a [usage.Report].
func (s *Sampler) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	switch last := s.latest(); {
	case s.opts.Interval == 0:
		http.Error(w, "sampling is off: --usage-interval is 0", http.StatusNotFound)
	case last == nil:
		http.Error(w, "no recent sample: the agent is starting, or does not serve its node", http.StatusServiceUnavailable)
	default:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(last.report()) // An error means that the client has gone.
	}
}

func (s *sample) report() usage.Report {
	report := usage.Report{Time: metav1.NewTime(s.time), GPUs: []usage.GPU{}}
	if s.processesHidden != nil {
		report.ProcessesHidden = s.processesHidden.Error()
	}
	for _, g := range s.gpus {
		entry := g.report()
		if s.processesHidden != nil {
			entry.Pods = nil
		}
		report.GPUs = append(report.GPUs, entry)
	}
	return report
}

func (g *gpuSample) report() usage.GPU {
	entry := usage.GPU{
		UUID:               g.status.UUID,
		Utilization:        divide(g.usage.Utilization, percentPerWhole),
		MemoryUsedBytes:    signed(g.usage.MemoryUsedBytes),
		PowerWatts:         divide(g.usage.PowerMilliwatts, milliwattsPerWatt),
		TemperatureCelsius: float(g.usage.TemperatureCelsius),
		OutsideMemoryBytes: g.outsideMemory(),
	}
	for reason, throttled := range g.usage.Throttled {
		if throttled {
			entry.ThrottledBy = append(entry.ThrottledBy, string(reason))
		}
	}
	slices.Sort(entry.ThrottledBy)
	for _, p := range g.pods {
		entry.Pods = append(entry.Pods, usage.Pod{
			Namespace: p.namespace, Name: p.name, UID: p.uid,
			Utilization: divide(p.utilization, percentPerWhole), MemoryUsedBytes: p.memoryBytes,
		})
	}
	return entry
}

type number interface {
	~int32 | ~int64 | ~uint32 | ~uint64
}

// divide converts a reading to a larger unit. Like float and signed, it keeps a missing one nil.
func divide[T number](reading *T, divisor float64) *float64 {
	if reading == nil {
		return nil
	}
	return new(float64(*reading) / divisor)
}

func float[T number](reading *T) *float64 { return divide(reading, 1) }

func signed(reading *uint64) *int64 {
	if reading == nil {
		return nil
	}
	return new(int64(*reading))
}
