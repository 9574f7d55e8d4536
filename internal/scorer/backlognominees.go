package scorer

import (
	"context"
	"math"

	corev1 "k8s.io/api/core/v1"
)

// Verdicts know nothing of nominated pods, so a node stays open while its room is kept for one. The
// backlog would then activate all of a shape's pods in vain. It postpones the rest after the first instead.

// postponeShapeIfRoomIsKept is called for a pod that has found no node.
func (c *cycle) postponeShapeIfRoomIsKept(ctx context.Context) {
	b := c.planner.watcher.backlog
	w := b.shapeTriedBy(c.pod)
	if w == nil {
		return
	}
	s := c.screenOfShape(ctx, nil)
	if s == nil || s.shapeKey != w.shapeKey || s.isClosed() {
		return
	}
	// The queue, which has the nominations, asks the backlog while it holds its own lock.
	for i, t := range s.byNode {
		if t.mayFit() && len(c.planner.nomineesAhead(c.nodes()[i].name, c.pod)) == 0 {
			return
		}
	}
	b.mutex.Lock()
	defer b.mutex.Unlock()
	// An opening that has come meanwhile may have room for more than the nominees.
	w.postponed = w.triedBy == c.pod.UID && len(w.untried.nodes) == 0 && !w.untried.needsAttempt
}

// shapeTriedBy returns the shape whose openings the pod was activated for, or nil.
func (b *backlog) shapeTriedBy(pod *corev1.Pod) *waitingShape {
	b.mutex.RLock()
	defer b.mutex.RUnlock()
	for w := range b.due {
		if w.triedBy == pod.UID {
			return w
		}
	}
	return nil
}

// resume is called when a nomination has ended.
func (u *backlogUpdate) resume() {
	for w := range u.due {
		if w.postponed {
			w.postponed, u.servedAbove = false, math.MaxInt64
		}
	}
}
