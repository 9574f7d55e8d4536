package recovery

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// What was tried and did not end its cause is tried again, less often with time.
const (
	shortestRetry = 5 * time.Second
	// A disruption budget may allow an eviction at any moment, and tells nobody.
	longestEvictionRetry = time.Minute
	// A write that keeps failing lacks a right, probably on every node.
	longestWriteRetry = 10 * time.Minute
)

// cause is something that is amiss with one object.
type cause struct {
	object types.UID
	what   string
}

// timer follows a cause for as long as every pass finds it.
type timer struct {
	since, retryAt time.Time
	// announced is set once the cause has had its Event.
	announced bool
}

// timerOf keeps the cause's timer running, or starts it.
func (p *pass) timerOf(c cause) *timer {
	t := p.next.timers[c]
	if t == nil {
		t = p.last.timers[c]
	}
	if t == nil {
		t = &timer{since: p.now}
	}
	if p.next.timers == nil {
		p.next.timers = map[cause]*timer{}
	}
	p.next.timers[c] = t
	return t
}

// await notes that a cause stands. It calls act if the cause has done so for the
// patience, unless it is too soon for another try, and has the node looked at again.
func (p *pass) await(c cause, patience, longestRetry time.Duration, act func()) {
	t := p.timerOf(c)
	due := t.since.Add(patience)
	if !p.now.Before(due) {
		if !p.now.Before(t.retryAt) {
			t.retryAt = p.now.Add(min(max(p.now.Sub(due)/4, shortestRetry), longestRetry))
			act()
		}
		due = t.retryAt
	}
	if p.wake.IsZero() || due.Before(p.wake) {
		p.wake = due
	}
}
