package upstreamhooks

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
	configv1 "k8s.io/kube-scheduler/config/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/apis/config"
	upstreamv1 "k8s.io/kubernetes/pkg/scheduler/apis/config/v1"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/dynamicresources"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/feature"

	"github.com/gpupack/gpupack/internal/scorer"
)

// upstreamStateKey is where upstream's plugin keeps its private cycle state.
const upstreamStateKey fwk.StateKey = dynamicresources.Name

// draPlugin implements [scorer.DRAPlugin].
type draPlugin struct {
	*dynamicresources.DynamicResources
	preFilter *sourcePreFilter

	hooks   *Hooks
	client  kubernetes.Interface
	manager fwk.SharedDRAManager
}

// NewDRAPlugin implements [scorer.Upstream].
func (h *Hooks) NewDRAPlugin(
	ctx context.Context, versioned *configv1.DynamicResourcesArgs, handle fwk.Handle,
) (scorer.DRAPlugin, error) {
	versioned = versioned.DeepCopy()
	upstreamv1.SetDefaults_DynamicResourcesArgs(versioned)
	args := &config.DynamicResourcesArgs{}
	if err := upstreamv1.Convert_v1_DynamicResourcesArgs_To_config_DynamicResourcesArgs(versioned, args, nil); err != nil {
		return nil, err
	}
	manager := observedManager{handle.SharedDRAManager(), h}
	plugin, err := newUpstreamDRA(ctx, args, pluginHandle{handle, manager, handle.SharedInformerFactory()})
	if err != nil {
		return nil, err
	}
	preFilter, err := newSourcePreFilter(ctx, args, handle, &h.extendedClaims)
	if err != nil {
		return nil, err
	}
	return &draPlugin{
		DynamicResources: plugin, preFilter: preFilter, hooks: h, client: handle.ClientSet(), manager: manager,
	}, nil
}

func newUpstreamDRA(
	ctx context.Context, args *config.DynamicResourcesArgs, handle fwk.Handle,
) (*dynamicresources.DynamicResources, error) {
	features := feature.NewSchedulerFeaturesFromGates(utilfeature.DefaultFeatureGate)
	plugin, err := dynamicresources.New(ctx, args, handle, features)
	if err != nil {
		return nil, err
	}
	upstream, ok := plugin.(*dynamicresources.DynamicResources)
	if !ok {
		return nil, fmt.Errorf("upstream's DRA plugin has the unexpected type %T", plugin)
	}
	return upstream, nil
}

type observedManager struct {
	fwk.SharedDRAManager
	hooks *Hooks
}

func (m observedManager) ResourceClaims() fwk.ResourceClaimTracker {
	return observedTracker{m.SharedDRAManager.ResourceClaims(), m.hooks}
}

// EventsToRegister adds the deletion of slices, which upstream does not listen for. The
// scheduler passes its queue, and so the observer, only events that some plugin registers.
func (p *draPlugin) EventsToRegister(ctx context.Context) ([]fwk.ClusterEventWithHint, error) {
	events, err := p.DynamicResources.EventsToRegister(ctx)
	return append(events, fwk.ClusterEventWithHint{
		Event:          fwk.ClusterEvent{Resource: fwk.ResourceSlice, ActionType: fwk.Delete},
		QueueingHintFn: func(klog.Logger, *corev1.Pod, any, any) (fwk.QueueingHint, error) { return fwk.QueueSkip, nil },
	}), err
}

func (p *draPlugin) PreFilterOn(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, source scorer.DeviceSource,
) (*fwk.PreFilterResult, *fwk.Status) {
	var shared gangClaims
	if state.IsPodGroupSchedulingCycle() {
		shared = pendingClaims(p.manager.ResourceClaims(), pod)
		state.Write(gangClaimsKey, shared)
	}
	return p.preFilter.run(ctx, state, pod, source, shared)
}

// Allocate runs upstream's PreFilter and Filter, and returns the state that they leave.
// They get a cycle state of their own, outside any gang, because PreFilter would
// replace the gang's record of the pod.
func (p *draPlugin) Allocate(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, node fwk.NodeInfo, source scorer.DeviceSource,
) (fwk.StateData, *fwk.Status) {
	claims := slices.Clone(readGangClaims(state))
	for _, override := range source.Overrides {
		standIn := *override.Claim
		standIn.Spec = override.Spec
		claims = append(claims, &standIn)
		// PreBind writes this object back, and a claim's spec is immutable.
		defer func() { standIn.Spec = override.Claim.Spec }()
	}
	scratch := framework.NewCycleState()
	_, status := p.preFilter.run(ctx, scratch, pod, source, claims)
	if status.IsSuccess() || status.IsSkip() {
		status = p.Filter(ctx, scratch, pod, node)
	}
	if !status.IsSuccess() {
		return nil, status
	}
	allocation, err := scratch.Read(upstreamStateKey)
	return allocation, fwk.AsStatus(err)
}

func (*draPlugin) UseAllocation(state fwk.CycleState, allocation fwk.StateData) {
	state.Write(upstreamStateKey, allocation)
}

// WakeWaitingPods sends the queue the event of an allocated claim's deletion.
func (p *draPlugin) WakeWaitingPods(logger klog.Logger) {
	event := fwk.ClusterEvent{Resource: fwk.ResourceClaim, ActionType: fwk.Delete}
	freed := &resourceapi.ResourceClaim{}
	freed.Status.Allocation = &resourceapi.AllocationResult{}
	p.hooks.requeue(logger, event, freed, nil, nil)
}
