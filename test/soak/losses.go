package soak

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/test/soak/check"
)

func (l *load) replaceLostPods(ctx context.Context, j *job) {
	for _, name := range slices.Clone(j.pods) {
		isYetToCome := slices.ContainsFunc(j.objects[j.created:], func(o client.Object) bool { return o.GetName() == name })
		if isYetToCome {
			continue
		}
		if lost := l.noteLoss(ctx, j, name); !lost {
			continue
		}
		j.pods = slices.DeleteFunc(j.pods, func(other string) bool { return other == name })
		j.replaced = append(j.replaced, name)
		if !j.managed {
			l.checker.Creating(j.addPod(), j.ask, j.terms)
		}
	}
}

// noteLoss tells the checker of a pod that was evicted or failed.
func (l *load) noteLoss(ctx context.Context, j *job, name string) (lost bool) {
	var refusal string
	switch pod := l.pods[name]; {
	case pod == nil || pod.DeletionTimestamp != nil:
		l.noteEviction(ctx, j, name)
		return true
	case pod.Status.Phase == corev1.PodFailed && pod.Status.Message != "":
		refusal = pod.Status.Message
	case l.checker.Unexplained(name):
		refusal = l.eventMessage(ctx, name, "UnexpectedAdmissionError")
		if refusal == "" {
			return false
		}
	case pod.Status.Phase != corev1.PodFailed:
		return false
	}
	node := l.pods[name].Spec.NodeName
	l.env.T.Logf("%s   the kubelet of %s failed %s: %s", now(), node, name, refusal)
	l.checker.Failed(name, node, refusal, boundAt(l.pods[name]))
	return true
}

// noteEviction tells the checker why a pod is going that the soak has not deleted.
func (l *load) noteEviction(ctx context.Context, j *job, name string) {
	// A pod can be gone before it was seen to be terminating.
	pod := cmp.Or(l.pods[name], l.previousPods[name], &corev1.Pod{})
	disruption := condition(pod, corev1.DisruptionTarget)
	if disruption.Reason == corev1.PodReasonPreemptionByScheduler ||
		l.pods[name] == nil && l.eventMessage(ctx, name, "Preempted") != "" {
		l.env.T.Logf("%s   %s is preempted on %s", now(), name, pod.Spec.NodeName)
		l.checker.Preempted(name)
		return
	}
	l.env.T.Logf("%s   %s is going: %s", now(), name, l.eventMessage(ctx, name, evict.EventEvicted))
	record, moved := l.moves[name]
	if !moved {
		l.checker.Evicted(name)
		return
	}
	move := check.Move{Pod: name, ForJob: record.For.Name, Time: record.Time, Started: time.Now()}
	if pod.Status.StartTime != nil {
		move.Started = pod.Status.StartTime.Time
	}
	if i := slices.IndexFunc(l.jobs, func(j *job) bool { return j.isCalled(record.For.Name) }); i >= 0 {
		move.ForJob = l.jobs[i].name
	}
	for _, sibling := range j.pods {
		if p := l.pods[sibling]; p != nil && condition(p, corev1.PodReady).Status == corev1.ConditionTrue {
			move.Ready = append(move.Ready, sibling)
		}
	}
	l.checker.Moved(move)
}

func condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	if i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return pod.Status.Conditions[i]
	}
	return corev1.PodCondition{}
}

// boundAt returns when a pod was bound, in whole seconds. Without a PodScheduled condition, it returns
// the earliest possible time.
func boundAt(pod *corev1.Pod) time.Time {
	if scheduled := condition(pod, corev1.PodScheduled); scheduled.Type != "" {
		return scheduled.LastTransitionTime.Time
	}
	return pod.CreationTimestamp.Time
}

// eventMessage returns the message of a pod's Event, or "" if there is none or the API server is down.
func (l *load) eventMessage(ctx context.Context, pod, reason string) string {
	var events corev1.EventList
	err := l.env.Client.List(ctx, &events, client.InNamespace(l.env.Namespace),
		client.MatchingFields{"involvedObject.name": pod, "reason": reason})
	if err != nil || len(events.Items) == 0 {
		return ""
	}
	return events.Items[0].Message
}
