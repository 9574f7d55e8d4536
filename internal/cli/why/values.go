package why

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/schema"
)

// tenantRole is the chart's ClusterRole that grants tenantResources.
const tenantRole = "gpupack-tenant-viewer"

var tenantResources = []snapshot.Resource{snapshot.Nodes, snapshot.Slices, snapshot.Classes}

// chartValue is a value of the Helm chart that makes more devices available.
type chartValue struct {
	name, setting string
	// reason is what a pod that needs the value waits for.
	reason Reason
	// effect completes "With it,".
	effect string
	// concerns reports whether the value can matter to a pod.
	concerns func(*evidence) bool
	// apply changes a copy of the objects to what they would be with the value set.
	// It must not modify what they point to. It returns false if it changes nothing.
	apply func(*snapshot.Objects) bool
}

var chartValues = []chartValue{
	{
		"draDriver.extendedResources", "true", ResourceNotOffered, "DRA nodes serve nvidia.com/gpu limits too",
		requestsResource(string(schema.ResourceGPU)), serveLimitsThroughDRA,
	},
	{
		"draDriver.dynamicMIG", "true", NoMatchingDevice, "the DRA driver makes MIG devices as claims need them",
		hasClaims, offerDynamicMIG,
	},
	{
		"draDriver.memoryShares", "true", TooFewGPUs,
		"claims share a GPU's memory; a pod that now runs keeps its whole GPU until it is created again",
		hasClaims, shareMemory,
	},
	{
		"migStrategy", "mixed", ResourceNotOffered, "the device plugin offers MIG devices by their profile",
		requestsResource(migResourcePrefix), offerMIGByProfile,
	},
}

const migResourcePrefix = schema.ResourcePrefix + "mig-"

func hasClaims(e *evidence) bool { return len(e.pod.Spec.ResourceClaims) > 0 }

func requestsResource(prefix string) func(*evidence) bool {
	return func(e *evidence) bool {
		for name := range requestsOf(e.pod) {
			if strings.HasPrefix(string(name), prefix) {
				return true
			}
		}
		return false
	}
}

// withChartValues adds to a pod's causes each chart value with which it would fit.
func (s *survey) withChartValues(ctx context.Context, causes []Cause) []Cause {
	for _, value := range chartValues {
		if !value.concerns(s.evidence) || s.alternative(&value) == nil {
			continue
		}
		changed, changedQuery := *s.evidence, *s.query
		changed.query, changedQuery.cluster = &changedQuery, s.alternative(&value)
		nodes := newSurvey(ctx, &changed).feasible
		if len(nodes) == 0 {
			continue
		}
		outcome := "It would fit on "
		if !s.counted {
			outcome = "It could use the GPUs of "
		}
		c := causef(value.reason, "%s%s if the chart value %s were %s.", outcome, namesOf(nodes), value.name, value.setting)
		c.ChartValue = value.name + "=" + value.setting
		c.fix(fmt.Sprintf("Upgrade gpupack's Helm release with --set %s. With it, %s", c.ChartValue, value.effect), "")
		for _, n := range nodes {
			s.needsValue[n.Name] = value.name
		}
		// That nothing offers the devices is then the value's doing, and not the pod's.
		if i := slices.IndexFunc(causes, func(other Cause) bool { return other.Reason == c.Reason }); i >= 0 {
			c.Fixes = append(c.Fixes, causes[i].Fixes...)
			causes[i] = c
		} else {
			causes = append(causes, c)
		}
	}
	return causes
}

// alternative returns the cluster as it would be with a value set, or nil if that is the same.
func (q *query) alternative(value *chartValue) *snapshot.Cluster {
	if q.alternatives == nil {
		q.alternatives = map[string]*snapshot.Cluster{}
	}
	return cached(q.alternatives, value.name, func() *snapshot.Cluster {
		objects := *q.objects
		if !value.apply(&objects) {
			return nil
		}
		return snapshot.New(&objects)
	})
}

// hasNewDRA reports whether a node's Kubernetes has extended resources, counters
// and consumable capacity by default.
func hasNewDRA(node *corev1.Node) bool {
	kubelet, err := version.ParseGeneric(node.Status.NodeInfo.KubeletVersion)
	return err != nil || kubelet.AtLeast(version.MajorMinor(1, 36))
}

// changeSlices lets change edit a copy of each slice that gpupack's DRA driver
// has published on a node with [hasNewDRA]. It reports whether any changed.
func changeSlices(objects *snapshot.Objects, change func(*corev1.Node, *resourceapi.ResourceSlice) bool) bool {
	nodes, changed := map[string]*corev1.Node{}, false
	for _, node := range objects.Nodes {
		nodes[node.Name] = node
	}
	objects.Slices = slices.Clone(objects.Slices)
	for i, slice := range objects.Slices {
		node, devices := nodes[slice.Spec.Pool.Name], slice.Spec.Devices
		if node == nil || !hasNewDRA(node) || slice.Spec.Driver != schema.DriverName ||
			len(devices) == 0 || devices[0].Attributes[schema.AttributeIndex].IntValue == nil {
			continue
		}
		edited := *slice
		edited.Spec.Devices = slices.Clone(devices)
		if change(node, &edited) {
			objects.Slices[i], changed = &edited, true
		}
	}
	return changed
}

func serveLimitsThroughDRA(objects *snapshot.Objects) bool {
	i := slices.IndexFunc(objects.Classes, func(class *resourceapi.DeviceClass) bool {
		// The value does not change a class that NVIDIA's chart owns.
		foreign := class.Labels["app.kubernetes.io/managed-by"] != "" && class.Labels["app.kubernetes.io/part-of"] != "gpupack"
		return class.Name == schema.ClassGPU && class.Spec.ExtendedResourceName == nil && !foreign
	})
	if i < 0 {
		return false
	}
	objects.Classes = slices.Clone(objects.Classes)
	objects.Classes[i] = objects.Classes[i].DeepCopy()
	objects.Classes[i].Spec.ExtendedResourceName = new(string(schema.ResourceGPU))
	objects.Nodes = where(objects.Nodes, hasNewDRA)
	return len(objects.Slices) > 0
}

func shareMemory(objects *snapshot.Objects) bool {
	changed := changeSlices(objects, func(_ *corev1.Node, slice *resourceapi.ResourceSlice) bool {
		exclusive := false
		for i := range slice.Spec.Devices {
			device := &slice.Spec.Devices[i]
			if parsed, _ := schema.ParseSliceDevice(device); parsed.Profile == "" && !parsed.Shareable {
				device.AllowMultipleAllocations, exclusive = new(true), true
			}
		}
		return exclusive
	})
	if !changed {
		return false
	}
	objects.Claims = slices.Clone(objects.Claims)
	for i, claim := range objects.Claims {
		if claim.Status.Allocation != nil {
			objects.Claims[i] = allocatedAsShares(claim)
		}
	}
	return true
}

// allocatedAsShares returns a claim that holds only the memory that it asked for.
func allocatedAsShares(claim *resourceapi.ResourceClaim) *resourceapi.ResourceClaim {
	claim = claim.DeepCopy()
	for _, result := range pointers(claim.Status.Allocation.Devices.Results) {
		for _, request := range claim.Spec.Devices.Requests {
			if request.Name != resourceclaim.BaseRequestRef(result.Request) || request.Exactly == nil ||
				request.Exactly.Capacity == nil || request.Exactly.DeviceClassName != schema.ClassGPU {
				continue
			}
			if memory, set := request.Exactly.Capacity.Requests[schema.CapacityMemory]; set {
				result.ShareID = new(cmp.Or(claim.UID, types.UID(claim.Name)))
				result.ConsumedCapacity = map[resourceapi.QualifiedName]resource.Quantity{schema.CapacityMemory: memory}
			}
		}
	}
	return claim
}

// offerMIGByProfile offers the MIG devices that migStrategy none leaves out.
func offerMIGByProfile(objects *snapshot.Objects) bool {
	counts := map[string]map[corev1.ResourceName]int64{}
	objects.GPUNodes = slices.Clone(objects.GPUNodes)
	for i, gpuNode := range objects.GPUNodes {
		unoffered := func(g v1alpha1.GPUStatus) bool {
			return g.Fault != nil && g.Fault.Reason == v1alpha1.FaultMIGModeEnabled
		}
		if !slices.ContainsFunc(gpuNode.Status.GPUs, unoffered) {
			continue
		}
		objects.GPUNodes[i], counts[gpuNode.Name] = gpuNode.DeepCopy(), map[corev1.ResourceName]int64{}
		for _, g := range pointers(objects.GPUNodes[i].Status.GPUs) {
			if !unoffered(*g) {
				continue
			}
			g.Resource, g.Fault = "", nil
			for _, mig := range pointers(g.MIGDevices) {
				mig.Resource = migResourcePrefix + strings.ReplaceAll(mig.Profile, "+", ".")
				if mig.Fault == nil {
					counts[gpuNode.Name][corev1.ResourceName(mig.Resource)]++
				}
			}
		}
	}
	objects.Nodes = slices.Clone(objects.Nodes)
	for i, node := range objects.Nodes {
		if len(counts[node.Name]) == 0 || node.Status.Allocatable == nil {
			continue
		}
		objects.Nodes[i] = node.DeepCopy()
		for name, count := range counts[node.Name] {
			objects.Nodes[i].Status.Allocatable[name] = *resource.NewQuantity(count, resource.DecimalSI)
		}
	}
	return len(counts) > 0
}
