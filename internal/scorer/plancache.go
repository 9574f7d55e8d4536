package scorer

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/utils/lru"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/pkg/allocator"
)

const (
	// parallelFrom is the number of nodes to plan from which goroutines are faster.
	parallelFrom = 64
	// maxRequests bounds the different requests that are remembered, and maxPlans their plans on
	// all nodes together, to about 30 MiB. A pod whose request is forgotten is planned on every node.
	maxRequests = 512
	maxPlans    = 1 << 18
)

// planCache has the plans of the latest requests on all nodes. A pod that asks for the same as
// an earlier one is planned only on the nodes that have changed since.
type planCache struct {
	parallelizer fwk.Parallelizer
	nodes        *nodeCache
	// tables has a *planTable for each tableKey. It was made at this version of the nodes.
	tables *lru.Cache
	madeAt int64
}

// planKey is all that a plan depends on, apart from the node.
type planKey struct {
	request  *placement.Request
	strategy placement.Strategy
	// replicaOwner is the ReplicaSet or StatefulSet whose other pods the pod keeps apart from.
	replicaOwner types.UID
}

// tableKey leaves out what a strategy learns of the pods, since a table for its earlier state is of no more use.
type tableKey struct {
	request      *placement.Request
	policy       allocator.Policy
	replicaOwner types.UID
}

func (k planKey) tableKey() tableKey { return tableKey{k.request, k.strategy.Policy, k.replicaOwner} }

// plan says what the pod would get on a node, which may be a what-if version of n.
func (k planKey) plan(ctx context.Context, n *nodeState, node *clusterstate.Node) placement.Plan {
	var plan placement.Plan
	if slices.Contains(n.replicaOwners, k.replicaOwner) {
		plan = k.request.PlanReplica(ctx, node, k.strategy, k.replicaOwner)
	} else {
		plan = k.request.Plan(ctx, node, k.strategy)
	}
	plan.Shortage = nil // The scheduler does not read it, and it would double a table's size.
	return plan
}

// planTable has the plans for one planKey.
type planTable struct {
	key planKey
	// version is that of the nodes when they were planned.
	version int64
	// plans is by the index of the node. fitting has the indexes at which the pod fits, the best first.
	plans   []placement.Plan
	fitting []int32
	// usingGPUs counts the plans that use a GPU, and undecided those whose search gave up.
	usingGPUs, undecided int
}

// tableFor returns the key's plans on all nodes. Those that it does not reach before the
// context ends get NoPlacementFound.
func (p *planCache) tableFor(ctx context.Context, key planKey) *planTable {
	if p.tables == nil || !p.nodes.hasIndexesOf(p.madeAt) {
		p.tables, p.madeAt = lru.New(min(maxRequests, maxPlans/(len(p.nodes.nodes)+1)+1)), p.nodes.version
	}
	owned := p.nodes.ofOwner[key.replicaOwner]
	if len(owned) == 0 {
		key.replicaOwner = ""
	}
	cached, _ := p.tables.Get(key.tableKey()) // Nil when absent.
	t, _ := cached.(*planTable)
	switch {
	case t != nil && t.key == key:
		p.replan(ctx, t, p.nodes.changedSince(t.version))
	case key.replicaOwner != "":
		// Only the nodes with the owner's pods differ from the plans that all workloads share.
		t = p.tableFor(ctx, planKey{request: key.request, strategy: key.strategy}).clone()
		t.key = key
		p.replan(ctx, t, owned.UnsortedList())
	default:
		t = &planTable{key: key, plans: make([]placement.Plan, len(p.nodes.nodes))}
		p.replanMany(ctx, t, p.nodes.nodes)
	}
	t.version = p.nodes.version
	if ctx.Err() == nil {
		p.tables.Add(key.tableKey(), t)
	} else {
		p.tables.Remove(key.tableKey())
	}
	return t
}

func (p *planCache) replan(ctx context.Context, t *planTable, stale []*nodeState) {
	if len(stale) >= parallelFrom {
		p.replanMany(ctx, t, stale)
		return
	}
	for _, n := range stale {
		t.remove(int32(n.index))
		t.plans[n.index] = t.key.plan(ctx, n, n.Node)
		t.insert(int32(n.index))
	}
}

func (p *planCache) replanMany(ctx context.Context, t *planTable, stale []*nodeState) {
	for _, n := range stale {
		t.plans[n.index] = placement.Plan{Reason: placement.NoPlacementFound}
	}
	p.parallelizer.Until(ctx, len(stale), func(i int) {
		n := stale[i]
		t.plans[n.index] = t.key.plan(ctx, n, n.Node)
	}, PackName)
	t.fitting, t.usingGPUs, t.undecided = t.fitting[:0], 0, 0
	for i := range t.plans {
		t.count(&t.plans[i], 1)
		if t.plans[i].Reason == placement.Fits {
			t.fitting = append(t.fitting, int32(i))
		}
	}
	slices.SortFunc(t.fitting, t.compare)
}

func (t *planTable) clone() *planTable {
	clone := *t
	clone.plans, clone.fitting = slices.Clone(t.plans), slices.Clone(t.fitting)
	return &clone
}

// compare orders two nodes at which the pod fits, as [cycle.compareNodes] does if the cycle adds no penalty.
func (t *planTable) compare(i, j int32) int {
	a, b := &t.plans[i], &t.plans[j]
	if pa, pb := penaltiesOfPlan(a), penaltiesOfPlan(b); pa != pb {
		return pa.compare(pb)
	}
	return cmp.Or(a.Compare(b), cmp.Compare(i, j))
}

func (t *planTable) remove(index int32) {
	t.count(&t.plans[index], -1)
	if t.plans[index].Reason == placement.Fits {
		at, _ := slices.BinarySearchFunc(t.fitting, index, t.compare)
		t.fitting = slices.Delete(t.fitting, at, at+1)
	}
}

func (t *planTable) insert(index int32) {
	t.count(&t.plans[index], 1)
	if t.plans[index].Reason == placement.Fits {
		at, _ := slices.BinarySearchFunc(t.fitting, index, t.compare)
		t.fitting = slices.Insert(t.fitting, at, index)
	}
}

func (t *planTable) count(plan *placement.Plan, sign int) {
	if plan.UsesGPUs {
		t.usingGPUs += sign
	}
	if plan.Reason == placement.NoPlacementFound {
		t.undecided += sign
	}
}
