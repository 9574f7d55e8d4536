package scorer

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

const (
	// planTimeout keeps a costly CEL selector from stalling the queue. Nodes
	// that were not reached are ranked last.
	planTimeout = 10 * time.Second
	// parallelFrom is the number of nodes to plan at which goroutines pay.
	parallelFrom = 64
)

// view is the cluster in the allocator's terms. Each cycle brings it up to date,
// redoing only the nodes whose objects have changed. Only startCycle writes to
// it, and cycles do not overlap.
type view struct {
	dra         *draState
	parallelize fwk.Parallelizer
	reports     *reports
	rejections  *rejections
	learner     *learner

	// entries is in the order of the scheduler's snapshot.
	entries []*entry
	byName  map[string]*entry

	latest *cycle
	// preemption is set from a gang's failure until the queue is asked for the next pod.
	preemption *gangPreemption
}

// entry is one node, what it was made from, and its plan for the latest pod.
type entry struct {
	name    string
	info    fwk.NodeInfo
	pods    []fwk.PodInfo
	report  *cluster.Report
	devices *cluster.Devices

	host cluster.Host
	// jobs has the job of each pod.
	jobs []jobKey
	// replicaOwners has the ReplicaSets and StatefulSets that have GPU pods here.
	replicaOwners []types.UID

	asked    question
	plan     cluster.Plan
	handicap handicap
}

func newView(handle fwk.Handle, reports *reports, rejections *rejections, dra *draState) *view {
	return &view{dra: dra, parallelize: handle.Parallelizer(), reports: reports, rejections: rejections, learner: newLearner(dra)}
}

// startCycle plans a pod on all nodes.
func (v *view) startCycle(ctx context.Context, pod *corev1.Pod, policy allocator.Policy, nodes []fwk.NodeInfo) (*cycle, error) {
	start := time.Now()
	if err := v.dra.update(ctx); err != nil {
		observeCall(callPlan, start, err)
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, planTimeout)
	defer cancel()
	v.updateNodes(ctx, nodes)

	v.learner.observe(ctx, pod)
	c := &cycle{
		view: v, rejectedBy: v.rejections.nodes(pod),
		question: question{demand: v.demandOf(ctx, pod), strategy: cluster.Strategy{Policy: policy}},
	}
	// A PodGroup's pods work together, whatever controls them.
	if cluster.GroupName(pod) == "" && cluster.AsksForDevices(pod) {
		c.replicaOwner = schema.ReplicaOwner(pod)
	}
	if v.preemption != nil {
		v.preemption.startCycle(nodes)
		c.preemption, c.request = v.preemption, resourcesOf(v.preemption.upstream.PodRequests(pod), 1)
	}
	if policy == allocator.Lookahead {
		c.strategy.Forecast = v.learner.forecast(v.entries)
	}
	v.planAll(ctx, c.question)
	c.timedOut = ctx.Err() != nil
	c.usesGPUs = slices.ContainsFunc(v.entries, func(e *entry) bool { return e.plan.UsesGPUs })
	c.setHandicaps()
	v.latest = c
	observeCall(callPlan, start, ctx.Err())
	return c, nil
}

// demandOf returns the latest demand for an equal one, so that a job's pods
// share their plans.
func (v *view) demandOf(ctx context.Context, pod *corev1.Pod) *cluster.Demand {
	demand := v.dra.demand(ctx, pod)
	if v.latest != nil && !v.latest.timedOut && demand.Equal(v.latest.demand) {
		return v.latest.demand
	}
	return demand
}

func (v *view) updateNodes(ctx context.Context, nodes []fwk.NodeInfo) {
	if !slices.EqualFunc(v.entries, nodes, func(e *entry, info fwk.NodeInfo) bool { return e.info == info }) {
		v.listNodes(nodes)
	}
	for _, e := range v.entries {
		report, devices := v.reports.get(e.name), v.dra.inventory.Devices(e.name)
		if e.report == report && e.devices == devices && e.holds(e.info) {
			continue
		}
		pods := podsOf(e.info)
		e.pods, e.report, e.devices = slices.Clone(e.info.GetPods()), report, devices
		e.host = cluster.Host{Object: e.info.Node(), Node: cluster.NewNode(e.info.Node(), pods, report, devices)}
		e.jobs, e.replicaOwners, e.asked = e.jobs[:0], e.replicaOwners[:0], question{}
		for _, pod := range pods {
			e.jobs = append(e.jobs, jobKeyOf(pod))
			if owner := schema.ReplicaOwner(pod); owner != "" && !slices.Contains(e.replicaOwners, owner) && cluster.AsksForDevices(pod) {
				e.replicaOwners = append(e.replicaOwners, owner)
			}
		}
		if e.host.Node.HasGPUs() {
			v.learner.observe(ctx, pods...)
		}
	}
}

func (v *view) listNodes(nodes []fwk.NodeInfo) {
	known := v.byName
	v.entries, v.byName = make([]*entry, len(nodes)), make(map[string]*entry, len(nodes))
	for i, info := range nodes {
		name := info.Node().Name
		e := known[name]
		if e == nil {
			e = &entry{name: name}
		}
		e.info, v.entries[i], v.byName[name] = info, e, e
	}
}

func (v *view) planAll(ctx context.Context, q question) {
	var stale []*entry
	for _, e := range v.entries {
		if q := q.about(e); e.asked != q {
			stale = append(stale, e)
			e.asked, e.plan = q, cluster.Plan{Verdict: cluster.NoPlan}
		}
	}
	plan := func(i int) { stale[i].plan = v.answer(ctx, stale[i].host.Node, stale[i].asked) }
	if len(stale) >= parallelFrom {
		v.parallelize.Until(ctx, len(stale), plan, PackName)
	} else {
		for i := range stale {
			plan(i)
		}
	}
}

func (v *view) answer(ctx context.Context, node *cluster.Node, q question) cluster.Plan {
	if q.replicaOwner == "" {
		return node.Plan(ctx, q.demand, q.strategy)
	}
	return node.PlanReplica(ctx, q.demand, q.strategy, q.replicaOwner, v.claims())
}

func (v *view) claims() cluster.Objects { return draObjects{v.dra.manager} }

// holds reports whether the entry was made from this node and these pods. The
// generation cannot tell: a gang's cycle restores it after adding a pod.
func (e *entry) holds(info fwk.NodeInfo) bool {
	return e.host.Object == info.Node() && slices.Equal(e.pods, info.GetPods())
}

func podsOf(info fwk.NodeInfo) []*corev1.Pod {
	pods := make([]*corev1.Pod, len(info.GetPods()))
	for i, pod := range info.GetPods() {
		pods[i] = pod.GetPod()
	}
	return pods
}
