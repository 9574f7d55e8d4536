package snapshot

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// listReported takes the GPUs, with their holders, from the GPUNode.
func (n *Node) listReported() {
	status := &n.GPUNode.Status
	n.Machine, _ = schema.Machine(status) // The report was made from it.
	for i := range status.GPUs {
		reported, memory := &status.GPUs[i], n.Machine.GPUs[i].MemoryBytes
		g := GPU{Index: i, Model: shortModel(reported.Product), MemoryBytes: memory, Device: reportedDevice(&reported.DeviceStatus, 1, memory)}
		g.memorySlices = int(reported.MemorySlices)
		for j := range reported.MIGDevices {
			mig := &reported.MIGDevices[j]
			g.Slices = append(g.Slices, Slice{
				Profile:   mig.Profile,
				Placement: gpu.Placement{Start: int(mig.Start), Size: int(mig.Size)},
				Device:    reportedDevice(&mig.DeviceStatus, g.shareOf(mig.Profile), 0),
			})
		}
		g.withheld = reported.Hidden || n.Mode != v1alpha1.ModeDRA && reported.Resource == "" && len(g.Slices) == 0
		n.GPUs = append(n.GPUs, g)
	}
}

func (g *GPU) shareOf(profile string) float64 { return cluster.MIGFraction(profile, g.memorySlices) }

func reportedDevice(status *v1alpha1.DeviceStatus, share float64, memoryBytes int64) Device {
	d := Device{UUID: status.UUID, Resource: corev1.ResourceName(status.Resource), Fault: status.Fault, share: share}
	if status.Replicas > 1 {
		d.Replicas = int(status.Replicas)
	}
	// That is the node's problem, and the same for all of its GPUs.
	if d.Fault != nil && d.Fault.Reason == v1alpha1.FaultDriverUnavailable {
		d.Fault = nil
	}
	users := map[[2]string]int{}
	for _, h := range status.Holders {
		users[[2]string{h.Namespace, h.Claim}]++
	}
	for _, h := range status.Holders {
		holder := Holder{Namespace: h.Namespace, Pod: h.Name, UID: h.UID, Claim: h.Claim}
		if h.Claim == "" {
			d.hold(holder, int(h.Replicas))
			continue
		}
		var bytes int64
		if h.Memory != nil {
			bytes = h.Memory.Value()
		}
		d.holdClaim(holder, bytes, memoryBytes, users[[2]string{h.Namespace, h.Claim}])
	}
	return d
}

// hold adds a pod that has the device, or some of its replicas, from a plugin.
func (d *Device) hold(h Holder, replicas int) {
	h.Share = d.share
	if d.Replicas > 1 {
		h.Replicas = max(replicas, 1)
		h.Share = d.share * float64(h.Replicas) / float64(d.Replicas)
	}
	d.Holders = append(d.Holders, h)
}

// listCounted makes up GPUs and pools for what the kubelet offers, and reports
// whether it has any.
func (n *Node) listCounted() bool {
	free := n.View.Free()
	for _, slots := range free.Slots {
		name, share := corev1.ResourceName(slots.Name), float64(slots.Share)/allocator.Whole
		if total := n.allocatable(name); share > 0 {
			n.Pools = append(n.Pools, Pool{Share: share, Device: Device{Resource: name, Replicas: total, share: share * float64(total)}})
		}
	}
	well := n.allocatable(schema.ResourceGPU)
	if well > len(free.GPUs) {
		return len(n.Pools) > 0 // The name stands for replicas or MIG devices.
	}
	for i := range min(max(cluster.Count(n.Object.Status.Capacity[schema.ResourceGPU]), well), gpu.MaxGPUs) {
		g := GPU{Index: i, Model: shortModel(cluster.LabelledModel(n.Object)), Device: Device{Resource: schema.ResourceGPU, share: 1}}
		if i >= well {
			g.Fault = &v1alpha1.Fault{Reason: "Unhealthy", Message: "the device plugin calls it unhealthy, or is not running"}
		}
		n.GPUs = append(n.GPUs, g)
	}
	return len(n.GPUs)+len(n.Pools) > 0
}

// matchPods squares the holders with the pods, which decide how much is in use:
// the GPUNode lags behind them, and leaves out what init containers hold.
func (n *Node) matchPods() {
	var devices []*Device
	// What the scheduler predicts to be taken is dealt out first.
	for _, taken := range []bool{true, false} {
		for i := range n.GPUs {
			if n.isPredictedTaken(i) == taken {
				devices = append(devices, n.GPUs[i].devices()...)
			}
		}
	}
	for i := range n.Pools {
		devices = append(devices, &n.Pools[i].Device)
	}
	for _, d := range devices {
		d.Holders = slices.DeleteFunc(d.Holders, func(h Holder) bool { return !slices.ContainsFunc(n.Pods, h.Is) })
	}
	for _, pod := range n.Pods {
		limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{ExcludeOverhead: true})
		for _, name := range slices.Sorted(maps.Keys(limits)) {
			offered := slices.DeleteFunc(slices.Clone(devices), func(d *Device) bool { return d.Resource != name })
			dealOut(offered, pod, cluster.Count(limits[name]), !n.Counted)
		}
	}
}

func (n *Node) isPredictedTaken(index int) bool {
	free := n.View.Free()
	return free.Wiring != nil && index < len(free.GPUs) && free.GPUs[index].Free == 0
}

// dealOut gives a pod as many of the devices as it still lacks, sick ones last.
func dealOut(devices []*Device, pod *corev1.Pod, wanted int, predicted bool) {
	for _, d := range devices {
		for _, h := range d.Holders {
			if h.Is(pod) {
				wanted -= max(h.Replicas, 1)
			}
		}
	}
	for _, sick := range []bool{false, true} {
		for _, d := range devices {
			if taken := min(wanted, max(d.Replicas, 1)-d.Held()); taken > 0 && (d.Fault != nil) == sick {
				d.hold(Holder{Namespace: pod.Namespace, Pod: pod.Name, UID: pod.UID, Predicted: predicted}, taken)
				wanted -= taken
			}
		}
	}
}
