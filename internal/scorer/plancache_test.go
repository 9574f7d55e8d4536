package scorer

import (
	"context"
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// replanned runs a cycle's planning, and returns the nodes that got a new plan.
func (h *harness) replanned(ctx context.Context, pod *corev1.Pod) []string {
	h.t.Helper()
	_, status := h.pack.PreFilter(ctx, &fakeState{}, pod, h.handle.snapshot.nodes)
	h.must(status.AsError())
	c := h.plugins.planner.latest
	var names []string
	for _, n := range c.nodes() {
		if c.planOf(n).Err == nil {
			names = append(names, n.name)
		}
		c.planOf(n).Err = errNotFound // A new plan overwrites this.
	}
	return names
}

func TestOnlyChangedNodesArePlannedAgain(t *testing.T) {
	all := []string{"a", "b", "dra"}
	for name, test := range map[string]struct {
		change func(*harness)
		next   lab.PodOption
		want   []string
	}{
		"nothing":      {},
		"a bound pod":  {change: func(h *harness) { h.bind(newPod("new"), "a") }, want: []string{"a"}},
		"a Node":       {change: func(h *harness) { h.setNode(h.info("b").node.DeepCopy()) }, want: []string{"b"}},
		"another node": {change: func(h *harness) { h.setNode(objects.Node("e", 0)) }, want: append(all, "e")},
		"a node fewer": {
			change: func(h *harness) { h.handle.snapshot.nodes = h.handle.snapshot.nodes[1:] }, want: all[1:],
		},
		"the nodes' order":        {change: func(h *harness) { slices.Reverse(h.handle.snapshot.nodes) }},
		"another request between": {change: func(h *harness) { h.replanned(h.t.Context(), newPod("between", lab.GPUs(2))) }},
		"a GPUNode": {
			change: func(h *harness) { h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0)) },
			want:   []string{"a"},
		},
		"a GPUNode that says the same": {
			change: func(h *harness) { h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin) },
		},
		"a slice": {
			change: func(h *harness) { h.plugins.DRAObserver().SliceChanged(nil, objects.NICSlice("b")) },
			want:   []string{"b"},
		},
		"a claim": {want: []string{"dra"}, change: func(h *harness) {
			claim := h.addClaim("claim", objects.GPUs(1))
			objects.Allocate(claim, newPod("elsewhere", objects.BoundTo("dra")), "gpu-0", "")
			h.plugins.DRAObserver().ClaimChanged(nil, claim)
		}},
		"another request":       {next: cpus(2), want: all},
		"another policy":        {next: lab.Annotated(schema.AnnotationPolicy, "spread"), want: all},
		"a new workload":        {next: replicaOf("db")},
		"a workload with a pod": {next: replicaOf("web"), want: []string{"b"}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", objects.Pairs)
			h.addPluginNode("b", objects.Pairs)
			h.addDRANode("dra", objects.Pairs)
			h.bind(newPod("replica", lab.GPUs(1), replicaOf("web")), "b")
			h.replanned(t.Context(), newPod("first", lab.GPUs(1)))

			next := newPod("next", lab.GPUs(1))
			if test.change != nil {
				test.change(h)
			}
			if test.next != nil {
				test.next(next)
			}
			if got := h.replanned(t.Context(), next); !slices.Equal(got, test.want) {
				t.Errorf("the nodes %v were planned again, want %v", got, test.want)
			}
		})
	}
}

func TestPlansOfATimedOutCycleAreNotReused(t *testing.T) {
	h := newHarness(t)
	for i := range parallelFrom {
		h.setNode(objects.Node(fmt.Sprintf("node-%02d", i), 1))
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	pod := newPod("pod", lab.GPUs(1))
	h.replanned(ended, pod)
	if reason := h.plugins.planner.latest.plans.plans[0].Reason; reason != placement.NoPlacementFound {
		t.Fatalf("a node that was not reached has the plan %v", reason)
	}
	if got := h.replanned(t.Context(), pod); len(got) != parallelFrom {
		t.Errorf("%d nodes were planned again, want all", len(got))
	}
}

// Preemption filters a gang's pods again after the later ones have been planned.
func TestEarlierCycleKeepsItsOwnRequest(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.OneBridge)
	pair := newPod("pair", lab.GPUs(2), needsNVLink)
	state := h.wantWinners(pair, "a").state
	h.wantWinners(newPod("three", lab.GPUs(3), needsNVLink))
	if status := h.pack.Filter(t.Context(), state, pair, h.info("a")); !status.IsSuccess() {
		t.Errorf("the earlier pod now gets %v, want success", status)
	}
}
