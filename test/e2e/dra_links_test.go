package e2e

import (
	"testing"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

// The driver reports no NVLinks of a GPU in MIG mode.
func TestDRASlicingKeepsTheNVLinkGroup(t *testing.T) {
	t.Parallel()
	const machine = "model: H100-80GB\ncount: 3\n"
	e := newDRAEnv(t, machine)
	sliced := e.run("slice", draSlice("1g.10gb")).GPUs[0]
	e.Must(e.node.RestartAgent(t.Context(), lab.DRADriver))

	// A fault shows that what is published is the new process's.
	e.Must(e.node.SetMachine(machine + "driver: fabric-pending\n"))
	other := (sliced + 1) % 3
	gpuNode := e.WaitGPUNode(e.node, "a fault", func(n *v1alpha1.GPUNode) bool {
		return n.Status.GPUs[other].Fault != nil
	})
	g := gpuNode.Status.GPUs[sliced]
	if len(g.MIGDevices) != 1 || g.Fault != nil || len(g.Links) != 2 || g.Links[0].NVLinks != 18 {
		t.Errorf("the sliced GPU is %+v, want it well, with its instance and its links", g)
	}
	e.waitDevices("a taint, and one NVLink group", func(devices map[string]resourceapi.Device) bool {
		tainted := false
		for _, device := range devices {
			if group := device.Attributes[schema.AttributeNVLinkGroup].IntValue; group != nil && *group != 0 {
				return false
			}
			tainted = tainted || len(device.Taints) > 0
		}
		return tainted
	})
}
