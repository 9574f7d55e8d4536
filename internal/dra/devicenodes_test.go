package dra

import (
	"errors"
	"testing"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// onlyMinorZero is a host that has /dev/nvidia0 and no other GPU's node.
type onlyMinorZero struct{ nvml.Backend }

func (onlyMinorZero) DeviceNodes(device nvml.Device) ([]nvml.DeviceNode, error) {
	if device.GPU.Minor > 0 {
		return nil, errors.New("the device node is missing")
	}
	return nil, nil
}

func TestGPUWithoutItsDeviceNodeIsUnhealthy(t *testing.T) {
	state := &node.State{Config: config.Default(), Hardware: nvml.New(onlyMinorZero{})}
	state.Machine = &gpu.Machine{GPUs: []gpu.GPU{
		{UUID: "healthy"}, {UUID: "unreachable", Index: 1, Minor: 1}, {UUID: "hidden", Index: 2, Minor: 2},
	}}
	state.Config.Hide = []config.DeviceRef{"2"}
	got, missing := markMissingDeviceNodes(state)
	if len(missing) != 1 || missing["unreachable"] == nil || len(got.Faults) != 1 ||
		got.Faults.OfGPU("unreachable") == nil {
		t.Errorf("got the problems %v and the faults %v, want one of each for the unreachable GPU", missing, got.Faults)
	}
	if problem := allDeviceNodesMissing(state, missing); problem != nil {
		t.Errorf("beside a healthy GPU, the node has the problem %v", problem)
	}
	state.Config.Hide = []config.DeviceRef{"0"}
	if problem := allDeviceNodesMissing(markMissingDeviceNodes(state)); problem == nil {
		t.Error("the node is ready with no GPU to give")
	}
}
