package scorer

import (
	"context"
	"math"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
)

// Observe implements [Backlog].
func (b *backlog) Observe(ctx context.Context, event fwk.ClusterEvent, oldObject, newObject any) func(*corev1.Pod) bool {
	var joins int64
	b.update(ctx, func(u *backlogUpdate) {
		joins = b.joins
		nodes := sets.New[string]()
		switch event.Resource {
		case fwk.AssignedPod:
			old := informer.As[corev1.Pod](oldObject)
			if old != nil && event.ActionType&(fwk.Delete|fwk.UpdatePodScaleDown) != 0 {
				nodes.Insert(old.Spec.NodeName)
				u.memberLeft(workload.GroupKeyOf(old))
			}
			if old != nil && isNominee(old) {
				u.resume()
			}
			if pod := informer.As[corev1.Pod](newObject); pod != nil && old == nil {
				u.memberPlaced(workload.GroupKeyOf(pod))
			}
		case fwk.Node:
			if node := informer.As[corev1.Node](newObject); node != nil {
				nodes.Insert(node.Name)
				u.nodeChanged(informer.As[corev1.Node](oldObject), node)
			} else if deleted := informer.As[corev1.Node](oldObject); deleted != nil {
				nodes.Insert(deleted.Name)
			}
		case fwk.ResourceClaim:
			if old := informer.As[resourceapi.ResourceClaim](oldObject); old != nil {
				u.claimChanged(old)
			}
		case fwk.DeviceClass:
			for _, w := range b.shapes {
				u.release(w.pods...)
			}
		default:
		}
		u.judgeChanges(nodes)
	})
	return func(pod *corev1.Pod) bool {
		b.mutex.RLock()
		defer b.mutex.RUnlock()
		waiting := b.byPod[pod.UID]
		return waiting != nil && waiting.join <= joins
	}
}

func (b *backlog) podChanged(logger klog.Logger, old, pod *corev1.Pod) {
	if old == nil || old.Spec.NodeName != "" {
		return
	}
	ended := pod == nil || pod.UID != old.UID || pod.Spec.NodeName != ""
	b.mutex.Lock()
	wasActivated := b.activated != nil && b.activated.UID == old.UID
	if ended {
		b.remove(old.UID)
		delete(b.turns, old.UID)
	}
	waiting := b.byPod[old.UID]
	b.mutex.Unlock()
	if ended && wasActivated || waiting != nil && !waitsAlike(waiting.Pod, pod) {
		b.update(klog.NewContext(context.Background(), logger), func(u *backlogUpdate) {
			if waiting := b.byPod[old.UID]; waiting != nil {
				u.release(waiting)
			}
		})
	}
}

// note has a node judged again before the next pod is tried. It is for a change of which the
// queue gets no event, and so does not retry the pod that is being tried.
func (b *backlog) note(node string) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.noted.Insert(node)
}

// offerChanged takes a change of what a node's agent offers, which the room for a job depends on.
func (b *backlog) offerChanged(logger klog.Logger, node string) {
	b.note(node)
	b.update(klog.NewContext(context.Background(), logger), func(u *backlogUpdate) { u.judgeChanges(sets.New(node)) })
}

// beforeNextPod puts the backlog's next pod in the queue, if one may fit.
func (b *backlog) beforeNextPod(ctx context.Context) {
	b.mutex.Lock()
	noted := b.noted
	b.noted = sets.New[string]()
	b.mutex.Unlock()
	b.update(ctx, func(u *backlogUpdate) {
		if len(noted) > 0 {
			u.judgeChanges(noted)
		}
	})
}

// memberLeft notes that a job whose last pod has left its domain may choose another.
func (u *backlogUpdate) memberLeft(group workload.GroupKey) {
	for _, w := range u.shapes {
		if w.within != nil && w.group == group {
			u.open(w, openings{needsAttempt: true})
		}
	}
}

// memberPlaced notes that a job's first pod has settled its domain. The others then need room only for themselves.
func (u *backlogUpdate) memberPlaced(group workload.GroupKey) {
	for _, w := range u.shapes {
		if w.job != nil && w.group == group {
			u.open(w, openings{needsAttempt: true})
		}
	}
}

// nodeChanged notes that a node which leaves a job's domain may take the job's pods along. The old node may be nil.
func (u *backlogUpdate) nodeChanged(old, node *corev1.Node) {
	if old == nil {
		return
	}
	for _, w := range u.shapes {
		before, wasAllowed := w.within.domainOf(old)
		if after, _ := w.within.domainOf(node); wasAllowed && after != before {
			u.open(w, openings{needsAttempt: true})
		}
	}
}

// claimChanged releases the claim's pods, which may have another shape now.
func (u *backlogUpdate) claimChanged(claim *resourceapi.ResourceClaim) {
	for _, pod := range u.byPod {
		if slices.Contains(pod.claims, claim.Name) && pod.Namespace == claim.Namespace {
			u.release(pod)
		}
	}
}

// judgeChanges judges the named nodes for every shape, and those whose devices or claims have changed.
func (u *backlogUpdate) judgeChanges(named sets.Set[string]) {
	snapshot := u.snapshot()
	changedSince := map[*clusterstate.Snapshot]sets.Set[string]{}
	for _, w := range u.shapes {
		judged := w.judged
		w.judged = snapshot
		if judged.NonLocalPool() != snapshot.NonLocalPool() || w.checksDevices && len(snapshot.GPUPools()) == 0 {
			u.release(w.pods...) // They have another shape now.
			continue
		}
		if changedSince[judged] == nil {
			changedSince[judged] = named.Clone().Insert(slices.Collect(snapshot.ChangedSince(judged))...)
		}
		for name := range changedSince[judged] {
			switch n := u.node(name); {
			case len(w.pods) == 0:
			case n != nil:
				u.judge(w, n)
			case w.outdatesMessage(name, nil):
				u.release(w.pods...)
			}
		}
	}
}

func (u *backlogUpdate) judge(w *waitingShape, n *latestNode) {
	u.releaseOwnersOfPlaces(w, n.info.Node())
	if len(w.pods) == 0 {
		return
	}
	name := n.info.Node().Name
	if job := w.job; job != nil {
		host := &placement.Host{Node: n.model()}
		if emptied := u.withoutVictims(w, n); emptied != nil {
			host.Node = emptied.model()
		}
		if gained := job.Room(u.ctx, []*placement.Host{host}) - job.room[name]; gained > 0 {
			job.room[name] += gained
			job.shortfall -= gained
		}
		if job.shortfall <= 0 || u.ctx.Err() != nil {
			u.open(w, openings{needsAttempt: true})
		}
		return
	}
	switch v := u.verdictOn(w, n); {
	case v.mayFit():
		u.open(w, openings{nodes: sets.New(name)})
	case w.outdatesMessage(name, v.status.Reasons()):
		u.release(w.pods...)
	}
}

// outdatesMessage reports whether a node now gives a reason that the pods' messages lack, or no
// longer one for which it was the witness.
func (w *waitingShape) outdatesMessage(node string, reasons []string) bool {
	for reason, witness := range w.witnesses {
		if witness == node && !slices.Contains(reasons, reason) {
			return true
		}
	}
	return slices.ContainsFunc(reasons, func(reason string) bool { return w.witnesses[reason] == "" })
}

func (u *backlogUpdate) verdictOn(w *waitingShape, n *latestNode) verdict {
	plan := func() placement.Reason { return w.request.Plan(u.ctx, n.model(), placement.Strategy{}).Reason }
	return w.judge(u.ctx, n.info, plan, func() *emptiedNode { return u.withoutVictims(w, n) })
}

// withoutVictims empties a node once for all shapes of one priority.
func (u *backlogUpdate) withoutVictims(w *waitingShape, n *latestNode) *emptiedNode {
	if !w.mayPreempt {
		return nil
	}
	emptied, known := n.emptied[w.priority]
	if !known {
		emptied = w.withoutVictims(n.info, u.snapshot().Inventory(n.info.Node().Name))
		n.emptied[w.priority] = emptied
	}
	return emptied
}

func (u *backlogUpdate) open(w *waitingShape, o openings) {
	w.untried.add(o)
	w.postponed = false
	u.due.Insert(w)
	u.servedAbove = math.MaxInt64
}

func (o *openings) add(other openings) {
	if o.nodes == nil {
		o.nodes = sets.New[string]()
	}
	for name := range other.nodes {
		o.nodes.Insert(name)
	}
	o.needsAttempt = o.needsAttempt || other.needsAttempt
}

// latestNode is a node as it is now. Its model is built only if some shape needs it.
type latestNode struct {
	info  fwk.NodeInfo
	model func() *clusterstate.Node
	// emptied is by the priority of the preemptors.
	emptied map[int32]*emptiedNode
}

// node returns nil for a node that is gone.
func (u *backlogUpdate) node(name string) *latestNode {
	n, known := u.nodes[name]
	if known {
		return n
	}
	if info := u.upstream.LatestNodeInfo(name); info != nil {
		model := sync.OnceValue(func() *clusterstate.Node { return newNode(info, u.snapshot().Inventory(name)) })
		n = &latestNode{info: info, model: model, emptied: map[int32]*emptiedNode{}}
	}
	u.nodes[name] = n
	return n
}
