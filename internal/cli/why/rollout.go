package why

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/workload"
)

// annotationRevision numbers a Deployment's ReplicaSets.
const annotationRevision = "deployment.kubernetes.io/revision"

// rolloutOf returns the cause of the rollout that a waiting pod holds up, if any.
func (q *query) rolloutOf(ctx context.Context, pod *corev1.Pod) []Cause {
	apps, controller := q.Client.Kube.AppsV1(), metav1.GetControllerOfNoCopy(pod)
	if controller == nil || controller.Kind != "ReplicaSet" {
		return nil
	}
	set, err := apps.ReplicaSets(pod.Namespace).Get(ctx, controller.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || !q.succeeded(replicaSets, err) {
		return nil
	}
	controller = metav1.GetControllerOfNoCopy(set)
	if controller == nil || controller.Kind != string(Deployment) {
		return nil
	}
	deployment, err := apps.Deployments(pod.Namespace).Get(ctx, controller.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || !q.succeeded(deployments, err) {
		return nil
	}
	sets := q.replicaSetsOf(ctx, deployment)
	o := newOwner(Deployment, deployment, where(q.cluster.Pods, func(pod *corev1.Pod) bool {
		return controlledByAny(pod, sets)
	}))
	q.checkRollingUpdate(ctx, o, deployment, sets)
	return o.Causes
}

// isStuck reports whether a pod has been refused by the scheduler, or has a
// container that does not start. A pod that is merely starting is not stuck.
func isStuck(pod *corev1.Pod) bool {
	return unschedulableCondition(pod) != nil ||
		!slices.Contains([]string{"", "ContainerCreating", "PodInitializing"}, waitingReason(pod))
}

// checkRollingUpdate finds a Deployment that keeps its old pods while it waits
// for a new one that cannot start.
func (q *query) checkRollingUpdate(
	ctx context.Context, o *owner, deployment *appsv1.Deployment, sets []*appsv1.ReplicaSet,
) {
	if len(sets) < 2 || deployment.Spec.Paused || deployment.Spec.Strategy.RollingUpdate == nil {
		return
	}
	newSet := slices.MaxFunc(sets, func(a, b *appsv1.ReplicaSet) int { return cmp.Compare(revision(a), revision(b)) })
	pods := where(o.pods, func(pod *corev1.Pod) bool { return !workload.HasEnded(pod) })
	updated := where(pods, controlledBy(newSet))
	old := where(pods, func(pod *corev1.Pod) bool { return !metav1.IsControlledBy(pod, newSet) })
	overdue := slices.ContainsFunc(deployment.Status.Conditions, func(c appsv1.DeploymentCondition) bool {
		return c.Type == appsv1.DeploymentProgressing && c.Status == corev1.ConditionFalse
	})
	stuck := where(updated, func(pod *corev1.Pod) bool {
		return isActive(pod) && (isStuck(pod) || overdue && !isReady(pod))
	})
	ready := len(where(updated, isReady))
	// The controller removes an old pod only if enough pods stay available.
	replicas := int(ptr.Deref(deployment.Spec.Replicas, 1))
	needed := replicas - (len(old) + ready) + 1
	maxUnavailable := deployment.Spec.Strategy.RollingUpdate.MaxUnavailable
	allowed, _ := intstr.GetScaledValueFromIntOrPercent(maxUnavailable, replicas, false) // The API server validates it.
	oldPodLeaving := len(where(old, isActive)) < len(old)
	if len(old) == 0 || oldPodLeaving || needed <= allowed || len(stuck) == 0 && o.refusal == "" {
		return
	}

	kubectl, name := q.Kubectl.In(o.Namespace), "deployment/"+o.Name
	c := causef(RolloutStuck, "The rollout of %s is stuck: ", name)
	var waitsForOldPod bool
	switch {
	case len(stuck) == 0:
		c.Message += "its new pod is refused."
		waitsForOldPod = isQuotaExceeded(o.refusal) && slices.ContainsFunc(sets, func(set *appsv1.ReplicaSet) bool {
			return metav1.IsControlledBy(old[0], set) &&
				sameRequests(&set.Spec.Template.Spec, &newSet.Spec.Template.Spec)
		})
	case stuck[0].Spec.NodeName == "":
		c.Message += "its new pod cannot be scheduled."
		waitsForOldPod = q.evidenceOf(ctx, stuck[0]).fitsInPlaceOf(ctx, old)
	default:
		c.Message += fmt.Sprintf("its new pod %s.", whyUnready(stuck[0]))
	}
	if waitsForOldPod {
		c.detailf("The new pod needs the place of an old one. With maxUnavailable at %d, "+
			"the old one stays until the new one is Ready.", allowed)
		patch := fmt.Sprintf(`{"spec":{"strategy":{"rollingUpdate":{"maxSurge":0,"maxUnavailable":%d}}}}`, needed)
		c.fix(fmt.Sprintf("Set maxUnavailable to %d and maxSurge to 0, so that an old pod stops first", needed),
			kubectl.Command("patch", name, "-p", patch))
	} else {
		c.detailf("Removing an old pod would not help.")
		c.fix("Remove what holds up the new pod, or go back to the old version",
			kubectl.Command("rollout", "undo", name))
	}
	if len(stuck) > 0 && spreadCounts(stuck[0], old[0]) && q.evidenceOf(ctx, stuck[0]).isRefusedFor(TopologySpread) {
		c.fix("Add matchLabelKeys: [pod-template-hash] to its topology spread constraints, "+
			"so that they do not count the old pods", "")
	}
	o.Status = fmt.Sprintf("stuck in a rollout, with %d of %d pods updated", ready, replicas)
	o.Causes = append(o.Causes, c)
}

func whyUnready(pod *corev1.Pod) string {
	if reason := waitingReason(pod); reason != "" {
		return "does not start (" + reason + ")"
	}
	return "does not become Ready"
}

func revision(set *appsv1.ReplicaSet) int {
	number, _ := strconv.Atoi(set.Annotations[annotationRevision]) // A set without one is the oldest.
	return number
}

func sameRequests(a, b *corev1.PodSpec) bool {
	return reflect.DeepEqual(workload.RequestsOf(&corev1.Pod{Spec: *a}), workload.RequestsOf(&corev1.Pod{Spec: *b})) &&
		reflect.DeepEqual(a.ResourceClaims, b.ResourceClaims)
}

// spreadCounts reports whether one of a pod's hard topology spread constraints counts the other pod.
func spreadCounts(pod, other *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.TopologySpreadConstraints, func(c corev1.TopologySpreadConstraint) bool {
		selector, err := metav1.LabelSelectorAsSelector(c.LabelSelector)
		return err == nil && c.WhenUnsatisfiable == corev1.DoNotSchedule && selector.Matches(labels.Set(other.Labels))
	})
}

// checkOrderedUpdate finds a StatefulSet whose rolling update waits for a stuck pod.
func (q *query) checkOrderedUpdate(o *owner, set *appsv1.StatefulSet, unready []*corev1.Pod) {
	strategy, stuck := &set.Spec.UpdateStrategy, where(unready, isStuck)
	partitioned := strategy.RollingUpdate != nil && ptr.Deref(strategy.RollingUpdate.Partition, 0) > 0
	isOld := func(pod *corev1.Pod) bool {
		return pod.Labels[appsv1.ControllerRevisionHashLabelKey] != set.Status.UpdateRevision
	}
	// Under a partition or OnDelete, old pods are meant to stay.
	if strategy.Type == appsv1.OnDeleteStatefulSetStrategyType || partitioned ||
		len(stuck) == 0 || !slices.ContainsFunc(o.pods, isOld) {
		return
	}
	kubectl, name, pod := q.Kubectl.In(o.Namespace), "statefulset/"+o.Name, stuck[0]
	c := causef(RolloutStuck, "The rollout of %s is stuck: it waits until %s is Ready.", name, pod.Name)
	if isOld(pod) {
		c.detailf("That pod has an earlier template, and the StatefulSet does not replace a pod that it waits for.")
		c.fix("Delete the pod, so that it is created from the current template",
			kubectl.Command("delete", "pod", pod.Name))
	} else {
		c.fix("Remove what holds up that pod, or go back to the old version and then delete the pod",
			kubectl.Command("rollout", "undo", name))
	}
	updated := where(o.pods, func(pod *corev1.Pod) bool { return !isOld(pod) && isReady(pod) })
	o.Status = fmt.Sprintf("stuck in a rollout, with %d of %d pods updated", len(updated), o.wanted)
	o.Causes = append(o.Causes, c)
}
