package scorer

import (
	"cmp"
	"context"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

// gangPreemption is upstream's dry run for a gang that does not fit. That removes
// every pod of lower priority from the cluster, places the gang once, and then puts
// back the pods that still fit. Packing sees only empty nodes then, so this
// remembers what each node had, and tells what placing a pod there would evict.
type gangPreemption struct {
	upstream Upstream
	groups   fwk.PodGroupLister
	budgets  []*policyv1.PodDisruptionBudget
	// before has each node's pods until the dry run's first cycle fills victims.
	before map[string][]fwk.PodInfo
	// victims has each node's removed pods, in the order in which upstream puts them back.
	victims map[string][]*victim
	// kept counts the pods that were not removed.
	kept map[string]int
	// doomed has the victims that the gang's placed pods evict already.
	doomed sets.Set[*disruptionUnit]
}

type victim struct {
	request resources
	unit    *disruptionUnit
}

// disruptionUnit is pods that are evicted together: one, or a group whose disruptionMode is All.
type disruptionUnit struct{ harm harm }

// harm is what some evictions cost, from the most to the least important.
type harm struct {
	budgetViolations int
	// priority is the highest of a victim, counted from below the lowest so that zero is no victim.
	priority      int64
	devices, pods int
}

func (h harm) plus(other harm) harm {
	return harm{h.budgetViolations + other.budgetViolations, max(h.priority, other.priority), h.devices + other.devices, h.pods + other.pods}
}

func (h harm) compare(other harm) int {
	return cmp.Or(cmp.Compare(h.budgetViolations, other.budgetViolations), cmp.Compare(h.priority, other.priority),
		cmp.Compare(h.devices, other.devices), cmp.Compare(h.pods, other.pods))
}

// PodGroupPostFilter runs just before upstream's preemption, and leaves the gang to that.
func (p *packPlugin) PodGroupPostFilter(context.Context, fwk.PodGroupCycleState, fwk.PodGroupInfo, fwk.PodGroupSchedulingFunc) (*fwk.PodGroupPostFilterResult, *fwk.Status) {
	snapshot := p.handle.SnapshotSharedLister()
	nodes, err := snapshot.NodeInfos().List()
	if err != nil {
		return nil, fwk.AsStatus(err)
	}
	budgets, err := p.budgets.List(labels.Everything())
	if err != nil {
		return nil, fwk.AsStatus(err)
	}
	g := &gangPreemption{upstream: p.upstream, groups: snapshot.PodGroups(), budgets: budgets, before: make(map[string][]fwk.PodInfo, len(nodes))}
	for _, node := range nodes {
		g.before[node.Node().Name] = slices.Clone(node.GetPods())
	}
	p.view.preemption = g
	return nil, fwk.NewStatus(fwk.Unschedulable)
}

// startCycle takes in where the gang's earlier pods have gone.
func (g *gangPreemption) startCycle(nodes []fwk.NodeInfo) {
	if g.victims == nil {
		g.victims, g.kept = map[string][]*victim{}, map[string]int{}
		units := map[types.NamespacedName]*disruptionUnit{}
		for _, node := range nodes {
			g.findVictims(node, units)
		}
	}
	g.doomed = sets.New[*disruptionUnit]()
	for _, node := range nodes {
		if len(node.GetPods()) > g.kept[node.Node().Name] {
			g.doomed.Insert(g.evicted(node, freeOn(node)).UnsortedList()...)
		}
	}
}

func (g *gangPreemption) findVictims(node fwk.NodeInfo, groupUnits map[types.NamespacedName]*disruptionUnit) {
	name, kept := node.Node().Name, sets.New[types.UID]()
	for _, info := range node.GetPods() {
		kept.Insert(info.GetPod().UID)
	}
	// A pod that is terminating has nothing left to lose.
	removed := slices.DeleteFunc(g.before[name], func(info fwk.PodInfo) bool {
		return kept.Has(info.GetPod().UID) || info.GetPod().DeletionTimestamp != nil
	})
	for _, v := range g.upstream.ReprieveOrder(removed, g.groups, g.budgets) {
		pod := v.GetPod()
		unit := g.unitOf(pod, groupUnits)
		unit.harm = unit.harm.plus(harm{
			priority: int64(v.Priority) - math.MinInt32 + 1, devices: cluster.LastingGPUs(pod) + len(pod.Spec.ResourceClaims), pods: 1,
		})
		if v.ViolatesBudget {
			unit.harm.budgetViolations++
		}
		g.victims[name] = append(g.victims[name], &victim{request: requestOf(v), unit: unit})
	}
	g.kept[name] = kept.Len()
}

func (g *gangPreemption) unitOf(pod *corev1.Pod, groupUnits map[types.NamespacedName]*disruptionUnit) *disruptionUnit {
	name := jobKeyOf(pod).group
	group, err := g.groups.Get(name.Namespace, name.Name)
	if err != nil || group.Spec.DisruptionMode == nil || group.Spec.DisruptionMode.All == nil {
		return &disruptionUnit{}
	}
	if groupUnits[name] == nil {
		groupUnits[name] = &disruptionUnit{}
	}
	return groupUnits[name]
}

// evicted returns the victims that could not be put back into what is free, which it uses up.
func (g *gangPreemption) evicted(node fwk.NodeInfo, free resources) sets.Set[*disruptionUnit] {
	units := sets.New[*disruptionUnit]()
	for _, v := range g.victims[node.Node().Name] {
		if g.doomed.Has(v.unit) || !free.take(v.request) {
			units.Insert(v.unit)
		}
	}
	return units
}
