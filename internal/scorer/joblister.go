package scorer

import (
	"context"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	batchinformers "k8s.io/client-go/informers/batch/v1"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/workload"
)

// jobTimeout is how long the queue may wait for one Job to be read.
const jobTimeout = 2 * time.Second

// jobLister finds a pod's Job, and requeues a Job's pods when it comes to need less.
type jobLister struct {
	logger klog.Logger
	handle fwk.Handle
	pods   corelisters.PodLister
	jobs   *informer.Optional
}

func startJobLister(ctx context.Context, handle fwk.Handle) (*jobLister, error) {
	transform := func(object any) (any, error) {
		if job, ok := object.(*batchv1.Job); ok {
			return workload.NewJob(job), nil
		}
		return object, nil // It has been transformed before.
	}
	jobs, err := informer.NewOptional(batchinformers.NewJobInformer(handle.ClientSet(), metav1.NamespaceAll, 0, nil),
		transform, "The sizes of Jobs are unknown until Jobs can be listed")
	if err != nil {
		return nil, err
	}
	l := &jobLister{klog.FromContext(ctx), handle, handle.SharedInformerFactory().Core().V1().Pods().Lister(), jobs}
	if _, err := jobs.AddEventHandler(informer.OnChange(l.jobChanged)); err != nil {
		return nil, err
	}
	return l, jobs.Start(ctx)
}

// jobChanged requeues the pods that wait for a domain, if their Job has shrunk or names another label.
func (l *jobLister) jobChanged(old, job *workload.Job) {
	if old == nil || job == nil || job.Size >= old.Size && workload.SameWithin(old, job) {
		return
	}
	pods, err := l.pods.Pods(old.Namespace).List(labels.Everything())
	if err != nil {
		l.logger.Error(err, "Cannot list the pods of a Job", "job", klog.KObj(old))
		return
	}
	waiting := podsByUID{}
	for _, pod := range pods {
		if pod.Spec.NodeName != "" || !metav1.IsControlledBy(pod, old) {
			continue
		}
		if key, _ := workload.ParseWithin(pod, old); key != "" { // An invalid value asks for nothing.
			waiting[string(pod.UID)] = pod
		}
	}
	if len(waiting) > 0 {
		l.handle.Activate(l.logger, waiting)
	}
}

// jobOf returns the Job that owns a pod, or nil.
func (l *jobLister) jobOf(ctx context.Context, pod *corev1.Pod) *workload.Job {
	owner := workload.OwningJob(pod)
	if owner == nil || !l.jobs.HasSynced() {
		return nil
	}
	object, _, _ := l.jobs.GetStore().GetByKey(cache.NewObjectName(pod.Namespace, owner.Name).String()) // Nil when absent.
	if job := informer.As[workload.Job](object); job != nil && job.UID == owner.UID {
		return job
	}
	// A new Job's first pod, which decides the domain, can reach the scheduler before the Job does.
	ctx, cancel := context.WithTimeout(ctx, jobTimeout)
	defer cancel()
	job, err := l.handle.ClientSet().BatchV1().Jobs(pod.Namespace).Get(ctx, owner.Name, metav1.GetOptions{})
	if err != nil || job.UID != owner.UID {
		return nil
	}
	return workload.NewJob(job)
}
