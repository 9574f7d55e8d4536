package upstreamhooks

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"

	"github.com/gpupack/gpupack/internal/scorer"
)

// nodeFilters make up a [scorer.NodeFilter].
var nodeFilters = []string{names.NodeUnschedulable, names.TaintToleration, names.NodeAffinity, names.NodeResourcesFit}

// wideFiltersOf names a profile's filters that read more than a [scorer.NodeFilter] may.
func wideFiltersOf(profile framework.Framework) sets.Set[string] {
	wide := sets.New[string]()
	for _, plugin := range profile.ListPlugins().Filter.Enabled {
		wide.Insert(plugin.Name)
	}
	return wide.Delete(nodeFilters...)
}

// nodeFilter copies what its plugins' PreFilter has left in the state, so as not to keep the rest alive.
func (p *packingProfile) nodeFilter(ctx context.Context, state fwk.CycleState, pod *corev1.Pod) scorer.NodeFilter {
	own := framework.NewCycleState()
	own.SetSkipFilterPlugins(p.wideFilters.Union(state.GetSkipFilterPlugins()))
	for _, name := range nodeFilters {
		key := fwk.StateKey("PreFilter" + name)
		if data, err := state.Read(key); err == nil {
			own.Write(key, data)
		}
	}
	upstream, ctx := p.Framework, context.WithoutCancel(ctx)
	return func(node fwk.NodeInfo) *fwk.Status { return upstream.RunFilterPlugins(ctx, own, pod, node) }
}

// addScreening completes the diagnosis of a pass over the open nodes. Upstream's preemption
// tries the nodes that the diagnosis lists, so it gets only those where that could help.
func addScreening(diagnosis *framework.Diagnosis, screening *scorer.Screening) {
	counts := map[string]int{}
	count := func(status *fwk.Status, nodes int) {
		for _, reason := range status.Reasons() {
			counts[reason] += nodes
		}
	}
	diagnosis.NodeToStatus.ForEachExplicitNode(func(_ string, status *fwk.Status) { count(status, 1) })
	for _, rejection := range screening.Rejections {
		count(rejection.Status, rejection.Nodes)
		diagnosis.AddPluginStatus(rejection.Status)
	}
	for node, status := range screening.Preemptible {
		diagnosis.NodeToStatus.Set(node, status)
	}
	// The error prints this in place of its own count of the listed nodes' reasons, in the same form.
	reasons := make([]string, 0, len(counts))
	for reason, nodes := range counts {
		reasons = append(reasons, fmt.Sprint(nodes, " ", reason))
	}
	slices.Sort(reasons)
	diagnosis.PreFilterMsg = strings.Join(reasons, ", ")
}
