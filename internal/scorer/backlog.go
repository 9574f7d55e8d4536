package scorer

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	corelisters "k8s.io/client-go/listers/core/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// backlog has the pods for which every node is closed, and decides when they are tried again.
//
// Upstream's queueing hints retry all of them whenever any pod is deleted. The backlog judges the
// one node that has changed, once for each shape. It then activates one pod at a time, by priority
// and age, for as long as the node stays open for some shape.
type backlog struct {
	upstream Upstream
	cache    *clusterstate.Cache
	clock    clock.Clock
	// pods and activator are set before the first pod is added.
	pods      corelisters.PodLister
	activator fwk.PodActivator

	mutex  sync.RWMutex
	shapes map[shapeKey]*waitingShape
	byPod  map[types.UID]*waitingPod
	// turns has each pod's first join. A pod keeps its turn until it is bound or deleted.
	turns map[types.UID]int64
	// joins counts the times that a pod has been added.
	joins int64
	// noted names the nodes with a change of which the queue gets no event.
	noted sets.Set[string]

	// due has the shapes that have an opening.
	due sets.Set[*waitingShape]
	// activated is the pod that was activated last, until it is taken from the queue.
	activated *waitingPod
	// servedAbove is the priority above which the queue's other pods have been activated since the last opening.
	servedAbove int64
	// pause limits how often that is done.
	pause pause
}

var _ Backlog = (*backlog)(nil)

type waitingPod struct {
	*corev1.Pod
	shape  *waitingShape
	turn   int64
	claims []string
	// join is the backlog's count of joins, with this one.
	join int64
}

type waitingShape struct {
	*shape
	// pods is sorted by turn, and never empty.
	pods []*waitingPod
	// witnesses has a node for each reason that the pods' messages give.
	witnesses map[string]string
	// judged is the latest snapshot whose changes have been judged.
	judged *clusterstate.Snapshot
	// job is set if the pods wait until some domain has room for all of them.
	job *waitingJob
	// untried has the openings that have come since the pod triedBy was activated, and tried the
	// earlier ones. Those end if that pod comes back.
	untried, tried openings
	triedBy        types.UID
	// postponed is set if that pod has found the room kept for nominated pods.
	postponed bool
}

// openings is why a shape's pods may fit now.
type openings struct {
	nodes sets.Set[string]
	// needsAttempt is set if only an attempt can tell, as whether a domain holds a job.
	needsAttempt bool
}

// waitingJob keeps an upper bound of the room that any one domain has gained for a job.
type waitingJob struct {
	*placement.Job
	shortfall int
	// room has the most pods that each node has been found to hold since the job was tried.
	room map[string]int
}

func newBacklog(upstream Upstream, cache *clusterstate.Cache, clock clock.Clock) *backlog {
	return &backlog{
		upstream: upstream, cache: cache, clock: clock,
		shapes: map[shapeKey]*waitingShape{}, byPod: map[types.UID]*waitingPod{}, turns: map[types.UID]int64{},
		noted: sets.New[string](), due: sets.New[*waitingShape](), servedAbove: math.MaxInt64,
	}
}

// add takes the pod of a cycle that has found every node closed. The queue itself retries it
// if an event has come since the cycle began.
func (b *backlog) add(c *cycle, s *screen) {
	waitsForDomain := c.within != nil && c.within.unplaced != nil
	if waitsForDomain && c.within.shortfall == 0 {
		return // A domain has the room, and it is not known what else would have to change.
	}
	b.mutex.Lock()
	defer b.mutex.Unlock()
	// The informer's store is ahead of podChanged, so no change of the pod can be missed.
	if latest, err := b.pods.Pods(c.pod.Namespace).Get(c.pod.Name); err != nil || !waitsAlike(c.pod, latest) {
		return
	}
	w := b.shapes[s.shapeKey]
	if w == nil {
		w = &waitingShape{shape: s.shape, witnesses: s.witnesses(c.planner.nodes), judged: c.snapshot}
		b.shapes[s.shapeKey] = w
	}
	switch {
	case !waitsForDomain:
	case w.job == nil || w.job.shortfall <= 0:
		w.job = &waitingJob{Job: c.within.unplaced, shortfall: c.within.shortfall, room: map[string]int{}}
	default:
		w.job.shortfall = min(w.job.shortfall, c.within.shortfall)
		clear(w.job.room) // What was counted may have been taken again before this attempt.
	}
	// This cycle began after the pod was activated, and so has seen those openings.
	if c.pod.UID == w.triedBy {
		w.tried = openings{}
	}
	b.insert(&waitingPod{Pod: c.pod, shape: w, claims: schema.ClaimNames(c.pod)})
}

func (b *backlog) insert(pod *waitingPod) {
	b.joins++
	if b.turns[pod.UID] == 0 {
		b.turns[pod.UID] = b.joins
	}
	pod.turn, pod.join = b.turns[pod.UID], b.joins
	at, _ := slices.BinarySearchFunc(pod.shape.pods, pod, compareTurns)
	pod.shape.pods, b.byPod[pod.UID] = slices.Insert(pod.shape.pods, at, pod), pod
}

// compareTurns puts first the pod that is to get room first.
func compareTurns(a, b *waitingPod) int {
	return cmp.Or(cmp.Compare(b.shape.priority, a.shape.priority), cmp.Compare(a.turn, b.turn))
}

// waitsAlike reports whether a later version of a pod still has no node, and asks for the same.
func waitsAlike(pod, later *corev1.Pod) bool {
	return later.UID == pod.UID && later.Spec.NodeName == "" && later.Generation == pod.Generation &&
		maps.Equal(later.Annotations, pod.Annotations) && workload.GroupKeyOf(later) == workload.GroupKeyOf(pod)
}

// Has implements [Backlog].
func (b *backlog) Has(pod *corev1.Pod) bool {
	b.mutex.RLock()
	defer b.mutex.RUnlock()
	return b.byPod[pod.UID] != nil
}

// Popped implements [Backlog].
func (b *backlog) Popped(pod *corev1.Pod) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.remove(pod.UID)
	clear(b.noted) // The attempt will see those changes, and the other pods have been judged by them.
}

func (b *backlog) remove(uid types.UID) {
	if b.activated != nil && b.activated.UID == uid {
		b.activated = nil
	}
	pod := b.byPod[uid]
	if pod == nil {
		return
	}
	delete(b.byPod, uid)
	w := pod.shape
	at, _ := slices.BinarySearchFunc(w.pods, pod, compareTurns)
	w.pods = slices.Delete(w.pods, at, at+1)
	if len(w.pods) == 0 {
		delete(b.shapes, w.shapeKey)
		b.due.Delete(w)
	}
}
