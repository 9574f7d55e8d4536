package clusterstate_test

import (
	"runtime"
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/test/objects"
)

func TestOnlyNodesThatAreWiredAlikeShareTheirWiring(t *testing.T) {
	read := func(change func(*v1alpha1.GPUStatus)) *clusterstate.AgentStatus {
		gpuNode := objects.GPUNode("node", objects.Machine(t, objects.Switched), v1alpha1.ModeDRA)
		change(&gpuNode.Status.GPUs[3])
		status, err := clusterstate.NewAgentStatus(gpuNode)
		if err != nil {
			t.Fatal(err)
		}
		return status
	}
	usual := read(func(*v1alpha1.GPUStatus) {})
	if read(func(g *v1alpha1.GPUStatus) { g.UUID = "other" }).Wiring != usual.Wiring {
		t.Error("a node with other GPUs has a wiring of its own")
	}
	for name, change := range map[string]func(*v1alpha1.GPUStatus){
		"NUMA node": func(g *v1alpha1.GPUStatus) { g.NUMANode = new(int32(7)) },
		"NVLinks":   func(g *v1alpha1.GPUStatus) { g.Links[1].NVLinks-- },
		"NVSwitch":  func(g *v1alpha1.GPUStatus) { g.Links[1].NVSwitch = false },
		"PCIe":      func(g *v1alpha1.GPUStatus) { g.Links[1].PCIe = "" },
	} {
		if read(change).Wiring == usual.Wiring {
			t.Errorf("a node that differs in its %s has the same wiring", name)
		}
	}
	runtime.KeepAlive(usual)
}
