package cluster

import (
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Report is what a GPUNode says that bears on placement.
type Report struct {
	topology gpu.Topology
	wiring   *allocator.Wiring
	gpus     []reportedGPU
	service  service
	// healthy counts what the device plugin offers of each resource.
	healthy map[corev1.ResourceName]int
	// whole has the GPUs that are offered undivided, sick ones too.
	whole map[corev1.ResourceName]allocator.Set
	// slotShares has the part of a GPU that one MIG device or replica is.
	slotShares map[corev1.ResourceName]int
	holders    map[Holder]allocator.Set

	slotDevices  []slotDevice
	slotHoldings []slotHolding
	sharing      allocator.Sharing
}

type reportedGPU struct {
	uuid, model string
	numaNode    int
	sick        bool
}

// Holder names a pod that holds devices from the device plugin.
type Holder struct {
	types.NamespacedName
	// UID is empty while the agent knows the pod only from the kubelet.
	UID types.UID
}

func holderOf(h v1alpha1.Holder) Holder {
	return Holder{types.NamespacedName{Namespace: h.Namespace, Name: h.Name}, h.UID}
}

func (h Holder) is(pod *corev1.Pod) bool {
	return h.Name == pod.Name && h.Namespace == pod.Namespace && (h.UID == "" || h.UID == pod.UID)
}

// NewReport checks and reads a GPUNode.
func NewReport(gpuNode *v1alpha1.GPUNode) (*Report, error) {
	status := &gpuNode.Status
	machine, err := schema.Machine(status)
	if err != nil {
		return nil, err
	}
	r := &Report{
		topology:   machine.Topology,
		wiring:     allocator.NewWiring(machine),
		service:    newService(status),
		healthy:    map[corev1.ResourceName]int{},
		whole:      map[corev1.ResourceName]allocator.Set{},
		slotShares: map[corev1.ResourceName]int{},
		holders:    map[Holder]allocator.Set{},
	}
	if status.SharedPolicy == v1alpha1.SharedPacked {
		r.sharing = allocator.Packed
	}
	for i := range status.GPUs {
		g := &status.GPUs[i]
		r.gpus = append(r.gpus, reportedGPU{g.UUID, modelName(g.Product), machine.GPUs[i].NUMANode, g.Fault != nil})
		r.addOffers(g)
	}
	return r, nil
}

func (r *Report) addOffers(g *v1alpha1.GPUStatus) {
	for i := range g.MIGDevices {
		if device := &g.MIGDevices[i]; device.Resource != "" {
			r.addSlotDevice(g, i, &device.DeviceStatus)
			r.slotShares[corev1.ResourceName(device.Resource)] = replicaShare(migShare(device.Profile, int(g.MemorySlices)), int(device.Replicas))
		}
	}
	switch name := corev1.ResourceName(g.Resource); {
	case name == "":
	case g.Replicas > 1:
		r.addSlotDevice(g, allocator.WholeGPU, &g.DeviceStatus)
		r.slotShares[name] = replicaShare(allocator.Whole, int(g.Replicas))
	default:
		r.whole[name] |= allocator.SetOf(int(g.Index))
		healthy := 1
		if g.Fault != nil {
			healthy = 0
		}
		r.healthy[name] += healthy
		for _, h := range g.Holders {
			r.holders[holderOf(h)] |= allocator.SetOf(int(g.Index))
		}
	}
}

// Holders returns the whole GPUs that each pod holds. The map is read-only.
func (r *Report) Holders() map[Holder]allocator.Set { return r.holders }

// NVLinked reports whether NVLinks hold a set of the node's GPUs together.
func (r *Report) NVLinked(gpus allocator.Set) bool { return r.wiring.NVLinked(gpus) }

// Equal reports whether two reports lead to the same plans.
func (r *Report) Equal(other *Report) bool {
	return r.OffersAlike(other) && maps.Equal(r.holders, other.holders) && slices.Equal(r.slotHoldings, other.slotHoldings)
}

// OffersAlike reports whether two reports differ in nothing but their holders.
func (r *Report) OffersAlike(other *Report) bool {
	return other != nil && r.service == other.service && r.sharing == other.sharing && slices.Equal(r.gpus, other.gpus) &&
		slices.EqualFunc(r.topology, other.topology, slices.Equal) && slices.Equal(r.slotDevices, other.slotDevices) &&
		maps.Equal(r.whole, other.whole) && maps.Equal(r.slotShares, other.slotShares)
}

// EvenlyLinked reports whether NVLinks join every two of the node's GPUs.
func (r *Report) EvenlyLinked() bool {
	for a := range r.gpus {
		for b := range a {
			if !r.NVLinked(allocator.SetOf(a) | allocator.SetOf(b)) {
				return false
			}
		}
	}
	return true
}

// HasIdleNVLinked reports whether a linked set of healthy GPUs of that size has
// no holder from the device plugin.
func (r *Report) HasIdleNVLinked(size int) bool {
	var idle allocator.Set
	for i, g := range r.gpus {
		if !g.sick {
			idle |= allocator.SetOf(i)
		}
	}
	for _, held := range r.holders {
		idle &^= held
	}
	return idle.Len() >= size && r.NVLinked(r.wiring.Best(idle, size))
}

func (r *Report) heldBy(pod *corev1.Pod) allocator.Set {
	name := types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
	return r.holders[Holder{name, pod.UID}] | r.holders[Holder{NamespacedName: name}]
}

// describes reports whether the kubelet has the GPUs that the report says it
// was offered. It does not when another plugin has taken over, or for a moment
// after a GPU has returned.
func (r *Report) describes(node *corev1.Node) bool {
	if r == nil || !r.serves(node, v1alpha1.ModeDevicePlugin) {
		return false
	}
	for name := range r.whole {
		if r.offered(node, name) != r.healthy[name] {
			return false
		}
	}
	_, divided := r.slotShares[schema.ResourceGPU]
	return divided || r.whole[schema.ResourceGPU] != 0 || r.offered(node, schema.ResourceGPU) == 0
}

// modelName spells a product as the node label nvidia.com/gpu.product does.
func modelName(product string) string { return strings.ReplaceAll(product, " ", "-") }
