package placement

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Reason says whether a pod fits a node, or what is in the way.
type Reason int

// The reasons.
const (
	// Fits means that the node has all that the pod asks for.
	Fits Reason = iota
	// InsufficientResources means that it has the GPUs, but too little of what [Request.Insufficient] lists.
	InsufficientResources
	// NotNVLinked means that it has the GPUs, but not NVLinked as the pod needs.
	NotNVLinked
	// InsufficientGPUs means that its device plugin has too few devices left for a limit.
	InsufficientGPUs
	// DevicesWithdrawn is InsufficientGPUs while the Node's allocatable has yet to follow a withdrawal.
	DevicesWithdrawn
	// TooManyReplicas means that its device plugin would fail a container for asking for more than one replica.
	TooManyReplicas
	// AgentNotServing means that Kubernetes offers the GPUs, but no agent would give them to the pod.
	AgentNotServing
	// ClaimsUnsatisfiable means that no choice of devices serves all requests, so that Kubernetes' allocator must
	// fail. The plan has no Shortage if each request by itself has enough devices.
	ClaimsUnsatisfiable
	// AllocatedElsewhere means that a claim has been allocated devices of another node.
	AllocatedElsewhere
	// InvalidClaim means that a claim is invalid, or that its selector fails on some device. The plan has the Err.
	InvalidClaim
	// NoPlacementFound means that the search gave up. Only Kubernetes' allocator can tell whether the pod fits.
	NoPlacementFound
)

var reasonNames = [...]string{
	"Fits", "InsufficientResources", "NotNVLinked", "InsufficientGPUs", "DevicesWithdrawn", "TooManyReplicas",
	"AgentNotServing", "ClaimsUnsatisfiable", "AllocatedElsewhere", "InvalidClaim", "NoPlacementFound",
}

func (r Reason) String() string { return reasonNames[r] }

// Shortage sets a limit, or a request of a claim, against a node that has too few devices for it.
type Shortage struct {
	// Resource is set for a limit, and Request for a request of a claim.
	Resource corev1.ResourceName
	Request  string
	// Needed counts devices. Matching counts those of the node that are of the right kind,
	// healthy or not, and Free those among them that could be had now.
	Needed, Matching, Free int
	// Whole is set if each of them is an undivided GPU.
	Whole bool
	// ShareBytes is the memory that a share needs of each device. FreeBytes is what the
	// matching devices have left, and MostBytes the most on one.
	ShareBytes, FreeBytes, MostBytes int64
}

// Plan is what a pod would get on a node.
type Plan struct {
	Reason Reason
	// Shortage is set if some limit or request has too few devices. Of several, it is the
	// first for which the node has no such device at all, or else the first.
	Shortage *Shortage
	Err      error

	// Cost is set if the plan HasGPUs.
	Cost allocator.Cost
	// GPUs has those that the pod would use, wholly or in part. It leaves out a device
	// plugin's MIG devices and replicas.
	GPUs allocator.Set
	// UsesGPUs is set if the pod would get a GPU or any part of one.
	UsesGPUs bool
	// OnGPUNode is set if the pod would use none of the GPUs that the node has.
	OnGPUNode bool
	// UsesDRA is set if the pod asks for GPUs that DRA hands out here.
	UsesDRA bool
	// RepeatsDevice is set if a container would get several time-sliced replicas of one device.
	RepeatsDevice bool
	// BesideReplica is set if the pod would share a GPU with another of its ReplicaSet or
	// StatefulSet. Only [Request.PlanReplica] sets it.
	BesideReplica bool

	// claimed has the DRA devices to allocate, in the order of the requests.
	claimed []clusterstate.ClaimedDevice
	pins    []pin
}

// HasGPUs reports whether the plan has all the GPUs that the pod needs, which may be none.
func (p *Plan) HasGPUs() bool { return p.Reason <= InsufficientResources }

// Allocates reports whether the plan chooses DRA devices.
func (p *Plan) Allocates() bool { return len(p.claimed) > 0 }

// positionOf returns -1 for a device that is not among those claimed.
func positionOf(claimed []clusterstate.ClaimedDevice, d *clusterstate.Device) int {
	return slices.IndexFunc(claimed, func(c clusterstate.ClaimedDevice) bool { return c.Device == d })
}

// Compare orders the plans of one pod, the best first and those without GPUs for it last. A pod
// that needs no GPU prefers a node without any to one whose GPUs are taken, as those come free again.
func (p *Plan) Compare(other *Plan) int {
	switch {
	case p.HasGPUs() != other.HasGPUs():
		return cmp.Compare(p.Reason, other.Reason)
	case !p.HasGPUs():
		return 0
	case p.OnGPUNode == other.OnGPUNode:
		return p.Cost.Compare(other.Cost)
	case p.OnGPUNode:
		return 1
	}
	return -1
}

// Strategy is how plans are chosen. The zero value is best fit.
type Strategy struct {
	Policy allocator.Policy
	// Forecast is only for allocator.Lookahead.
	Forecast *allocator.Forecast
	// Scarcity is only for allocator.BestFit. It changes a plan's cost, and never its devices.
	Scarcity *allocator.Scarcity
}

// Plan says what the pod would get on a node. It may be called concurrently.
func (r *Request) Plan(ctx context.Context, n *clusterstate.Node, strategy Strategy) Plan {
	p := newPlanner(r, n, strategy)
	return p.runLinked(ctx)
}

// PlanReplica is [Request.Plan] for a pod of a ReplicaSet or StatefulSet. If the node has room,
// the plan keeps off the GPUs of that owner's other pods.
func (r *Request) PlanReplica(ctx context.Context, n *clusterstate.Node, strategy Strategy, owner types.UID) Plan {
	plan, taken := r.Plan(ctx, n, strategy), n.GPUsOfReplicas(owner)
	if !plan.HasGPUs() || taken == 0 {
		return plan
	}
	isTaken := func(d *clusterstate.Device) bool { return taken.Has(d.GPU) }
	plan.BesideReplica = slices.ContainsFunc(r.limits, func(l limitRequest) bool {
		resource := n.Resource(l.Name)
		return resource != nil && resource.GPUs == 0 &&
			slices.ContainsFunc(n.PredictReplicas(l.Name, l.Total, taken), isTaken)
	})
	if !plan.Allocates() || plan.GPUs&taken == 0 {
		return plan
	}
	p := newPlanner(r, n, strategy)
	p.avoid = taken
	apart := p.runLinked(ctx)
	if apart.HasGPUs() && apart.GPUs&taken == 0 && apart.Cost.LastResorts() <= plan.Cost.LastResorts() {
		return apart
	}
	plan.BesideReplica = true
	return plan
}

// Assume returns the node once the pod has been placed there by the plan.
func (r *Request) Assume(n *clusterstate.Node, pod *corev1.Pod, plan *Plan) *clusterstate.Node {
	return n.With(pod, &r.resources, plan.claimed)
}
