package deviceplugin

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// splitID returns the UUID in a device ID, and whether the ID is a replica's.
func splitID(id string) (uuid string, replica bool) {
	uuid, _, replica = strings.Cut(id, replicaSeparator)
	return uuid, replica
}

// conflicts reports whether two pods cannot have these device IDs at once.
// Only replicas share a device, and a whole GPU includes its MIG devices.
func conflicts(machine *gpu.Machine, a, b string) bool {
	uuidA, replicaA := splitID(a)
	uuidB, replicaB := splitID(b)
	if uuidA == uuidB {
		return !replicaA || !replicaB
	}
	return contains(machine, uuidA, uuidB) || contains(machine, uuidB, uuidA)
}

func contains(machine *gpu.Machine, parent, instance string) bool {
	if machine == nil || !strings.HasPrefix(instance, "MIG-") {
		return false
	}
	g, _ := machine.Find(parent)
	return slices.ContainsFunc(g.MIG.Instances, func(i gpu.MIGInstance) bool { return i.UUID == instance })
}

// heldDevice is a device ID that a pod holds.
type heldDevice struct {
	pod      *holders.Pod
	resource corev1.ResourceName
	id       string
}

// heldDevices lists each pod's device IDs, once each even if an init container and a later one have the same.
func heldDevices(pods []holders.Pod) []heldDevice {
	var held []heldDevice
	for i := range pods {
		first := len(held)
		for _, d := range pods[i].Devices {
			if h := (heldDevice{pod: &pods[i], resource: d.Resource, id: d.ID}); !slices.Contains(held[first:], h) {
				held = append(held, h)
			}
		}
	}
	return held
}

// withhold says why a healthy device must not be handed out, or returns nil.
func withhold(machine *gpu.Machine, offer *config.Offer, held []heldDevice, delivery *delivery) *node.Problem {
	if offer.MIG == nil && offer.GPU.MIG.Enabled {
		return &node.Problem{
			Reason: v1alpha1.FaultMIGModeEnabled,
			Message: "CUDA cannot use a GPU in MIG mode as a whole; " +
				"set migStrategy to single or mixed, or turn MIG mode off",
		}
	}
	if err := delivery.failure(offer); err != nil {
		return &node.Problem{Reason: v1alpha1.FaultDeviceFilesMissing, Message: err.Error()}
	}
	// The kubelet knows a device only by resource and ID, so after a change of
	// config it would give a pod's GPU to another pod under the new name.
	id := deviceID(offer, 0)
	for _, h := range held {
		if conflicts(machine, h.id, id) && (h.id != id || h.resource != offer.Resource) {
			return heldUnderOldConfig(&h)
		}
	}
	return nil
}

func heldUnderOldConfig(held *heldDevice) *node.Problem {
	return &node.Problem{Reason: v1alpha1.FaultHeldUnderOldConfig, Message: fmt.Sprintf(
		"%s got it as %s under another config; it returns when that pod ends", held.pod, held.resource)}
}

// uses returns, by UUID, how each device is offered and which pods hold it.
func (c *catalog) uses(pods []holders.Pod) map[string]node.Use {
	uses := map[string]node.Use{}
	for i := range c.offers {
		offer := &c.offers[i]
		uses[offer.UUID()] = node.Use{
			Resource: offer.Resource, Replicas: offer.Replicas, Withheld: c.withdrawn[offer.UUID()],
		}
	}
	for _, h := range heldDevices(pods) {
		if h.pod.Name == "" {
			continue
		}
		uuid, replica := splitID(h.id)
		use := uses[uuid]
		if len(use.Holders) == 0 || use.Holders[len(use.Holders)-1].UID != h.pod.ObjectUID {
			use.Holders = append(use.Holders, v1alpha1.Holder{
				Namespace: h.pod.Namespace, Name: h.pod.Name, UID: h.pod.ObjectUID,
			})
		}
		if replica {
			use.Holders[len(use.Holders)-1].Replicas++
		}
		uses[uuid] = use
	}
	return uses
}
