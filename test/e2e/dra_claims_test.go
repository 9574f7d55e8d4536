package e2e

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestDRAExamples(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, `
model: H100-80GB
clique: rack-a
topology: |
          GPU0 GPU1 GPU2 GPU3
  GPU0     X   NODE NV12 SYS
  GPU1    NODE  X   SYS  NV12
  GPU2    NV12 SYS   X   NODE
  GPU3    SYS  NV12 NODE  X
`)
	e.Apply("dra-gpu.yaml")
	whole := e.WaitRunning("whole-gpu")
	if len(whole.GPUs) != 1 || whole.Env["GPUPACK_MEMORY_BYTES"] != strconv.Itoa(81079<<20) {
		t.Fatalf("a claim with no amount got GPUs %v and %v, want all of one", whole.GPUs, whole.Env)
	}
	e.Apply("dra-nvlink-pair.yaml")
	otherPair := 1 - whole.GPUs[0]%2
	e.wantGPUs(e.WaitRunning("nvlink-pair"), otherPair, otherPair+2)

	e.Apply("dra-one-claim-two-pods.yaml")
	last := whole.GPUs[0] ^ 2
	second := e.WaitRunning("common-b")
	e.wantGPUs(e.WaitRunning("common-a"), last)
	e.wantGPUs(second, last)
	e.WaitGPUNode(e.node, "both holders of the common GPU", func(n *v1alpha1.GPUNode) bool {
		holders := n.Status.GPUs[last].Holders
		return n.Status.Summary.Free == 0 && len(holders) == 2 &&
			holders[1].Name == "common-b" && holders[1].Claim == "common-gpu"
	})

	label := `{"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}`
	_, err := e.Kube.CoreV1().Namespaces().Patch(t.Context(), e.Namespace,
		types.MergePatchType, []byte(label), metav1.PatchOptions{})
	e.Must(err)
	e.Apply("dra-admin-access.yaml")
	e.wantGPUs(e.WaitRunning("monitor"), 0, 1, 2, 3)

	// The monitor holds nothing, so the freed GPUs can be sliced and paired.
	e.DeletePods("whole-gpu", "nvlink-pair", "common-a")
	e.submit("clique", draGPU("count: 2")+", constraints: [{matchAttribute: gpupack.io/clique}]")
	e.Apply("dra-mig.yaml")
	if got := e.WaitRunning("clique").GPUs; len(got) != 2 {
		t.Errorf("a claim within one clique got GPUs %v", got)
	}
	large := e.WaitContainer("three-slices", "large")
	capabilities := capabilitiesOf(large)
	for _, name := range []string{"middle", "small"} {
		c := e.WaitContainer("three-slices", name)
		e.wantGPUs(c, large.GPUs...)
		capabilities = append(capabilities, capabilitiesOf(c)...)
	}
	slices.Sort(capabilities)
	if len(capabilities) != 6 || len(slices.Compact(capabilities)) != 6 {
		t.Errorf("the containers have %v, want a GPU instance and a compute instance each", capabilities)
	}
	e.wantUndisturbed(second)
}

func TestDRASelectors(t *testing.T) {
	t.Parallel()
	const uuid = "GPU-00000000-0000-0000-0000-000000000003"
	e := newDRAEnv(t, `
model: A10
count: 10
gpus:
- {index: 1, model: T4}
- {index: 2, model: H200}
- {index: 3, uuid: `+uuid+`}
- {index: 5, pciAddress: "0000:f5:00.0", pcieRoot: "pci0000:f4", numaNode: 3}
- {index: 6, model: L40S}
- {index: 7, model: A30, mig: [2g.12gb, 1g.6gb]}
- {index: 8, model: V100-32GB}
- {index: 9, model: V100-32GB}
`)
	const standard = "device.attributes['resource.kubernetes.io']"
	alternative := func(name, model string) string {
		return fmt.Sprintf("{name: %s, deviceClassName: %s, %s}",
			name, schema.ClassGPU, draSelect("gpu.productName.contains('"+model+"')"))
	}
	tests := map[string]struct {
		devices string
		want    []int
	}{
		"model": {
			draGPU(draSelect("gpu.productName.lowerAscii().matches('^.*t4.*$') && " +
				"gpu.driverVersion.isGreaterThan(semver('500.0.0'))")),
			[]int{1},
		},
		"memory": {
			draGPU(draSelect("device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('100Gi'))")), []int{2},
		},
		"uuid":  {draGPU(draSelect("gpu.uuid == '" + uuid + "'")), []int{3}},
		"index": {draGPU(draSelect("gpu.index == 4 && device.attributes['gpupack.io'].index == 4")), []int{4}},
		"standard": {
			draGPU(draSelect(standard + ".pciBusID == '0000:f5:00.0' && " + standard +
				".pcieRoot == 'pci0000:f4' && " + standard + ".numaNode == 3")),
			[]int{5},
		},
		"first": {
			"requests: [{name: gpu, firstAvailable: [" + alternative("best", "B200") + ", " +
				alternative("next", "L40S") + "]}]",
			[]int{6},
		},
		"fixed": {draSlice("2g.12gb"), []int{7}},
		"count": {draGPU("count: 2", draSelect("gpu.architecture == 'Volta'")), []int{8, 9}},
	}
	for name, test := range tests {
		e.submit(name, test.devices)
	}
	for name, test := range tests {
		e.wantGPUs(e.WaitRunning(name), test.want...)
	}
	// The one GPU that is left serves a plain limit.
	e.wantGPUs(e.Run("limit", lab.GPUs(1)), 0)

	fixed := e.waitInstances("7:2g.12gb", "7:1g.6gb")
	e.DeletePods("fixed")
	e.WaitGPUNode(e.node, "the fixed instance to be free and unchanged", func(n *v1alpha1.GPUNode) bool {
		return slices.ContainsFunc(n.Status.GPUs[7].MIGDevices, func(d v1alpha1.MIGDeviceStatus) bool {
			return d.UUID == fixed["7:2g.12gb"] && len(d.Holders) == 0
		})
	})
}

func TestDRASharesAreCountedExactly(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: big\ncount: 1\nmodels: [{name: big, product: Big, memoryMiB: 81920}]\n")
	first, second := e.run("first", draShare("60Gi")), e.run("second", draShare("20479Mi"))
	got := first.Env
	if got["GPUPACK_MEMORY_BYTES"] != strconv.Itoa(60<<30) || got["GPUPACK_MEMORY_FRACTION"] != "0.737500" {
		t.Errorf("60Gi of 80Gi is told as %v", got)
	}
	e.submit("too-much", draShare("2Mi"))
	e.WaitUnschedulable("too-much")
	e.wantGPUs(e.run("the-rest", draShare("1Mi")), 0)
	e.WaitGPUNode(e.node, "the first share", func(n *v1alpha1.GPUNode) bool {
		holders := n.Status.GPUs[0].Holders
		return len(holders) == 3 && holders[0].Name == "first" &&
			holders[0].UID == first.PodUID && holders[0].Memory.String() == "60Gi"
	})
	e.remove("first")
	e.wantGPUs(e.WaitRunning("too-much"), 0)
	e.wantUndisturbed(second)
}

func TestDRAMakesMIGOnDemand(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 1\n")
	e.submit("small", draSlice("1g.10gb"))
	e.submit("middle", draSlice("2g.20gb"))
	e.submit("large", draSlice("3g.40gb"))
	small, _, large := e.WaitRunning("small"), e.WaitRunning("middle"), e.WaitRunning("large")
	before := e.waitInstances("0:1g.10gb", "0:2g.20gb", "0:3g.40gb")
	e.submit("whole", draGPU())
	e.WaitUnschedulable("whole")

	e.remove("middle")
	other := e.run("other", draSlice("1g.20gb"))
	after := e.waitInstances("0:1g.10gb", "0:1g.20gb", "0:3g.40gb")
	if before["0:1g.10gb"] != after["0:1g.10gb"] || before["0:3g.40gb"] != after["0:3g.40gb"] {
		t.Errorf("the instances were %v and are %v", before, after)
	}
	e.wantUndisturbed(small, large)
	for _, capability := range capabilitiesOf(other) {
		if slices.Contains(small.Devices, capability) || slices.Contains(large.Devices, capability) {
			t.Errorf("%s is in two containers", capability)
		}
	}

	e.remove("small", "other", "large")
	if whole := e.WaitRunning("whole"); len(capabilitiesOf(whole)) > 0 || len(whole.GPUs) != 1 {
		t.Errorf("the whole GPU came as %v", whole.Devices)
	}
	e.remove("whole")
	e.waitNothingLeft()

	e.Must(e.node.SetLabel(t.Context(), "nvidia.com/mig.config", "all-disabled"))
	e.WaitEvent(e.node.Name, "DynamicMIGRefused")
	e.waitCondition(v1alpha1.ModeDRA, true, "MIG manager")
	e.waitDevices("only the whole GPU", func(devices map[string]resourceapi.Device) bool { return len(devices) == 1 })
	e.Must(e.node.SetMachine("model: H100-80GB\ncount: 1\ngpus: [{index: 0, mig: []}]\n"))
	e.waitNoSlices()
	e.WaitGPUNode(e.node, "a reason for the GPU that has no devices", func(n *v1alpha1.GPUNode) bool {
		fault := n.Status.GPUs[0].Fault
		return n.Status.Summary.Free == 0 && fault != nil && fault.Reason == "NoMIGDevices"
	})
}

func TestDRASickGPUIsTaintedAndReturns(t *testing.T) {
	t.Parallel()
	const machine = "model: H100-80GB\ncount: 2\n"
	e := newDRAEnv(t, machine)
	first := draSelect("gpu.index == 0")
	running := e.run("running", draShare("10Gi", first))
	waitHealth := func(want corev1.ResourceHealthStatus, message string) {
		t.Helper()
		e.Eventually("the pod's device to be "+string(want), func(context.Context) error {
			statuses := e.Pod("running").Status.ContainerStatuses[0].AllocatedResourcesStatus
			for _, status := range statuses {
				for _, r := range status.Resources {
					if r.Health == want &&
						(message == "" || r.Message != nil && strings.Contains(*r.Message, message)) {
						return nil
					}
				}
			}
			return fmt.Errorf("it is %v", statuses)
		})
	}
	waitHealth(corev1.ResourceHealthStatusHealthy, "")

	e.Must(e.node.SetMachine(machine + "gpus: [{index: 0, xids: [79]}]\n"))
	waitHealth(corev1.ResourceHealthStatusUnhealthy, "79")
	e.waitDevices("taints on the devices of GPU 0 alone", func(devices map[string]resourceapi.Device) bool {
		for name, device := range devices {
			tainted := len(device.Taints) == 1 &&
				device.Taints[0].Key == schema.TaintXID && device.Taints[0].Value == "79"
			if tainted != strings.HasPrefix(name, "gpu-0") {
				return false
			}
		}
		return len(devices) == 2*26
	})
	e.submit("waiting", draShare("10Gi", first))
	e.WaitUnschedulable("waiting")
	e.wantGPUs(e.run("elsewhere", draShare("10Gi")), 1)
	e.wantGPUs(e.run("diagnostic",
		draShare("10Gi", first, "tolerations: [{key: "+schema.TaintXID+", operator: Exists}]")), 0)
	e.force("too-late", "gpu-0", "10Gi")
	e.wantRefusal("too-late", "is unhealthy")

	e.Must(e.node.SetMachine(machine))
	e.wantGPUs(e.WaitRunning("waiting"), 0)
	waitHealth(corev1.ResourceHealthStatusHealthy, "")
	e.wantUndisturbed(running)
}

// TestDRASkew has the basic cases, which hold on every supported version.
// `make test-skew` runs it on the oldest.
func TestDRASkew(t *testing.T) {
	t.Parallel()
	const machine = "model: H100-80GB\ncount: 4\ngpus:\n- {index: 3, mig: [3g.40gb]}\n"
	e := newDRAEnv(t, machine)
	e.Apply("dra-gpu.yaml")
	e.Apply("dra-one-claim-two-pods.yaml")
	whole, common := e.WaitRunning("whole-gpu"), e.WaitRunning("common-a")
	e.wantGPUs(e.WaitRunning("common-b"), common.GPUs...)
	if len(whole.GPUs) != 1 || len(common.GPUs) != 1 || whole.GPUs[0] == common.GPUs[0] {
		t.Fatalf("two claims got GPUs %v and %v", whole.GPUs, common.GPUs)
	}
	slice := e.run("slice",
		"requests: ["+draRequest("gpu", schema.ClassMIG, draSelect("gpu.profile == '3g.40gb' && gpu.uuid != ''"))+"]")
	e.wantGPUs(slice, 3)

	free := 0 + 1 + 2 - whole.GPUs[0] - common.GPUs[0]
	freeName := fmt.Sprint("gpu-", free)
	if e.Minor() < 36 {
		e.waitCondition(v1alpha1.ModeDRA, true, "devices are exclusive")
		e.waitCondition(v1alpha1.ModeDRA, true, "MIG devices are fixed")
		e.waitDevices("three GPUs and the fixed instance", func(devices map[string]resourceapi.Device) bool {
			return len(devices) == 4
		})
		// This kubelet would start the pod with no GPU, if its Node did not list zero of them.
		e.Create(lab.NewPod("limit", lab.GPUs(1), objects.BoundTo(e.node.Name)))
		e.WaitPod("limit", "to be rejected", func(pod *corev1.Pod) bool { return pod.Status.Reason == "OutOfnvidia.com/gpu" })
	}
	e.Must(e.node.SetMachine(machine + fmt.Sprintf("- {index: %d, xids: [79]}\n", free)))
	e.waitDevices("the sick GPU to be withdrawn", func(devices map[string]resourceapi.Device) bool {
		device, listed := devices[freeName]
		return len(devices) > 0 && listed == (e.Minor() >= 36) && listed == (len(device.Taints) > 0)
	})
	e.submit("waiting", draGPU())
	e.WaitUnschedulable("waiting")
	e.Must(e.node.SetMachine(machine))
	e.wantGPUs(e.WaitRunning("waiting"), free)

	e.Must(e.node.RestartAgent(t.Context(), lab.DRADriver))
	e.wantUndisturbed(whole, common, slice)
	e.DeletePods("whole-gpu", "common-a", "common-b", "slice", "waiting")
	e.waitNothingLeft("3:3g.40gb")
}
