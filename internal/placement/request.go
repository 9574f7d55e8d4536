package placement

import (
	"hash/maphash"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// Request is what a pod asks for. Pods that ask for the same have equal requests.
type Request struct {
	resources workload.Requests
	nvlink    bool
	// models has the GPU models that the pod's node selectors allow, or nil.
	models []string
	// limits has the extended resources that are NVIDIA's, or that a DeviceClass serves.
	limits []limitRequest
	claims []claimRequest
	// admin is indexed by the claim's name. No plan has these requests, as they take nothing.
	admin map[string][]adminRequest
	// nonLocal is the snapshot's NonLocalPool when the request was made.
	nonLocal *clusterstate.Pool
	// invalid is the error of a claim that had to be left out, or of a share that has no claim.
	invalid error
}

type limitRequest struct {
	workload.Limit
	// viaDRA stands for the limit on a node whose device plugins do not offer the resource.
	// It is nil if no class serves it.
	viaDRA *deviceRequest
}

type claimRequest struct {
	// requests has each request's alternatives, the most wanted first.
	requests    [][]deviceRequest
	constraints []resourceapi.DeviceConstraint
	// derivesAttributes is set if a request has derived attributes. The constraints on those are left out.
	derivesAttributes bool
	// allocated is set once the claim has its devices. Those of the GPU driver are then
	// named in held, and are in the pool of that name.
	allocated bool
	held      []string
	pool      string
}

type deviceRequest struct {
	// name is "request" or "request/alternative", and empty for a limit.
	name     string
	selector *selector
	// counts has one number for each request or container that was merged into this one.
	// It is empty for a request for all matching devices.
	counts      []int
	capacities  []clusterstate.Capacity
	tolerations []resourceapi.DeviceToleration
	// nonLocal is set if devices that belong to no node could serve the request.
	nonLocal bool
}

func (r *deviceRequest) count() int {
	sum := 0
	for _, count := range r.counts {
		sum += count
	}
	return sum
}

func (r *deviceRequest) memoryBytes() int64 {
	memory, _ := clusterstate.CapacityValue(r.capacities, schema.CapacityMemory)
	return memory
}

// Invalid returns what is wrong with a claim or a share of the pod, which no allocator should then be given.
func (r *Request) Invalid() error { return r.invalid }

// Equal reports whether two requests get the same plan on every node.
func (r *Request) Equal(other *Request) bool {
	return other != nil && r.nonLocal == other.nonLocal && reflect.DeepEqual(r, other)
}

// Hash is the same for equal requests of one Resolver, and seldom for others.
func (r *Request) Hash(seed maphash.Seed) uint64 {
	var h maphash.Hash
	h.SetSeed(seed)
	maphash.WriteComparable(&h, [...]int64{r.resources.MilliCPU, r.resources.Memory})
	maphash.WriteComparable(&h, r.nvlink)
	writeEach(&h, r.resources.Other)
	writeEach(&h, r.models)
	for _, l := range r.resources.Extended {
		maphash.WriteComparable(&h, l.Name)
		writeEach(&h, l.Containers)
	}
	for _, claim := range r.claims {
		maphash.WriteComparable(&h, claim.pool)
		maphash.WriteComparable(&h, len(claim.constraints))
		writeEach(&h, claim.held)
		for _, alternatives := range claim.requests {
			for i := range alternatives {
				maphash.WriteComparable(&h, alternatives[i].name)
				maphash.WriteComparable(&h, alternatives[i].selector)
				writeEach(&h, alternatives[i].counts)
				writeEach(&h, alternatives[i].capacities)
			}
		}
	}
	return h.Sum64()
}

func writeEach[T comparable](h *maphash.Hash, values []T) {
	for _, value := range values {
		maphash.WriteComparable(h, value)
	}
}

// Resources returns what the pod takes of a node's allocatable resources.
func (r *Request) Resources() *workload.Requests { return &r.resources }

// NeedsNVLink reports whether the pod's GPUs must be NVLinked.
func (r *Request) NeedsNVLink() bool { return r.nvlink }

// HasAlternatives reports whether a claim ranks several kinds of device.
func (r *Request) HasAlternatives() bool {
	return slices.ContainsFunc(r.claims, func(c claimRequest) bool {
		return slices.ContainsFunc(c.requests, func(alternatives []deviceRequest) bool { return len(alternatives) > 1 })
	})
}

// HasAllocatedClaim reports whether a claim already has its devices.
func (r *Request) HasAllocatedClaim() bool {
	return slices.ContainsFunc(r.claims, func(c claimRequest) bool { return c.allocated })
}

// HasUnallocatedClaim reports whether a claim has yet to get its devices.
func (r *Request) HasUnallocatedClaim() bool {
	return slices.ContainsFunc(r.claims, func(c claimRequest) bool { return !c.allocated })
}

// UnallocatedLocalClaims counts the claims that will tie their pods to the node on which they are allocated.
func (r *Request) UnallocatedLocalClaims() int {
	isLocal := func(alternatives []deviceRequest) bool {
		return !slices.ContainsFunc(alternatives, func(d deviceRequest) bool { return d.nonLocal })
	}
	count := 0
	for _, claim := range r.claims {
		if !claim.allocated && slices.ContainsFunc(claim.requests, isLocal) {
			count++
		}
	}
	return count
}

// isServedByDRA reports whether a limit goes to DRA on the node, as it does where no device plugin offers it.
func (l *limitRequest) isServedByDRA(n *clusterstate.Node) bool {
	return l.viaDRA != nil && n.Resource(l.Name) == nil && workload.Count(n.Object.Status.Allocatable[l.Name]) == 0
}

// Insufficient lists the resources, apart from GPUs, of which a node has too little left for the pod.
func (r *Request) Insufficient(n *clusterstate.Node) []corev1.ResourceName {
	var names []corev1.ResourceName
	check := func(name corev1.ResourceName, value int64) {
		if value > 0 && value > n.Left(name) {
			names = append(names, name)
		}
	}
	check(corev1.ResourceCPU, r.resources.MilliCPU)
	check(corev1.ResourceMemory, r.resources.Memory)
	check(corev1.ResourcePods, 1)
	for _, other := range r.resources.Other {
		check(other.Name, other.Value)
	}
	for _, l := range r.resources.Extended {
		viaDRA := func(own limitRequest) bool { return own.Name == l.Name && own.isServedByDRA(n) }
		if !workload.IsNVIDIAResource(l.Name) && !slices.ContainsFunc(r.limits, viaDRA) {
			check(l.Name, int64(l.Total))
		}
	}
	return names
}
