package snapshot

import (
	"cmp"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// listPublished takes a DRA node's GPUs from its slices and their holders from
// the claims. The GPUNode adds links, faults and GPUs that are not published.
func (n *Node) listPublished(published []cluster.PublishedGPU, gaps *Gaps) {
	if n.View.Free().Wiring != nil {
		n.listReported()
	}
	for i, p := range published {
		if n.Machine == nil && p.UUID != "" {
			n.GPUs = append(n.GPUs, GPU{Index: i, Model: shortModel(p.Model), MemoryBytes: p.MemoryBytes, Device: Device{UUID: p.UUID, share: 1}})
		}
	}
	for i := range n.GPUs {
		g := &n.GPUs[i]
		var devices []*resourceapi.Device
		if g.Index < len(published) {
			devices = published[g.Index].Devices
		}
		g.withheld = g.withheld || len(devices) == 0
		if g.FirstFault() == nil {
			g.Fault = taintFault(devices)
		}
		if !gaps.Has(Claims) {
			g.takeGrants(devices, n.grants)
		}
	}
}

// taintFault describes a GPU of which all devices are tainted, or returns nil.
func taintFault(devices []*resourceapi.Device) *v1alpha1.Fault {
	var fault *v1alpha1.Fault
	for _, device := range devices {
		i := slices.IndexFunc(device.Taints, func(t resourceapi.DeviceTaint) bool {
			return t.Effect == resourceapi.DeviceTaintEffectNoSchedule || t.Effect == resourceapi.DeviceTaintEffectNoExecute
		})
		// Without its driver the whole node is unavailable, and no GPU is sick for that.
		if i < 0 || device.Taints[i].Value == v1alpha1.FaultDriverUnavailable {
			return nil
		}
		fault = &v1alpha1.Fault{Reason: "Tainted", Message: "its devices have the taint " + device.Taints[i].String()}
	}
	return fault
}

// takeGrants replaces the holders. Claims are ahead of the GPUNode, except for a
// device that is no longer published.
func (g *GPU) takeGrants(devices []*resourceapi.Device, grants []grant) {
	if len(devices) == 0 {
		return
	}
	for _, d := range g.devices() {
		d.Holders = nil
	}
	var onDemand []schema.SliceDevice
	for _, device := range devices {
		switch parsed, _ := schema.ParseSliceDevice(device); { // It is one of a GPU's.
		case parsed.Profile == "":
		case uuidOf(device) == "":
			onDemand = append(onDemand, parsed)
		default:
			g.slice(parsed, uuidOf(device))
		}
		for _, granted := range grants {
			if granted.result.Device == device.Name {
				g.take(device, granted)
			}
		}
	}
	slices.SortStableFunc(g.Slices, func(a, b Slice) int { return cmp.Compare(a.Placement.Start, b.Placement.Start) })

	onDemand = slices.DeleteFunc(onDemand, func(d schema.SliceDevice) bool {
		return slices.ContainsFunc(g.Slices, func(s Slice) bool { return s.Placement.Overlaps(d.Placement) })
	})
	if len(g.Slices) > 0 && len(onDemand) > 0 {
		g.LargestNewSlice = slices.MaxFunc(onDemand, func(a, b schema.SliceDevice) int {
			return cmp.Or(cmp.Compare(a.MemoryBytes, b.MemoryBytes), cmp.Compare(g.shareOf(a.Profile), g.shareOf(b.Profile)))
		}).Profile
	}
}

// uuidOf is empty for a MIG device that is made on demand.
func uuidOf(device *resourceapi.Device) string {
	return ptr.Deref(device.Attributes[schema.AttributeUUID].StringValue, "")
}

func (g *GPU) take(device *resourceapi.Device, granted grant) {
	parsed, _ := schema.ParseSliceDevice(device) // It is one of a GPU's.
	d, bytes := &g.Device, int64(0)
	if parsed.Profile != "" {
		d = g.slice(parsed, uuidOf(device))
	} else if memory := granted.result.ConsumedCapacity[schema.CapacityMemory]; granted.result.ShareID != nil {
		bytes = memory.Value()
	}
	holder := Holder{Namespace: granted.claim.Namespace, Claim: granted.claim.Name}
	pods := slices.DeleteFunc(slices.Clone(granted.claim.Status.ReservedFor), func(user resourceapi.ResourceClaimConsumerReference) bool {
		return user.APIGroup != "" || user.Resource != string(Pods)
	})
	if len(pods) == 0 {
		d.holdClaim(holder, bytes, parsed.MemoryBytes, 1)
	}
	for _, pod := range pods {
		holder.Pod, holder.UID = pod.Name, pod.UID
		d.holdClaim(holder, bytes, parsed.MemoryBytes, len(pods))
	}
}

// slice finds a MIG device, or adds it.
func (g *GPU) slice(parsed schema.SliceDevice, uuid string) *Device {
	i := slices.IndexFunc(g.Slices, func(s Slice) bool {
		return s.Profile == parsed.Profile && (uuid != "" && s.UUID == uuid || uuid == "" && s.Placement == parsed.Placement)
	})
	if i < 0 {
		i = len(g.Slices)
		g.Slices = append(g.Slices, Slice{Profile: parsed.Profile, Placement: parsed.Placement, Device: Device{UUID: uuid, share: g.shareOf(parsed.Profile)}})
	}
	return &g.Slices[i].Device
}

// holdClaim adds one of the pods that use a claim for some bytes of the device.
func (d *Device) holdClaim(h Holder, bytes, memoryBytes int64, users int) {
	h.Share = d.share / float64(users)
	// A whole GPU is a share of all its memory, which slices round down to a MiB.
	if bytes > 0 && bytes>>20 < memoryBytes>>20 {
		h.MemoryBytes, h.Share = bytes, h.Share*float64(bytes)/float64(memoryBytes)
	}
	d.Holders = append(d.Holders, h)
}
