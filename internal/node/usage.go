package node

import (
	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/sampler"
)

// shareWithSampler marks the status's idle holders, and has the sampler follow its GPUs from now on.
func (a *agent) shareWithSampler(state *State, status *v1alpha1.GPUNodeStatus) {
	a.sampler.MarkIdle(status)
	node := &sampler.Node{Machine: state.Machine, Status: status, Pods: state.Pods}
	if state.Hardware != nil { // A nil pointer would make an interface that is not nil.
		node.Hardware = state.Hardware
	}
	a.sampler.Observe(node)
}
