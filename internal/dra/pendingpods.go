package dra

import (
	"context"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/schema"
)

// pendingPods finds the pods that are bound to the node and allocated its GPUs, but have
// not started. A handover must wait for them, though the ledger does not know them yet.
type pendingPods struct {
	client kubernetes.Interface
	pool   string
	wake   func()

	mutex sync.Mutex
	// hasGPUs caches the answer for each pod, since a bound pod's allocations do not change.
	hasGPUs  map[types.UID]bool
	fetching bool
}

func newPendingPods(client kubernetes.Interface, pool string, wake func()) *pendingPods {
	return &pendingPods{client: client, pool: pool, wake: wake, hasGPUs: map[types.UID]bool{}}
}

// names lists those pods, and any whose claims have not been read yet. It reads them
// in the background, and does not wait for the API server.
func (p *pendingPods) names(ctx context.Context, pods []corev1.Pod) []string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	pods = slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool {
		return pod.Status.Phase != corev1.PodPending || len(schema.AllClaimNames(&pod)) == 0
	})
	maps.DeleteFunc(p.hasGPUs, func(uid types.UID, _ bool) bool {
		return !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return pod.UID == uid })
	})
	var (
		names   []string
		unknown []*corev1.Pod
	)
	for i := range pods {
		hasGPUs, known := p.hasGPUs[pods[i].UID]
		if !known {
			unknown = append(unknown, &pods[i])
		}
		if hasGPUs || !known {
			names = append(names, "pod "+pods[i].Namespace+"/"+pods[i].Name)
		}
	}
	if len(unknown) > 0 && !p.fetching {
		p.fetching = true
		go p.fetch(ctx, unknown)
	}
	return names
}

func (p *pendingPods) fetch(ctx context.Context, pods []*corev1.Pod) {
	answers := map[types.UID]bool{}
	for _, pod := range pods {
		if hasGPUs, err := p.lookUp(ctx, pod); err == nil {
			answers[pod.UID] = hasGPUs
		} else {
			klog.FromContext(ctx).V(2).Info("Cannot read a pod's claims yet", "pod", klog.KObj(pod), "err", err)
		}
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	maps.Copy(p.hasGPUs, answers)
	p.fetching = false
	if len(answers) > 0 {
		p.wake()
	}
}

func (p *pendingPods) lookUp(ctx context.Context, pod *corev1.Pod) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	isOurs := func(r resourceapi.DeviceRequestAllocationResult) bool {
		return r.Driver == schema.DriverName && r.Pool == p.pool
	}
	for _, name := range schema.AllClaimNames(pod) {
		claim, err := p.client.ResourceV1().ResourceClaims(pod.Namespace).Get(ctx, name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
		case err != nil:
			return false, err
		case claim.Status.Allocation != nil && slices.ContainsFunc(claim.Status.Allocation.Devices.Results, isOurs):
			return true, nil
		}
	}
	return false, nil
}
