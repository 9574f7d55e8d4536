package deviceplugin

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/node/holders"
)

// warnOfDuplicates gives an Event to each pod that has got several time-sliced replicas of
// one device for a container. Its author is likely to expect as many GPUs as replicas.
func (p *plugin) warnOfDuplicates(pods []holders.Pod) {
	warned := sets.New[types.UID]()
	for _, pod := range pods {
		first, replicas, devices := firstDuplicate(pod.Devices)
		if replicas == 0 || pod.ObjectUID == "" {
			continue
		}
		warned.Insert(pod.ObjectUID)
		if !p.warnedOfDuplicates.Has(pod.ObjectUID) {
			subject := &corev1.ObjectReference{
				APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.ObjectUID,
			}
			p.env.Events.Eventf(subject, corev1.EventTypeWarning, "ReplicasOfOneGPU",
				"Container %s asked for %d of %s and sees only %d: "+
					"node %s shares its GPUs, and had no free replica of another one",
				first.Container, replicas, first.Resource, devices, p.env.NodeName)
		}
	}
	p.warnedOfDuplicates = warned
}

// firstDuplicate finds a container that has fewer devices of a resource than replicas, and
// counts both. The counts are zero if there is none.
func firstDuplicate(held []holders.Device) (first holders.Device, replicas, devices int) {
	uuids, counts := map[holders.Device]sets.Set[string]{}, map[holders.Device]int{}
	limitOf := func(d holders.Device) holders.Device {
		return holders.Device{Container: d.Container, Resource: d.Resource}
	}
	for _, device := range held {
		limit := limitOf(device)
		if uuids[limit] == nil {
			uuids[limit] = sets.New[string]()
		}
		uuid, _ := splitID(device.ID)
		uuids[limit].Insert(uuid)
		counts[limit]++
	}
	for _, device := range held {
		if limit := limitOf(device); uuids[limit].Len() < counts[limit] {
			return limit, counts[limit], uuids[limit].Len()
		}
	}
	return holders.Device{}, 0, 0
}
