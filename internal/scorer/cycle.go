package scorer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

const (
	cycleKey fwk.StateKey = PackName
	// planTimeout keeps a costly CEL selector from stalling the queue. Nodes that were
	// not planned in time are ranked last.
	planTimeout = 10 * time.Second
)

var errNoCycle = errors.New(PackName + " is not enabled at preFilter")

// planner starts the scheduling cycles of all profiles, and keeps what lasts from one
// to the next. Only the scheduling goroutine changes it.
type planner struct {
	upstream Upstream
	watcher  *watcher
	objects  draObjects
	resolver *placement.Resolver
	plans    planCache
	mix      *podMix

	latest *cycle
	// preemption is set from a gang's failure until the queue is asked for the next pod.
	preemption *gangPreemption
}

func newPlanner(upstream Upstream, watcher *watcher, handle fwk.Handle) *planner {
	objects, features := draObjects{handle.SharedDRAManager()}, upstream.Features()
	resolver := placement.NewResolver(nil, objects, cel.Features{
		EnableConsumableCapacity: features.ConsumableCapacity,
		EnableListTypeAttributes: features.ListTypeAttributes,
	})
	return &planner{
		upstream: upstream, watcher: watcher, objects: objects, resolver: resolver,
		plans: planCache{parallelizer: handle.Parallelizer()}, mix: newPodMix(resolver),
	}
}

// cycle is the state of one attempt to schedule a pod. All three plugins share it.
type cycle struct {
	planKey
	planner *planner
	pod     *corev1.Pod
	// snapshot and allocated are the DRA state that the pod was planned on.
	snapshot  *clusterstate.Snapshot
	allocated *structured.AllocatedState

	// usesGPUs is set if the pod would get a GPU, or part of one, on any node.
	usesGPUs bool
	// timedOut is set if some nodes were not planned in time.
	timedOut bool
	// failedNodes names those on which a pod of the same workload has lately failed to start.
	failedNodes sets.Set[string]
	// preemption is set in the dry run of a gang's preemption.
	preemption *gangPreemption

	// GPUPack sets these.

	// domainLabels is the profile's, with the clique's first.
	domainLabels []string
	// admitFirst has the pods that must reach the kubelet before this one is bound.
	admitFirst []*corev1.Pod

	// GPUPackJobs sets these.

	// together is the pod's job, if that is to be kept close.
	together *placement.Job
	// within is set if the job must stay in one domain.
	within *domainRequirement
	// gang is the pod's whole gang, if that is preempting.
	gang *placement.Job

	// GPUPackDynamicResources sets these.

	// extended has the pod's limits that DRA could serve.
	extended extendedResources
	// reserved is set once the pod's DRA devices have been chosen.
	reserved bool
}

// Clone shares the cycle. It holds nothing that adding a pod to a node changes.
func (c *cycle) Clone() fwk.StateData { return c }

func readCycle(state fwk.CycleState) *cycle {
	data, _ := state.Read(cycleKey) // Nil when absent.
	c, _ := data.(*cycle)
	return c
}

// startCycle plans a pod on all nodes.
func (p *planner) startCycle(
	ctx context.Context, pod *corev1.Pod, policy allocator.Policy, nodes []fwk.NodeInfo,
) (*cycle, error) {
	start := time.Now()
	snapshot := p.watcher.cache.Snapshot()
	allocated, err := p.upstream.AllocatedState(ctx, snapshot.Allocated())
	if err != nil {
		observeCall(callPlan, start, err)
		return nil, fmt.Errorf("gathering the allocated devices: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, planTimeout)
	defer cancel()
	p.resolver.Snapshot = snapshot
	for _, n := range p.plans.update(nodes, snapshot) {
		if n.OffersGPUs() {
			p.mix.observe(ctx, n.Pods...)
		}
	}
	p.mix.observe(ctx, pod)

	c := &cycle{
		planKey: p.planKeyOf(ctx, pod, policy), planner: p, pod: pod, snapshot: snapshot, allocated: allocated,
		failedNodes: p.watcher.startFailures.nodes(pod), preemption: p.preemption,
	}
	if c.preemption != nil {
		c.preemption.startCycle(nodes)
	}
	p.plans.planAll(ctx, c.planKey)
	c.timedOut = ctx.Err() != nil
	c.usesGPUs = slices.ContainsFunc(c.nodes(), func(n *nodeState) bool { return n.Plan.UsesGPUs })
	c.setPenalties()
	p.latest = c
	observeCall(callPlan, start, ctx.Err())
	return c, nil
}

func (p *planner) planKeyOf(ctx context.Context, pod *corev1.Pod, policy allocator.Policy) planKey {
	key := planKey{request: p.requestOf(ctx, pod), strategy: placement.Strategy{Policy: policy}}
	// A PodGroup's pods work together, whatever controls them.
	if workload.PodGroupName(pod) == "" && workload.AsksForDevices(pod) {
		key.replicaOwner = workload.ReplicaOwner(pod)
	}
	if policy == allocator.Lookahead {
		key.strategy.Forecast = p.mix.forecast(p.plans.nodes)
	}
	if policy == allocator.BestFit && workload.AsksForDevices(pod) {
		key.strategy.Scarcity = p.mix.scarcity(p.plans.nodes)
	}
	return key
}

// requestOf returns the latest cycle's request in place of an equal one, since plans are
// cached by its address.
func (p *planner) requestOf(ctx context.Context, pod *corev1.Pod) *placement.Request {
	request := p.resolver.Request(ctx, pod)
	if p.latest != nil && !p.latest.timedOut && request.Equal(p.latest.request) {
		return p.latest.request
	}
	return request
}

// isLatest reports whether the plan cache is still as this cycle left it. Preemption runs
// the filters of a gang's pods again after later cycles have begun.
func (c *cycle) isLatest() bool { return c.planner.latest == c }

func (c *cycle) nodes() []*nodeState { return c.planner.plans.nodes }

// node returns nil for a node that was not in the scheduler's snapshot.
func (c *cycle) node(name string) *nodeState { return c.planner.plans.byName[name] }

func (c *cycle) planOn(ctx context.Context, info fwk.NodeInfo) (*clusterstate.Node, placement.Plan) {
	return c.planner.plans.planOn(ctx, info, c.planKey)
}
