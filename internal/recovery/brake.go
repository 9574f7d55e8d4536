package recovery

import (
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const (
	// massWindow is how close in time two failures are if they came together.
	massWindow = 5 * time.Minute
	// So few failures are never a mass failure, however small the cluster is.
	fewFailures = 3
	// More than so many always are, however large it is.
	manyFailures = 64
)

// brake tells a mass failure, such as a bad driver or a false alarm, in which
// evicting would do more harm than good. It judges each dead GPU by those that
// failed near it in time. So a pause does not lapse, and holds up no later failure.
type brake struct {
	percent int

	mutex sync.Mutex
	// gpus and failures are by node. failures has a time for each dead GPU.
	gpus     map[string]int
	failures map[string][]time.Time
	total    int
	// sorted has all the failures, or is nil after a change.
	sorted []time.Time
}

func newBrake(percent int) *brake {
	return &brake{percent: percent, gpus: map[string]int{}, failures: map[string][]time.Time{}}
}

// set takes a node's report, or nil if it has none.
func (b *brake) set(node string, r *report) {
	if r == nil {
		r = &report{}
	}
	var failures []time.Time
	for i, dead := range r.dead {
		// A GPU counts once, however many of its MIG devices are dead.
		if i == 0 || dead.index != r.dead[i-1].index {
			failures = append(failures, dead.since)
		}
	}

	b.mutex.Lock()
	defer b.mutex.Unlock()
	if !slices.EqualFunc(failures, b.failures[node], time.Time.Equal) {
		b.sorted = nil
	}
	b.total += r.gpus - b.gpus[node]
	delete(b.gpus, node)
	delete(b.failures, node)
	if r.gpus > 0 {
		b.gpus[node] = r.gpus
	}
	if len(failures) > 0 {
		b.failures[node] = failures
	}
}

// check counts the dead GPUs that failed around a time, and says if they are too many.
func (b *brake) check(failed time.Time) (together int, mass bool) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.checkLocked(failed)
}

func (b *brake) checkLocked(failed time.Time) (together int, mass bool) {
	all := b.allLocked()
	first := sort.Search(len(all), func(i int) bool { return !all[i].Before(failed.Add(-massWindow)) })
	end := sort.Search(len(all), func(i int) bool { return all[i].After(failed.Add(massWindow)) })
	together = end - first
	return together, b.percent < 100 && (together > manyFailures || together > fewFailures && 100*together > b.percent*b.total)
}

func (b *brake) allLocked() []time.Time {
	if b.sorted == nil {
		for _, failures := range b.failures {
			b.sorted = append(b.sorted, failures...)
		}
		slices.SortFunc(b.sorted, time.Time.Compare)
	}
	return b.sorted
}

func (b *brake) metric() prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "gpupack_mass_failure_gpus",
		Help: "Dead GPUs whose pods are not evicted, as too many failed together. It is 0 on a standby.",
	}, func() float64 {
		b.mutex.Lock()
		defer b.mutex.Unlock()
		var paused float64
		for _, failed := range b.allLocked() {
			if _, mass := b.checkLocked(failed); mass {
				paused++
			}
		}
		return paused
	})
}
