package check

import (
	"slices"
	"time"
)

// The settings that the soak gives the scheduler.
const (
	MinRunTime = 3 * time.Second
	CoolDown   = 20 * time.Second
)

// Protection is why a job's pods must never be moved.
type Protection string

// The protections.
const (
	OptedOut   Protection = "has opted out"
	Bare       Protection = "has no controller"
	InGang     Protection = "is in a gang"
	FragileJob Protection = "would fail its Job"
)

// Terms says who may take a pod's GPUs from it.
type Terms struct {
	Job      string
	Priority int32
	// Preempts is set if its priority class preempts.
	Preempts   bool
	Protection Protection
	// MinAvailable is that of its job's disruption budget, if that has one.
	MinAvailable int
}

// Move is the eviction of a pod to make room for a job.
type Move struct {
	Pod, ForJob string
	// Started is when the pod started, and Time is from just before the eviction.
	Started, Time time.Time
	// Ready names the job's pods that are Ready, which the checker may not have seen run yet.
	Ready []string
}

// loss is the end of a pod that its job will replace.
type loss struct {
	// movedAt is zero unless the pod was moved.
	movedAt time.Time
}

func (c *Checker) lose(p *pod, l loss) {
	p.ending, p.endedAt = true, c.clock.Now()
	c.unreplaced[p.Job] = append(c.unreplaced[p.Job], l)
}

// takePlace makes a new pod the replacement for its job's oldest loss. If the
// job has lost pods in other ways too, nobody can tell which is a moved one's.
func (c *Checker) takePlace(p *pod) {
	losses := c.unreplaced[p.Job]
	if len(losses) == 0 {
		return
	}
	if slices.Contains(losses, loss{}) {
		clear(losses)
	}
	p.replacesMoveAt, c.unreplaced[p.Job] = losses[0].movedAt, losses[1:]
}

// Preempted is called for a pod that the scheduler has marked as a victim.
func (c *Checker) Preempted(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	victim := c.pods[name]
	c.counts.Preempted++
	if victim.byDRA {
		c.counts.PreemptedFromDRA++
	}
	c.lose(victim, loss{})
	for _, p := range c.pods {
		if p.Preempts && p.Priority > victim.Priority && c.waitedLately(p) {
			return
		}
	}
	c.violated(Undisturbed, "pod %s was preempted, though no pod that outranks it was waiting", name)
}

func (c *Checker) waitedLately(p *pod) bool {
	if p.ran {
		return c.clock.Since(p.ranAt) < reportDelay
	}
	return !p.ending || c.clock.Since(p.endedAt) < reportDelay
}

// Moved is called for a pod that the scheduler has evicted to make room.
func (c *Checker) Moved(m Move) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pods[m.Pod]
	c.counts.Moved++
	p.moved = true
	c.lose(p, loss{movedAt: m.Time})

	if p.Protection != "" {
		c.violated(ProtectedStay, "pod %s was moved, though it %s", m.Pod, p.Protection)
	}
	if age := c.clock.Since(m.Started); age < MinRunTime {
		c.violated(ProtectedStay, "pod %s was moved, though it had run for only %s", m.Pod, age.Round(time.Millisecond))
	}
	if !c.hasPriority(m.ForJob, p.Priority) {
		c.violated(ProtectedStay, "pod %s was moved for %q, which is no job of at least its priority", m.Pod, m.ForJob)
	}
	if since := c.clock.Since(p.replacesMoveAt); since < CoolDown {
		c.violated(CoolDownKept, "pod %s was moved %s after the one that it replaced", m.Pod, since.Round(time.Second))
	}
	if left := c.available(p.Job, m.Ready); left < p.MinAvailable {
		c.violated(BudgetsKept, "moving pod %s left its job %d pods, and the budget asks for %d", m.Pod, left, p.MinAvailable)
	}
}

func (c *Checker) hasPriority(job string, least int32) bool {
	for _, p := range c.pods {
		if p.Job == job {
			return p.Priority >= least
		}
	}
	return false
}

// available counts the pods of a job that its budget may have counted on. That includes
// one that a fault or a preemption has just taken, perhaps only after the move.
func (c *Checker) available(job string, ready []string) int {
	count := 0
	for name, p := range c.pods {
		hasRun := p.ran || slices.Contains(ready, name)
		if p.Job == job && hasRun && !p.moved && (!p.ending || c.clock.Since(p.endedAt) < reportDelay) {
			count++
		}
	}
	return count
}
