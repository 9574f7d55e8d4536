package defrag_test

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// testCase is a cluster with a waiting pod named t, and what [cluster.expect] is to find.
type testCase struct {
	want  string
	setUp func(*cluster)
}

func runCases(t *testing.T, common func(*cluster), cases map[string]testCase) {
	t.Helper()
	for name, test := range cases {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			if common != nil {
				common(c)
			}
			test.setUp(c)
			c.expect(test.want)
		})
	}
}

func TestMakeRoomForWholeGPUs(t *testing.T) {
	runCases(t, nil, map[string]testCase{
		"fits already": {"t@b", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 4)
			c.wait("t", lab.GPUs(4))
		}},
		"the fewest moves, not the fewest GPUs": {"t@b b0>c", func(c *cluster) {
			c.node("a", 8, 1, 1)
			c.node("b", 8, 3)
			c.node("c", 8, 2, 2, 1)
			c.wait("t", lab.GPUs(8))
		}},
		"the lowest priority": {"t@b b0>a", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 4, 2)
			priority(-1)(c.pods["b0"])
			c.wait("t", lab.GPUs(4))
		}},
		"the least GPU time lost": {"t@b b0>a", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 4, 2)
			ranFor(time.Minute)(c.pods["b0"])
			c.wait("t", lab.GPUs(4))
		}},
		"more moves if the fewest have no place": {"t@b b0>c b1>d", func(c *cluster) {
			c.node("a", 4, 3)
			c.node("b", 4, 1, 1)
			c.node("c", 1)
			c.node("d", 1)
			c.nodes["a"].Spec.Unschedulable = true
			c.wait("t", lab.GPUs(4))
		}},
		"a victim makes room for another": {"t@a a0>b b0>c", func(c *cluster) {
			c.node("a", 8, 4)
			c.node("b", 6, 2, 2)
			c.node("c", 2)
			bare(c.pods["b1"])
			c.wait("t", lab.GPUs(8))
		}},
		"places that best fit would miss": {"t@a a0>c a1>b a2>b", func(c *cluster) {
			c.node("a", 8, 3, 2, 2)
			c.node("b", 4)
			c.node("c", 3)
			c.wait("t", lab.GPUs(8))
		}},
		"for CPU, to a node without GPUs": {"t@a hog>b", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 0)
			c.run("a", "hog", cpus(60))
			c.wait("t", lab.GPUs(1), cpus(8))
		}},
		"a terminating pod costs nothing": {"t@a a1>b", func(c *cluster) {
			c.node("a", 4, 1, 1)
			c.node("b", 4, 1, 1)
			terminating(c.pods["a0"])
			c.wait("t", lab.GPUs(4))
			plan, _ := c.makeRoom()
			if describe(plan) == "t@a a1>b" {
				delete(c.pods, "a0")
			} else {
				c.tb.Errorf("got %q while it terminates", describe(plan))
			}
		}},
		"a service keeps its second node": {"t@a a0>c", func(c *cluster) {
			c.node("a", 8, 1)
			c.node("b", 4, 1, 2)
			c.node("c", 4, 1)
			replicaOf("web")(c.pods["a0"])
			replicaOf("web")(c.pods["b0"])
			c.wait("t", lab.GPUs(8))
		}},
		"too few GPUs": {"!it needs 4, and the nodes have 3", func(c *cluster) {
			c.node("a", 4, 2)
			c.node("b", 4, 3)
			c.wait("t", lab.GPUs(4))
		}},
		"no place": {"!ns/a0 would have to leave a, and has no other place", func(c *cluster) {
			c.node("a", 4, 2)
			c.node("b", 1)
			c.node("c", 1)
			c.wait("t", lab.GPUs(4))
		}},
		"too large": {"!would not fit even if", func(c *cluster) {
			c.node("a", 4, 1)
			c.wait("t", lab.GPUs(5))
		}},
		"too many moves": {"!it takes 2 moves", func(c *cluster) {
			c.node("a", 4, 1, 1)
			c.node("b", 2)
			c.policy.MaxMoves = 1
			c.wait("t", lab.GPUs(4))
		}},
		"held for another": {"!held for others", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 2)
			c.hold("a", hold.Hold{Reason: hold.Reserve})
			c.wait("t", lab.GPUs(4))
		}},
		"reserved for the target": {"t@a a0>b", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 2)
			c.hold("a", hold.Hold{Reason: hold.Reserve, For: hold.WorkloadOf(c.wait("t", lab.GPUs(4)))})
		}},
		"gated": {"!scheduling gate queue", func(c *cluster) {
			c.wait("t", lab.GPUs(4)).Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "queue"}}
		}},
	})
}

func TestMakeRoomOnDevices(t *testing.T) {
	nvlink := lab.Annotated(schema.AnnotationLinks, schema.LinksNVLink)
	runCases(t, nil, map[string]testCase{
		"two half-used GPUs of one node": {"t@a one>a", func(c *cluster) {
			c.machine("a", h100s(2), v1alpha1.ModeDRA)
			c.share("a", "one", 0, "30Gi")
			c.share("a", "two", 1, "40Gi")
			c.wait("t", c.asks(objects.GPUs(1)))
		}},
		"a share": {"t@a small>a", func(c *cluster) {
			c.machine("a", h100s(2), v1alpha1.ModeDRA)
			c.share("a", "large", 0, "30Gi", bare)
			c.share("a", "small", 0, "20Gi")
			c.share("a", "other", 1, "50Gi")
			c.wait("t", c.asks(objects.Share("45Gi")))
		}},
		"a MIG placement": {"t@a low>a", func(c *cluster) {
			c.machine("a", h100s(1), v1alpha1.ModeDRA)
			c.holds("a", "low", objects.MIG("1g.10gb"), "gpu-0-mig-1g10gb-19-0")
			c.holds("a", "high", objects.MIG("1g.10gb"), "gpu-0-mig-1g10gb-19-5")
			c.wait("t", c.asks(objects.MIG("4g.40gb")))
		}},
		"an NVLinked pair": {"t@a one>a", func(c *cluster) {
			c.machine("a", objects.OneBridge, v1alpha1.ModeDRA)
			c.holds("a", "zero", objects.GPUs(1), "gpu-0")
			c.holds("a", "one", objects.GPUs(1), "gpu-1")
			c.wait("t", c.asks(objects.GPUs(2)), nvlink)
		}},
		"an NVLinked pair under the device plugin": {"t@a a0>b", func(c *cluster) {
			c.machine("a", objects.OneBridge, v1alpha1.ModeDevicePlugin)
			c.run("a", "a0", lab.GPUs(2))
			c.node("b", 2)
			c.wait("t", lab.GPUs(2), nvlink)
		}},
		"requests that compete": {"t@a one>b", func(c *cluster) {
			c.machine("a", h100s(2), v1alpha1.ModeDRA)
			c.machine("b", h100s(1), v1alpha1.ModeDRA)
			c.holds("a", "one", objects.GPUs(1), "gpu-0")
			c.wait("t", c.asks(objects.Share("50Gi"), objects.Share("60Gi")))
		}},
		"limits that DRA serves": {"t@a one>b", func(c *cluster) {
			c.routesLimits = true
			c.machine("a", h100s(2), v1alpha1.ModeDRA)
			c.node("b", 1)
			c.bind(c.wait("one", lab.GPUs(1)), "a")
			c.wait("t", lab.GPUs(2))
		}},
		"a victim's selector": {"!has no other place", func(c *cluster) {
			c.machine("a", h100s(2), v1alpha1.ModeDRA)
			c.machine("b", h100s(1), v1alpha1.ModeDRA)
			c.holds("a", "one", objects.GPUs(1, objects.Index(1)), "gpu-1")
			c.wait("t", c.asks(objects.GPUs(2)))
		}},
	})
}

func TestInTheWay(t *testing.T) {
	c := newCluster(t)
	c.node("a", 8, 4, 2, 2)
	c.wait("t", lab.GPUs(4))
	expect := func(want ...string) {
		t.Helper()
		var got []string
		if room := c.planner().
			InTheWay(t.Context(), c.pods["t"], func(*clusterstate.Node) bool { return true }); room != nil {
			for _, pod := range room.Pods {
				got = append(got, pod.Name)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	bare(c.pods["a0"])
	expect("a0")
	priority(1)(c.pods["a0"])
	expect("a1", "a2")
	c.budget("web", 1)
	labelled("web")(c.pods["a1"])
	labelled("web")(c.pods["a2"])
	expect()
}

func TestMakeRoomForGangs(t *testing.T) {
	within := lab.Annotated(schema.AnnotationWithin, "rack")
	racks := func(c *cluster, rackOf map[string]string) {
		for node, rack := range rackOf {
			c.nodes[node].Labels["rack"] = rack
		}
	}
	runCases(t, nil, map[string]testCase{
		"whole nodes": {"t@a t1@b a0>c b0>c", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 4, 1)
			c.node("c", 4, 1, 1)
			c.gang([]int{4, 4})
		}},
		"two pod sets": {"t1@a t@b a0>b", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 4, 1, 1)
			c.gang([]int{1, 4})
		}},
		"one domain": {"t@b t1@c b0>d c0>d", func(c *cluster) {
			c.node("a", 4)
			c.node("b", 4, 1)
			c.node("c", 4, 1)
			c.node("d", 2)
			racks(c, map[string]string{"a": "1", "b": "2", "c": "2"})
			c.gang([]int{4, 4}, within)
		}},
		"the domain of a placed member": {"t@c c0>a", func(c *cluster) {
			c.node("a", 4)
			c.node("b", 4)
			c.node("c", 4, 1)
			racks(c, map[string]string{"a": "1", "b": "2", "c": "2"})
			c.gang([]int{4, 4}, within)
			c.bind(c.pods["t1"], "b")
		}},
		"a Job within a domain": {"t@a t1@b b0>c", func(c *cluster) {
			c.node("a", 4)
			c.node("b", 4, 1)
			c.node("c", 4)
			racks(c, map[string]string{"a": "1", "b": "1", "c": "2"})
			job := c.job("train")
			job.Spec.Parallelism = new(int32(2))
			c.wait("t", lab.GPUs(4), within, objects.OwnedBy(job))
			c.wait("t1", lab.GPUs(4), within, objects.OwnedBy(job))
		}},
		"a gang that lacks pods": {"!2 more of its pods must start together, and only 1", func(c *cluster) {
			c.gang([]int{4, 4})
			delete(c.pods, "t1")
		}},
		"many pods": {"t@a t1@a t2@a t3@b t4@b t5@b", func(c *cluster) {
			c.node("a", 4, 1)
			c.node("b", 4, 1)
			c.gang(slices.Repeat([]int{1}, 6))
		}},
	})
}
