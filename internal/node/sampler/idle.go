package sampler

import (
	"maps"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

// A holder's idleness is forgotten once no sample has confirmed it for this long, or for this many
// intervals if that is longer. A few failed readings thus cause no write, and many prove nothing.
const (
	minUnconfirmedTime      = time.Minute
	maxUnconfirmedIntervals = 4
)

// holding is a pod's hold on a GPU, whole or in part.
type holding struct {
	gpu string
	pod podRef
}

// idleSpell runs from the first to the last of the samples that found a holder idle.
type idleSpell struct {
	since, confirmed time.Time
}

// idleTracker knows since when each idle holder has been so.
type idleTracker struct {
	idleAfter, forgetAfter time.Duration
	spells                 map[holding]idleSpell
}

func newIdleTracker(opts Options, published []v1alpha1.GPUStatus, now time.Time) idleTracker {
	t := idleTracker{
		idleAfter: opts.IdleAfter, forgetAfter: max(minUnconfirmedTime, maxUnconfirmedIntervals*opts.Interval),
		spells: map[holding]idleSpell{},
	}
	for i := range published {
		for _, device := range schema.Devices(&published[i]) {
			for _, h := range device.Holders {
				if !h.IdleSince.IsZero() && h.IdleSince.Time.Before(now) {
					t.spells[holding{published[i].UUID, refOf(&h)}] = idleSpell{since: h.IdleSince.Time, confirmed: now}
				}
			}
		}
	}
	return t
}

// update takes a sample, and fills in for how long its pods have been idle.
func (t *idleTracker) update(s *sample) {
	maps.DeleteFunc(t.spells, func(_ holding, spell idleSpell) bool { return s.time.Sub(spell.confirmed) > t.forgetAfter })
	for _, g := range s.gpus {
		for i := range g.pods {
			p := &g.pods[i]
			key := holding{g.status.UUID, p.podRef}
			switch p.activity {
			case unread:
			case undecidable:
				delete(t.spells, key)
			case inUse:
				delete(t.spells, key)
				p.idleFor = new(time.Duration)
			case idle:
				spell, ongoing := t.spells[key]
				if !ongoing {
					spell.since = s.time
				}
				spell.confirmed = s.time
				t.spells[key], p.idleFor = spell, new(s.time.Sub(spell.since))
			}
		}
	}
}

func (t *idleTracker) mark(status *v1alpha1.GPUNodeStatus) {
	for i := range status.GPUs {
		g := &status.GPUs[i]
		for _, device := range schema.Devices(g) {
			// The list is the service's, which may hand it out again.
			device.Holders = slices.Clone(device.Holders)
			for j := range device.Holders {
				h := &device.Holders[j]
				if spell, ok := t.spells[holding{g.UUID, refOf(h)}]; ok && spell.confirmed.Sub(spell.since) >= t.idleAfter {
					// The API keeps whole seconds. Any more would look like a change, and be written again and again.
					h.IdleSince = metav1.NewTime(spell.since.UTC().Truncate(time.Second))
				}
			}
		}
	}
}
