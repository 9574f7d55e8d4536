package scorer

import (
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestNodeWhoseGPUsAreUsedOutsideComesLast(t *testing.T) {
	allUsedOutside := func(status *v1alpha1.GPUNodeStatus) {
		for i := range status.GPUs {
			status.GPUs[i].UsedOutsideKubernetes = true
		}
	}
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	h.addPluginNode("b", objects.Pairs)
	h.bind(newPod("packed", lab.GPUs(1)), "a")
	pod := newPod("pod", lab.GPUs(1))
	h.wantWinners(pod, "a")

	h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin, allUsedOutside)
	h.wantWinners(pod, "b")
	h.setGPUNode("b", objects.Pairs, v1alpha1.ModeDevicePlugin, faulty(0, 1, 2, 3))
	h.wantWinners(pod, "a")

	// A second node for a workload's replicas is not worth such a GPU.
	h.setGPUNode("b", objects.Pairs, v1alpha1.ModeDevicePlugin)
	h.bind(newPod("web-1", lab.GPUs(1), replicaOf("web")), "b")
	h.wantWinners(newPod("web-2", lab.GPUs(1), replicaOf("web")), "b")

	h.setGPUNode("a", objects.Pairs, v1alpha1.ModeDevicePlugin)
	h.wantWinners(pod, "a")
}
