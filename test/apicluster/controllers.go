package apicluster

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/workload"
)

// slowToEndLabel marks a pod that stays terminating until the test deletes it.
const slowToEndLabel = "slow-to-end"

// SlowToEnd is a pod option for a pod that stays terminating until the test deletes it.
func SlowToEnd(pod *corev1.Pod) { metav1.SetMetaDataLabel(&pod.ObjectMeta, slowToEndLabel, "true") }

// RunControllers starts Kubernetes' own controllers of workloads, budgets and claims, for as long as
// the cluster runs. Since no kubelet does, it also marks bound pods as running, and ends terminating ones.
func (c *Cluster) RunControllers() {
	c.tb.Helper()
	ctx := c.tb.Context()
	c.Must(c.StartControllers(ctx, "deployment-controller", "replicaset-controller", "statefulset-controller",
		"job-controller", "disruption-controller", "resourceclaim-controller", "garbage-collector-controller"))

	kube := c.protobuf()
	pods := informers.NewSharedInformerFactory(kube, 0).Core().V1().Pods()
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedItemBasedRateLimiter[cache.ObjectName]())
	_, err := pods.Informer().AddEventHandler(informer.OnChange(func(_, pod *corev1.Pod) {
		if pod != nil && pod.Spec.NodeName != "" {
			queue.Add(cache.MetaObjectToName(pod))
		}
	}))
	c.Must(err)
	var running sync.WaitGroup
	c.tb.Cleanup(running.Wait)
	context.AfterFunc(ctx, queue.ShutDown)
	running.Go(func() { pods.Informer().RunWithContext(ctx) })
	for range parallelRequests {
		running.Go(func() {
			for name, shutDown := queue.Get(); !shutDown; name, shutDown = queue.Get() {
				pod, err := pods.Lister().Pods(name.Namespace).Get(name.Name)
				if err == nil && client.IgnoreNotFound(advance(ctx, kube, pod.DeepCopy())) != nil {
					queue.AddRateLimited(name)
				}
				queue.Done(name)
			}
		})
	}
}

// advance takes a bound pod one step through the phases that a kubelet reports.
func advance(ctx context.Context, kube kubernetes.Interface, pod *corev1.Pod) error {
	pods, now := kube.CoreV1().Pods(pod.Namespace), metav1.Now()
	switch terminating := pod.DeletionTimestamp != nil; {
	case terminating && workload.HasEnded(pod):
		return pods.Delete(ctx, pod.Name,
			metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))})
	case terminating && (pod.Labels[slowToEndLabel] == "" || *pod.DeletionGracePeriodSeconds == 0):
		pod.Status.Phase = corev1.PodFailed
	case !terminating && pod.Status.Phase == corev1.PodPending:
		pod.Status.Phase, pod.Status.StartTime = corev1.PodRunning, &now
		pod.Status.Conditions = append(pod.Status.Conditions,
			corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: now})
	default:
		return nil
	}
	_, err := pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	return err
}
