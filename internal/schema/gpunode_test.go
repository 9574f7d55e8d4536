package schema

import (
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func released(t *testing.T) *v1alpha1.GPUNodeStatus {
	t.Helper()
	text, err := os.ReadFile("../../api/v1alpha1/testdata/gpunode.yaml")
	if err != nil {
		t.Fatal(err)
	}
	var gpuNode v1alpha1.GPUNode
	if err := yaml.UnmarshalStrict(text, &gpuNode); err != nil {
		t.Fatal(err)
	}
	return &gpuNode.Status
}

func TestMachineSurvivesItsGPUNode(t *testing.T) {
	machine, err := Machine(released(t))
	if err != nil {
		t.Fatal(err)
	}
	if link := machine.Topology.Between(1, 0); link.NVLinks != 18 || !link.NVSwitch || link.PCIe.String() != "NODE" {
		t.Errorf("the link is %+v, want 18 NVLinks through a switch, and NODE", link)
	}
	first, second := machine.GPUs[0], machine.GPUs[1]
	if first.NUMANode != 0 || second.NUMANode != gpu.NoNUMANode || len(second.MIG.Instances) != 1 {
		t.Errorf("the GPUs are %+v, want NUMA node 0, then none and a MIG device", machine.GPUs)
	}
	again, err := Machine(&v1alpha1.GPUNodeStatus{DriverVersion: machine.Driver.Version, GPUs: GPUStatuses(machine)})
	if diff := cmp.Diff(machine, again); err != nil || diff != "" {
		t.Errorf("published and read again: %v (-want +got):\n%s", err, diff)
	}
}

func TestMachineNamesTheBadField(t *testing.T) {
	for want, damage := range map[string]func(*v1alpha1.GPUNodeStatus){
		"status.gpus[1].index":             func(s *v1alpha1.GPUNodeStatus) { s.GPUs[1].Index = 0 },
		"status.gpus[0].links[0]: peer 2":  func(s *v1alpha1.GPUNodeStatus) { s.GPUs[0].Links[0].Peer = 2 },
		"status.gpus[0].links[0]: peer -1": func(s *v1alpha1.GPUNodeStatus) { s.GPUs[0].Links[0].Peer = -1 },
		"status.gpus[0].links[0]: nvlinks": func(s *v1alpha1.GPUNodeStatus) { s.GPUs[0].Links[0].NVLinks = -1 },
		"more than the limit": func(s *v1alpha1.GPUNodeStatus) {
			s.GPUs = make([]v1alpha1.GPUStatus, gpu.MaxGPUs+1)
		},
	} {
		status := released(t)
		damage(status)
		if _, err := Machine(status); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
