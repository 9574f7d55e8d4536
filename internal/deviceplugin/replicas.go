package deviceplugin

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// The kubelet and the agent see a new pod at about the same time. The wait for
// the agent's informer holds up the kubelet's admission, so it is short.
const (
	arrivalInterval = 5 * time.Millisecond
	arrivalTimeout  = 100 * time.Millisecond
)

// gpusOfReplicas returns the GPUs of which other pods of the same ReplicaSet or StatefulSet
// as the pod being admitted hold a part, so that the workload's pods are spread over GPUs.
func (s *server) gpusOfReplicas(ctx context.Context, r *resource, held []holders.Pod) allocator.Set {
	if r == nil {
		return 0
	}
	pods, _ := s.apiPods(ctx) // None while they are unknown.
	byOwner := r.partlyHeldByOwner(pods, held)
	if len(byOwner) == 0 {
		return 0
	}
	arriving := s.arrivingPod(ctx, held)
	if arriving == nil {
		return 0
	}
	return byOwner[workload.ReplicaOwner(arriving)]
}

// arrivingPod returns the pod that is being admitted, or nil if none is found in time.
//
// The kubelet does not say which pod it asks for. The guess is the pod that was bound
// first, of those that still lack the resource. A wrong guess costs only the preference.
func (s *server) arrivingPod(ctx context.Context, held []holders.Pod) *corev1.Pod {
	var arriving *corev1.Pod
	arrived := func(ctx context.Context) (bool, error) {
		pods, _ := s.apiPods(ctx)
		arriving = firstArrival(pods, held, s.resource)
		return arriving != nil, nil
	}
	_ = wait.PollUntilContextTimeout(ctx, arrivalInterval, arrivalTimeout, true, arrived) // A timeout leaves it nil.
	return arriving
}

// partlyHeldByOwner returns the GPUs of which each ReplicaSet or StatefulSet has a part.
func (r *resource) partlyHeldByOwner(pods []corev1.Pod, held []holders.Pod) map[types.UID]allocator.Set {
	owners := map[types.UID]types.UID{}
	for i := range pods {
		owners[pods[i].UID] = workload.ReplicaOwner(&pods[i])
	}
	byOwner := map[types.UID]allocator.Set{}
	for _, h := range heldDevices(held) {
		_, isReplica := splitID(h.id)
		device, offered := r.byID[h.id]
		owner := owners[h.pod.ObjectUID]
		if owner != "" && offered && (isReplica || device.at.Instance != allocator.WholeGPU) {
			byOwner[owner] |= allocator.SetOf(device.at.GPU)
		}
	}
	return byOwner
}

func firstArrival(pods []corev1.Pod, held []holders.Pod, name corev1.ResourceName) *corev1.Pod {
	var first *corev1.Pod
	for i := range pods {
		if pod := &pods[i]; lacks(pod, held, name) && (first == nil || changedBefore(pod, first)) {
			first = pod
		}
	}
	return first
}

// lacks reports whether the kubelet has yet to give the resource to a container of a new pod.
func lacks(pod *corev1.Pod, held []holders.Pod, name corev1.ResourceName) bool {
	if pod.Status.StartTime != nil || pod.Status.Phase != corev1.PodPending || pod.DeletionTimestamp != nil {
		return false
	}
	var given []holders.Device
	if i := slices.IndexFunc(held, func(h holders.Pod) bool { return h.ObjectUID == pod.UID }); i >= 0 {
		given = held[i].Devices
	}
	containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	return slices.ContainsFunc(containers, func(c corev1.Container) bool {
		limit := c.Resources.Limits[name]
		isGiven := func(d holders.Device) bool { return d.Container == c.Name && d.Resource == name }
		return !limit.IsZero() && !slices.ContainsFunc(given, isGiven)
	})
}

// changedBefore orders pods that are not yet admitted, whose last change is their binding.
func changedBefore(a, b *corev1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order < 0
}
