package scorer

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
)

// Upstream keeps a nominated pod's CPU, memory and limits from other pods of no higher priority, by
// adding it to the node for their filters. This file does the same for its devices. It follows from
// nominatedNodeName alone, so it outlasts a restart.

// maxPreemptors bounds those whose victims are remembered.
const maxPreemptors = 1024

// isNominee is false for a pod that has been given a node, whose status may still name one.
func isNominee(pod *corev1.Pod) bool {
	return pod.Spec.NodeName == "" && pod.Status.NominatedNodeName != ""
}

// arrival is a pod that is to come to a node.
type arrival struct {
	pod     *corev1.Pod
	request *placement.Request
}

// admit adds pods to a node in order. It stops at one that gets no GPUs, and returns the worst reason.
func admit(ctx context.Context, node *clusterstate.Node, arrivals []arrival) (*clusterstate.Node, placement.Reason) {
	worst := placement.Fits
	for _, a := range arrivals {
		plan := a.request.Plan(ctx, node, placement.Strategy{})
		if !plan.HasGPUs() {
			return nil, plan.Reason
		}
		node, worst = a.request.Assume(node, a.pod, &plan), max(worst, plan.Reason)
	}
	return node, worst
}

// arrivalsOf may be called from filters.
func (p *planner) arrivalsOf(ctx context.Context, nominees []*corev1.Pod) []arrival {
	p.nominees.Lock()
	defer p.nominees.Unlock()
	arrivals := make([]arrival, len(nominees))
	for i, pod := range nominees {
		arrivals[i] = arrival{pod, p.requestOf(ctx, pod)}
	}
	return arrivals
}

// nomineesAhead returns the pods that the framework adds to a node for a pod's filters.
func (p *planner) nomineesAhead(node string, pod *corev1.Pod) []*corev1.Pod {
	return slices.DeleteFunc(podsIn(p.handle.NominatedPodsForNode(node)), func(nominee *corev1.Pod) bool {
		return nominee.UID == pod.UID || schedulinghelpers.PodPriority(nominee) < schedulinghelpers.PodPriority(pod)
	})
}

// isNominated also knows of a nomination that is yet to show in the pod's status.
func (p *planner) isNominated(pod *corev1.Pod, node string) bool {
	return pod.Status.NominatedNodeName == node ||
		slices.ContainsFunc(
			podsIn(p.handle.NominatedPodsForNode(node)),
			func(n *corev1.Pod) bool { return n.UID == pod.UID },
		)
}

// isLeaving reports whether a pod is terminating, or is about to for one of its node's nominees.
func (p *planner) isLeaving(pod *corev1.Pod, nominees []*corev1.Pod) bool {
	return pod.DeletionTimestamp != nil || p.isChosenVictim(pod, nominees)
}

func (p *planner) isChosenVictim(pod *corev1.Pod, nominees []*corev1.Pod) bool {
	return slices.ContainsFunc(nominees, func(nominee *corev1.Pod) bool {
		cached, _ := p.victims.Get(nominee.UID) // Nil when absent.
		victims, _ := cached.(sets.Set[types.UID])
		return victims.Has(pod.UID)
	})
}

// withNominees returns the view in which the nominees have their devices, given the one without them.
func (w *whatIf) withNominees(ctx context.Context, now *nodeView, nominees []*corev1.Pod) *nodeView {
	var staying, leaving []*corev1.Pod
	for _, pod := range now.Pods {
		if w.planner.isLeaving(pod, nominees) {
			leaving = append(leaving, pod)
		} else {
			staying = append(staying, pod)
		}
	}
	arrivals := w.planner.arrivalsOf(ctx, nominees)
	var v *nodeView
	if now.UsesPool() {
		v = w.keepDevices(ctx, now, staying, nominees, arrivals)
	} else {
		v = w.build(ctx, slices.Concat(now.Pods, nominees), now.inventory)
		v.displacesNominee = w.breaksLinkedSet(ctx, now, leaving, arrivals)
	}
	v.displacesNominee = v.displacesNominee || now.plan.HasGPUs() && w.contendsForOtherDevices(ctx, now, arrivals)
	return v
}

// keepDevices plans the nominees on a DRA node as it will be when their victims' claims are
// deallocated, and adds a claim for those devices to the node as it is.
func (w *whatIf) keepDevices(
	ctx context.Context,
	now *nodeView,
	staying, nominees []*corev1.Pod,
	arrivals []arrival,
) *nodeView {
	lasting := w.tenancy.keptBy(staying, nominees, w.ownPods())
	later := clusterstate.NewNode(w.tenancy.object, staying, lasting)
	// The pod gets its first choice if the nominees can do without that.
	starts := []*clusterstate.Node{later}
	if now.plan.HasGPUs() {
		starts = []*clusterstate.Node{w.request.Assume(later, w.pod, &now.plan), later}
	}
	for _, start := range starts {
		if admitted, _ := admit(ctx, start, arrivals); admitted != nil {
			kept := now.ClaimToKeep(admitted.Allocations[len(start.Allocations):])
			v := w.build(ctx, now.Pods, now.inventory.WithClaims(append(slices.Clip(now.inventory.Claims), kept)))
			v.displacesNominee = now.plan.HasGPUs() && !v.plan.HasGPUs()
			return v
		}
	}
	// It is not known which devices they will get, so the pod may neither take any, nor join a victim's claim.
	prolongsClaim := len(lasting.Claims) > len(w.tenancy.keptBy(staying, nominees).Claims)
	now.displacesNominee = prolongsClaim || now.plan.UsesDRA && now.plan.Reason != placement.ClaimsUnsatisfiable
	return now
}

// breaksLinkedSet is for a device plugin's node, where upstream keeps only the number of GPUs.
func (w *whatIf) breaksLinkedSet(ctx context.Context, now *nodeView, leaving []*corev1.Pod, arrivals []arrival) bool {
	if !now.plan.UsesGPUs || !slices.ContainsFunc(arrivals, func(a arrival) bool { return a.request.NeedsNVLink() }) {
		return false
	}
	admitted, _ := admit(ctx, w.request.Assume(now.Node, w.pod, &now.plan).Without(leaving...), arrivals)
	return admitted == nil
}

// contendsForOtherDevices keeps all devices that no plan covers for a nominee that needs some. Pods
// that have preempted there themselves were found to fit beside each other.
func (w *whatIf) contendsForOtherDevices(ctx context.Context, now *nodeView, arrivals []arrival) bool {
	needsOthers := func(a arrival) bool {
		return a.request.SelectsOtherDevices(ctx, now.Node) && !isSameGroup(a.pod, w.pod)
	}
	return w.pod.Status.NominatedNodeName != now.Name &&
		w.request.SelectsOtherDevices(ctx, now.Node) && slices.ContainsFunc(arrivals, needsOthers)
}

func isSameGroup(a, b *corev1.Pod) bool {
	key := workload.GroupKeyOf(a)
	return key != (workload.GroupKey{}) && key == workload.GroupKeyOf(b)
}
