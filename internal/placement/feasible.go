package placement

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// allocatorTimeout is how long kube-scheduler lets the allocator search on one node by default.
const allocatorTimeout = 10 * time.Second

// AllFeatures is for a program that does not know the cluster's feature gates. An API server
// stores no field of a feature that is off, so assuming that all are on changes no answer.
var AllFeatures = cel.Features{EnableConsumableCapacity: true, EnableListTypeAttributes: true}

var allAllocatorFeatures = structured.Features{
	AdminAccess: true, CompatibilityGroups: true, ConsumableCapacity: true, DerivedAttributes: true,
	DeviceBindingAndStatus: true, DeviceTaints: true, FractionalCapacityRange: true, ListTypeAttributes: true,
	OptionalNodeOperations: true, PartitionableDevices: true, PrioritizedList: true,
}

// Feasible reports whether a node has room for a pod, as both the plan and Kubernetes' own
// allocator say. The request must be the pod's, and the node may be a what-if version. It
// checks neither the node's labels and taints, nor other pods' affinity. An error is the allocator's.
func (rs *Resolver) Feasible(ctx context.Context, pod *corev1.Pod, r *Request, n *clusterstate.Node) (bool, error) {
	plan := r.Plan(ctx, n, Strategy{})
	// The scheduler refuses a pod that needs NVLink wherever it has no plan for it.
	undecided := plan.Reason == NoPlacementFound && plan.UsesDRA && !r.nvlink
	if plan.Reason != Fits && !undecided || len(r.Insufficient(n)) > 0 {
		return false, plan.Err
	}

	var claims []*resourceapi.ResourceClaim
	for claim := range ClaimsOf(pod, rs.objects) {
		if claim.Status.Allocation == nil {
			claims = append(claims, r.ClaimForAdminAccess(ctx, n, claim))
		} else if selector := claim.Status.Allocation.NodeSelector; selector != nil {
			if matches, err := nodeaffinity.NewLazyErrorNodeSelector(selector).Match(n.Object); !matches {
				return false, err
			}
		}
	}
	if claim := rs.claimForLimits(r, n); claim != nil {
		claims = append(claims, claim)
	}
	if len(claims) == 0 {
		return true, nil
	}

	published, allocated := rs.Snapshot.AllocatorInput(n, r.Expander())
	if r.NeedsAdminAccess(ctx, n) {
		rewritten, allocated := r.SlicesForAdminAccess(n, &plan, allocated)
		return rs.allocates(ctx, n, claims, rewritten, allocated)
	}
	// As in the scheduler, the published order is the last resort. It can succeed where the plan's does
	// not, since the allocator gives up as soon as a request for all devices breaks a constraint.
	if ordered, ok := r.OrderedSlices(n, &plan); ok {
		fits, err := rs.allocates(ctx, n, withSpecs(claims, rs.PinnedSpecs(pod, &plan)), ordered, allocated)
		if fits || r.nvlink {
			return fits, err
		}
	}
	return rs.allocates(ctx, n, claims, published, allocated)
}

// allocates asks Kubernetes' allocator.
func (rs *Resolver) allocates(
	ctx context.Context, n *clusterstate.Node, claims []*resourceapi.ResourceClaim,
	slices []*resourceapi.ResourceSlice, allocated *structured.AllocatedState,
) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, allocatorTimeout)
	defer cancel()
	classes := classLister{rs.objects}
	upstream, err := structured.NewAllocator(ctx, allAllocatorFeatures, *allocated, classes, slices, rs.celCache)
	if err != nil {
		return false, err
	}
	results, err := upstream.Allocate(ctx, n.Object, claims)
	return len(results) == len(claims), err
}

// withSpecs returns the claims, with copies in place of those that have a new spec under their name.
func withSpecs(
	claims []*resourceapi.ResourceClaim, specs map[string]resourceapi.ResourceClaimSpec,
) []*resourceapi.ResourceClaim {
	replaced := make([]*resourceapi.ResourceClaim, len(claims))
	for i, claim := range claims {
		replaced[i] = claim
		if spec, has := specs[claim.Name]; has {
			replaced[i] = &resourceapi.ResourceClaim{ObjectMeta: claim.ObjectMeta, Spec: spec}
		}
	}
	return replaced
}

// claimForLimits returns the claim that a scheduler would make for the limits that DRA serves on a node, or nil.
func (rs *Resolver) claimForLimits(r *Request, n *clusterstate.Node) *resourceapi.ResourceClaim {
	var requests []resourceapi.DeviceRequest
	for i := range r.limits {
		l := &r.limits[i]
		if !l.isServedByDRA(n) {
			continue
		}
		for _, count := range l.viaDRA.counts {
			requests = append(requests, resourceapi.DeviceRequest{
				Name: fmt.Sprint("limit-", len(requests)),
				Exactly: &resourceapi.ExactDeviceRequest{
					DeviceClassName: rs.objects.ClassOfResource(l.Name).Name,
					AllocationMode:  resourceapi.DeviceAllocationModeExactCount,
					Count:           int64(count),
				},
			})
		}
	}
	if len(requests) == 0 {
		return nil
	}
	claim := &resourceapi.ResourceClaim{}
	claim.Spec.Devices.Requests = requests
	return claim
}

// classLister serves Kubernetes' allocator, which only ever gets classes by name.
type classLister struct{ objects Objects }

func (classLister) List() ([]*resourceapi.DeviceClass, error) { return nil, errors.ErrUnsupported }

func (l classLister) Get(name string) (*resourceapi.DeviceClass, error) {
	if class := l.objects.Class(name); class != nil {
		return class, nil
	}
	return nil, fmt.Errorf("the DeviceClass %s does not exist", name)
}
