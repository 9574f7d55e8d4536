package defrag_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/test/lab"
)

func TestCompact(t *testing.T) {
	for name, test := range map[string]struct {
		setUp func(*cluster)
		only  string
		// want has the plans, and stays a part of the reasons.
		want, stays string
	}{
		"the fewest moves first": {
			setUp: func(c *cluster) { c.node("a", 4, 1, 1); c.node("b", 4, 2) },
			want:  "b0>a", stays: "a: it takes pods",
		},
		"never to an empty node": {
			setUp: func(c *cluster) { c.node("a", 4, 1); c.node("b", 4) },
			stays: "a: ns/a0 would have to leave a, and has no other place",
		},
		"to nodes that stay anyway": {
			setUp: func(c *cluster) { c.node("a", 4, 1); c.node("b", 4, 2); c.node("c", 4, 1); bare(c.pods["c0"]) },
			want:  "a0>c; b0>c", stays: "c: ns/c0 stays on c, since it has no controller",
		},
		"a DaemonSet's pod does not count": {
			setUp: func(c *cluster) {
				c.node("a", 4, 1, 1)
				c.node("b", 4, 1, 1)
				ownedBy("apps/v1", "DaemonSet", "d")(c.pods["b0"])
			},
			want: "b1>a",
		},
		"one budget for all plans": {
			setUp: func(c *cluster) {
				c.node("a", 4, 1)
				c.node("b", 4, 1)
				c.node("c", 4, 1, 1)
				c.budget("web", 1)
				labelled("web")(c.pods["a0"])
				labelled("web")(c.pods["b0"])
			},
			want: "a0>c", stays: "b: ns/b0 stays on b, since the PodDisruptionBudget web",
		},
		"places that best fit would miss": {
			setUp: func(c *cluster) {
				c.node("a", 9, 3, 2, 2, 2)
				c.node("b", 8, 4)
				c.node("c", 8, 3)
			},
			only: "a", want: "a0>c a1>c a2>b a3>b",
		},
		"a held node is left alone": {
			setUp: func(c *cluster) { c.node("a", 4, 1); c.node("b", 4, 1); c.hold("b", hold.Hold{}) },
			stays: "b: it is held",
		},
		"no more moves than allowed": {
			setUp: func(c *cluster) {
				c.node("a", 4, 1)
				c.node("b", 4, 1)
				c.node("c", 4, 1, 1)
				c.policy.MaxMoves = 1
			},
			want: "a0>c", stays: "b: it takes a move",
		},
		"pods without GPUs stay": {
			setUp: func(c *cluster) { c.node("a", 4, 1); c.node("b", 4, 2); c.run("a", "cpu", bare, lab.GPUs(0)) },
			want:  "a0>b",
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			test.setUp(c)
			plans, stays := c.planner().Compact(t.Context(), func(n *clusterstate.Node) bool {
				return test.only == "" || n.Name == test.only
			})
			var described []string
			for _, plan := range plans {
				described = append(described, describe(plan))
				c.carryOut(plan)
			}
			if got := strings.Join(described, "; "); got != test.want {
				t.Errorf("got %q, want %q", got, test.want)
			}
			reasons := ""
			for _, stay := range stays {
				reasons += fmt.Sprintf("%s: %v\n", stay.Node, stay.Err)
			}
			if !strings.Contains(reasons, test.stays) {
				t.Errorf("got the reasons\n%swant %q", reasons, test.stays)
			}
		})
	}
}
