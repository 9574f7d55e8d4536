package holders

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

const (
	kubeletTimeout = 3 * time.Second
	// All clients of PodResources share 100 calls a second, in bursts of 10.
	kubeletQPS   = 30
	kubeletBurst = 3
	// maxListBytes is the limit of the kubelet's own client.
	maxListBytes  = 16 << 20
	purgeInterval = time.Minute
)

// refreshClaims asks the kubelet about each pod with claims whose GPUs may have changed.
// It returns an error if the claims of a pod that may be running are still unknown.
func (t *Tracker) refreshClaims(ctx context.Context) (unanswered error) {
	objects, _ := t.opts.APIPods(ctx)
	active := activePods(objects)
	maps.DeleteFunc(t.queriedVersions, func(uid types.UID, _ string) bool { return active[uid] == nil })

	for _, object := range t.podsToQuery(active) {
		claims, found, err := t.getClaims(ctx, types.NamespacedName{Namespace: object.Namespace, Name: object.Name})
		if err != nil {
			return fmt.Errorf("ask the kubelet about pod %s/%s: %w", object.Namespace, object.Name, err)
		}
		trusted := t.setClaims(object.UID, claims, found)
		if trusted {
			t.queriedVersions[object.UID] = object.ResourceVersion
		} else {
			unanswered = fmt.Errorf("the kubelet has not heard of pod %s/%s yet", object.Namespace, object.Name)
		}
	}
	return unanswered
}

// podsToQuery lists the pods whose claims may have changed: those whose API object has, and holders that
// have no process. A pod gets no claim without a change of its status, and loses none while it runs.
func (t *Tracker) podsToQuery(active map[types.UID]*corev1.Pod) []*corev1.Pod {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	running := t.processes()
	var objects []*corev1.Pod
	for uid, object := range active {
		if len(object.Spec.ResourceClaims) == 0 && object.Status.ExtendedResourceClaimStatus == nil {
			continue
		}
		if t.queriedVersions[uid] != object.ResourceVersion || len(t.pods[uid].Claims) > 0 && !running.podRuns(uid) {
			objects = append(objects, object)
		}
	}
	return objects
}

// setClaims stores the kubelet's answer, and reports whether it could be trusted. A restarted kubelet knows
// no pod until it reaches the API server, so an answer that takes claims from a running pod is ignored.
func (t *Tracker) setClaims(uid types.UID, claims []string, found bool) bool {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	pod := t.pods[uid]
	if mayBeShort := !found || len(claims) < len(pod.Claims); mayBeShort && t.processes().podRuns(uid) {
		return false
	}
	pod.UID, pod.Claims = uid, claims
	if len(pod.Claims)+len(pod.Devices) > 0 {
		t.pods[uid] = pod
	} else {
		delete(t.pods, uid)
	}
	return true
}

// KubeletKnows reports whether the kubelet answers that it has a pod.
func (t *Tracker) KubeletKnows(ctx context.Context, pod types.NamespacedName) bool {
	_, found, _ := t.getClaims(ctx, pod) // Not found on an error.
	return found
}

// getClaims names the prepared claims that give a pod GPUs.
func (t *Tracker) getClaims(ctx context.Context, pod types.NamespacedName) (claims []string, found bool, err error) {
	if err := t.limiter.Wait(ctx); err != nil {
		return nil, false, err
	}
	ctx, cancel := context.WithTimeout(ctx, kubeletTimeout)
	defer cancel()
	response, err := t.opts.PodResources.Get(ctx, &podresourcesapi.GetPodResourcesRequest{
		PodNamespace: pod.Namespace, PodName: pod.Name,
	})
	// The kubelet has no gRPC code for an unknown pod, so only the message tells.
	if strings.HasSuffix(status.Convert(err).Message(), " not found") {
		return nil, false, nil
	}
	if err != nil {
		return nil, false, err
	}
	isOurs := func(device *podresourcesapi.ClaimResource) bool { return device.GetDriverName() == schema.DriverName }
	for _, container := range response.GetPodResources().GetContainers() {
		for _, claim := range container.GetDynamicResources() {
			if slices.ContainsFunc(claim.GetClaimResources(), isOurs) {
				claims = append(claims, claim.GetClaimName())
			}
		}
	}
	slices.Sort(claims)
	return slices.Compact(claims), true, nil
}

// PurgeEndedPods makes the kubelet of a DRA node forget the ended pods of a
// device plugin that has left. Until it does, it looks for that plugin whenever a
// container has a limit of its resource, and so starts none whose limit DRA serves.
//
// Only List has that effect, so this is the one place that calls it: while such a
// pod is on the node, and no pod is waiting to be admitted. It must be called
// from the goroutine that calls Refresh.
func (t *Tracker) PurgeEndedPods(ctx context.Context) error {
	t.mutex.Lock()
	needed := t.checkpoint.unregistered
	t.mutex.Unlock()
	if !needed || t.opts.Clock.Since(t.lastPurge) < purgeInterval {
		return nil
	}
	objects, _ := t.opts.APIPods(ctx)
	active := slices.Collect(maps.Values(activePods(objects)))
	hasDRALimit := func(pod *corev1.Pod) bool { return pod.Status.ExtendedResourceClaimStatus != nil }
	awaitsAdmission := func(pod *corev1.Pod) bool { return pod.Status.StartTime == nil }
	if !slices.ContainsFunc(active, hasDRALimit) || slices.ContainsFunc(active, awaitsAdmission) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, kubeletTimeout)
	defer cancel()
	request := &podresourcesapi.ListPodResourcesRequest{}
	if _, err := t.opts.PodResources.List(ctx, request, grpc.MaxCallRecvMsgSize(maxListBytes)); err != nil {
		return fmt.Errorf("have the kubelet forget ended pods: %w", err)
	}
	t.lastPurge = t.opts.Clock.Now()
	return nil
}
