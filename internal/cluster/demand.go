package cluster

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// Objects finds what a pod refers to. Each method returns nil for what does not
// exist.
type Objects interface {
	// Claim includes an allocation that is not yet stored in the API.
	Claim(namespace, name string) *resourceapi.ResourceClaim
	Class(name string) *resourceapi.DeviceClass
	// ClassOfResource returns the class that serves an extended resource.
	ClassOfResource(name corev1.ResourceName) *resourceapi.DeviceClass
}

// Demand is what a pod asks for.
type Demand struct {
	cpu, memory int64
	nvlink      bool
	// models has the GPU models that the pod's node selectors allow, or nil.
	models []string
	limits []limitDemand
	claims []claimDemand
	// admin is indexed by the claim's name. No plan has these requests, as they take nothing.
	admin map[string][]adminRequest
	// roaming is the inventory's, as the demand was made.
	roaming *pool
	// fault is about a claim that had to be left out.
	fault error
}

type limitDemand struct {
	limit
	// viaDRA is the request that stands for the limit on a node whose device
	// plugin does not offer it. It is nil if no class serves the resource.
	viaDRA *deviceRequest
}

type claimDemand struct {
	requests []claimRequest
	// matching has the claim's matchAttribute constraints.
	matching []resourceapi.DeviceConstraint
	// allocated is set once the claim has its devices, and held names ours.
	allocated bool
	held      []string
	// node is the one that those are on.
	node string
}

// claimRequest has one request's alternatives, most wanted first.
type claimRequest []deviceRequest

type deviceRequest struct {
	// name is "request" or "request/alternative".
	name     string
	selector *selector
	// parts splits the count among the requests or containers that were merged
	// into this one. It is empty for a request for all matching devices.
	parts       []int
	memoryBytes int64
	// minimums has the other capacities that the request names.
	minimums    map[resourceapi.QualifiedName]resource.Quantity
	tolerations []resourceapi.DeviceToleration
	// roams is set if devices that belong to no node could serve the request.
	roams bool
}

func (r *deviceRequest) count() int {
	sum := 0
	for _, part := range r.parts {
		sum += part
	}
	return sum
}

// Demand reads what a pod asks for. It leaves out claims and classes that do
// not exist, which Kubernetes itself reports.
func (inv *Inventory) Demand(ctx context.Context, pod *corev1.Pod, objects Objects) *Demand {
	d := &Demand{models: selectedModels(pod), roaming: inv.roaming}
	d.cpu, d.memory = cpuAndMemory(pod)
	d.nvlink, _ = NeedsNVLink(pod) // A bad value asks for nothing.

	for _, l := range podLimits(pod, func(name corev1.ResourceName) bool {
		return isNVIDIAResource(name) || objects.ClassOfResource(name) != nil
	}) {
		demand := limitDemand{limit: l}
		if class := objects.ClassOfResource(l.name); class != nil {
			demand.viaDRA = new(inv.deviceRequest(ctx, class, resourceapi.DeviceSubRequest{}))
			demand.viaDRA.parts = l.parts()
		}
		d.limits = append(d.limits, demand)
	}
	for claim := range claimsOf(pod, objects) {
		if err := inv.checkClaim(ctx, claim, objects); err != nil {
			d.fault = err
			continue
		}
		d.claims = append(d.claims, inv.claimDemand(ctx, claim, objects))
		if requests := inv.adminRequests(ctx, claim, objects); len(requests) > 0 {
			if d.admin == nil {
				d.admin = map[string][]adminRequest{}
			}
			d.admin[claim.Name] = requests
		}
	}
	return d
}

// claimsOf yields those of a pod's claims that exist.
func claimsOf(pod *corev1.Pod, objects Objects) iter.Seq[*resourceapi.ResourceClaim] {
	return func(yield func(*resourceapi.ResourceClaim) bool) {
		for _, name := range schema.ClaimNames(pod) {
			if claim := objects.Claim(pod.Namespace, name); claim != nil && !yield(claim) {
				return
			}
		}
	}
}

// Fault returns what is wrong with a claim of the pod, which no allocator should
// then be given.
func (d *Demand) Fault() error { return d.fault }

// parts lists the requests that Kubernetes makes of a limit: what only init
// containers need, then each lasting container's.
func (l *limit) parts() []int {
	var parts []int
	if extra := l.total - l.lasting(); extra > 0 {
		parts = append(parts, extra)
	}
	for _, container := range l.containers {
		if !container.brief {
			parts = append(parts, container.count)
		}
	}
	return parts
}

func (inv *Inventory) claimDemand(ctx context.Context, claim *resourceapi.ResourceClaim, objects Objects) claimDemand {
	c := claimDemand{allocated: claim.Status.Allocation != nil}
	if c.allocated {
		for _, result := range claim.Status.Allocation.Devices.Results {
			if result.Driver == schema.DriverName && !ptr.Deref(result.AdminAccess, false) {
				c.held, c.node = append(c.held, result.Device), result.Pool
			}
		}
	}
	for _, constraint := range claim.Spec.Devices.Constraints {
		if constraint.MatchAttribute != nil {
			c.matching = append(c.matching, constraint)
		}
	}
	for _, request := range claim.Spec.Devices.Requests {
		if isAdmin(request) {
			continue
		}
		var options claimRequest
		for _, option := range alternatives(request) {
			if class := objects.Class(option.DeviceClassName); class != nil {
				options = append(options, inv.deviceRequest(ctx, class, option))
			}
		}
		if len(options) > 0 {
			c.requests = append(c.requests, options)
		}
	}
	return c
}

func isAdmin(request resourceapi.DeviceRequest) bool {
	return request.Exactly != nil && ptr.Deref(request.Exactly.AdminAccess, false)
}

// alternatives gives both forms of a request one form, with names in full.
func alternatives(request resourceapi.DeviceRequest) []resourceapi.DeviceSubRequest {
	if r := request.Exactly; r != nil {
		return []resourceapi.DeviceSubRequest{{
			Name: request.Name, DeviceClassName: r.DeviceClassName, Selectors: r.Selectors,
			AllocationMode: r.AllocationMode, Count: r.Count, Tolerations: r.Tolerations, Capacity: r.Capacity,
		}}
	}
	options := slices.Clone(request.FirstAvailable)
	for i := range options {
		options[i].Name = resourceclaim.CreateSubRequestRef(request.Name, options[i].Name)
	}
	return options
}

func (inv *Inventory) deviceRequest(ctx context.Context, class *resourceapi.DeviceClass, api resourceapi.DeviceSubRequest) deviceRequest {
	r := deviceRequest{name: api.Name, selector: inv.selector(class, api.Selectors), tolerations: api.Tolerations}
	if api.AllocationMode != resourceapi.DeviceAllocationModeAll {
		r.parts = []int{int(min(max(api.Count, 1), resourceapi.AllocationResultsMaxSize))}
	}
	if api.Capacity != nil {
		memory := api.Capacity.Requests[schema.CapacityMemory]
		if r.memoryBytes = exclusive; memory.CmpInt64(exclusive) < 0 {
			r.memoryBytes = max(memory.Value(), 0)
		}
		r.minimums = maps.Clone(api.Capacity.Requests)
		delete(r.minimums, schema.CapacityMemory)
	}
	roaming := inv.roaming.match(ctx, r.selector)
	r.roams = roaming.other || roaming.failed
	return r
}

// Equal reports whether two demands get the same plan on every node.
func (d *Demand) Equal(other *Demand) bool {
	return other != nil && d.roaming == other.roaming && reflect.DeepEqual(d, other)
}

// NVLink reports whether the pod's GPUs must be NVLinked.
func (d *Demand) NVLink() bool { return d.nvlink }

// HasAlternatives reports whether a claim ranks several kinds of device.
func (d *Demand) HasAlternatives() bool {
	return slices.ContainsFunc(d.claims, func(c claimDemand) bool {
		return slices.ContainsFunc(c.requests, func(r claimRequest) bool { return len(r) > 1 })
	})
}

// HasAllocatedClaim reports whether a claim already has its devices.
func (d *Demand) HasAllocatedClaim() bool {
	return slices.ContainsFunc(d.claims, func(c claimDemand) bool { return c.allocated })
}

// NeedsNVLink reads a pod's gpupack.io/links annotation.
func NeedsNVLink(pod *corev1.Pod) (bool, error) {
	value, set := pod.Annotations[schema.AnnotationLinks]
	if set && !strings.EqualFold(strings.TrimSpace(value), schema.LinksNVLink) {
		return false, fmt.Errorf("unknown value %.64q: want %s", value, schema.LinksNVLink)
	}
	return set, nil
}

// Shape returns the demand in the terms of an allocator.Mix. It returns false
// for a pod that wants devices other than whole or shared GPUs.
func (inv *Inventory) Shape(ctx context.Context, d *Demand) (*allocator.Request, bool) {
	shape := &allocator.Request{CPU: d.cpu, Memory: d.memory, Models: d.models}
	for _, l := range d.limits {
		if l.name != schema.ResourceGPU {
			return nil, false
		}
		shape.GPUs = append(shape.GPUs, l.total)
	}
	for _, claim := range d.claims {
		for _, request := range claim.requests {
			first := &request[0]
			models := inv.modelsMatching(ctx, first.selector)
			if len(models) == 0 || len(first.parts) == 0 {
				return nil, false
			}
			if len(models) < len(inv.samples) {
				shape.Models = models
			}
			shape.GPUs, shape.ShareBytes = append(shape.GPUs, first.count()), first.memoryBytes
		}
	}
	return shape, true
}

func (inv *Inventory) modelsMatching(ctx context.Context, s *selector) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(inv.samples)), func(model string) bool {
		ok, _ := s.matches(ctx, schema.DriverName, inv.samples[model]) // False on an error.
		return !ok
	})
}

// selectedModels returns the products that a pod's node selectors name, or nil
// if they allow any.
func selectedModels(pod *corev1.Pod) []string {
	if model, ok := pod.Spec.NodeSelector[labelProduct]; ok {
		return []string{model}
	}
	affinity := pod.Spec.Affinity
	if affinity == nil || affinity.NodeAffinity == nil || affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return nil
	}
	var models []string
	for _, term := range affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
		i := slices.IndexFunc(term.MatchExpressions, func(r corev1.NodeSelectorRequirement) bool {
			return r.Key == labelProduct && r.Operator == corev1.NodeSelectorOpIn
		})
		if i < 0 {
			return nil
		}
		models = append(models, term.MatchExpressions[i].Values...)
	}
	return models
}
