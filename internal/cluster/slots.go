package cluster

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// maxListedSlots bounds the free replicas of one device that a prediction lists. A
// device with more is far from running out, which is all that the prediction is for.
const maxListedSlots = 64

// slotDevice is a MIG device or a time-sliced GPU that the device plugin offers.
type slotDevice struct {
	resource      corev1.ResourceName
	gpu, instance int
	// slots is how many times it is offered, which is never while it is sick.
	slots int
}

// slotHolding is what one pod holds of one of a report's slotDevices.
type slotHolding struct {
	holder        Holder
	device, slots int
}

func (r *Report) addSlotDevice(g *v1alpha1.GPUStatus, instance int, status *v1alpha1.DeviceStatus) {
	device := slotDevice{resource: corev1.ResourceName(status.Resource), gpu: int(g.Index), instance: instance}
	if g.Fault == nil && status.Fault == nil {
		device.slots = max(int(status.Replicas), 1)
	}
	for _, h := range status.Holders {
		r.slotHoldings = append(r.slotHoldings, slotHolding{holderOf(h), len(r.slotDevices), max(int(h.Replicas), 1)})
	}
	r.slotDevices = append(r.slotDevices, device)
	r.healthy[device.resource] += device.slots
}

// slotUse says which of a node's slots are taken. Packing needs only their number.
type slotUse struct {
	report *Report
	// free is indexed like the report's slotDevices.
	free []int
	// byOwner has the GPUs of each ReplicaSet's or StatefulSet's pods.
	byOwner map[types.UID]allocator.Set
}

// newSlotUse takes the report's word for the pods that it lists, and predicts the rest.
func newSlotUse(report *Report, pods []*corev1.Pod) *slotUse {
	u := &slotUse{report: report, free: make([]int, len(report.slotDevices)), byOwner: map[types.UID]allocator.Set{}}
	for i, device := range report.slotDevices {
		u.free[i] = device.slots
	}
	var unreported []*corev1.Pod
	for _, pod := range pods {
		if !u.takeReported(pod) {
			unreported = append(unreported, pod)
		}
	}
	for _, pod := range inAdmissionOrder(unreported) {
		owner := schema.ReplicaOwner(pod)
		for _, l := range podLimits(pod, func(name corev1.ResourceName) bool { return report.slotShares[name] > 0 }) {
			for _, device := range u.predict(l.name, l.total, u.byOwner[owner]) {
				u.take(owner, device, 1)
			}
		}
	}
	return u
}

func (u *slotUse) takeReported(pod *corev1.Pod) (found bool) {
	for _, holding := range u.report.slotHoldings {
		if holding.holder.is(pod) {
			u.take(schema.ReplicaOwner(pod), holding.device, holding.slots)
			found = true
		}
	}
	return found
}

func (u *slotUse) take(owner types.UID, device, slots int) {
	u.free[device] = max(u.free[device]-slots, 0)
	if owner != "" {
		u.byOwner[owner] |= allocator.SetOf(u.report.slotDevices[device].gpu)
	}
}

// predict returns the device of each slot that the plugin would choose.
func (u *slotUse) predict(name corev1.ResourceName, size int, avoid allocator.Set) []int {
	preference := allocator.Preference{Size: min(size, maxListedSlots), Sharing: u.report.sharing, Avoid: avoid}
	for i, device := range u.report.slotDevices {
		if device.resource != name {
			continue
		}
		for replica := range min(u.free[i], maxListedSlots) {
			preference.Available = append(preference.Available, allocator.Device{GPU: device.gpu, Instance: device.instance, Replica: replica})
		}
	}
	var devices []int
	for _, chosen := range u.report.wiring.Prefer(preference) {
		devices = append(devices, slices.IndexFunc(u.report.slotDevices, func(d slotDevice) bool {
			return d.gpu == chosen.GPU && d.instance == chosen.Instance
		}))
	}
	return devices
}

// repeats reports whether a container would get several replicas of one device.
func (u *slotUse) repeats(l *limit) bool {
	distinct := 0
	for i, device := range u.report.slotDevices {
		if device.resource == l.name && u.free[i] > 0 {
			distinct++
		}
	}
	return distinct > 0 && slices.ContainsFunc(l.containers, func(c containerLimit) bool { return c.count > distinct })
}

// besideReplica reports whether a pod would get part of a GPU that another of its owner's has.
func (u *slotUse) besideReplica(l *limit, owner types.UID) bool {
	taken := u.byOwner[owner]
	return taken != 0 && slices.ContainsFunc(u.predict(l.name, l.total, taken), func(device int) bool {
		return taken.Has(u.report.slotDevices[device].gpu)
	})
}
