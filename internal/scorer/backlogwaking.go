package scorer

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

const (
	// stallPeriod is how long an activated pod that the queue does not give out, as when a plugin
	// gates it, can hold up the pods after it.
	stallPeriod = time.Second
	// Each pod outside the backlog that skips its back-off adds pausePerPod to the pause, which
	// begins once they add up to pauseCredit. maxPause is upstream's longest back-off.
	pausePerPod = 10 * time.Millisecond
	pauseCredit = time.Second
	maxPause    = 10 * time.Second
)

// pause keeps the backlog's pods below a priority waiting. Each opening for them first retries all
// pods of higher priority outside the backlog, and many of those would leave no time for new pods.
type pause struct {
	until time.Time
	below int32
}

func (p *pause) extend(now time.Time, retried []int32) {
	if len(retried) == 0 {
		return
	}
	if earliest := now.Add(-pauseCredit); p.until.Before(earliest) {
		p.until = earliest
	}
	if !now.Before(p.until) {
		p.below = slices.Max(retried)
	}
	p.until = now.Add(min(p.until.Sub(now)+time.Duration(len(retried))*pausePerPod, maxPause))
	p.below = max(p.below, slices.Max(retried))
}

func (p *pause) holds(now time.Time, priority int32) bool {
	return priority < p.below && now.Before(p.until)
}

// backlogUpdate is one change of the backlog, made under its lock.
type backlogUpdate struct {
	*backlog
	ctx context.Context
	// snapshot and nodes are read when they are first needed.
	snapshot func() *clusterstate.Snapshot
	nodes    map[string]*latestNode
	// released has the pods that leave the backlog whether or not they fit.
	released podsByUID
}

// update applies a change, and then activates the pods that it has released and the next that may fit.
func (b *backlog) update(ctx context.Context, change func(*backlogUpdate)) {
	b.mutex.Lock()
	if len(b.byPod) == 0 {
		b.mutex.Unlock()
		return
	}
	ctx, cancel := context.WithTimeout(ctx, planTimeout)
	defer cancel()
	u := &backlogUpdate{
		backlog: b, ctx: ctx, snapshot: sync.OnceValue(b.cache.Snapshot), nodes: map[string]*latestNode{}, released: podsByUID{},
	}
	change(u)
	pods, byPriority := u.released, len(u.released) > 0
	if next := u.takeNext(); next != nil {
		pods[string(next.UID)] = next.Pod
		if priority := int64(next.shape.priority); priority < b.servedAbove {
			b.servedAbove, byPriority = priority, true
		}
	}
	// The queue asks the backlog while it holds its own lock.
	b.mutex.Unlock()
	if byPriority {
		retried := b.upstream.ActivateByPriority(klog.FromContext(ctx), pods)
		b.mutex.Lock()
		b.pause.extend(b.clock.Now(), retried)
		b.mutex.Unlock()
	} else if len(pods) > 0 {
		b.activator.Activate(klog.FromContext(ctx), pods)
	}
}

func (u *backlogUpdate) release(pods ...*waitingPod) {
	// Removing from the end moves no other pod.
	for _, pod := range slices.Backward(pods) {
		u.released[string(pod.UID)] = pod.Pod
		u.remove(pod.UID)
	}
}

// takeNext takes out the first pod of those that may fit. While one is in the queue, only a pod of
// higher priority follows it, since the first may use up the room.
func (u *backlogUpdate) takeNext() *waitingPod {
	due := u.due.UnsortedList()
	slices.SortFunc(due, func(a, b *waitingShape) int { return compareTurns(a.pods[0], b.pods[0]) })
	for _, w := range due {
		if w.postponed {
			continue
		}
		isPaused := int64(w.priority) < u.servedAbove && u.pause.holds(u.clock.Now(), w.priority)
		if isPaused || u.activated != nil && u.activated.shape.priority >= w.priority {
			break
		}
		w.tried.add(w.untried)
		w.untried = openings{}
		if !u.isStillOpen(w) {
			u.due.Delete(w)
			continue
		}
		pod := w.pods[0]
		u.remove(pod.UID)
		u.activated, w.triedBy = pod, pod.UID
		return pod
	}
	return nil
}

// isStillOpen drops the shape's opened nodes that have closed again, until it finds one that has not.
func (u *backlogUpdate) isStillOpen(w *waitingShape) bool {
	for name := range w.tried.nodes {
		if n := u.node(name); n != nil && u.verdictOn(w, n).mayFit() {
			return true
		}
		w.tried.nodes.Delete(name)
	}
	return w.tried.needsAttempt
}

// endStalls also ends a pause, and lets one more pod of each postponed shape try. It runs until the context ends.
func (b *backlog) endStalls(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-b.clock.After(stallPeriod):
			b.update(ctx, func(u *backlogUpdate) {
				b.activated = nil
				u.resume()
			})
		}
	}
}
