package scorer

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
)

var errNotSteerable = errors.New("the node's ResourceSlices cannot be put in the order of the pod's plan")

// devicesPlugin is upstream's DynamicResources plugin, made to take the devices
// of the pod's plan rather than the first that fit.
type devicesPlugin struct {
	DRAPlugin
	manager  fwk.SharedDRAManager
	features Features
}

func (*devicesPlugin) Name() string { return DynamicResourcesName }

func (p *devicesPlugin) EventsToRegister(ctx context.Context) ([]fwk.ClusterEventWithHint, error) {
	events, err := p.DRAPlugin.EventsToRegister(ctx)
	return append(events, devicesEvents...), err
}

// PreFilter is upstream's, on the slices and allocations that the cycle has planned with.
func (p *devicesPlugin) PreFilter(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodes []fwk.NodeInfo,
) (*fwk.PreFilterResult, *fwk.Status) {
	c := readCycle(state)
	if c == nil || p.manager == nil {
		return p.DRAPlugin.PreFilter(ctx, state, pod, nodes)
	}
	c.extended = extendedResourcesOf(pod, p.manager.DeviceClassResolver())
	return p.PreFilterOn(ctx, state, pod, c.allDevices())
}

// allDevices returns the whole cluster as a source.
func (c *cycle) allDevices() DeviceSource {
	return DeviceSource{Slices: c.snapshot.Slices(), Allocated: c.allocated}
}

// Filter is upstream's, skipped on nodes that plainly lack the devices. It also holds a
// pod that needs NVLink to a linked set, and lets admin access reach GPUs in use.
func (p *devicesPlugin) Filter(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo,
) *fwk.Status {
	c := readCycle(state)
	if c == nil || !c.isLatest() || c.reserved {
		return p.DRAPlugin.Filter(ctx, state, pod, info)
	}
	node, plan := c.planOn(ctx, info)
	// Upstream's Filter must see a claim that is allocated, so that PostFilter can free it.
	if plan.Reason == placement.ClaimsUnsatisfiable && len(c.snapshot.GPUPools()) > 0 && !c.request.HasAllocatedClaim() {
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonNoDevices)
	}
	status := p.DRAPlugin.Filter(ctx, state, pod, info)
	admin := c.request.NeedsAdminAccess(ctx, node)
	if admin {
		_, status = p.allocateWithAdminAccess(ctx, state, pod, info, node, &plan)
	}
	switch {
	case !status.IsSuccess():
		return status
	case c.extended.needDRAOn(info) && !p.features.ExtendedResourcesForced && lacksExtendedResources(info.Node()):
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonOldKubelet)
	case !c.request.NeedsNVLink() || !plan.UsesDRA:
		return nil
	case !plan.HasGPUs():
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnlinked)
	case plan.Allocates() && !admin:
		if _, err := p.steer(ctx, state, pod, info, node, &plan); err != nil {
			return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnlinked)
		}
	}
	return nil
}

// Reserve allocates on the winning node once more, now by the plan.
func (p *devicesPlugin) Reserve(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string,
) *fwk.Status {
	if c := readCycle(state); c != nil && c.isLatest() && !c.reserved {
		c.reserved = true
		// The node's state is from before the pod was assumed on it.
		if n := c.node(nodeName); n != nil {
			allocation, err := p.reallocate(ctx, state, pod, n)
			if err != nil {
				return fwk.AsStatus(err)
			}
			if allocation != nil {
				p.UseAllocation(state, allocation)
			}
		}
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

// reallocate returns the allocation to bind the pod with, or nil if Filter's will do.
func (p *devicesPlugin) reallocate(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, n *nodeState,
) (fwk.StateData, error) {
	c := readCycle(state)
	// If a pod has a claim of its own, upstream makes another for its limits even where
	// device plugins serve them all. That claim is empty, and fails every binding.
	hideLimits := len(c.extended) > 0 && len(pod.Spec.ResourceClaims) > 0 && !c.extended.needDRAOn(n.info)
	if hideLimits {
		pod = c.extended.removeFrom(pod)
	}
	if c.request.NeedsAdminAccess(ctx, n.Node) {
		allocation, status := p.allocateWithAdminAccess(ctx, state, pod, n.info, n.Node, &n.Plan)
		return allocation, status.AsError()
	}
	if n.Plan.Allocates() {
		start := time.Now()
		allocation, err := p.steer(ctx, state, pod, n.info, n.Node, &n.Plan)
		observeCall(callSteer, start, err)
		switch {
		case err == nil:
			return allocation, nil
		case c.request.NeedsNVLink():
			return nil, fmt.Errorf("allocating NVLinked GPUs: %w", err)
		}
		klog.FromContext(ctx).V(2).Info("Taking the first devices that fit",
			"pod", klog.KObj(pod), "node", n.name, "reason", err)
	}
	if !hideLimits {
		return nil, nil
	}
	allocation, status := p.Allocate(ctx, state, pod, n.info, c.allDevices())
	return allocation, status.AsError()
}

// steer allocates from one node's devices, best first.
func (p *devicesPlugin) steer(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
	info fwk.NodeInfo, node *clusterstate.Node, plan *placement.Plan,
) (fwk.StateData, error) {
	c := readCycle(state)
	ordered, ok := c.request.OrderedSlices(node, plan)
	if !ok {
		return nil, errNotSteerable
	}
	source := c.allDevices()
	source.Slices = ordered
	allocation, status := p.Allocate(ctx, state, pod, info, source)
	return allocation, status.AsError()
}

// allocateWithAdminAccess is steer for a pod that asks for admin access to the node's devices.
func (p *devicesPlugin) allocateWithAdminAccess(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod,
	info fwk.NodeInfo, node *clusterstate.Node, plan *placement.Plan,
) (fwk.StateData, *fwk.Status) {
	c := readCycle(state)
	source := c.allDevices()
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
