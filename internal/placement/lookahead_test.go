package placement_test

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// A limit of nvidia.com/gpu is a whole GPU on one node, and a part of one on another.
func TestLookaheadWeighsWholeGPUsAgainstDividedOnes(t *testing.T) {
	lastGPU := newNode(objects.Node("node", 8), []*corev1.Pod{pod("a", lab.GPUs(7))}, nil)
	empty := newNode(objects.Node("node", 8), nil, nil)
	r := request(t, pod("p", lab.GPUs(1)))
	for name, labels := range map[string]map[string]string{
		"time-sliced":         {"nvidia.com/gpu.replicas": "4"},
		"single-strategy MIG": {clusterstate.LabelProduct: "NVIDIA-H100-MIG-1g.10gb"},
	} {
		t.Run(name, func(t *testing.T) {
			object := objects.Node("node", 28)
			object.Labels = labels
			divided := newNode(object, nil, nil)

			var mix allocator.Mix
			mix.Observe(&allocator.Request{GPUs: []int{1}})
			forecast := mix.Forecast(slices.Values([]*allocator.Node{lastGPU.Free(), divided.Free(), empty.Free()}))
			strategy := placement.Strategy{Policy: allocator.Lookahead, Forecast: forecast}
			var plans []placement.Plan
			for _, n := range []*clusterstate.Node{lastGPU, divided, empty} {
				plans = append(plans, r.Plan(t.Context(), n, strategy))
			}
			if plans[0].Compare(&plans[1]) >= 0 || plans[1].Compare(&plans[2]) >= 0 || !plans[2].HasGPUs() {
				t.Errorf("want a node's last GPU, then a part of one, then the only empty node; got %+v", plans)
			}
		})
	}
}
