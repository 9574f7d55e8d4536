package e2e

import (
	"fmt"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const fourT4s = "model: T4\ncount: 4\n"

// The label is not NVIDIA's, so only the nodes tell which model it stands for.
func (c apiNodes) scarceModelByLabel() {
	c.addPluginNodes(objects.Switched, "h100")
	c.addPluginNodes(fourT4s, "t4")
	c.patch(objects.Node("t4", 0), fmt.Sprintf(`{"metadata": {"labels": {%q: "inference"}}}`, poolLabel))
	c.sparesT4s(func(_ string, needsT4 bool) []lab.PodOption {
		if needsT4 {
			return []lab.PodOption{lab.GPUs(1), inPool("inference")}
		}
		return []lab.PodOption{lab.GPUs(1)}
	})
}

func (c apiNodes) scarceModelByClaim() {
	c.addDRANodes(objects.Switched, "h100")
	c.addDRANodes(fourT4s, "t4")
	c.sparesT4s(func(pod string, needsT4 bool) []lab.PodOption {
		request := objects.GPUs(1)
		if needsT4 {
			request = objects.GPUs(1, "device.attributes['gpu.nvidia.com'].productName.contains('T4')")
		}
		c.Create(objects.Claim(pod, request))
		return []lab.PodOption{lab.Claim(pod)}
	})
}

// sparesT4s places pods of one GPU. The node t4 always has the least left, so packing alone would fill it first.
func (c apiNodes) sparesT4s(ask func(pod string, needsT4 bool) []lab.PodOption) {
	c.t.Helper()
	stop := c.Run(apicluster.Scheduler{})
	c.want("t4", "any-before", ask("any-before", false)...)
	for _, pod := range numbered("needs-t4", 2) {
		c.want("t4", pod, ask(pod, true)...)
	}
	c.want("h100", "any-after", ask("any-after", false)...)

	stop()
	c.Run(apicluster.Scheduler{})
	c.want("h100", "any-after-restart", ask("any-after-restart", false)...)
	c.want("t4", "needs-last-t4", ask("needs-last-t4", true)...)
}
