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

	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
)

const reasonNotSteerable = "the node's ResourceSlices cannot be put in the order of the pod's plan"

var errClassChanged = errors.New("a DeviceClass changed while the pod's devices were allocated")

// devicesPlugin is upstream's DynamicResources plugin, made to take the devices
// of the pod's plan rather than the first that fit.
type devicesPlugin struct {
	DRAPlugin
	upstream Upstream
	handle   fwk.Handle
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

// mayTakeDevices is also true of a pod that asks only for other drivers' devices.
func (c *cycle) mayTakeDevices() bool { return c.usesGPUs || workload.AsksForDevices(c.pod) }

// devicesOn returns the devices that a node can draw on.
func (c *cycle) devicesOn(v *nodeView) DeviceSource {
	return DeviceSource{Slices: v.snapshot.SlicesFor(v.Node, c.request.Expander()), Allocated: c.allocatedFor(v)}
}

func (c *cycle) allocatedFor(v *nodeView) *structured.AllocatedState {
	allocated := c.allAllocated
	if allocated == nil || v.snapshot != c.snapshot {
		allocated = v.snapshot.AllocatedFor(v.Node)
	}
	return v.snapshot.AllocatedIf(allocated, v.Name, v.inventory)
}

// statusNoDevices differs from upstream's in its code, which lets preemption try the node.
func statusNoDevices() *fwk.Status { return fwk.NewStatus(fwk.Unschedulable, reasonNoDevices) }

// Filter is upstream's, made to follow the plan, and skipped on nodes that plainly lack the devices.
// It also holds a pod that needs NVLink to a linked set, and lets admin access reach GPUs in use.
// Unlike upstream's, it sees the claims of victims as free, and the devices of nominated pods as taken.
func (p *devicesPlugin) Filter(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo,
) *fwk.Status {
	c := readCycle(state)
	if c == nil || c.reserved && !c.isReprieving() {
		return p.DRAPlugin.Filter(ctx, state, pod, info)
	}
	v := c.viewOf(ctx, info)
	if c.checksDevices && v.plan.Reason == placement.ClaimsUnsatisfiable {
		return statusNoDevices()
	}
	switch status := p.filterView(ctx, state, pod, info, v); {
	case status.IsRejected() && v.plan.UsesDRA && status.Message() == reasonNoDevices:
		return statusNoDevices()
	case !status.IsSuccess():
		return status
	case c.extended.needDRAOn(info) && !p.features.ExtendedResourcesForced && lacksExtendedResources(info.Node()):
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonOldKubelet)
	case c.request.NeedsNVLink() && v.plan.UsesDRA && !v.plan.HasGPUs():
		return fwk.NewStatus(fwk.Unschedulable, reasonUnlinked)
	}
	// A node with nominated pods is filtered with them, and then without.
	if earlier := c.storedView(v.Name); v.hasNominees || c.isReprieving() && (earlier == nil || !earlier.hasNominees) {
		c.toReserve.Store(v.Name, v)
	}
	return nil
}

// filterView runs upstream's Filter, its allocator on the view, or both.
func (p *devicesPlugin) filterView(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo, v *nodeView,
) *fwk.Status {
	c := readCycle(state)
	if !c.request.HasUnallocatedClaim() && !c.extended.needDRAOn(info) {
		return p.DRAPlugin.Filter(ctx, state, pod, info)
	}
	// With all devices, upstream answers for most pods. Reserve then allocates by the plan.
	if c.allAllocated != nil && !c.isReprieving() && v.inventory == c.snapshot.Inventory(v.Name) {
		status := p.DRAPlugin.Filter(ctx, state, pod, info)
		if !c.request.NeedsAdminAccess(ctx, v.Node) && (!status.IsSuccess() || !c.request.NeedsNVLink()) {
			return status
		}
	}
	key, isShared := c.allocationKeyOf(v)
	if isShared {
		if _, known := c.preemption.allocatable.Load(key); known {
			return nil
		}
	}
	_, status := p.allocate(ctx, state, pod, info, v)
	if isShared && status.IsSuccess() {
		c.preemption.allocatable.Store(key, true)
	}
	return status
}

func (c *cycle) storedView(node string) *nodeView {
	stored, _ := c.toReserve.Load(node) // Nil when absent.
	v, _ := stored.(*nodeView)
	return v
}

func (c *cycle) viewToReserve(n *nodeState) *nodeView {
	if v := c.storedView(n.name); v != nil {
		return v
	}
	// The node's state is from before the pod was assumed on it.
	return c.cachedView(n)
}

// Score is upstream's, which ranks the alternatives that Filter has allocated on the node.
func (p *devicesPlugin) Score(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo,
) (int64, *fwk.Status) {
	c := readCycle(state)
	if c != nil && c.request.HasAlternatives() && c.mayAllocate() && c.allAllocated == nil {
		v := c.storedView(info.Node().Name)
		if v == nil {
			v = c.viewOf(ctx, info)
		}
		if allocation, status := p.allocate(ctx, state, pod, info, v); status.IsSuccess() {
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
	c := readCycle(state)
	if c != nil && c.skipsReserve {
		return nil
	}
	if c != nil && (c.isLatest() && !c.reserved || c.isReprieving()) {
		c.reserved = true
		if n := c.node(nodeName); n != nil && c.mayAllocate() {
			allocation, status := p.allocate(ctx, state, pod, n.info, c.viewToReserve(n))
			if !status.IsSuccess() {
				return fwk.AsStatus(fmt.Errorf("allocating devices: %w", status.AsError()))
			}
			// The allocator was shown only the attributes that the classes read when the cycle began.
			if !c.isReprieving() && !c.classVersions.Equal(c.planner.objects.classVersions()) {
				return fwk.AsStatus(errClassChanged)
			}
			p.UseAllocation(state, allocation)
		}
		if !c.isReprieving() {
			c.allocations.Clear()
			c.toReserve.Clear()
			c.lastViews.Clear()
		}
	}
	return p.DRAPlugin.Reserve(ctx, state, pod, nodeName)
}

// Unreserve is upstream's, and then wakes the pods that found the devices taken. No
// API event says that a pending allocation was given up.
func (p *devicesPlugin) Unreserve(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string) {
	c := readCycle(state)
	if c != nil && c.skipsReserve {
		return
	}
	p.DRAPlugin.Unreserve(ctx, state, pod, nodeName)
	hadClaims := len(pod.Spec.ResourceClaims) > 0 || c != nil && len(c.extended) > 0
	// No other pod has seen what a gang undoes within its cycle.
	if hadClaims && !state.IsPodGroupSchedulingCycle() {
		p.WakeWaitingPods(klog.FromContext(ctx))
	}
}

// allocate runs upstream's allocator on one node, once in a cycle.
func (p *devicesPlugin) allocate(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo, v *nodeView,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	known, _ := c.allocations.Load(v.Node) // Nil when absent.
	if allocation, ok := known.(fwk.StateData); ok {
		return allocation, nil
	}
	// If a pod has a claim of its own, upstream makes another for its limits even where
	// device plugins serve them all. That claim is empty, and fails every binding.
	if len(c.extended) > 0 && len(pod.Spec.ResourceClaims) > 0 && !c.extended.needDRAOn(info) {
		pod = c.extended.removeFrom(pod)
	}
	allocate := p.allocateByPlan
	if c.request.NeedsAdminAccess(ctx, v.Node) {
		allocate = p.allocateWithAdminAccess
	}
	allocation, status := allocate(ctx, state, pod, info, v)
	if status.IsSuccess() {
		c.allocations.Store(v.Node, allocation)
	}
	return allocation, status
}

// allocateByPlan takes the first devices that fit only if upstream's allocator refuses the plan's.
func (p *devicesPlugin) allocateByPlan(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo, v *nodeView,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	if !v.plan.Allocates() {
		return p.Allocate(ctx, state, pod, info, c.devicesOn(v))
	}
	start := time.Now()
	steered, refusal := p.steer(ctx, state, pod, info, v)
	// An alternative for all devices that breaks a constraint is an error in some orders only.
	tryAgain := refusal.IsRejected() || !refusal.IsSuccess() && c.request.HasAlternatives()
	if !tryAgain {
		observeCall(callSteer, start, refusal.AsError())
		return steered, refusal
	}
	allocation, status := p.Allocate(ctx, state, pod, info, c.devicesOn(v))
	if !status.IsSuccess() {
		return nil, status // The node is infeasible, as for another driver's devices.
	}
	observeCall(callSteer, start, refusal.AsError())
	if c.request.NeedsNVLink() {
		return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnlinked)
	}
	klog.FromContext(ctx).V(2).Info("Taking the first devices that fit",
		"pod", klog.KObj(pod), "node", v.Name, "reason", refusal.Message())
	return allocation, nil
}

// steer allocates from one node's devices, best first.
func (p *devicesPlugin) steer(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo, v *nodeView,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	ordered, ok := c.request.OrderedSlices(v.Node, &v.plan)
	if !ok {
		return nil, fwk.NewStatus(fwk.Unschedulable, reasonNotSteerable)
	}
	source := DeviceSource{Slices: ordered, Allocated: c.allocatedFor(v)}
	for name, spec := range c.planner.resolver.PinnedSpecs(pod, &v.plan) {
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
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo, v *nodeView,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	source := c.devicesOn(v)
	source.Slices, source.Allocated = c.request.SlicesForAdminAccess(v.Node, &v.plan, source.Allocated)
	for name := range c.request.AdminClaims() {
		claim, err := p.manager.ResourceClaims().Get(pod.Namespace, name)
		if err != nil {
			return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, err.Error())
		}
		spec := c.request.ClaimForAdminAccess(ctx, v.Node, claim).Spec
		source.Overrides = append(source.Overrides, ClaimOverride{claim, spec})
	}
	return p.Allocate(ctx, state, pod, info, source)
}
