package replay

import (
	"context"
	"fmt"
	"math"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/cel"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// This file turns a trace into API objects, and has the scheduler's code read them. Each node is
// a DRA node whose GPUs can be shared, and each pod has one claim. A trace gives shares in
// thousandths, so every GPU has 1,000 units of memory.

// resolvedTrace is a trace's nodes and pods in the scheduler's terms. Once it is made, runs share it.
type resolvedTrace struct {
	nodes []Node
	// empty has each of the nodes without pods. Equal nodes are one value, and nodes with
	// equal GPUs have one Pool, so a plan for one of them also serves the others.
	empty []*clusterstate.Node

	resolver *placement.Resolver
	objects  *claimObjects
	// requests is indexed by the text of a pod without its name.
	requests map[string]*request
}

// request is what some of a trace's pods ask for.
type request struct {
	Pod
	resolved *placement.Request
	// shape is what the policies learn from the pod.
	shape *allocator.Request
}

func resolveNodes(nodes []Node) *resolvedTrace {
	cache, poolNames := clusterstate.NewCache(clusterstate.Options{}), map[Node]string{}
	gpusOf := func(n Node) Node { return Node{GPUs: n.GPUs, Model: n.Model} }
	for _, n := range nodes {
		if poolNames[gpusOf(n)] == "" {
			name := "pool-" + strconv.Itoa(len(poolNames))
			poolNames[gpusOf(n)] = name
			cache.UpdateSlice(nil, newSlice(name, n))
		}
	}
	snapshot := cache.Snapshot()
	t := &resolvedTrace{nodes: nodes, objects: &claimObjects{}, requests: map[string]*request{}}
	t.resolver = placement.NewResolver(snapshot, t.objects, cel.Features{EnableConsumableCapacity: true})
	built := map[Node]*clusterstate.Node{}
	for _, n := range nodes {
		n.Name = poolNames[gpusOf(n)]
		if built[n] == nil {
			object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name}}
			object.Status.Allocatable = cpuAndMemory(n.CPU, n.Memory)
			object.Status.Allocatable[corev1.ResourcePods] = *resource.NewQuantity(math.MaxInt32, resource.DecimalSI)
			built[n] = clusterstate.NewNode(object, nil, snapshot.Inventory(n.Name))
		}
		t.empty = append(t.empty, built[n])
	}
	return t
}

// resolvePods returns each pod's request. Pods that ask for the same get the same one.
func (t *resolvedTrace) resolvePods(ctx context.Context, pods []Pod) []*request {
	requests := make([]*request, len(pods))
	for i, p := range pods {
		key := fmt.Sprintf("%d %d %d %d %q", p.CPU, p.Memory, p.GPUs, p.Share, p.Models)
		if t.requests[key] == nil {
			t.objects.claim = newClaim(&p)
			r := &request{Pod: p, resolved: t.resolver.Request(ctx, newPod(&p))}
			r.shape, _ = t.resolver.Shape(ctx, r.resolved) // Any claim for whole or shared GPUs has a shape.
			t.requests[key] = r
		}
		requests[i] = t.requests[key]
	}
	return requests
}

// claimObjects implements [placement.Objects] for the one pod that is being resolved.
type claimObjects struct{ claim *resourceapi.ResourceClaim }

func (o *claimObjects) Claim(_, _ string) *resourceapi.ResourceClaim { return o.claim }

// Class returns a class without selectors, since all of a trace's devices are whole GPUs.
func (*claimObjects) Class(string) *resourceapi.DeviceClass { return &resourceapi.DeviceClass{} }

func (*claimObjects) ClassOfResource(corev1.ResourceName) *resourceapi.DeviceClass { return nil }

func newSlice(pool string, n Node) *resourceapi.ResourceSlice {
	slice := &resourceapi.ResourceSlice{Spec: resourceapi.ResourceSliceSpec{
		Driver: schema.DriverName, NodeName: &pool, Pool: resourceapi.ResourcePool{Name: pool, ResourceSliceCount: 1},
	}}
	capacity := map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{
		schema.CapacityMemory: {Value: *resource.NewQuantity(allocator.Whole, resource.DecimalSI)},
	}
	for i := range n.GPUs {
		name := "gpu-" + strconv.Itoa(i)
		slice.Spec.Devices = append(slice.Spec.Devices, resourceapi.Device{
			Name: name, AllowMultipleAllocations: new(true), Capacity: capacity,
			Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{
				schema.AttributeType:        {StringValue: new(schema.TypeGPU)},
				schema.AttributeUUID:        {StringValue: &name},
				schema.AttributeProductName: {StringValue: &n.Model},
			},
		})
	}
	return slice
}

func newPod(p *Pod) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: p.Name}}
	pod.Spec.Containers = []corev1.Container{{
		Resources: corev1.ResourceRequirements{Requests: cpuAndMemory(p.CPU, p.Memory)},
	}}
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpus", ResourceClaimName: &pod.Name}}
	if len(p.Models) > 0 {
		product := corev1.NodeSelectorRequirement{Key: clusterstate.LabelProduct, Operator: corev1.NodeSelectorOpIn}
		for _, model := range p.Models {
			product.Values = append(product.Values, clusterstate.ModelName(model))
		}
		term := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{product}}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{term},
			},
		}}
	}
	return pod
}

func newClaim(p *Pod) *resourceapi.ResourceClaim {
	var devices resourceapi.DeviceClaim
	// A trace's pod can have more GPUs than one request can.
	for left := p.GPUs; left > 0; left -= resourceapi.AllocationResultsMaxSize {
		devices.Requests = append(devices.Requests, resourceapi.DeviceRequest{
			Name: "gpus-" + strconv.Itoa(len(devices.Requests)),
			Exactly: &resourceapi.ExactDeviceRequest{
				DeviceClassName: schema.ClassGPU,
				Count:           int64(min(left, resourceapi.AllocationResultsMaxSize)),
				Capacity:        p.capacity(),
			},
		})
	}
	if len(devices.Requests) > 1 {
		uuid := resourceapi.FullyQualifiedName(schema.DriverName + "/" + schema.AttributeUUID)
		devices.Constraints = []resourceapi.DeviceConstraint{{DistinctAttribute: &uuid}}
	}
	return &resourceapi.ResourceClaim{Spec: resourceapi.ResourceClaimSpec{Devices: devices}}
}

// capacity is nil for whole GPUs, since a claim that names no amount gets all of a GPU.
func (p *Pod) capacity() *resourceapi.CapacityRequirements {
	if p.Share == allocator.Whole {
		return nil
	}
	return &resourceapi.CapacityRequirements{Requests: map[resourceapi.QualifiedName]resource.Quantity{
		schema.CapacityMemory: *resource.NewQuantity(int64(p.Share), resource.DecimalSI),
	}}
}

func cpuAndMemory(millicores, bytes int64) corev1.ResourceList {
	return corev1.ResourceList{
		corev1.ResourceCPU:    *resource.NewMilliQuantity(millicores, resource.DecimalSI),
		corev1.ResourceMemory: *resource.NewQuantity(bytes, resource.BinarySI),
	}
}
