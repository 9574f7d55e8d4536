package upstreamhooks

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/framework"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/scorer"
)

// bindingProfile wraps a profile for the binding cycle.
type bindingProfile struct {
	framework.Framework
	// otherPreBinds names the PreBind plugins other than ours for DRA.
	otherPreBinds []string
}

func wrapBindings(sched *scheduler.Scheduler) {
	for name, upstream := range sched.Profiles {
		profile := &bindingProfile{Framework: upstream}
		for _, plugin := range upstream.ListPlugins().PreBind.Enabled {
			if plugin.Name != scorer.DynamicResourcesName {
				profile.otherPreBinds = append(profile.otherPreBinds, plugin.Name)
			}
		}
		sched.Profiles[name] = profile
	}
}

// RunPreBindPreFlights reports Skip if PreBind has only to store the pod's claims. PreBind runs all the same.
//
// Upstream otherwise first writes the node to the pod's status, to tell autoscalers of a pod that may be
// long in binding. For one that is bound two writes later, that only adds the costliest of its writes.
func (p *bindingProfile) RunPreBindPreFlights(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string,
) *fwk.Status {
	status := p.Framework.RunPreBindPreFlights(ctx, state, pod, nodeName)
	if status.IsSuccess() && state.GetSkipPreBindPlugins().HasAll(p.otherPreBinds...) && p.claimsBindAtOnce(state, pod) {
		return fwk.NewStatus(fwk.Skip)
	}
	return status
}

// claimsBindAtOnce is false for a pod with only a claim for its limits, whose devices are not known here.
func (p *bindingProfile) claimsBindAtOnce(state fwk.CycleState, pod *corev1.Pod) bool {
	names := schema.ClaimNames(pod)
	return len(names) > 0 && len(readGangClaims(state)) == 0 && !slices.ContainsFunc(names, func(name string) bool {
		return mayWaitForDevices(p.SharedDRAManager().ResourceClaims(), pod.Namespace, name)
	})
}

func mayWaitForDevices(claims fwk.ResourceClaimTracker, namespace, name string) bool {
	claim, err := claims.Get(namespace, name)
	if err != nil {
		return true
	}
	allocation := claim.Status.Allocation
	if allocation == nil {
		allocation = claims.GetPendingAllocation(claim.UID)
	}
	hasConditions := func(result resourceapi.DeviceRequestAllocationResult) bool { return len(result.BindingConditions) > 0 }
	return allocation == nil || slices.ContainsFunc(allocation.Devices.Results, hasConditions)
}
