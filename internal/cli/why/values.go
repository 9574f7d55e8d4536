package why

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// chartValue is a value of the Helm chart that makes more devices available.
type chartValue struct {
	name, setting string
	// reason is what a pod that needs the value waits for.
	reason Reason
	// effect completes "With it,".
	effect string
	// trial returns a test of whether the pod would fit a node with the value set,
	// or nil if the value cannot matter to the pod.
	trial func(context.Context, *survey) func(*candidate) bool
}

var chartValues = []chartValue{
	{
		"draDriver.extendedResources", "true", ResourceNotOffered,
		"DRA nodes serve nvidia.com/gpu limits too", tryExtendedResources,
	},
	{
		"draDriver.dynamicMIG", "true", NoMatchingDevice,
		"the DRA driver makes MIG devices as claims need them", tryDynamicMIG,
	},
	{
		"draDriver.memoryShares", "true", TooFewGPUs,
		"claims share a GPU's memory; a pod that now runs keeps its whole GPU until it is created again",
		tryMemoryShares,
	},
	{
		"migStrategy", "mixed", ResourceNotOffered,
		"the device plugin offers MIG devices by their profile", tryMixedStrategy,
	},
}

// withChartValues adds to a pod's causes each chart value with which it would fit.
func (s *survey) withChartValues(ctx context.Context, causes []Cause) []Cause {
	for _, value := range chartValues {
		fits := value.trial(ctx, s)
		if fits == nil || !s.devicesKnown {
			continue
		}
		inParallel(ctx, where(s.nodes, (*candidate).isAllowed), func(n *candidate) {
			if fits(n) {
				n.needsValue = value.name
			}
		})
		nodes := where(s.nodes, func(n *candidate) bool { return n.needsValue == value.name })
		if len(nodes) == 0 {
			continue
		}
		c := causef(value.reason, "%s if the chart value %s were %s.", s.wouldFit(nodes), value.name, value.setting)
		c.ChartValue = value.name + "=" + value.setting
		c.fix(fmt.Sprintf("Upgrade gpupack's Helm release with --set %s. With it, %s", c.ChartValue, value.effect), "")
		// The value replaces, or goes before, a cause that would blame the pod for what the value does.
		switch i := slices.IndexFunc(causes, func(other Cause) bool { return other.Reason == c.Reason }); {
		case i >= 0 && c.Reason == NoMatchingDevice:
			causes[i] = c
		case i >= 0:
			c.lacksRoom, c.Fixes = causes[i].lacksRoom, append(c.Fixes, causes[i].Fixes...)
			causes[i] = c
		case len(causes) > 0 && causes[0].Reason == NoMatchingNode:
			causes = slices.Insert(causes, 0, c)
		default:
			causes = append(causes, c)
		}
	}
	return causes
}

// hasNewDRA reports whether gpupack's DRA driver serves a node whose Kubernetes has
// extended resources, counters and consumable capacity by default.
func hasNewDRA(n *clusterstate.Node) bool {
	kubelet, err := version.ParseGeneric(n.Object.Status.NodeInfo.KubeletVersion)
	return n.UsesPool() && n.Pool.IsOurs() && (err != nil || kubelet.AtLeast(version.MajorMinor(1, 36)))
}

// limitsThroughDRA is a cluster whose class of GPUs also serves nvidia.com/gpu.
type limitsThroughDRA struct{ *snapshot.Cluster }

func (c limitsThroughDRA) ClassOfResource(name corev1.ResourceName) *resourceapi.DeviceClass {
	if name == schema.ResourceGPU {
		return c.Class(schema.ClassGPU)
	}
	return c.Cluster.ClassOfResource(name)
}

func tryExtendedResources(ctx context.Context, s *survey) func(*candidate) bool {
	class := s.cluster.Class(schema.ClassGPU)
	if s.request.Resources().Of(schema.ResourceGPU) == 0 ||
		class == nil || s.cluster.ClassOfResource(schema.ResourceGPU) != nil {
		return nil
	}
	// The value does not change a class that NVIDIA's chart owns.
	if class.Labels["app.kubernetes.io/managed-by"] != "" && class.Labels["app.kubernetes.io/part-of"] != "gpupack" {
		return nil
	}
	resolver := placement.NewResolver(s.cluster.Resolver.Snapshot, limitsThroughDRA{s.cluster}, placement.AllFeatures)
	request := resolver.Request(ctx, s.pod)
	return func(n *candidate) bool {
		if !hasNewDRA(n.Model) {
			return false
		}
		fits, _ := resolver.Feasible(ctx, s.pod, request, n.Model) // False on an error.
		return fits
	}
}

func tryMemoryShares(ctx context.Context, s *survey) func(*candidate) bool {
	return func(c *candidate) bool {
		n := c.Model
		isShareable := func(d *clusterstate.Device) bool { return d.Shareable }
		if len(s.pod.Spec.ResourceClaims) == 0 || !hasNewDRA(n) || slices.ContainsFunc(n.Pool.Devices(), isShareable) {
			return false
		}
		var devices []resourceapi.Device
		for _, d := range n.Pool.Devices() {
			device := d.API.Expand()
			device.AllowMultipleAllocations = new(!d.IsMIG())
			devices = append(devices, device)
		}
		inventory := *s.cluster.Resolver.Snapshot.Inventory(n.Name)
		inventory.Pool = clusterstate.NewPool(n.Name, republish(n, devices, nil))
		inventory.Claims = slices.Clone(inventory.Claims)
		for i, claim := range inventory.Claims {
			inventory.Claims[i] = allocatedAsShares(claim)
		}
		return s.fits(ctx, clusterstate.NewNode(n.Object, n.Pods, &inventory))
	}
}

// allocatedAsShares returns a copy of a claim that holds only the memory that it asked for.
func allocatedAsShares(claim *resourceapi.ResourceClaim) *resourceapi.ResourceClaim {
	claim = claim.DeepCopy()
	for result := range clusterstate.GPUResults(claim) {
		for _, request := range claim.Spec.Devices.Requests {
			for _, option := range placement.Alternatives(request) {
				if option.Name == result.Request && option.Capacity != nil {
					result.ShareID, result.ConsumedCapacity = &claim.UID, option.Capacity.Requests
				}
			}
		}
	}
	return claim
}

// republish returns a node's slices with other GPU devices, and with further counter sets.
func republish(
	n *clusterstate.Node, devices []resourceapi.Device, sets []resourceapi.CounterSet,
) []*resourceapi.ResourceSlice {
	spec := resourceapi.ResourceSliceSpec{
		Driver: schema.DriverName, NodeName: &n.Name,
		Pool: resourceapi.ResourcePool{Name: n.Name, ResourceSliceCount: 2},
	}
	ofDevices, ofCounters := &resourceapi.ResourceSlice{Spec: spec}, &resourceapi.ResourceSlice{Spec: spec}
	ofDevices.Name, ofDevices.Spec.Devices = "devices", devices
	ofCounters.Name, ofCounters.Spec.SharedCounters = "counters", slices.Concat(sets, n.Pool.CounterSets())
	return append(n.Pool.OtherSlices(), ofDevices, ofCounters)
}

// gpusWithFault returns the node's GPUs whose fault has a reason.
func gpusWithFault(n *clusterstate.Node, reason string) allocator.Set {
	var gpus allocator.Set
	for i := range n.GPUs {
		if fault := n.GPUs[i].Fault; fault != nil && fault.Reason == reason {
			gpus |= allocator.SetOf(i)
		}
	}
	return gpus
}

// tryMixedStrategy offers the MIG devices of the GPUs that migStrategy none withholds.
func tryMixedStrategy(ctx context.Context, s *survey) func(*candidate) bool {
	isMIG := func(l workload.Limit) bool { return strings.HasPrefix(string(l.Name), schema.ResourceMIGPrefix) }
	if !slices.ContainsFunc(s.request.Resources().Extended, isMIG) {
		return nil
	}
	return func(c *candidate) bool {
		withheld := gpusWithFault(c.Model, v1alpha1.FaultMIGModeEnabled)
		if withheld == 0 {
			return false
		}
		node, gpuNode := c.Model.Object.DeepCopy(), c.Model.Status.Object.DeepCopy()
		for i := range withheld.All() {
			g := &gpuNode.Status.GPUs[i]
			g.Resource, g.Fault = "", nil
			for _, mig := range pointers(g.MIGDevices) {
				mig.Resource = schema.ResourceMIGPrefix + strings.ReplaceAll(mig.Profile, "+", ".")
				name := corev1.ResourceName(mig.Resource)
				count := node.Status.Allocatable[name]
				node.Status.Allocatable[name] = *resource.NewQuantity(count.Value()+1, resource.DecimalSI)
			}
		}
		status, err := clusterstate.NewAgentStatus(gpuNode)
		return err == nil &&
			s.fits(ctx, clusterstate.NewNode(node, c.Model.Pods, &clusterstate.Inventory{Status: status}))
	}
}
