package release

import (
	"testing"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/scenario"
)

const oneGPU = `
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: one-gpu}
spec:
  spec:
    devices:
      requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]
`

// TestExactGPUUnderBothRuntimesOnLab runs the release's chart and image, with
// nothing simulated, on the stand-in driver of both kinds of node.
func TestExactGPUUnderBothRuntimesOnLab(t *testing.T) {
	o := newOperator(t)
	plugin, dra := o.Plugin[0], o.DRA[0]
	for _, node := range []*lab.Node{plugin, dra} {
		o.Must(node.SetLabel(t.Context(), "driver", "stand-in"))
		scenario.InstallDriver(o.Env, node)
	}
	o.setValues("{nvidiaDriverRoot: " + scenario.DriverRoot + ", nodeSelector: {driver: stand-in}}")
	o.follow("Install the chart")
	o.waitImage("localhost/gpupack:" + version)

	o.WaitAllocatable(plugin, schema.ResourceGPU, 2)
	scenario.WantExactGPUUnderBothRuntimes(o.Env, plugin, lab.GPUs(1))
	o.Create(o.Decode(oneGPU)...)
	scenario.WantExactGPUUnderBothRuntimes(o.Env, dra, lab.ClaimTemplate("one-gpu"))
}
