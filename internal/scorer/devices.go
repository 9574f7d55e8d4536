package scorer

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/dynamic-resource-allocation/structured"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
)

const reasonNotSteerable = "the node's ResourceSlices cannot be put in the order of the pod's plan"

var errClassChanged = errors.New("a DeviceClass changed while the pod's devices were allocated")

// devicesPlugin is upstream's DynamicResources plugin, made to take the devices
// of the pod's plan rather than the first that fit.
type devicesPlugin struct {
	DRAPlugin
	upstream Upstream
	manager  fwk.SharedDRAManager
	features Features
}

func (*devicesPlugin) Name() string { return DynamicResourcesName }

func (p *devicesPlugin) EventsToRegister(ctx context.Context) ([]fwk.ClusterEventWithHint, error) {
	events, err := p.DRAPlugin.EventsToRegister(ctx)
	return append(events, devicesEvents...), err
}

// PreFilter is upstream's. Most pods get no devices here, since gathering the whole cluster's
// would cost more than the pod does: Filter gives upstream's allocator those of one node.
func (p *devicesPlugin) PreFilter(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodes []fwk.NodeInfo,
) (*fwk.PreFilterResult, *fwk.Status) {
	c := readCycle(state)
	if c == nil || p.manager == nil {
		return p.DRAPlugin.PreFilter(ctx, state, pod, nodes)
	}
	c.extended = extendedResourcesOf(pod, p.manager.DeviceClassResolver())
	source := DeviceSource{Allocated: &structured.AllocatedState{}}
	if p.needsAllDevices(c) {
		source.Slices = c.snapshot.Slices(c.request.Expander())
		var err error
		if source.Allocated, err = p.upstream.AllocatedState(ctx, c.snapshot.Allocated()); err != nil {
			return nil, fwk.AsStatus(fmt.Errorf("gathering the allocated devices: %w", err))
		}
		c.allAllocated = source.Allocated
	}
	result, status := p.PreFilterOn(ctx, state, pod, source)
	// PostFilter misses nothing by this. Upstream's Filter marks an allocated claim for release
	// only on a node where it can allocate the others.
	c.checksDevices = status.IsSuccess() && len(c.snapshot.GPUPools()) > 0
	return result, status
}

// needsAllDevices reports whether the pod's devices cannot be allocated one node at a time.
// Upstream's PostFilter reads what its Filter has left in the cycle's one state.
func (p *devicesPlugin) needsAllDevices(c *cycle) bool {
	return c.mayAllocate() && (c.request.HasAllocatedClaim() || !p.upstream.ObservesAllAllocations())
}

func (c *cycle) mayAllocate() bool { return c.request.HasUnallocatedClaim() || len(c.extended) > 0 }

// devicesOn returns the devices that a node can draw on.
func (c *cycle) devicesOn(node *clusterstate.Node) DeviceSource {
	return DeviceSource{Slices: c.snapshot.SlicesFor(node, c.request.Expander()), Allocated: c.allocatedFor(node)}
}

func (c *cycle) allocatedFor(node *clusterstate.Node) *structured.AllocatedState {
	if c.allAllocated != nil {
		return c.allAllocated
	}
	return c.snapshot.AllocatedFor(node)
}

func statusNoDevices() *fwk.Status {
	return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonNoDevices)
}

// Filter is upstream's, made to follow the plan, and skipped on nodes that plainly lack the devices.
// It also holds a pod that needs NVLink to a linked set, and lets admin access reach GPUs in use.
func (p *devicesPlugin) Filter(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo,
) *fwk.Status {
	c := readCycle(state)
	if c == nil || c.reserved {
		return p.DRAPlugin.Filter(ctx, state, pod, info)
	}
	node, plan := c.planOn(ctx, info)
	if c.checksDevices && plan.Reason == placement.ClaimsUnsatisfiable {
		return statusNoDevices()
	}
	allocates := c.request.HasUnallocatedClaim() || c.extended.needDRAOn(info)
	var status *fwk.Status
	if !allocates || c.allAllocated != nil {
		status = p.DRAPlugin.Filter(ctx, state, pod, info)
	}
	// With all devices, upstream has answered for most pods. Reserve then allocates by the plan.
	isAnswered := c.allAllocated != nil && !c.request.NeedsAdminAccess(ctx, node) &&
		(!status.IsSuccess() || !c.request.NeedsNVLink())
	if allocates && !isAnswered {
		_, status = p.allocate(ctx, state, pod, info, node, &plan)
	}
	switch {
	case !status.IsSuccess():
		return status
	case c.extended.needDRAOn(info) && !p.features.ExtendedResourcesForced && lacksExtendedResources(info.Node()):
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonOldKubelet)
	case c.request.NeedsNVLink() && plan.UsesDRA && !plan.HasGPUs():
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnlinked)
	}
	return nil
}

// Score is upstream's, which ranks the alternatives that Filter has allocated on the node.
func (p *devicesPlugin) Score(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo,
) (int64, *fwk.Status) {
	if c := readCycle(state); c != nil && c.request.HasAlternatives() && c.mayAllocate() && c.allAllocated == nil {
		node, plan := c.planOn(ctx, info)
		if allocation, status := p.allocate(ctx, state, pod, info, node, &plan); status.IsSuccess() {
			state = state.Clone()
			p.UseAllocation(state, allocation)
		}
	}
	return p.DRAPlugin.Score(ctx, state, pod, info)
}

// Reserve is upstream's, with the allocation that follows the plan.
func (p *devicesPlugin) Reserve(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string,
) *fwk.Status {
	if c := readCycle(state); c != nil && c.isLatest() && !c.reserved {
		c.reserved = true
		// The node's state is from before the pod was assumed on it.
		if n := c.node(nodeName); n != nil && c.mayAllocate() {
			allocation, status := p.allocate(ctx, state, pod, n.info, n.Node, c.planOf(n))
			if !status.IsSuccess() {
				return fwk.AsStatus(fmt.Errorf("allocating devices: %w", status.AsError()))
			}
			// The allocator was shown only the attributes that the classes read when the cycle began.
			if !c.classVersions.Equal(c.planner.objects.classVersions()) {
				return fwk.AsStatus(errClassChanged)
			}
			p.UseAllocation(state, allocation)
		}
		c.allocations.Clear()
	}
	return p.DRAPlugin.Reserve(ctx, state, pod, nodeName)
}

// Unreserve is upstream's, and then wakes the pods that found the devices taken. No
// API event says that a pending allocation was given up.
func (p *devicesPlugin) Unreserve(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string) {
	p.DRAPlugin.Unreserve(ctx, state, pod, nodeName)
	c := readCycle(state)
	hadClaims := len(pod.Spec.ResourceClaims) > 0 || c != nil && len(c.extended) > 0
	// No other pod has seen what a gang undoes within its cycle.
	if hadClaims && !state.IsPodGroupSchedulingCycle() {
		p.WakeWaitingPods(klog.FromContext(ctx))
	}
}

// allocate runs upstream's allocator on one node, once in a cycle.
func (p *devicesPlugin) allocate(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
	info fwk.NodeInfo, node *clusterstate.Node, plan *placement.Plan,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	known, _ := c.allocations.Load(node) // Nil when absent.
	if allocation, ok := known.(fwk.StateData); ok {
		return allocation, nil
	}
	// If a pod has a claim of its own, upstream makes another for its limits even where
	// device plugins serve them all. That claim is empty, and fails every binding.
	if len(c.extended) > 0 && len(pod.Spec.ResourceClaims) > 0 && !c.extended.needDRAOn(info) {
		pod = c.extended.removeFrom(pod)
	}
	allocate := p.allocateByPlan
	if c.request.NeedsAdminAccess(ctx, node) {
		allocate = p.allocateWithAdminAccess
	}
	allocation, status := allocate(ctx, state, pod, info, node, plan)
	if status.IsSuccess() {
		c.allocations.Store(node, allocation)
	}
	return allocation, status
}

// allocateByPlan takes the first devices that fit only if upstream's allocator refuses the plan's.
func (p *devicesPlugin) allocateByPlan(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
	info fwk.NodeInfo, node *clusterstate.Node, plan *placement.Plan,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	if !plan.Allocates() {
		return p.Allocate(ctx, state, pod, info, c.devicesOn(node))
	}
	start := time.Now()
	steered, refusal := p.steer(ctx, state, pod, info, node, plan)
	// An alternative for all devices that breaks a constraint is an error in some orders only.
	tryAgain := refusal.IsRejected() || !refusal.IsSuccess() && c.request.HasAlternatives()
	if !tryAgain {
		observeCall(callSteer, start, refusal.AsError())
		return steered, refusal
	}
	allocation, status := p.Allocate(ctx, state, pod, info, c.devicesOn(node))
	if !status.IsSuccess() {
		return nil, status // The node is infeasible, as for another driver's devices.
	}
	observeCall(callSteer, start, refusal.AsError())
	if c.request.NeedsNVLink() {
		return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnlinked)
	}
	klog.FromContext(ctx).V(2).Info("Taking the first devices that fit",
		"pod", klog.KObj(pod), "node", node.Name, "reason", refusal.Message())
	return allocation, nil
}

// steer allocates from one node's devices, best first.
func (p *devicesPlugin) steer(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
	info fwk.NodeInfo, node *clusterstate.Node, plan *placement.Plan,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	ordered, ok := c.request.OrderedSlices(node, plan)
	if !ok {
		return nil, fwk.NewStatus(fwk.Unschedulable, reasonNotSteerable)
	}
	source := DeviceSource{Slices: ordered, Allocated: c.allocatedFor(node)}
	for name, spec := range c.planner.resolver.PinnedSpecs(pod, plan) {
		claim, err := p.manager.ResourceClaims().Get(pod.Namespace, name)
		if err != nil {
			return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, err.Error())
		}
		source.Overrides = append(source.Overrides, ClaimOverride{claim, spec})
	}
	return p.Allocate(ctx, state, pod, info, source)
}

// allocateWithAdminAccess is allocateByPlan for a pod that asks for admin access to the node's devices.
func (p *devicesPlugin) allocateWithAdminAccess(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
	info fwk.NodeInfo, node *clusterstate.Node, plan *placement.Plan,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	source := c.devicesOn(node)
	source.Slices, source.Allocated = c.request.SlicesForAdminAccess(node, plan, source.Allocated)
	for name := range c.request.AdminClaims() {
		claim, err := p.manager.ResourceClaims().Get(pod.Namespace, name)
		if err != nil {
			return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, err.Error())
		}
		spec := c.request.ClaimForAdminAccess(ctx, node, claim).Spec
		source.Overrides = append(source.Overrides, ClaimOverride{claim, spec})
	}
	return p.Allocate(ctx, state, pod, info, source)
}
