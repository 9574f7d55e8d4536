package why

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/victims"
)

// suggestVictims adds to a cause the fewest pods whose eviction would let this one fit.
func (s *survey) suggestVictims(ctx context.Context, c *Cause, nodes []*candidate) {
	budgets, err := s.Client.Kube.PolicyV1().PodDisruptionBudgets(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if !s.succeeded(disruptionBudgets, err) {
		return // Any pod might be protected.
	}
	models := make([]*clusterstate.Node, len(nodes))
	for i, n := range nodes {
		models[i] = n.Model
	}
	search := victims.Search{
		Resolver: s.cluster.Resolver, Pod: s.pod, Request: s.request, Budgets: pointers(budgets.Items), Now: s.Now,
	}
	found := search.Run(ctx, models)
	if found == nil {
		return
	}
	c.Room = &Room{Node: found.Node.Name, Pods: podNames(found.Victims), Fewest: found.Fewest}
	action := fmt.Sprintf("It would fit on %s if %s left", c.Room.Node, screen.Some(c.Room.Pods, 2*mostNamed))
	if len(c.Room.Pods) > 1 && c.Room.Fewest {
		action += fmt.Sprintf("; no fewer than %d pods would do", len(c.Room.Pods))
	}
	c.Fixes = slices.Insert(c.Fixes, 0, repair.Fix{Action: action})
}

// podNames returns NAMESPACE/NAME for each distinct pod, sorted.
func podNames(pods []*corev1.Pod) []string {
	names := make([]string, len(pods))
	for i, pod := range pods {
		names[i] = pod.Namespace + "/" + pod.Name
	}
	slices.Sort(names)
	return slices.Compact(names)
}
