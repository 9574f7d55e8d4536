package deviceplugin

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// prefer picks the devices for a container. It leaves out those that are gone or withdrawn since the kubelet
// last heard, and those that the kubelet wrongly takes for free, unless the request must include them.
func (c *catalog) prefer(
	name corev1.ResourceName, request *pluginapi.ContainerPreferredAllocationRequest,
	pods []holders.Pod, avoid allocator.Set, last allocator.LastResort,
) []string {
	r := c.resources[name]
	if r == nil {
		return request.GetMustIncludeDeviceIDs()
	}
	preference := allocator.Preference{Size: int(request.GetAllocationSize()), Avoid: avoid, LastResort: last}
	if c.config.Flags.Plugin.SharedPolicy == v1alpha1.SharedPacked {
		preference.Sharing = allocator.Packed
	}
	var ids []string
	for _, id := range request.GetMustIncludeDeviceIDs() {
		if d, ok := r.byID[id]; ok {
			preference.MustInclude = append(preference.MustInclude, d.at)
		} else {
			ids = append(ids, id)
			preference.Size--
		}
	}
	free, terminating := c.available(r, request.GetAvailableDeviceIDs(), pods)
	for _, at := range c.choose(preference, free, terminating) {
		ids = append(ids, r.ids[at])
	}
	return ids
}

// available splits the devices that the kubelet calls available into those that are
// free, and those whose pod has been deleted but still runs. It drops the rest.
func (c *catalog) available(r *resource, ids []string, pods []holders.Pod) (free, terminating []allocator.Device) {
	holderOf := map[string]*holders.Pod{}
	for _, h := range heldDevices(pods) {
		if _, replica := splitID(h.id); !replica && (holderOf[h.id] == nil || h.pod.Active) {
			holderOf[h.id] = h.pod
		}
	}
	for _, id := range ids {
		d, ok := r.byID[id]
		if !ok {
			continue
		}
		switch _, withdrawn := c.withdrawn[d.offer.UUID()]; {
		case withdrawn:
		case holderOf[id] == nil:
			free = append(free, d.at)
		case !holderOf[id].Active:
			terminating = append(terminating, d.at)
		}
	}
	return free, terminating
}

// choose prefers free devices, since a pod must wait for a terminating one. It takes terminating devices
// if there are too few free ones, if they spare a last resort, or if only they give the NVLinks that the
// scheduler may have counted on.
func (c *catalog) choose(preference allocator.Preference, free, terminating []allocator.Device) []allocator.Device {
	preference.Available = free
	now := c.wiring.Prefer(preference)
	if len(terminating) == 0 {
		return now
	}
	preference.Available = slices.Concat(free, terminating)
	later := c.wiring.Prefer(preference)
	nowGPUs, laterGPUs := allocator.GPUsOf(now), allocator.GPUsOf(later)
	if len(now) < len(later) || (laterGPUs&c.usedOutside).Len() < (nowGPUs&c.usedOutside).Len() ||
		c.wiring.NVLinked(laterGPUs) && !c.wiring.NVLinked(nowGPUs) {
		return later
	}
	return now
}

// lastResort names the GPUs that are used outside Kubernetes. A pod that the agent has not heard
// of in time may need NVLink, which the scheduler has promised it.
func (s *server) lastResort(ctx context.Context, c *catalog, held []holders.Pod) allocator.LastResort {
	last := allocator.LastResort{GPUs: c.usedOutside}
	if last.GPUs == 0 {
		return last
	}
	if _, known := s.apiPods(ctx); known {
		arriving := s.arrivingPod(ctx, held)
		last.NeedsNVLink = arriving == nil || workload.NeedsNVLink(arriving)
	}
	return last
}
