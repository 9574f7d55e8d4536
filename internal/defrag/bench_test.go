package defrag_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// churnedKind says how the pods of a churned cluster ask for GPUs.
type churnedKind string

const (
	limits churnedKind = "limits"
	// apart is limits, in services of four replicas that keep off each other's nodes.
	apart churnedKind = "apart"
	// claims is for whole GPUs, but each pod of one GPU is two shares in half of the cases.
	claims churnedKind = "claims"
)

// churned returns nodes of 8 GPUs that were full, and of whose pods a part has since ended. None is empty.
func churned(tb testing.TB, kind churnedKind, nodes int, ended, immovable float64) *cluster {
	tb.Helper()
	c, random := newCluster(tb), rand.New(rand.NewPCG(5, 6))
	add := func(node string, first, gpus int, memory string) {
		if random.Float64() < ended && first > 0 {
			return
		}
		name, app := fmt.Sprint("p", len(c.pods)), fmt.Sprint("app", len(c.pods)%(nodes*3/4))
		switch {
		case kind == limits:
			c.run(node, name, lab.GPUs(gpus))
		case kind == apart:
			c.run(node, name, lab.GPUs(gpus), replicaOf(app), labelled(app), avoids(app, corev1.LabelHostname))
		case memory != "":
			c.share(node, name, first, memory)
		default:
			var devices []string
			for i := range gpus {
				devices = append(devices, fmt.Sprint("gpu-", first+i))
			}
			c.holds(node, name, objects.GPUs(gpus), devices...)
		}
		cpus(1 + random.IntN(4*gpus))(c.pods[name])
		if random.Float64() < immovable {
			bare(c.pods[name])
		}
	}
	for i := range nodes {
		node := fmt.Sprintf("n%04d", i)
		if kind == claims {
			c.machine(node, objects.Switched, v1alpha1.ModeDRA)
		} else {
			c.node(node, 8)
		}
		for first := 0; first < 8; {
			gpus := min([]int{1, 1, 1, 2, 2, 4}[random.IntN(6)], 8-first)
			if kind == claims && gpus == 1 && random.IntN(2) == 0 {
				add(node, first, 1, "30Gi")
				add(node, first, 1, "40Gi")
			} else {
				add(node, first, gpus, "")
			}
			first += gpus
		}
	}
	return c
}

func partlyUsed(c *cluster) int {
	return len(slices.DeleteFunc(c.planner().Nodes, func(n *clusterstate.Node) bool {
		return len(n.Allocations) == 0 || n.FreeGPUs() == 0
	}))
}

func TestCompactAfterChurn(t *testing.T) {
	c := churned(t, limits, 40, 0.35, 0.4)
	before := partlyUsed(c)
	plans, _ := c.planner().Compact(t.Context(), nil)
	for _, plan := range plans {
		c.carryOut(plan)
	}
	if after := partlyUsed(c); after*10 > before*8 {
		t.Errorf("of %d partly used nodes %d are left, want at most 80%%", before, after)
	}
}

func BenchmarkCompact(b *testing.B) {
	for _, kind := range []churnedKind{limits, apart, claims} {
		for _, immovable := range []float64{0, 0.4} {
			b.Run(fmt.Sprint(kind, "/immovable=", immovable), func(b *testing.B) {
				p := churned(b, kind, 1000, 0.35, immovable).planner()
				for b.Loop() {
					plans, _ := p.Compact(b.Context(), nil)
					b.ReportMetric(float64(len(plans)), "emptied")
				}
			})
		}
	}
}

func BenchmarkMakeRoom(b *testing.B) {
	for _, kind := range []churnedKind{limits, apart, claims} {
		c := churned(b, kind, 1000, 0.1, 0.4)
		run := func(name string, pods, gpus int) {
			b.Run(fmt.Sprint(kind, "/", name), func(b *testing.B) {
				c.groups["gang"] = objects.Gang("gang", pods)
				for i := range pods {
					asks := lab.GPUs(gpus)
					if kind == claims {
						asks = c.asks(objects.GPUs(gpus))
					}
					name := fmt.Sprint("t", i)
					c.wait(name, asks, inGroup("gang"))
					defer delete(c.pods, name)
				}
				p := c.planner()
				target, err := p.TargetOf(c.pods["t0"])
				if err != nil {
					b.Fatal(err)
				}
				for b.Loop() {
					moves := -1
					if plan, err := p.MakeRoom(b.Context(), target); err == nil {
						moves = len(plan.Moves)
					}
					b.ReportMetric(float64(moves), "moves")
				}
			})
		}
		run("pod", 1, 8)
		run("gang", 32, 8)
		run("gang-of-halves", 128, 4)
		for _, pod := range c.pods {
			pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: pod.Spec.NodeName}
		}
		run("no-place", 1, 8)
		run("no-place-for-halves", 128, 4)
	}
}
