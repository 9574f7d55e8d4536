package replay

import (
	"encoding/binary"
	"slices"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
)

// nodeGroups groups the nodes that have the same GPUs, and as much free of each resource. They
// all get the same plan, so only one of each group is planned.
type nodeGroups struct {
	list      []nodeGroup
	positions map[groupKey]int
}

type groupKey struct {
	pool *clusterstate.Pool
	free string
}

type nodeGroup struct {
	// node stands for the members, whose indexes are sorted. first is the lowest.
	node    *clusterstate.Node
	members []int
	first   int
	key     groupKey

	// These are copied here for mayFit, which reads them for every pod.
	cpu, memory  int64
	largestShare int
	model        string
}

// mayFit stands for the scheduler's filters, so that most nodes of a packed cluster need no plan.
func (g *nodeGroup) mayFit(r *request) bool {
	return r.Share <= g.largestShare && r.CPU <= g.cpu && r.Memory <= g.memory && r.allows(g.model)
}

func keyOf(n *clusterstate.Node) groupKey {
	free := n.Free()
	key := binary.AppendVarint(make([]byte, 0, 64), free.CPU)
	key = binary.AppendVarint(key, free.Memory)
	for i := range free.GPUs {
		key = binary.AppendVarint(key, int64(free.GPUs[i].Free))
	}
	return groupKey{n.Pool, string(key)}
}

func (gs *nodeGroups) add(index int, n *clusterstate.Node, model string) {
	key := keyOf(n)
	position, exists := gs.positions[key]
	if !exists {
		g := nodeGroup{node: n, key: key, cpu: n.Free().CPU, memory: n.Free().Memory, model: model}
		for _, gpu := range n.Free().GPUs {
			g.largestShare = max(g.largestShare, gpu.Free)
		}
		if gs.positions == nil {
			gs.positions = map[groupKey]int{}
		}
		position = len(gs.list)
		gs.list, gs.positions[key] = append(gs.list, g), position
	}
	g := &gs.list[position]
	i, _ := slices.BinarySearch(g.members, index)
	g.members = slices.Insert(g.members, i, index)
	g.first = g.members[0]
}

// remove takes a node out of its group, and returns its model. The last group moves into the place of one that ends.
func (gs *nodeGroups) remove(index int, n *clusterstate.Node) (model string) {
	key := keyOf(n)
	position := gs.positions[key]
	g := &gs.list[position]
	model = g.model
	if len(g.members) > 1 {
		i, _ := slices.BinarySearch(g.members, index)
		g.members = slices.Delete(g.members, i, i+1)
		g.first = g.members[0]
		return model
	}
	last := len(gs.list) - 1
	*g, gs.list = gs.list[last], gs.list[:last]
	gs.positions[g.key] = position
	delete(gs.positions, key)
	return model
}

// These bound a planCache's memory. The more nodes there are, the fewer requests it keeps.
const (
	maxCachedRequests = 256
	maxCachedPlans    = 1 << 19
)

// planCache keeps the plans of recent requests, since few nodes change between two pods that ask for the same.
// The one used last comes first.
type planCache []requestPlans

type requestPlans struct {
	request  *request
	strategy placement.Strategy
	plans    []cachedPlan
}

func newPlanCache(nodes int) planCache {
	return make(planCache, min(maxCachedPlans/(nodes+1)+1, maxCachedRequests))
}

// cachedPlan stays right for its node, since a change to a node makes a new value.
type cachedPlan struct {
	node *clusterstate.Node
	plan placement.Plan
}

// of returns a request's plans, indexed like the groups. The caller must check each one's node.
func (c planCache) of(r *request, strategy placement.Strategy, groups int) []cachedPlan {
	i := slices.IndexFunc(c, func(p requestPlans) bool { return p.request == r })
	if i < 0 {
		i = len(c) - 1
	}
	used := c[i]
	copy(c[1:], c[:i])
	c[0] = used

	entry := &c[0]
	if entry.request != r || entry.strategy != strategy {
		entry.request, entry.strategy, entry.plans = r, strategy, entry.plans[:0]
	}
	if missing := groups - len(entry.plans); missing > 0 {
		entry.plans = append(entry.plans, make([]cachedPlan, missing)...)
	}
	return entry.plans
}
