package recovery

import (
	"fmt"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// gpuNodeStatus is what recovery needs of a GPUNode. It has only metadata if the object is malformed,
// has no status, or says that NVIDIA's agent serves the node.
type gpuNodeStatus struct {
	metav1.ObjectMeta

	mode  v1alpha1.Mode
	agent *v1alpha1.Agent
	// readyIndex is the index of the Ready condition if that is true, and otherwise -1.
	readyIndex int
	// notReady is the Ready condition if that is false, and otherwise zero.
	notReady metav1.Condition
	gpus     int
	dead     []deadDevice
	// prepared lists the claims that the agent has prepared.
	prepared []types.NamespacedName
	// doubleAllocations has, for each exclusive device that the kubelet gave out more than once, the pods
	// that got it.
	doubleAllocations [][]types.UID
	// multiGPUPods lists the pods that hold several whole GPUs from the device plugin.
	multiGPUPods []multiGPUPod
}

// deadDevice is a GPU or a MIG device that has a fatal fault.
type deadDevice struct {
	// index and uuid are those of the physical GPU.
	index int
	uuid  string
	// placement is zero for a whole GPU.
	placement gpu.Placement
	// description is for messages, as in "GPU 3 (XID 79)".
	description string
	since       time.Time
	taint       resourceapi.DeviceTaint
	holders     []v1alpha1.Holder
}

type multiGPUPod struct {
	pod    types.UID
	gpus   allocator.Set
	linked bool
}

func toStatus(gpuNode *informer.GPUNode) *gpuNodeStatus {
	s := &gpuNodeStatus{}
	if gpuNode.Object != nil {
		s = newGPUNodeStatus(gpuNode.Object, multiGPUPodsOf(gpuNode.Status))
	}
	s.ObjectMeta = gpuNode.ObjectMeta
	return s
}

func newGPUNodeStatus(gpuNode *v1alpha1.GPUNode, multiGPUPods []multiGPUPod) *gpuNodeStatus {
	status := &gpuNode.Status
	ready := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionReady)
	if status.Mode == "" || ready != nil && ready.Reason == v1alpha1.ReasonNVIDIAAgentServing {
		return &gpuNodeStatus{}
	}
	s := &gpuNodeStatus{mode: status.Mode, agent: status.Agent, gpus: len(status.GPUs), multiGPUPods: multiGPUPods}
	if ready != nil && ready.Status == metav1.ConditionFalse {
		s.notReady = metav1.Condition{Reason: ready.Reason, LastTransitionTime: ready.LastTransitionTime}
	}
	s.readyIndex = slices.IndexFunc(status.Conditions, func(c metav1.Condition) bool {
		return c.Type == v1alpha1.ConditionReady && c.Status == metav1.ConditionTrue
	})
	for i := range status.GPUs {
		s.addDeadDevices(&status.GPUs[i])
		s.addHolders(&status.GPUs[i])
	}
	return s
}

// multiGPUPodsOf lists the pods with several whole GPUs. The status is nil if the GPUNode's links are invalid.
func multiGPUPodsOf(status *clusterstate.AgentStatus) []multiGPUPod {
	if status == nil {
		return nil
	}
	var held []multiGPUPod
	for uid, gpus := range status.WholeGPUsByPod() {
		if gpus.Len() > 1 {
			held = append(held, multiGPUPod{uid, gpus, status.Wiring.NVLinked(gpus)})
		}
	}
	return held
}

func (s *gpuNodeStatus) addDeadDevices(g *v1alpha1.GPUStatus) {
	if isFatal(g.Fault) {
		dead := newDeadDevice(g, fmt.Sprint("GPU ", g.Index), g.Fault)
		for _, device := range schema.Devices(g) {
			dead.holders = append(dead.holders, device.Holders...)
		}
		s.dead = append(s.dead, dead)
		return
	}
	for _, device := range g.MIGDevices {
		if isFatal(device.Fault) {
			dead := newDeadDevice(g, fmt.Sprintf("MIG device %.32s of GPU %d", device.Profile, g.Index), device.Fault)
			dead.placement = gpu.Placement{Start: int(device.Start), Size: int(device.Size)}
			// A pod that holds the whole GPU depends on this MIG device too.
			dead.holders = slices.Concat(device.Holders, g.Holders)
			s.dead = append(s.dead, dead)
		}
	}
}

func isFatal(fault *v1alpha1.Fault) bool { return fault != nil && fault.Fatal }

func newDeadDevice(g *v1alpha1.GPUStatus, name string, fault *v1alpha1.Fault) deadDevice {
	why := fault.Reason
	if fault.XID != 0 {
		why = fmt.Sprint("XID ", fault.XID)
	}
	return deadDevice{
		index: int(g.Index), uuid: g.UUID, description: fmt.Sprintf("%s (%.32s)", name, why), since: fault.Since.Time,
		taint: schema.FaultTaint(fault.Reason, int(fault.XID)),
	}
}

func (s *gpuNodeStatus) addHolders(g *v1alpha1.GPUStatus) {
	for _, device := range schema.Devices(g) {
		for _, holder := range device.Holders {
			if holder.Claim != "" {
				s.prepared = append(s.prepared, types.NamespacedName{Namespace: holder.Namespace, Name: holder.Claim})
			}
		}
		holders := device.Holders
		if device != &g.DeviceStatus {
			holders = slices.Concat(holders, g.Holders)
		}
		// Only time-sliced replicas and claims may share a device.
		isExclusive := func(h v1alpha1.Holder) bool { return h.Replicas == 0 && h.Claim == "" }
		if len(holders) > 1 && slices.ContainsFunc(holders, isExclusive) {
			uids := make([]types.UID, len(holders))
			for i, holder := range holders {
				uids[i] = holder.UID
			}
			s.doubleAllocations = append(s.doubleAllocations, uids)
		}
	}
}

func (s *gpuNodeStatus) isPrepared(claim *resourceapi.ResourceClaim) bool {
	return slices.Contains(s.prepared, types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name})
}
