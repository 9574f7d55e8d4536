package recovery

import (
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const (
	// massWindow is how close in time two failures must be to count as one incident.
	massWindow = 5 * time.Minute
	// Up to this many failures are never a mass failure, however small the cluster is.
	fewFailures = 3
	// More than this many are always a mass failure, however large the cluster is.
	manyFailures = 64
)

// massFailureDetector recognizes many GPUs failing together, as with a bad driver or a false alarm.
// Evicting would then do more harm than good. Each dead GPU is judged by the failures near its own in
// time, so a pause never expires by itself, and does not affect GPUs that fail later.
type massFailureDetector struct {
	percent int

	mutex sync.Mutex
	// gpus and failures are keyed by node name. failures holds the time at which each dead GPU failed.
	gpus     map[string]int
	failures map[string][]time.Time
	total    int
	// sorted caches all failures in order. It is nil when it must be rebuilt.
	sorted []time.Time
}

func newMassFailureDetector(percent int) *massFailureDetector {
	return &massFailureDetector{percent: percent, gpus: map[string]int{}, failures: map[string][]time.Time{}}
}

// set records a node's GPUs and failures. A nil status removes the node.
func (d *massFailureDetector) set(node string, status *gpuNodeStatus) {
	if status == nil {
		status = &gpuNodeStatus{}
	}
	var failures []time.Time
	for i, dead := range status.dead {
		// A GPU counts once, however many of its MIG devices are dead.
		if i == 0 || dead.index != status.dead[i-1].index {
			failures = append(failures, dead.since)
		}
	}

	d.mutex.Lock()
	defer d.mutex.Unlock()
	if !slices.EqualFunc(failures, d.failures[node], time.Time.Equal) {
		d.sorted = nil
	}
	d.total += status.gpus - d.gpus[node]
	delete(d.gpus, node)
	delete(d.failures, node)
	if status.gpus > 0 {
		d.gpus[node] = status.gpus
	}
	if len(failures) > 0 {
		d.failures[node] = failures
	}
}

// check counts the dead GPUs that failed within massWindow of a time, and reports whether that is a mass failure.
func (d *massFailureDetector) check(failed time.Time) (together int, mass bool) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	return d.checkLocked(failed)
}

func (d *massFailureDetector) checkLocked(failed time.Time) (together int, mass bool) {
	all := d.allLocked()
	first := sort.Search(len(all), func(i int) bool { return !all[i].Before(failed.Add(-massWindow)) })
	end := sort.Search(len(all), func(i int) bool { return all[i].After(failed.Add(massWindow)) })
	together = end - first
	overPercent := together > fewFailures && 100*together > d.percent*d.total
	return together, d.percent < 100 && (together > manyFailures || overPercent)
}

func (d *massFailureDetector) allLocked() []time.Time {
	if d.sorted == nil {
		for _, failures := range d.failures {
			d.sorted = append(d.sorted, failures...)
		}
		slices.SortFunc(d.sorted, time.Time.Compare)
	}
	return d.sorted
}

func (d *massFailureDetector) metric() prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "gpupack_mass_failure_gpus",
		Help: "Dead GPUs whose pods are not evicted because too many GPUs failed together. It is 0 on a standby.",
	}, func() float64 {
		d.mutex.Lock()
		defer d.mutex.Unlock()
		var paused float64
		for _, failed := range d.allLocked() {
			if _, mass := d.checkLocked(failed); mass {
				paused++
			}
		}
		return paused
	})
}
