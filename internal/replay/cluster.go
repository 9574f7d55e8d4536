package replay

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gpupack/gpupack/pkg/allocator"
)

// unplaced is the node of a pod that did not fit.
const unplaced = -1

// Placement is where a pod went.
type Placement struct {
	// Node is an index into the nodes, or negative if the pod did not fit.
	Node int
	GPUs allocator.Set
}

// cluster places requests under one policy. Nodes in the same state are costed
// once, and a state keeps its answers, so most pods cost one pass over states.
type cluster struct {
	policy allocator.Policy
	// stock, if set, chooses in place of the policy.
	stock *stockScheduler

	mix      allocator.Mix
	forecast *allocator.Forecast

	byNode []*state
	byKey  map[string]*state
	states []*state

	// questions numbers the distinct requests, from 1. A new forecast makes
	// them new questions.
	questions    map[string]int
	lastQuestion int
	// refused has the keys of the requests that fit nowhere until a pod leaves.
	refused map[string]bool
}

// state is what is free on each of some nodes.
type state struct {
	free *allocator.Node
	key  string
	// widest is the largest share that is free on one GPU.
	widest int
	// nodes is sorted.
	nodes   []int
	answers [128]answer
}

type answer struct {
	question int
	fits     bool
	gpus     allocator.Set
	cost     allocator.Cost
}

func newCluster(nodes []Node, policy Policy, seed uint64) *cluster {
	c := &cluster{
		policy:    allocator.Policy(policy),
		byNode:    make([]*state, len(nodes)),
		byKey:     map[string]*state{},
		questions: map[string]int{},
		refused:   map[string]bool{},
	}
	if policy == Stock {
		c.stock = newStockScheduler(nodes, seed)
	}
	for i, n := range nodes {
		gpus := slices.Repeat([]allocator.GPU{{Model: n.Model, Free: allocator.Whole}}, n.GPUs)
		c.enter(i, &allocator.Node{CPU: n.CPU, Memory: n.Memory, GPUs: gpus})
	}
	return c
}

// observe shows the policy a pod that has arrived.
func (c *cluster) observe(r *allocator.Request) {
	if c.policy != allocator.Lookahead || !c.mix.Observe(r) {
		return
	}
	c.forecast = c.mix.Forecast(func(yield func(*allocator.Node) bool) {
		for _, s := range c.byNode {
			if !yield(s.free) {
				return
			}
		}
	})
	clear(c.questions)
}

func (c *cluster) question(r *allocator.Request) int {
	key := requestKey(r)
	if c.questions[key] == 0 {
		c.lastQuestion++
		c.questions[key] = c.lastQuestion
	}
	return c.questions[key]
}

func (c *cluster) ask(s *state, r *allocator.Request, question int) *answer {
	a := &s.answers[question%len(s.answers)]
	if a.question != question {
		placement, fits := c.policy.Place(s.free, r, c.forecast)
		*a = answer{question, fits, placement.GPUs, placement.Cost}
	}
	return a
}

func (c *cluster) fits(r *allocator.Request) bool {
	question := c.question(r)
	return slices.ContainsFunc(c.states, func(s *state) bool { return c.ask(s, r, question).fits })
}

// choose returns the cheapest place for a request. Of equals it takes the first
// node.
func (c *cluster) choose(r *allocator.Request) Placement {
	if c.stock != nil {
		return c.stock.choose(c, r)
	}
	question := c.question(r)
	best, bestCost := Placement{Node: unplaced}, allocator.Cost{}
	for _, s := range c.states {
		if s.widest < r.Share {
			continue // Most nodes of a packed cluster end here.
		}
		a := c.ask(s, r, question)
		if a.fits && (best.Node == unplaced || cmp.Or(a.cost.Compare(bestCost), s.nodes[0]-best.Node) < 0) {
			best, bestCost = Placement{s.nodes[0], a.gpus}, a.cost
		}
	}
	return best
}

// place gives a request its place, if it has one.
func (c *cluster) place(r *allocator.Request) Placement {
	key, p := requestKey(r), Placement{Node: unplaced}
	if !c.refused[key] {
		p = c.choose(r)
	}
	if p.Node == unplaced {
		c.refused[key] = true
		return p
	}
	free := c.leave(p.Node)
	free.Take(r, p.GPUs)
	c.enter(p.Node, free)
	return p
}

func (c *cluster) release(r *allocator.Request, p Placement) {
	clear(c.refused)
	free := c.leave(p.Node)
	free.Release(r, p.GPUs)
	c.enter(p.Node, free)
}

// leave takes a node out of its state, and returns a copy of that.
func (c *cluster) leave(node int) *allocator.Node {
	s := c.byNode[node]
	i, _ := slices.BinarySearch(s.nodes, node)
	if s.nodes = slices.Delete(s.nodes, i, i+1); len(s.nodes) == 0 {
		delete(c.byKey, s.key)
		c.states = slices.DeleteFunc(c.states, func(other *state) bool { return other == s })
	}
	return s.free.Clone()
}

func (c *cluster) enter(node int, free *allocator.Node) {
	key := stateKey(free)
	s := c.byKey[key]
	if s == nil {
		s = &state{free: free, key: key}
		for _, g := range free.GPUs {
			s.widest = max(s.widest, g.Free)
		}
		c.byKey[key] = s
		c.states = append(c.states, s)
	}
	i, _ := slices.BinarySearch(s.nodes, node)
	s.nodes = slices.Insert(s.nodes, i, node)
	c.byNode[node] = s
}

func requestKey(r *allocator.Request) string {
	return fmt.Sprint(r.CPU, r.Memory, r.GPUs, r.Share, r.Models)
}

func stateKey(n *allocator.Node) string {
	key := binary.AppendVarint(nil, n.CPU)
	key = binary.AppendVarint(key, n.Memory)
	key = binary.AppendVarint(key, int64(len(n.GPUs)))
	for _, g := range n.GPUs {
		key = binary.AppendVarint(key, int64(g.Free))
	}
	if len(n.GPUs) > 0 {
		key = append(key, n.GPUs[0].Model...)
	}
	return string(key)
}
