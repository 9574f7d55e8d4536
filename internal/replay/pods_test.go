package replay

import (
	"context"
	"encoding/xml"
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/pkg/allocator"
)

func readExample(t *testing.T) ([]Node, []Pod) {
	t.Helper()
	nodes, err := ReadNodes(filepath.Join(exampleDir, "nodes.csv"))
	if err != nil {
		t.Fatal(err)
	}
	pods, err := ReadPods(filepath.Join(exampleDir, "pods.csv"))
	if err != nil {
		t.Fatal(err)
	}
	return nodes, pods
}

func inOrder(t *testing.T, nodes []Node, pods []Pod, policies ...Policy) *PodReport {
	t.Helper()
	report, err := Comparison{Nodes: nodes, Policies: policies}.InOrder(t.Context(), pods)
	if err != nil {
		t.Fatal(err)
	}
	return report
}

func wholePods(sizes ...int) []Pod {
	var pods []Pod
	for _, n := range sizes {
		pods = append(pods, Pod{Name: "p", CPU: 4000, Memory: 1 << 30, GPUs: n, Share: allocator.Whole})
	}
	return pods
}

func TestOnlyPackingLeavesRoomForALargePod(t *testing.T) {
	nodes := slices.Repeat([]Node{{CPU: 64_000, Memory: 1 << 38, GPUs: 8}}, 2)
	report := inOrder(t, nodes, wholePods(2, 2, 2, 2, 8, 9), Policies()...)
	if report.Oversized != 1 {
		t.Errorf("%d pods are oversized, want 1", report.Oversized)
	}
	for _, got := range report.Results {
		want := PodResult{AllocatedPercent: 50, Pods: Tally{6, 4}, LargePods: Tally{1, 0}}
		if got.Policy == BestFit || got.Policy == Lookahead {
			want = PodResult{AllocatedPercent: 100, Pods: Tally{6, 5}, LargePods: Tally{1, 1}}
		}
		if got.AllocatedPercent != want.AllocatedPercent || got.Pods != want.Pods || got.LargePods != want.LargePods {
			t.Errorf("%s: %v%%, %v, %v; want %v%%, %v, %v", got.Policy,
				got.AllocatedPercent, got.Pods, got.LargePods, want.AllocatedPercent, want.Pods, want.LargePods)
		}
	}
}

func TestBestFitSparesAModelThatOthersNeed(t *testing.T) {
	nodes := []Node{
		{CPU: 64_000, Memory: 1 << 38, GPUs: 4, Model: "T4"}, {CPU: 64_000, Memory: 1 << 38, GPUs: 8, Model: "H100"},
	}
	three := wholePods(1, 1, 1)
	three[0].Models = []string{"T4"}
	if got := inOrder(t, nodes, slices.Repeat(three, 4), BestFit).Results[0].Pods; got != (Tally{12, 12}) {
		t.Errorf("placed %v, want all", got)
	}
}

// ledger checks placements without any of the code that made them.
type ledger struct {
	nodes []Node
	used  [][]int
}

func (l *ledger) usable(node int, r *Pod) (gpus allocator.Set, fits bool) {
	n := l.nodes[node]
	for i, used := range l.used[node] {
		if used+r.Share <= allocator.Whole && (r.Models == nil || slices.Contains(r.Models, n.Model)) {
			gpus |= allocator.SetOf(i)
		}
	}
	return gpus, n.CPU >= r.CPU && n.Memory >= r.Memory && gpus.Len() >= r.GPUs
}

func TestNothingIsOverbookedAndNothingThatFitsIsDropped(t *testing.T) {
	nodes, pods := readExample(t)
	pods = slices.Concat(pods, pods)
	for _, result := range inOrder(t, nodes, pods, Policies()...).Results {
		l, allocated := ledger{nodes: slices.Clone(nodes)}, int64(0)
		for _, n := range nodes {
			l.used = append(l.used, make([]int, n.GPUs))
		}
		for i, p := range result.Placements {
			r := &pods[i]
			if p.Node == unplaced {
				for node := range nodes {
					if _, fits := l.usable(node, r); fits {
						t.Fatalf("%s dropped pod %d, which fits node %d", result.Policy, i, node)
					}
				}
				continue
			}
			if usable, fits := l.usable(p.Node, r); !fits || p.GPUs&^usable != 0 || p.GPUs.Len() != r.GPUs {
				t.Fatalf("%s gave pod %d %+v, where it does not fit", result.Policy, i, p)
			}
			l.nodes[p.Node].CPU -= r.CPU
			l.nodes[p.Node].Memory -= r.Memory
			for g := range p.GPUs.All() {
				l.used[p.Node][g] += r.Share
				allocated += int64(r.Share)
			}
		}
		if want := percent(allocated, capacity(nodes)); result.AllocatedPercent != want {
			t.Errorf("%s reports %v%% allocated, want %v%%", result.Policy, result.AllocatedPercent, want)
		}
	}
}

// Pods leave too, and there are more different requests than the cache holds.
func TestGroupingAndCachingChangeNoDecision(t *testing.T) {
	nodes, pods := readExample(t)
	pods = slices.Concat(pods, pods)
	for i := range 2 * maxCachedRequests {
		pods[i].CPU += int64(i)
	}
	trace := resolveNodes(nodes)
	requests := trace.resolvePods(t.Context(), pods)
	for _, policy := range []Policy{Spread, BestFit, Lookahead} {
		s, random := newScheduler(trace, policy, 0), newRandom(1, workloadStream)
		var running []member
		for i, r := range requests {
			s.observe(r)
			pod, want := newPod(&r.Pod), planEveryNode(t, s, nodes, r)
			pod.Name = strconv.Itoa(i)
			if got := s.schedule(t.Context(), pod, r); got != want {
				t.Fatalf("%s gave pod %d %+v, want %+v", policy, i, got, want)
			}
			if want.Node != unplaced {
				running = append(running, member{pod, want.Node})
			}
			if leaving := random.IntN(4 * len(running)); leaving < len(running) {
				s.remove(running[leaving].pod, running[leaving].node)
				running = slices.Delete(running, leaving, leaving+1)
			}
		}
	}
}

func planEveryNode(t *testing.T, s *scheduler, nodes []Node, r *request) Placement {
	t.Helper()
	want, best := Placement{Node: unplaced}, placement.Plan{Reason: placement.NoPlacementFound}
	for i, n := range s.nodes {
		plan := r.resolved.Plan(t.Context(), n, s.strategy)
		if r.allows(nodes[i].Model) && plan.Reason == placement.Fits && plan.Compare(&best) < 0 {
			want, best = Placement{i, plan.GPUs}, plan
		}
	}
	return want
}

func TestPodOfMoreGPUsThanOneRequestCanHave(t *testing.T) {
	for _, share := range []int{100, allocator.Whole} {
		report := inOrder(t, []Node{{GPUs: 39}, {GPUs: 64}}, []Pod{{GPUs: 40, Share: share}}, Policies()...)
		for _, result := range report.Results {
			if got := result.Placements[0]; got.Node != 1 || got.GPUs.Len() != 40 {
				t.Errorf("%s gave shares of %d %+v, want 40 GPUs of node 1", result.Policy, share, got)
			}
		}
	}
}

// The scheduler prefers a node without GPUs even to one whose GPUs are all taken.
func TestPodWithoutGPUsTakesANodeWithout(t *testing.T) {
	nodes := []Node{{CPU: 8000, Memory: 1 << 38, GPUs: 1}, {CPU: 64_000, Memory: 1 << 38}}
	for _, result := range inOrder(t, nodes, append(wholePods(1), Pod{CPU: 1000}), BestFit, Lookahead).Results {
		if diff := cmp.Diff([]Placement{{0, allocator.SetOf(0)}, {1, 0}}, result.Placements); diff != "" {
			t.Errorf("%s (-want +got):\n%s", result.Policy, diff)
		}
	}
}

func TestPoliciesDoNotSeeLaterPods(t *testing.T) {
	nodes, pods := readExample(t)
	half := len(pods) / 2
	short, long := inOrder(t, nodes, pods[:half], Policies()...), inOrder(t, nodes, pods, Policies()...)
	for i, result := range short.Results {
		if !slices.Equal(result.Placements, long.Results[i].Placements[:half]) {
			t.Errorf("later pods changed where %s put earlier ones", result.Policy)
		}
	}
}

func TestWorkloadJustReachesTheProtocolsDemand(t *testing.T) {
	nodes, pods := readExample(t)
	requests := resolveNodes(nodes).resolvePods(t.Context(), pods)
	for name, nodes := range map[string][]Node{"topped up": nodes, "thinned": nodes[:4]} {
		t.Run(name, func(t *testing.T) {
			var lists [3][]*request
			for i, seed := range []uint64{1, 1, 2} {
				var err error
				if lists[i], err = workload(nodes, requests, seed); err != nil {
					t.Fatal(err)
				}
			}
			if !slices.Equal(lists[0], lists[1]) || slices.Equal(lists[0], lists[2]) {
				t.Error("the list must depend on the seed, and on nothing else")
			}
			var demand, last int64
			for _, p := range lists[0] {
				demand, last = demand+p.demand(), p.demand()
			}
			if target := capacity(nodes) * 13 / 10; demand < target || demand-last >= target {
				t.Errorf("the demand is %d, of which the last pod has %d; want that pod to reach %d",
					demand, last, target)
			}
		})
	}
}

func TestProtocolMeasuresAtFullDemand(t *testing.T) {
	// Each node holds one pod, and 14 pods ask for 100%.
	nodes := slices.Repeat([]Node{{CPU: 64_000, Memory: 1 << 38, GPUs: 7}}, 8)
	var done, total int
	c := Comparison{Nodes: nodes, Policies: []Policy{BestFit}, Progress: func(d, t int) { done, total = d, t }}
	report, err := c.Protocol(t.Context(), wholePods(4), 1)
	if err != nil {
		t.Fatal(err)
	}
	got := report.Results[0]
	if want := percent(32, 56); got.AllocatedPercent != want || got.Pods != (Tally{14, 8}) || got.Curve[50] != 50 {
		t.Errorf("got %v%%, %v pods and %v%% at half; want %v%%, 8/14 and 50%%",
			got.AllocatedPercent, got.Pods, got.Curve[50], want)
	}
	if done != 19 || total != 19 {
		t.Errorf("progress ended at %d of %d, want 19 of 19", done, total)
	}
}

func TestProtocolRefusals(t *testing.T) {
	tiny := []Pod{{Name: "p", GPUs: 1, Share: 1}}
	for want, test := range map[string]struct {
		nodes []Node
		pods  []Pod
	}{
		"the nodes have no GPUs": {UniformNodes(1, 0), tiny},
		"no pod asks for a GPU":  {UniformNodes(1, 8), []Pod{{Name: "p"}}},
		"limit of 200000 pods":   {UniformNodes(100, 8), tiny},
	} {
		_, err := Comparison{Nodes: test.nodes, Policies: Policies()}.Protocol(t.Context(), test.pods, 1)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v, want %q", err, want)
		}
	}
}

func TestCancelledReplayStops(t *testing.T) {
	nodes, pods := readExample(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := Comparison{Nodes: nodes, Policies: Policies()}.Protocol(ctx, pods, 2)
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got the error %v, want a cancellation", err)
	}
}

func TestStockSampleSize(t *testing.T) {
	for nodes, want := range map[int]int{10: 100, 200: 100, 1213: 497, 5000: 500, 10_000: 500} {
		if got := sampleSize(nodes); got != want {
			t.Errorf("sampleSize(%d) = %d, want %d", nodes, got, want)
		}
	}
}

func TestPlacementsCSV(t *testing.T) {
	pods := []Pod{{Name: "=1+1"}, {Name: `a,"b"`}, {Name: "late"}}
	placements := []Placement{{0, allocator.SetOf(1, 3)}, {1, 0}, {Node: unplaced}}
	got, err := PlacementsCSV([]Node{{Name: "n"}, {Name: "@n"}}, pods, placements)
	if err != nil {
		t.Fatal(err)
	}
	want := "pod,node,gpus\n'=1+1,n,1|3\n\"a,\"\"b\"\"\",'@n,\nlate,,\n"
	if diff := cmp.Diff(want, string(got)); diff != "" {
		t.Errorf("PlacementsCSV (-want +got):\n%s", diff)
	}
}

func TestSVGHasALineForEachPolicy(t *testing.T) {
	nodes, pods := readExample(t)
	lists := map[string][]Pod{"one pod": pods[:1], "full": pods, "far too many": slices.Repeat(pods, 3)}
	for name, pods := range lists {
		t.Run(name, func(t *testing.T) {
			svg := inOrder(t, nodes, pods, Stock, BestFit).SVG()
			var picture struct {
				Lines []struct {
					Points string `xml:"points,attr"`
				} `xml:"polyline"`
			}
			if err := xml.Unmarshal(svg, &picture); err != nil {
				t.Fatal(err)
			}
			if len(picture.Lines) != 2 || picture.Lines[0].Points == "" || strings.Contains(string(svg), "NaN") {
				t.Errorf("want two lines of numbers:\n%s", svg)
			}
		})
	}
}
