package defragmenter

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"

	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/internal/workload"
)

// planTime is how long one sync goes on trying workloads. The next takes up where it left off.
const planTime = time.Second

// longestWaiting returns one pod of each workload whose GPU pods have been unschedulable for a
// while, by priority and then by age. It leaves out a workload that is preempting.
func (c *Controller) longestWaiting(atLeast time.Duration) []*corev1.Pod {
	type waitingPod struct {
		*corev1.Pod
		since time.Time
	}
	var waiting []waitingPod
	profiles, seen := c.scheduler.Profiles(), sets.New[hold.Workload]()
	for _, pod := range c.listers.allPods() {
		since, unschedulable := workload.UnschedulableSince(pod)
		switch {
		case !unschedulable || pod.DeletionTimestamp != nil || !slices.Contains(profiles, pod.Spec.SchedulerName):
		case pod.Status.NominatedNodeName != "":
			seen.Insert(hold.WorkloadOf(pod))
		case c.clock.Since(since) >= atLeast && workload.AsksForDevices(pod):
			waiting = append(waiting, waitingPod{pod, since})
		}
	}
	slices.SortFunc(waiting, func(a, b waitingPod) int {
		return cmp.Or(cmp.Compare(schedulinghelpers.PodPriority(b.Pod), schedulinghelpers.PodPriority(a.Pod)),
			a.since.Compare(b.since), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	var firsts []*corev1.Pod
	for _, pod := range waiting {
		if w := hold.WorkloadOf(pod.Pod); !seen.Has(w) {
			seen.Insert(w)
			firsts = append(firsts, pod.Pod)
		}
	}
	return firsts
}

// turns spreads a round over all waiting workloads across syncs, and keeps some out of it for a time.
type turns struct {
	tried     sets.Set[hold.Workload]
	notBefore map[hold.Workload]time.Time
}

func newTurns() *turns { return &turns{sets.New[hold.Workload](), map[hold.Workload]time.Time{}} }

// due leaves out the pods that have had their turn in this round, or are backing off.
func (t *turns) due(pods []*corev1.Pod, now time.Time) []*corev1.Pod {
	for w, until := range t.notBefore {
		if !now.Before(until) {
			delete(t.notBefore, w)
		}
	}
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !t.notBefore[hold.WorkloadOf(pod)].IsZero() })
	untried := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return t.tried.Has(hold.WorkloadOf(pod)) })
	if len(untried) == 0 {
		clear(t.tried)
		return pods
	}
	return untried
}

// take gives pods their turn until one is served, which begins a new round, or the time is up.
func (t *turns) take(pods []*corev1.Pod, timeIsUp func() bool, serve func(*corev1.Pod) bool) {
	for _, pod := range pods {
		t.tried.Insert(hold.WorkloadOf(pod))
		if serve(pod) {
			break
		}
		if timeIsUp() {
			return
		}
	}
	clear(t.tried)
}
