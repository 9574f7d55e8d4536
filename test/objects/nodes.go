// Package objects makes the API objects of nodes that exist nowhere else, and of
// pods and claims for them. Slices and GPUNodes come from the agents' own code,
// run on simulated hardware.
package objects

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/google/uuid"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

// Machine files.
const (
	// Switched has eight GPUs behind NVSwitch.
	Switched = "model: H100-80GB\ncount: 8\n"
	// Pairs has four GPUs, of which 0-2 and 1-3 are NVLinked.
	Pairs = `model: A100-80GB
topology: |
        GPU0  GPU1  GPU2  GPU3
  GPU0   X    NODE  NV12  NODE
  GPU1  NODE   X    NODE  NV12
  GPU2  NV12  NODE   X    NODE
  GPU3  NODE  NV12  NODE   X
`
	// OneBridge has four GPUs, of which only 1-3 are NVLinked.
	OneBridge = `model: A100-80GB
topology: |
        GPU0  GPU1  GPU2  GPU3
  GPU0   X    NODE  NODE  NODE
  GPU1  NODE   X    NODE  NV12
  GPU2  NODE  NODE   X    NODE
  GPU3  NODE  NV12  NODE   X
`
)

// discovered saves the time that the simulator, like NVML, takes to start.
var discovered = struct {
	sync.Mutex
	byText map[string]*gpu.Machine
}{byText: map[string]*gpu.Machine{}}

// Machine discovers the hardware of a machine file. The result is read-only.
func Machine(tb testing.TB, text string) *gpu.Machine {
	tb.Helper()
	discovered.Lock()
	defer discovered.Unlock()
	if machine := discovered.byText[text]; machine != nil {
		return machine
	}
	file := filepath.Join(tb.TempDir(), "machine.yaml")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		tb.Fatal(err)
	}
	backend, err := sim.New(sim.Options{File: file, NodeName: "node"})
	if err != nil {
		tb.Fatal(err)
	}
	client := nvml.New(backend)
	defer client.Close()
	machine, err := client.Discover(tb.Context())
	if err != nil {
		tb.Fatal(err)
	}
	discovered.byText[text] = machine
	return machine
}

// WithOwnUUIDs returns a copy of a machine whose GPUs have UUIDs that no other node's have.
func WithOwnUUIDs(machine *gpu.Machine, node string) *gpu.Machine {
	own := *machine
	own.GPUs = slices.Clone(machine.GPUs)
	for i := range own.GPUs {
		own.GPUs[i].UUID = "GPU-" + uuid.NewSHA1(uuid.Nil, []byte(node+own.GPUs[i].UUID)).String()
	}
	return &own
}

// Node returns a node with 64 CPUs, 512Gi of memory and that many of
// nvidia.com/gpu.
func Node(name string, gpus int) *corev1.Node {
	resources := corev1.ResourceList{
		corev1.ResourceCPU:    resource.MustParse("64"),
		corev1.ResourceMemory: resource.MustParse("512Gi"),
		corev1.ResourcePods:   resource.MustParse("250"),
	}
	if gpus > 0 {
		resources[schema.ResourceGPU] = Count(gpus)
	}
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name}},
		Status:     corev1.NodeStatus{Capacity: resources, Allocatable: resources},
	}
}

// GPUNode returns what the agent of that mode publishes of an idle machine.
func GPUNode(name string, machine *gpu.Machine, mode v1alpha1.Mode) *v1alpha1.GPUNode {
	gpus := schema.GPUStatuses(machine)
	for i := range gpus {
		if mode != v1alpha1.ModeDevicePlugin {
			break
		}
		if !gpus[i].MIGEnabled {
			gpus[i].Resource = string(schema.ResourceGPU)
		}
		for j := range gpus[i].MIGDevices {
			device := &gpus[i].MIGDevices[j]
			device.Resource = string(schema.MIGResource(device.Profile))
		}
	}
	return &v1alpha1.GPUNode{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Status: v1alpha1.GPUNodeStatus{Mode: mode, GPUs: gpus},
	}
}

// Slices returns what the DRA driver publishes of a machine, with or without
// dynamic MIG.
func Slices(node string, machine *gpu.Machine, dynamicMIG bool) []*resourceapi.ResourceSlice {
	return SlicesWithFaults(node, catalog.Inventory{Machine: machine, OnDemand: dynamicMIG}, nil, true)
}

// SlicesWithFaults returns what the DRA driver publishes on a cluster with or without device taints.
func SlicesWithFaults(
	node string, inventory catalog.Inventory, faults health.Faults, taints bool,
) []*resourceapi.ResourceSlice {
	published := inventory.Slices(faults, catalog.Features{Shares: true, Counters: true, Taints: taints})
	var result []*resourceapi.ResourceSlice
	for i, slice := range published {
		result = append(result, &resourceapi.ResourceSlice{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%s-%d", node, i)},
			Spec: resourceapi.ResourceSliceSpec{
				Driver:   schema.DriverName,
				NodeName: &node,
				Pool: resourceapi.ResourcePool{
					Name: node, Generation: 1, ResourceSliceCount: int64(len(published)),
				},
				Devices:        slice.Devices,
				SharedCounters: slice.SharedCounters,
			},
		})
	}
	return result
}

// NICDriver is the name of another DRA driver, and of its class.
const NICDriver = "nic.example.com"

// NICSlice returns a slice of that driver with two devices.
func NICSlice(node string) *resourceapi.ResourceSlice {
	return &resourceapi.ResourceSlice{
		ObjectMeta: metav1.ObjectMeta{Name: node + "-nics"},
		Spec: resourceapi.ResourceSliceSpec{
			Driver:   NICDriver,
			NodeName: &node,
			Pool:     resourceapi.ResourcePool{Name: node, Generation: 1, ResourceSliceCount: 1},
			Devices:  []resourceapi.Device{{Name: "nic-1"}, {Name: "nic-0"}},
		},
	}
}

// Classes returns our two DeviceClasses and that of NICDriver.
func Classes() []*resourceapi.DeviceClass {
	class := func(name string, expressions ...string) *resourceapi.DeviceClass {
		return &resourceapi.DeviceClass{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec:       resourceapi.DeviceClassSpec{Selectors: selectors(expressions)},
		}
	}
	const ofType = "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '%s'"
	return []*resourceapi.DeviceClass{
		class(schema.ClassGPU, fmt.Sprintf(ofType, schema.TypeGPU)),
		class(schema.ClassMIG, fmt.Sprintf(ofType, schema.TypeMIG)),
		class(NICDriver, "device.driver == '"+NICDriver+"'"),
	}
}

func selectors(expressions []string) []resourceapi.DeviceSelector {
	var result []resourceapi.DeviceSelector
	for _, expression := range expressions {
		result = append(result, resourceapi.DeviceSelector{CEL: &resourceapi.CELDeviceSelector{Expression: expression}})
	}
	return result
}

// Count returns a whole number as a quantity.
func Count(n int) resource.Quantity { return *resource.NewQuantity(int64(n), resource.DecimalSI) }
