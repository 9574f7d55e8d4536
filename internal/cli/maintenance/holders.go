package maintenance

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/schema"
)

// holder is what keeps some of the chosen GPUs from being idle.
type holder struct {
	// name is a pod's namespace and name, or a claim's.
	name string
	// pod is nil if there is none to evict, and note then says why.
	pod     *corev1.Pod
	note    string
	indexes []int
}

// readHolders lists those who hold any part of the GPUs, in order of name.
func (n *Node) readHolders(ctx context.Context, gpus []GPU) ([]*holder, error) {
	objects, err := n.Client.Read(ctx, n.name)
	if err != nil {
		return nil, err
	}
	c := snapshot.New(objects)
	node := c.Node(n.name)
	needed := []snapshot.Resource{snapshot.Pods, snapshot.GPUNodes}
	if n.object.Status.Mode == v1alpha1.ModeDRA {
		needed = append(needed, snapshot.Slices, snapshot.Claims)
	}
	switch {
	case c.Gaps.Has(needed...):
		return nil, fmt.Errorf("cannot tell who holds the GPUs: %s", &c.Gaps)
	case node == nil || len(objects.GPUNodes) == 0:
		return nil, fmt.Errorf("node %s is gone", n.name)
	}
	n.object = objects.GPUNodes[0]
	return holdersOn(node, n.object, gpus), nil
}

func holdersOn(node *snapshot.Node, gpuNode *v1alpha1.GPUNode, gpus []GPU) []*holder {
	var holders []*holder
	add := func(g GPU, held snapshot.Holder) {
		i := slices.IndexFunc(holders, func(h *holder) bool { return h.name == held.String() })
		if i < 0 {
			i = len(holders)
			holders = append(holders, &holder{
				name: held.String(), note: "it is still allocated; delete it if nothing will release it",
			})
		}
		h := holders[i]
		if j := slices.IndexFunc(node.Model.Pods, held.Is); j >= 0 {
			h.pod, h.note = node.Model.Pods[j], ""
		} else if h.pod == nil && held.Pod != "" {
			h.note = "it is no longer on the node, but has not let go"
		}
		if !slices.Contains(h.indexes, g.index) {
			h.indexes = append(h.indexes, g.index)
		}
	}
	for _, g := range gpus {
		for _, device := range g.devicesIn(gpuNode) {
			for _, h := range device.Holders {
				add(g, reported(h))
			}
		}
		// A claim has its device before the agent hears of it.
		for _, h := range node.Holdings() {
			if h.Claim != "" && h.GPU != nil && strings.EqualFold(h.GPU.UUID, g.uuid) {
				add(g, h.Holder)
			}
		}
	}
	for _, pod := range node.Model.Pods {
		if mayHold(pod, gpuNode, gpus) {
			holders = append(holders, &holder{
				name: pod.Namespace + "/" + pod.Name, note: "the node has not yet said which GPUs it got",
			})
		}
	}
	slices.SortFunc(holders, func(a, b *holder) int { return cmp.Compare(a.name, b.name) })
	return holders
}

func reported(h v1alpha1.Holder) snapshot.Holder {
	return snapshot.Holder{Namespace: h.Namespace, Pod: h.Name, UID: h.UID}
}

// mayHold reports whether the device plugin may have given a pod one of the GPUs,
// without having said so yet. A predicted holder is never evicted.
func mayHold(pod *corev1.Pod, object *v1alpha1.GPUNode, gpus []GPU) bool {
	for i := range object.Status.GPUs {
		for _, device := range schema.Devices(&object.Status.GPUs[i]) {
			if slices.ContainsFunc(device.Holders, func(h v1alpha1.Holder) bool { return new(reported(h)).Is(pod) }) {
				return false
			}
		}
	}
	limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{ExcludeOverhead: true})
	return slices.ContainsFunc(gpus, func(g GPU) bool {
		return slices.ContainsFunc(g.devicesIn(object), func(device *v1alpha1.DeviceStatus) bool {
			limit := limits[corev1.ResourceName(device.Resource)]
			return !limit.IsZero()
		})
	})
}
