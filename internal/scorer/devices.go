package scorer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
	configv1 "k8s.io/kube-scheduler/config/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler/apis/config"
	stockv1 "k8s.io/kubernetes/pkg/scheduler/apis/config/v1"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/dynamicresources"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/feature"

	"github.com/gpupack/gpupack/internal/cluster"
)

const (
	// stockStateKey is where the stock plugin keeps its cycle state.
	stockStateKey   fwk.StateKey = dynamicresources.Name
	devicesStateKey fwk.StateKey = devicesName
	// reasonNoDevices is the stock plugin's wording.
	reasonNoDevices = "cannot allocate all claims"
)

var errNotSteerable = errors.New("the node's devices have no order for this pod")

// devicesPlugin is the stock DynamicResources plugin, made to take the devices
// of the pod's plan rather than the first that fit.
type devicesPlugin struct {
	*dynamicresources.DynamicResources
	client   kubernetes.Interface
	features feature.Features
	// trustsKubelets is set if the operator has turned DRAExtendedResource on by
	// name, and so says that old kubelets have it too.
	trustsKubelets bool

	manager *steeredManager
	// mutex guards the manager's source, as Filter runs in parallel.
	mutex sync.Mutex
}

// devicesState is what PreFilter has found out about the pod.
type devicesState struct {
	extended extendedResources
	// inFlight has the claims that an earlier member of the pod's gang has allocated.
	inFlight []*resourceapi.ResourceClaim
}

// Clone shares the state, as the stock plugin's does.
func (s devicesState) Clone() fwk.StateData { return s }

func readDevicesState(state fwk.CycleState) devicesState {
	data, _ := state.Read(devicesStateKey) // Nil when absent.
	s, _ := data.(devicesState)
	return s
}

func (p *plugins) newDevices(ctx context.Context, object runtime.Object, handle fwk.Handle) (fwk.Plugin, error) {
	var versioned configv1.DynamicResourcesArgs
	if object != nil {
		if err := decodeArgs(object, &versioned); err != nil {
			return nil, err
		}
	}
	stockv1.SetDefaults_DynamicResourcesArgs(&versioned)
	args := &config.DynamicResourcesArgs{FilterTimeout: versioned.FilterTimeout, BindingTimeout: versioned.BindingTimeout}

	enabled := feature.NewSchedulerFeaturesFromGates(utilfeature.DefaultFeatureGate)
	manager := &steeredManager{SharedDRAManager: handle.SharedDRAManager(), index: p.allocations}
	plugin, err := dynamicresources.New(ctx, args, steeredHandle{handle, manager}, enabled)
	if err != nil {
		return nil, err
	}
	stock, ok := plugin.(*dynamicresources.DynamicResources)
	if !ok {
		return nil, fmt.Errorf("the stock plugin has the unexpected type %T", plugin)
	}
	return &devicesPlugin{
		DynamicResources: stock, client: handle.ClientSet(), features: enabled, manager: manager,
		trustsKubelets: utilfeature.DefaultMutableFeatureGate.ExplicitlySet(features.DRAExtendedResource),
	}, nil
}

func (*devicesPlugin) Name() string { return devicesName }

func (p *devicesPlugin) EventsToRegister(ctx context.Context) ([]fwk.ClusterEventWithHint, error) {
	events, err := p.DynamicResources.EventsToRegister(ctx)
	return append(events, linksAnnotationEvent, kubeletUpgradeEvent), err
}

// PreFilter is the stock one, on the slices and allocations that the cycle has planned with.
func (p *devicesPlugin) PreFilter(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodes []fwk.NodeInfo) (*fwk.PreFilterResult, *fwk.Status) {
	c := readCycle(state)
	if c == nil || c.view.dra.manager == nil {
		return p.DynamicResources.PreFilter(ctx, state, pod, nodes)
	}
	own := devicesState{extended: extendedResourcesOf(pod, p.manager.DeviceClassResolver())}
	if state.IsPodGroupSchedulingCycle() {
		own.inFlight = claimsInFlight(p.manager.tracker(), pod)
	}
	state.Write(devicesStateKey, own)
	return p.preFilterOn(ctx, state, pod, sourceOf(state))
}

// sourceOf returns the whole cluster as a source.
func sourceOf(state fwk.CycleState) *deviceSource {
	dra := readCycle(state).view.dra
	return &deviceSource{dra.slices, dra.allocated, slices.Clip(readDevicesState(state).inFlight)}
}

func (p *devicesPlugin) preFilterOn(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, source *deviceSource) (*fwk.PreFilterResult, *fwk.Status) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.manager.source.Store(source)
	defer p.manager.source.Store(nil)
	return p.DynamicResources.PreFilter(ctx, state, pod, nil)
}

// Filter is the stock one, spared the nodes that plainly lack the devices. It also
// holds a pod that needs NVLink to a linked set, and lets admin access reach GPUs in use.
func (p *devicesPlugin) Filter(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo) *fwk.Status {
	c := readCycle(state)
	if c == nil || !c.isLatest() {
		return p.DynamicResources.Filter(ctx, state, pod, info)
	}
	node, plan := c.plan(ctx, info)
	// The stock Filter also notes allocated claims that PostFilter could free.
	if plan.Verdict == cluster.NoDevices && c.view.dra.inventory.HasGPUs() && !c.demand.HasAllocatedClaim() {
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonNoDevices)
	}
	status := p.DynamicResources.Filter(ctx, state, pod, info)
	admin := node.ServesAdminAccess(ctx, c.demand)
	if admin {
		_, status = p.allocateWithAdminAccess(ctx, state, pod, info, node, &plan)
	}
	switch {
	case !status.IsSuccess():
		return status
	case readDevicesState(state).extended.needDRAOn(info) && !p.trustsKubelets && lacksExtendedResources(info.Node()):
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonOldKubelet)
	case !c.demand.NVLink() || !plan.UsesDRA:
		return nil
	case !plan.Placed():
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnlinked)
	case plan.Allocates() && !admin:
		if _, err := p.steer(ctx, state, pod, info, node, &plan); err != nil {
			return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnlinked)
		}
	}
	return nil
}

// Reserve allocates on the winning node once more, now by the plan.
func (p *devicesPlugin) Reserve(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string) *fwk.Status {
	if c := readCycle(state); c != nil && c.isLatest() {
		c.steered = true
		// The entry is from before the pod was assumed on the node.
		if e := c.view.byName[nodeName]; e != nil {
			stock, err := p.reallocate(ctx, state, pod, e)
			if err != nil {
				return fwk.AsStatus(err)
			}
			if stock != nil {
				state.Write(stockStateKey, stock)
			}
		}
	}
	return p.DynamicResources.Reserve(ctx, state, pod, nodeName)
}

// Unreserve is the stock one, and then wakes the pods that found the devices taken.
// No event of the API says that an allocation has gone out of flight.
func (p *devicesPlugin) Unreserve(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string) {
	logger, own := klog.FromContext(ctx), readDevicesState(state)
	countAsUser(logger, p.manager.tracker(), own.inFlight)
	p.DynamicResources.Unreserve(ctx, state, pod, nodeName)
	// No other pod has seen what a gang undoes within its cycle.
	if len(pod.Spec.ResourceClaims)+len(own.extended) > 0 && !state.IsPodGroupSchedulingCycle() {
		p.manager.index.wakeWaitingPods(logger)
	}
}

// reallocate returns the stock plugin's state to bind the pod with, or nil if the
// one that Filter left will do.
func (p *devicesPlugin) reallocate(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, e *entry) (fwk.StateData, error) {
	demand, extended := readCycle(state).demand, readDevicesState(state).extended
	// Beside a claim of the pod's own, the stock plugin makes one for the limits even
	// where device plugins serve them all. That one is empty, and fails every binding.
	hideLimits := len(extended) > 0 && len(pod.Spec.ResourceClaims) > 0 && !extended.needDRAOn(e.info)
	if hideLimits {
		pod = extended.removeFrom(pod)
	}
	if e.host.Node.ServesAdminAccess(ctx, demand) {
		stock, status := p.allocateWithAdminAccess(ctx, state, pod, e.info, e.host.Node, &e.plan)
		return stock, status.AsError()
	}
	if e.plan.Allocates() {
		start := time.Now()
		stock, err := p.steer(ctx, state, pod, e.info, e.host.Node, &e.plan)
		observeCall(callSteer, start, err)
		switch {
		case err == nil:
			return stock, nil
		case demand.NVLink():
			return nil, fmt.Errorf("allocating NVLinked GPUs: %w", err)
		}
		klog.FromContext(ctx).V(2).Info("Taking the first devices that fit", "pod", klog.KObj(pod), "node", e.name, "reason", err)
	}
	if !hideLimits {
		return nil, nil
	}
	stock, status := p.allocate(ctx, pod, e.info, sourceOf(state))
	return stock, status.AsError()
}

// steer allocates from one node's devices, best first.
func (p *devicesPlugin) steer(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo, node *cluster.Node, plan *cluster.Plan) (fwk.StateData, error) {
	ordered, ok := node.Slices(readCycle(state).demand, plan)
	if !ok {
		return nil, errNotSteerable
	}
	source := sourceOf(state)
	source.slices = ordered
	stock, status := p.allocate(ctx, pod, info, source)
	return stock, status.AsError()
}

// allocateWithAdminAccess is steer for a pod that asks for admin access to the node's devices.
func (p *devicesPlugin) allocateWithAdminAccess(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, info fwk.NodeInfo, node *cluster.Node, plan *cluster.Plan) (fwk.StateData, *fwk.Status) {
	demand, source := readCycle(state).demand, sourceOf(state)
	source.slices, source.allocated = node.SlicesForAdminAccess(demand, plan, source.allocated)
	for name := range demand.AdminClaims() {
		claim, err := p.manager.tracker().Get(pod.Namespace, name)
		if err != nil {
			return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, err.Error())
		}
		standIn := node.ClaimForAdminAccess(ctx, demand, claim)
		source.claims = append(source.claims, standIn)
		// PreBind writes the claim back, and its spec is immutable.
		defer func() { standIn.Spec = claim.Spec }()
	}
	return p.allocate(ctx, pod, info, source)
}

// allocate runs the stock PreFilter and Filter for one node, and returns the state
// that they leave. They get a cycle state of their own, outside any gang, so as not
// to replace the gang's record of the pod.
func (p *devicesPlugin) allocate(ctx context.Context, pod *corev1.Pod, info fwk.NodeInfo, source *deviceSource) (fwk.StateData, *fwk.Status) {
	state := framework.NewCycleState()
	_, status := p.preFilterOn(ctx, state, pod, source)
	if status.IsSuccess() || status.IsSkip() {
		status = p.DynamicResources.Filter(ctx, state, pod, info)
	}
	if !status.IsSuccess() {
		return nil, status
	}
	stock, err := state.Read(stockStateKey)
	return stock, fwk.AsStatus(err)
}
