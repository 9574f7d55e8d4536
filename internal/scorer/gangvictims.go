package scorer

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/victims"
	"github.com/gpupack/gpupack/internal/workload"
)

// gangPreemption follows upstream's dry run for a gang that does not fit.
//
// The dry run removes every pod of lower priority from the cluster, places the gang once,
// and then reprieves the pods that still fit. Packing would see only empty nodes then. So
// this remembers each node's pods, and tells which of them placing a pod there would evict.
type gangPreemption struct {
	upstream Upstream
	groups   fwk.PodGroupLister
	budgets  []*policyv1.PodDisruptionBudget
	// podsBefore has each node's pods from before the dry run.
	podsBefore map[string][]fwk.PodInfo

	// The dry run's first cycle sets these.

	// potential has each node's removed pods, in the order in which upstream reprieves them.
	potential map[string][]potentialVictim
	// podsLeft counts each node's pods that were not removed.
	podsLeft map[string]int

	// evicted has the victims of the gang's pods that have been placed so far.
	evicted sets.Set[*disruptionUnit]
}

type potentialVictim struct {
	requests resources
	unit     *disruptionUnit
}

// disruptionUnit is pods that are evicted together: one pod, or a PodGroup whose disruptionMode is All.
type disruptionUnit struct{ cost victims.Cost }

// PodGroupPostFilter runs just before upstream's preemption, and leaves the gang to that.
func (p *packPlugin) PodGroupPostFilter(
	context.Context, fwk.PodGroupCycleState, fwk.PodGroupInfo, fwk.PodGroupSchedulingFunc,
) (*fwk.PodGroupPostFilterResult, *fwk.Status) {
	snapshot := p.handle.SnapshotSharedLister()
	nodes, err := snapshot.NodeInfos().List()
	if err != nil {
		return nil, fwk.AsStatus(err)
	}
	budgets, err := p.budgets.List(labels.Everything())
	if err != nil {
		return nil, fwk.AsStatus(err)
	}
	pods := make(map[string][]fwk.PodInfo, len(nodes))
	for _, node := range nodes {
		pods[node.Node().Name] = slices.Clone(node.GetPods())
	}
	p.planner.preemption = &gangPreemption{
		upstream: p.planner.upstream, groups: snapshot.PodGroups(), budgets: budgets, podsBefore: pods,
	}
	return nil, fwk.NewStatus(fwk.Unschedulable)
}

// startCycle finds the victims of the gang's pods that have been placed so far.
func (g *gangPreemption) startCycle(nodes []fwk.NodeInfo) {
	if g.potential == nil {
		g.potential, g.podsLeft = map[string][]potentialVictim{}, map[string]int{}
		groupUnits := map[types.NamespacedName]*disruptionUnit{}
		for _, node := range nodes {
			g.addPotentialVictims(node, groupUnits)
		}
	}
	g.evicted = sets.New[*disruptionUnit]()
	for _, node := range nodes {
		if hasGangPods := len(node.GetPods()) > g.podsLeft[node.Node().Name]; hasGangPods {
			g.evicted.Insert(g.victimsOn(node, freeOn(node)).UnsortedList()...)
		}
	}
}

func (g *gangPreemption) addPotentialVictims(node fwk.NodeInfo, groupUnits map[types.NamespacedName]*disruptionUnit) {
	name, left := node.Node().Name, sets.New[types.UID]()
	for _, info := range node.GetPods() {
		left.Insert(info.GetPod().UID)
	}
	g.podsLeft[name] = left.Len()
	// Evicting a pod that is terminating costs nothing.
	removed := slices.DeleteFunc(g.podsBefore[name], func(info fwk.PodInfo) bool {
		return left.Has(info.GetPod().UID) || info.GetPod().DeletionTimestamp != nil
	})
	for _, v := range g.upstream.ReprieveOrder(removed, g.groups, g.budgets) {
		cost, unit := victims.CostOf(v.GetPod(), v.Priority), g.unitOf(v.GetPod(), groupUnits)
		if v.ViolatesBudget {
			cost.BudgetViolations = 1
		}
		unit.cost = unit.cost.Add(cost)
		requests := resourcesOf(v.CalculateResource().Resource, 1)
		g.potential[name] = append(g.potential[name], potentialVictim{requests, unit})
	}
}

func (g *gangPreemption) unitOf(pod *corev1.Pod, groupUnits map[types.NamespacedName]*disruptionUnit) *disruptionUnit {
	name := workload.GroupKeyOf(pod).PodGroup
	group, err := g.groups.Get(name.Namespace, name.Name)
	if err != nil || group.Spec.DisruptionMode == nil || group.Spec.DisruptionMode.All == nil {
		return &disruptionUnit{}
	}
	if groupUnits[name] == nil {
		groupUnits[name] = &disruptionUnit{}
	}
	return groupUnits[name]
}

// victimsOn returns the potential victims of a node that cannot be reprieved, given what
// the gang leaves free there. It subtracts the reprieved pods from free.
func (g *gangPreemption) victimsOn(node fwk.NodeInfo, free resources) sets.Set[*disruptionUnit] {
	tryReprieve := func(v potentialVictim) bool {
		if g.evicted.Has(v.unit) || !free.fits(v.requests) {
			return false
		}
		free.subtract(v.requests)
		return true
	}
	units := sets.New[*disruptionUnit]()
	for _, v := range victims.Reprieve(g.potential[node.Node().Name], tryReprieve) {
		units.Insert(v.unit)
	}
	return units
}

func (g *gangPreemption) requestsOf(pod *corev1.Pod) resources {
	return resourcesOf(g.upstream.PodRequests(pod), 1)
}
