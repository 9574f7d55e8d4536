package watchdog

import (
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/sets"
)

// status is the result of a Check.
type status struct {
	note string
	// blindTo has the UUIDs of the GPUs that cannot be watched, and seen those of the others.
	blindTo, seen sets.Set[string]
	excesses      map[excessLabels]int64
}

type excessLabels struct{ namespace, claim, gpu string }

func (w *Watchdog) newStatus(gpus []GPU) *status {
	s := &status{blindTo: sets.New[string](), seen: sets.New[string](), excesses: map[excessLabels]int64{}}
	var notes []string
	switch {
	case len(gpus) == 0:
	case w.cannotSee != nil:
		notes = append(notes, fmt.Sprintf("the watchdog cannot see processes: %v", w.cannotSee))
	case w.cannotKill != nil:
		notes = append(notes, fmt.Sprintf("the watchdog cannot stop processes: %v", w.cannotKill))
	}
	for _, g := range gpus {
		state := w.watches[g.UUID]
		if state.blind != nil {
			notes = append(notes, fmt.Sprintf("the watchdog cannot see processes on GPU %d: %v", g.Index, state.blind))
		}
		if state.blind != nil || w.cannotSee != nil {
			s.blindTo.Insert(g.UUID)
		} else {
			s.seen.Insert(g.UUID)
		}
		for _, a := range state.accounts {
			for _, claim := range a.claims {
				if !a.unlimited && (a.excess() > 0 || !a.understated) {
					s.excesses[excessLabels{namespace: claim.Namespace, claim: claim.Name, gpu: g.UUID}] = a.excess()
				}
			}
		}
	}
	s.note = strings.Join(notes, "; ")
	return s
}

// Enforces reports whether a claim that overran its share of a GPU would be stopped.
// It takes a GPU that has not been read yet to be readable.
func (w *Watchdog) Enforces(uuid string) bool {
	return w.opts.Policy != Report && w.cannotSee == nil && w.cannotKill == nil && !w.status.Load().blindTo.Has(uuid)
}

// Note says what keeps the watchdog from following its policy, and is empty if nothing does.
func (w *Watchdog) Note() string { return w.status.Load().note }

var (
	excessDesc = prometheus.NewDesc("gpupack_share_excess_bytes",
		"GPU memory that a claim uses beyond its share of a GPU. It is left out while that cannot be read.",
		[]string{"tenant_namespace", "claim", "uuid"}, nil)
	blindDesc = prometheus.NewDesc("gpupack_watchdog_blind",
		"1 while the watchdog cannot see a GPU's processes or their memory, and otherwise 0.", []string{"uuid"}, nil)
)

// statusCollector derives metrics from the last Check.
type statusCollector struct{ status *atomic.Pointer[status] }

func (statusCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- excessDesc
	descs <- blindDesc
}

func (c statusCollector) Collect(metrics chan<- prometheus.Metric) {
	s := c.status.Load()
	for l, bytes := range s.excesses {
		metrics <- prometheus.MustNewConstMetric(excessDesc, prometheus.GaugeValue, float64(bytes), l.namespace, l.claim, l.gpu)
	}
	for uuid := range s.blindTo {
		metrics <- prometheus.MustNewConstMetric(blindDesc, prometheus.GaugeValue, 1, uuid)
	}
	for uuid := range s.seen {
		metrics <- prometheus.MustNewConstMetric(blindDesc, prometheus.GaugeValue, 0, uuid)
	}
}
