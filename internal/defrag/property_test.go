package defrag_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// puzzle is a small cluster of whole GPUs in numbers alone, which brute force can solve.
type puzzle struct {
	nodes  []load
	pods   []puzzlePod
	target []load
	// allowed is how many guarded pods may move.
	allowed int
}

type load struct{ gpus, cpus int }

type puzzlePod struct {
	load
	node            int
	pinned, guarded bool
}

func (l load) minus(other load) load { return load{l.gpus - other.gpus, l.cpus - other.cpus} }
func (l load) isOverdrawn() bool     { return l.gpus < 0 || l.cpus < 0 }

func newPuzzle(random *rand.Rand) *puzzle {
	p := &puzzle{allowed: random.IntN(3)}
	for node := range 2 + random.IntN(3) {
		left := load{4 + 2*random.IntN(3), 64}
		p.nodes = append(p.nodes, left)
		for range 1 + random.IntN(3) {
			pod := puzzlePod{load{1 + random.IntN(3), 1 + random.IntN(24)}, node, random.IntN(6) == 0, random.IntN(4) == 0}
			if !left.minus(pod.load).isOverdrawn() {
				left, p.pods = left.minus(pod.load), append(p.pods, pod)
			}
		}
	}
	size := load{3 + random.IntN(5), 1 + random.IntN(40)}
	p.target = [][]load{{size}, {size}, {size, size}, {size, {2, 8}}}[random.IntN(4)]
	return p
}

// fewestMoves tries every node for every pod. It returns -1 if nothing works.
func (p *puzzle) fewestMoves() int {
	best, left := -1, slices.Clone(p.nodes)
	var assign func(i, moves, guarded int)
	assign = func(i, moves, guarded int) {
		switch {
		case best >= 0 && moves >= best || guarded > p.allowed:
			return
		case i == len(p.target)+len(p.pods):
			best = moves
			return
		}
		for node, before := range left {
			pod := puzzlePod{node: node}
			if i < len(p.target) {
				pod.load = p.target[i]
			} else {
				pod = p.pods[i-len(p.target)]
			}
			switch left[node] = before.minus(pod.load); {
			case left[node].isOverdrawn():
			case node == pod.node:
				assign(i+1, moves, guarded)
			case pod.pinned:
			case pod.guarded:
				assign(i+1, moves+1, guarded+1)
			default:
				assign(i+1, moves+1, guarded)
			}
			left[node] = before
		}
	}
	assign(0, 0, 0)
	return best
}

// cluster names the nodes and the running pods by their indexes.
func (p *puzzle) cluster(t *testing.T) *cluster {
	t.Helper()
	c := newCluster(t)
	c.budget("guarded", int32(p.allowed))
	for i, node := range p.nodes {
		c.node(fmt.Sprint(i), node.gpus)
	}
	for i, pod := range p.pods {
		made := c.run(fmt.Sprint(pod.node), fmt.Sprint(i), lab.GPUs(pod.gpus), cpus(pod.cpus))
		if pod.pinned {
			bare(made)
		}
		if pod.guarded {
			labelled("guarded")(made)
		}
	}
	c.groups["gang"] = objects.Gang("gang", len(p.target))
	for i, pod := range p.target {
		c.wait([]string{"t", "t1"}[i], lab.GPUs(pod.gpus), cpus(pod.cpus), inGroup("gang"))
	}
	return c
}

// apply carries out plans in numbers, and fails if one breaks a rule.
func (p *puzzle) apply(t *testing.T, plans ...*defrag.Plan) {
	t.Helper()
	index := func(name string) int { return int(name[0] - '0') }
	left, guarded, moved := slices.Clone(p.nodes), 0, map[string]bool{}
	for _, pod := range p.pods {
		left[pod.node] = left[pod.node].minus(pod.load)
	}
	for _, plan := range plans {
		for _, start := range plan.Starts {
			left[index(start.Node)] = left[index(start.Node)].minus(p.target[len(start.Pod.Name)-1])
		}
		for _, move := range plan.Moves {
			pod := p.pods[slices.IndexFunc(p.podNames(), func(name string) bool { return name == move.Pod.Name })]
			left[pod.node] = left[pod.node].minus(load{}.minus(pod.load))
			left[index(move.To)] = left[index(move.To)].minus(pod.load)
			if pod.guarded {
				guarded++
			}
			if pod.pinned || guarded > p.allowed || moved[move.Pod.Name] {
				t.Fatalf("%+v: %s moves %s", p, describe(plan), move.Pod.Name)
			}
			moved[move.Pod.Name] = true
		}
		if slices.ContainsFunc(left, load.isOverdrawn) {
			t.Fatalf("%+v: %s leaves %v", p, describe(plan), left)
		}
	}
	for _, plan := range plans {
		if plan.Empties != "" && left[index(plan.Empties)] != p.nodes[index(plan.Empties)] {
			t.Fatalf("%+v: %s is not empty in the end", p, plan.Empties)
		}
	}
}

func (p *puzzle) podNames() []string {
	names := make([]string, len(p.pods))
	for i := range names {
		names[i] = fmt.Sprint(i)
	}
	return names
}

func TestPlansAgreeWithBruteForce(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	withMoves, proved, emptied := 0, 0, 0
	for range 1500 {
		p := newPuzzle(random)
		c := p.cluster(t)
		plans, _ := c.planner().Compact(t.Context(), nil)
		p.apply(t, plans...)
		emptied += len(plans)

		plan, err := c.makeRoom()
		want := p.fewestMoves()
		if err != nil {
			if want >= 0 {
				t.Errorf("%+v: %v, but %d moves would do", p, err, want)
			}
			continue
		}
		p.apply(t, plan)
		if len(plan.Starts) != len(p.target) || len(plan.Moves) != want {
			t.Errorf("%+v: got %s (proved: %t), want %d moves", p, describe(plan), plan.Fewest, want)
		}
		if want > 0 {
			withMoves++
		}
		if want > 0 && plan.Fewest {
			proved++
		}
	}
	if withMoves < 200 || proved < withMoves*9/10 || emptied < 200 {
		t.Errorf(
			"%d plans had moves, of which %d were proved the fewest, and %d nodes were emptied",
			withMoves,
			proved,
			emptied,
		)
	}
}

// TestPlansForPartsOfGPUsCanBeCarriedOut has Kubernetes' allocator judge each step on real objects.
func TestPlansForPartsOfGPUsCanBeCarriedOut(t *testing.T) {
	small := []objects.Request{
		objects.Share("10Gi"), objects.Share("25Gi"), objects.Share("40Gi"), objects.GPUs(1),
		objects.MIG("1g.10gb"), objects.MIG("2g.20gb"), objects.MIG("3g.40gb"),
	}
	large := []objects.Request{objects.GPUs(1), objects.GPUs(2), objects.Share("70Gi"), objects.MIG("4g.40gb")}
	random, moves := rand.New(rand.NewPCG(3, 4)), 0
	for range 32 {
		c := newCluster(t)
		for _, node := range []string{"a", "b"} {
			c.machine(node, h100s(2), v1alpha1.ModeDRA)
			for i := range 6 {
				pod := c.wait(fmt.Sprint(node, i), c.asks(small[random.IntN(len(small))]))
				if !c.bind(pod, node) {
					delete(c.pods, pod.Name)
				}
			}
		}
		for _, name := range slices.Sorted(maps.Keys(c.pods)) {
			switch pod := c.pods[name]; random.IntN(8) {
			case 0, 1, 2:
				delete(c.pods, name)
				delete(c.claims, schema.ClaimNames(pod)[0])
			case 3:
				bare(pod)
			}
		}
		for _, i := range random.Perm(len(large)) {
			c.wait("t", c.asks(large[i]))
			if plan, err := c.makeRoom(); err == nil && len(plan.Moves) > 0 {
				c.carryOut(plan)
				moves += len(plan.Moves)
				break
			}
			delete(c.pods, "t")
		}
		plans, _ := c.planner().Compact(t.Context(), nil)
		for _, plan := range plans {
			c.carryOut(plan)
			moves += len(plan.Moves)
		}
	}
	if moves < 10 {
		t.Errorf("only %d pods moved", moves)
	}
}
