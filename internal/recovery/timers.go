package recovery

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// An action that did not end its problem is retried with a backoff between these bounds.
const (
	minBackoff = 5 * time.Second
	// This is short because a disruption budget may allow an eviction at any time, without an event that we watch.
	maxEvictionBackoff = time.Minute
	// This is long because a write that keeps failing probably lacks a permission, and so fails for every node.
	maxWriteBackoff = 10 * time.Minute
)

// problem identifies one thing that is wrong with one object.
type problem struct {
	object types.UID
	what   string
}

// timer tracks how long a problem has lasted. It is dropped by the first sync that does not see the problem.
type timer struct {
	since, retryAt time.Time
	// eventRecorded is set once the problem has had its Event.
	eventRecorded bool
}

// timerFor returns a problem's timer, starting one if needed, and keeps it for the next sync.
func (s *nodeSync) timerFor(key problem) *timer {
	t := s.next.timers[key]
	if t == nil {
		t = s.last.timers[key]
	}
	if t == nil {
		t = &timer{since: s.now}
	}
	if s.next.timers == nil {
		s.next.timers = map[problem]*timer{}
	}
	s.next.timers[key] = t
	return t
}

// actAfter records that a problem exists now. It calls act if the problem has lasted for the delay and
// the backoff since the last call has passed. It then requeues the node for the next time that act is
// due.
func (s *nodeSync) actAfter(key problem, delay, maxBackoff time.Duration, act func()) {
	t := s.timerFor(key)
	due := t.since.Add(delay)
	if !s.now.Before(due) {
		if !s.now.Before(t.retryAt) {
			t.retryAt = s.now.Add(min(max(s.now.Sub(due)/4, minBackoff), maxBackoff))
			act()
		}
		due = t.retryAt
	}
	if s.requeueAt.IsZero() || due.Before(s.requeueAt) {
		s.requeueAt = due
	}
}
