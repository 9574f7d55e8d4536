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

// arrivals finds the pods that are bound to the node with its GPUs, but have yet to
// start. The ledger does not know them, and no other agent could serve them.
type arrivals struct {
	client kubernetes.Interface
	pool   string
	wake   func()

	mutex sync.Mutex
	// hasGPUs holds the answers so far. A bound pod's claims keep their allocations.
	hasGPUs map[types.UID]bool
	asking  bool
}

func newArrivals(client kubernetes.Interface, pool string, wake func()) *arrivals {
	return &arrivals{client: client, pool: pool, wake: wake, hasGPUs: map[types.UID]bool{}}
}

// awaited names those pods, and any of which it cannot tell yet. It does not wait
// for the API server.
func (a *arrivals) awaited(ctx context.Context, pods []corev1.Pod) []string {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	pods = slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool {
		return pod.Status.Phase != corev1.PodPending || len(schema.AllClaimNames(&pod)) == 0
	})
	maps.DeleteFunc(a.hasGPUs, func(uid types.UID, _ bool) bool {
		return !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return pod.UID == uid })
	})
	var (
		names   []string
		unknown []*corev1.Pod
	)
	for i := range pods {
		hasGPUs, known := a.hasGPUs[pods[i].UID]
		if !known {
			unknown = append(unknown, &pods[i])
		}
		if hasGPUs || !known {
			names = append(names, "pod "+pods[i].Namespace+"/"+pods[i].Name)
		}
	}
	if len(unknown) > 0 && !a.asking {
		a.asking = true
		go a.ask(ctx, unknown)
	}
	return names
}

func (a *arrivals) ask(ctx context.Context, pods []*corev1.Pod) {
	answers := map[types.UID]bool{}
	for _, pod := range pods {
		if hasGPUs, err := a.lookUp(ctx, pod); err == nil {
			answers[pod.UID] = hasGPUs
		} else {
			klog.FromContext(ctx).V(2).Info("Cannot read a pod's claims yet", "pod", klog.KObj(pod), "err", err)
		}
	}
	a.mutex.Lock()
	defer a.mutex.Unlock()
	maps.Copy(a.hasGPUs, answers)
	a.asking = false
	if len(answers) > 0 {
		a.wake()
	}
}

func (a *arrivals) lookUp(ctx context.Context, pod *corev1.Pod) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	isOurs := func(r resourceapi.DeviceRequestAllocationResult) bool {
		return r.Driver == schema.DriverName && r.Pool == a.pool
	}
	for _, name := range schema.AllClaimNames(pod) {
		claim, err := a.client.ResourceV1().ResourceClaims(pod.Namespace).Get(ctx, name, metav1.GetOptions{})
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
