package cluster

import (
	"context"
	"iter"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// PlanReplica is [Node.Plan] for a pod of a ReplicaSet or StatefulSet. If the node
// has room, the plan keeps off the GPUs of that owner's other pods.
func (n *Node) PlanReplica(ctx context.Context, d *Demand, strategy Strategy, owner types.UID, objects Objects) Plan {
	plan := n.Plan(ctx, d, strategy)
	if !plan.Placed() {
		return plan
	}
	if n.slotUse != nil {
		plan.BesideReplica = slices.ContainsFunc(d.limits, func(l limitDemand) bool {
			return n.servesSlots(l.name) && n.slotUse().besideReplica(&l.limit, owner)
		})
	}
	if !plan.Allocates() {
		return plan
	}
	taken := n.claimedBy(owner, objects)
	if plan.GPUs&taken == 0 {
		return plan
	}
	p := planner{Strategy: strategy, demand: d, free: &n.free, devices: n.devices, avoid: taken}
	if apart := p.planOn(ctx, n); apart.Placed() && apart.GPUs&taken == 0 {
		return apart
	}
	plan.BesideReplica = true
	return plan
}

// claimedBy returns the GPUs of which an owner's pods have claimed a part.
func (n *Node) claimedBy(owner types.UID, objects Objects) allocator.Set {
	var gpus allocator.Set
	for _, pod := range n.pods {
		if schema.ReplicaOwner(pod) != owner {
			continue
		}
		for _, result := range AllocatedGPUs(pod, objects) {
			if i := n.devices.pool.indexOf(result.Device); i >= 0 {
				gpus |= allocator.SetOf(n.devices.pool.devices[i].gpu)
			}
		}
	}
	return gpus
}

// AllocatedGPUs yields our driver's devices in those of a pod's claims that are allocated.
func AllocatedGPUs(pod *corev1.Pod, objects Objects) iter.Seq2[*resourceapi.ResourceClaim, *resourceapi.DeviceRequestAllocationResult] {
	return func(yield func(*resourceapi.ResourceClaim, *resourceapi.DeviceRequestAllocationResult) bool) {
		for claim := range claimsOf(pod, objects) {
			for result := range GPUResults(claim) {
				if !yield(claim, result) {
					return
				}
			}
		}
	}
}

// InUse reports whether pods hold any of the node's GPUs, or a part of one.
func (n *Node) InUse() bool { return n.inUse }
