package defrag_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestCheck(t *testing.T) {
	evict := func(c *cluster, plan *defrag.Plan) *corev1.Pod {
		plan.Moves[0].Evicted = true
		return c.evict(plan.Moves[0].Pod)
	}
	for name, test := range map[string]struct {
		change func(*cluster, *defrag.Plan)
		want   string
	}{
		"its own holds": {change: func(c *cluster, _ *defrag.Plan) {
			c.hold("a", hold.Hold{Reason: hold.MakeRoom})
			c.hold("b", hold.Hold{Reason: hold.MakeRoom})
		}},
		"the budget shows the eviction": {change: func(c *cluster, plan *defrag.Plan) {
			evict(c, plan)
			c.budgets[0].Status.DisruptionsAllowed = 0
		}},
		"the evicted pod is still listed": {change: func(_ *cluster, plan *defrag.Plan) { plan.Moves[0].Evicted = true }},
		"its claim outlasts the evicted pod": {change: func(c *cluster, plan *defrag.Plan) {
			claim := c.claims["one-gpu"]
			c.bind(evict(c, plan), "b")
			c.claims[claim.Name], plan.Moves = claim, nil
		}},
		"the replacement is being bound": {change: func(c *cluster, plan *defrag.Plan) {
			replacement := evict(c, plan)
			c.bind(replacement, "b")
			replacement.Spec.NodeName, replacement.Status.NominatedNodeName = "", "b"
		}},
		"the target is being bound": {change: func(c *cluster, plan *defrag.Plan) {
			evict(c, plan)
			c.bind(c.pods["t"], "a")
			c.pods["t"].Spec.NodeName = ""
		}},
		"a sibling of the target is being bound": {change: func(c *cluster, plan *defrag.Plan) {
			evict(c, plan)
			sibling := c.wait("t1", replicaOf("t"), c.asks(objects.GPUs(2)))
			c.bind(sibling, "a")
			sibling.Spec.NodeName = ""
		}},
		"the place is taken": {want: "ns/one no longer fits on b", change: func(c *cluster, plan *defrag.Plan) {
			evict(c, plan)
			c.holds("b", "urgent", objects.GPUs(1), "gpu-0")
		}},
		"the room is taken": {want: "ns/t no longer fits on a", change: func(c *cluster, _ *defrag.Plan) {
			c.share("a", "urgent", 1, "1Gi")
		}},
		"the place is cordoned": {want: "may no longer go to b", change: func(c *cluster, _ *defrag.Plan) {
			c.nodes["b"].Spec.Unschedulable = true
		}},
		"the place is gone":   {want: "b is gone", change: func(c *cluster, _ *defrag.Plan) { delete(c.nodes, "b") }},
		"the target is gone":  {want: "no longer waits", change: func(c *cluster, _ *defrag.Plan) { delete(c.pods, "t") }},
		"the victim has gone": {want: "has ended", change: func(c *cluster, _ *defrag.Plan) { delete(c.pods, "one") }},
		"the budget is spent": {want: "PodDisruptionBudget web", change: func(c *cluster, _ *defrag.Plan) {
			c.budgets[0].Status.DisruptionsAllowed = 0
		}},
		"the victim opts out": {want: "do-not-evict", change: func(c *cluster, _ *defrag.Plan) {
			c.pods["one"] = c.pods["one"].DeepCopy()
			lab.Annotated(schema.AnnotationDoNotEvict, "true")(c.pods["one"])
		}},
		"its workload grows": {want: "pods that wait", change: func(c *cluster, _ *defrag.Plan) {
			c.wait("two", replicaOf("one"))
		}},
		"a pod comes to a node that is emptied": {want: "ns/new has come to a", change: func(c *cluster, plan *defrag.Plan) {
			plan.Target, plan.Starts, plan.Empties = nil, nil, "a"
			c.share("a", "new", 1, "1Gi")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.machine("a", h100s(2), v1alpha1.ModeDRA)
			c.machine("b", h100s(1), v1alpha1.ModeDRA)
			labelled("web")(c.holds("a", "one", objects.GPUs(1), "gpu-0"))
			c.budget("web", 1)
			c.wait("t", c.asks(objects.GPUs(2)))
			plan, err := c.makeRoom()
			if err != nil {
				t.Fatal(err)
			}
			test.change(c, plan)
			err = c.planner().Check(t.Context(), plan)
			if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
				t.Errorf("got %v, want %q", err, test.want)
			}
		})
	}
}
