package snapshot

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
)

// Holder is a pod that holds a device, or a claim that no pod uses.
type Holder struct {
	Namespace string    `json:"namespace"`
	Pod       string    `json:"pod,omitempty"`
	UID       types.UID `json:"uid,omitempty"`
	Claim     string    `json:"claim,omitempty"`
	// Replicas and MemoryBytes say how much it holds of a shared device.
	Replicas    int   `json:"replicas,omitempty"`
	MemoryBytes int64 `json:"memoryBytes,omitempty"`
	// EqualShares and ComputePercent are its other parts of a GPU that claims share.
	EqualShares    int   `json:"equalShares,omitempty"`
	ComputePercent int64 `json:"computePercent,omitempty"`
	// Share is the part of a GPU that this comes to. Pods that use one claim
	// split its share.
	Share float64 `json:"share"`
	// Predicted is set while the node has not said which device the pod has.
	Predicted bool `json:"predicted,omitempty"`
}

// HoldersOf lists an allocation once for each of its pods.
func HoldersOf(model *clusterstate.Node, a *clusterstate.Allocation) []Holder {
	holder := Holder{
		Namespace: a.Namespace, Claim: a.Claim, Replicas: a.Replicas, MemoryBytes: a.SharedMemory(),
		Share: model.Share(a) / float64(max(len(a.Pods), 1)), Predicted: a.Predicted,
		EqualShares: a.EqualShares(),
	}
	holder.ComputePercent, _ = clusterstate.CapacityValue(a.Capacities, schema.CapacityCompute)
	if len(a.Pods) == 0 {
		return []Holder{holder}
	}
	var holders []Holder
	for _, pod := range a.Pods {
		holder.Pod, holder.UID = pod.Name, pod.UID
		holders = append(holders, holder)
	}
	return holders
}

func (h *Holder) String() string {
	if h.Pod == "" {
		return fmt.Sprintf("%s/%s (a claim without a pod)", h.Namespace, h.Claim)
	}
	return h.Namespace + "/" + h.Pod
}

// Is reports whether the holder is that pod.
func (h *Holder) Is(pod *corev1.Pod) bool {
	return h.Pod == pod.Name && h.Namespace == pod.Namespace && (h.UID == "" || h.UID == pod.UID)
}

// IsNamed is Is for a pod that an agent lists, which may not know the UID.
func (h *Holder) IsNamed(namespace, name string, uid types.UID) bool {
	return h.Pod == name && h.Namespace == namespace && (h.UID == "" || uid == "" || h.UID == uid)
}

// Holding is one holder's part of a node.
type Holding struct {
	Holder
	// GPU is nil for a pool's device, and Slice unless it is a MIG device.
	GPU    *GPU
	Slice  *Slice
	Device *Device
}

// Part names what is held, such as "30Gi" or "3g.40gb". It is empty for a whole GPU.
func (h *Holding) Part() string {
	var words []string
	switch {
	case h.Slice != nil:
		words = append(words, h.Slice.Profile)
	case h.GPU == nil:
		return fmt.Sprintf("%d of %s", max(h.Replicas, 1), h.Device.Resource)
	}
	switch {
	case h.Device.Replicas > 1:
		words = append(words, fmt.Sprintf("%d of %d replicas", max(h.Replicas, 1), h.Device.Replicas))
	case h.MemoryBytes > 0:
		words = append(words, screen.Bytes(h.MemoryBytes))
	case h.EqualShares > 0:
		words = append(words, screen.Count(h.EqualShares, "share"))
	}
	if h.ComputePercent > 0 {
		words = append(words, fmt.Sprintf("%d%% of compute", h.ComputePercent))
	}
	return strings.Join(words, ", ")
}

// Holdings lists who holds what, by GPU.
func (n *Node) Holdings() []Holding {
	var holdings []Holding
	add := func(g *GPU, slice *Slice, d *Device) {
		for _, h := range d.Holders {
			holdings = append(holdings, Holding{h, g, slice, d})
		}
	}
	for i := range n.GPUs {
		g := &n.GPUs[i]
		add(g, nil, &g.Device)
		for j := range g.Slices {
			add(g, &g.Slices[j], &g.Slices[j].Device)
		}
	}
	for i := range n.Pools {
		add(nil, nil, &n.Pools[i].Device)
	}
	return holdings
}
