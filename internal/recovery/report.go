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

// report is what recovery needs of a GPUNode. It has only metadata if the
// object is malformed, has no status, or says that NVIDIA's agent serves the node.
type report struct {
	metav1.ObjectMeta

	mode  v1alpha1.Mode
	agent *v1alpha1.Agent
	// readyAt is the position of the Ready condition if that is true, or else -1.
	readyAt int
	// notReady is that condition if it is false.
	notReady metav1.Condition
	gpus     int
	dead     []deadDevice
	// prepared has the claims that hold a device.
	prepared []types.NamespacedName
	// rivals has each group of pods to which the kubelet gave one device.
	rivals [][]types.UID
	// sets has the pods that hold several whole GPUs from the device plugin.
	sets []heldSet
}

// deadDevice is a GPU or a MIG device that has a fatal fault.
type deadDevice struct {
	// index and uuid are those of the physical GPU.
	index int
	uuid  string
	// placement is zero for a whole GPU.
	placement gpu.Placement
	// description is such as "GPU 3 (XID 79)".
	description string
	since       time.Time
	taint       resourceapi.DeviceTaint
	holders     []v1alpha1.Holder
}

type heldSet struct {
	pod    types.UID
	gpus   allocator.Set
	linked bool
}

func toReport(gpuNode *informer.GPUNode) *report {
	r := &report{}
	if gpuNode.Object != nil {
		r = newReport(gpuNode.Object, heldSets(gpuNode.Status))
	}
	r.ObjectMeta = gpuNode.ObjectMeta
	return r
}

func newReport(gpuNode *v1alpha1.GPUNode, sets []heldSet) *report {
	status := &gpuNode.Status
	ready := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionReady)
	if status.Mode == "" || ready != nil && ready.Reason == v1alpha1.ReasonNVIDIAAgentServing {
		return &report{}
	}
	r := &report{mode: status.Mode, agent: status.Agent, gpus: len(status.GPUs), sets: sets}
	if ready != nil && ready.Status == metav1.ConditionFalse {
		r.notReady = metav1.Condition{Reason: ready.Reason, LastTransitionTime: ready.LastTransitionTime}
	}
	r.readyAt = slices.IndexFunc(status.Conditions, func(c metav1.Condition) bool {
		return c.Type == v1alpha1.ConditionReady && c.Status == metav1.ConditionTrue
	})
	for i := range status.GPUs {
		r.addDeadDevices(&status.GPUs[i])
		r.addHolders(&status.GPUs[i])
	}
	return r
}

// heldSets takes a nil status if the links could not be read.
func heldSets(status *clusterstate.AgentStatus) []heldSet {
	if status == nil {
		return nil
	}
	var held []heldSet
	for uid, gpus := range status.WholeGPUsByPod() {
		if gpus.Len() > 1 {
			held = append(held, heldSet{uid, gpus, status.Wiring.NVLinked(gpus)})
		}
	}
	return held
}

func (r *report) addDeadDevices(g *v1alpha1.GPUStatus) {
	if isFatal(g.Fault) {
		dead := newDeadDevice(g, fmt.Sprint("GPU ", g.Index), g.Fault)
		for _, device := range schema.Devices(g) {
			dead.holders = append(dead.holders, device.Holders...)
		}
		r.dead = append(r.dead, dead)
		return
	}
	for _, device := range g.MIGDevices {
		if isFatal(device.Fault) {
			dead := newDeadDevice(g, fmt.Sprintf("MIG device %.32s of GPU %d", device.Profile, g.Index), device.Fault)
			// A pod that has the whole GPU has this part too.
			dead.placement, dead.holders = gpu.Placement{Start: int(device.Start), Size: int(device.Size)}, slices.Concat(device.Holders, g.Holders)
			r.dead = append(r.dead, dead)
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

func (r *report) addHolders(g *v1alpha1.GPUStatus) {
	for _, device := range schema.Devices(g) {
		for _, holder := range device.Holders {
			if holder.Claim != "" {
				r.prepared = append(r.prepared, types.NamespacedName{Namespace: holder.Namespace, Name: holder.Claim})
			}
		}
		holders := device.Holders
		if device != &g.DeviceStatus {
			holders = slices.Concat(holders, g.Holders)
		}
		// Only replicas, and claims, may share a device.
		if len(holders) > 1 && slices.ContainsFunc(holders, func(h v1alpha1.Holder) bool { return h.Replicas == 0 && h.Claim == "" }) {
			rivals := make([]types.UID, len(holders))
			for i, holder := range holders {
				rivals[i] = holder.UID
			}
			r.rivals = append(r.rivals, rivals)
		}
	}
}

func (r *report) isPrepared(claim *resourceapi.ResourceClaim) bool {
	return slices.Contains(r.prepared, types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name})
}
