package clusterstate

import (
	"encoding/binary"
	"strconv"

	"github.com/gpupack/gpupack/internal/intern"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// links is how a node's GPUs are connected. Nodes that are wired alike share it, and so
// also the searches that the Wiring remembers.
type links struct {
	Topology gpu.Topology
	Wiring   *allocator.Wiring
}

var (
	unknownLinks = &links{}
	sharedLinks  intern.Table[links]
)

func linksOf(machine *gpu.Machine) *links {
	var key []byte
	for a := range machine.GPUs {
		key = binary.AppendVarint(key, int64(machine.GPUs[a].NUMANode))
		for b := range a {
			link := machine.Topology.Between(a, b)
			key = binary.AppendVarint(key, int64(link.PCIe))
			key = binary.AppendVarint(key, int64(link.NVLinks))
			key = strconv.AppendBool(key, link.NVSwitch)
		}
	}
	return sharedLinks.Get(key, func(string) *links { return &links{machine.Topology, allocator.NewWiring(machine)} })
}
