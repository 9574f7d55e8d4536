package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

const (
	// jobsAtOnce ask for a little more than the lab has, so that some wait.
	jobsAtOnce    = 28
	nudgeInterval = 3 * time.Second
)

// load plays the cluster's users and their jobs' controller. It replaces a pod that has failed or been
// evicted. It deletes a job only once that has run for its lifetime, so a stuck job is still there when
// the round ends.
type load struct {
	env     *lab.Env
	checker *check.Checker

	mu   sync.Mutex
	jobs []*job
	// source supplies replacements for the jobs that have finished. While it is nil, no job finishes.
	source *mix
	// pods is the result of the last list call, and err is the error of the last reconcile.
	pods map[string]*corev1.Pod
	err  error
}

func (l *load) feed(source *mix) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.source = source
}

func (l *load) submit(jobs ...*job) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, j := range jobs {
		l.add(j)
	}
}

func (l *load) add(j *job) {
	for _, name := range j.pods {
		l.checker.Creating(name, j.ask)
	}
	l.jobs = append(l.jobs, j)
}

// forceDelete ends the running jobs that are slow to stop, and returns how many there were.
func (l *load) forceDelete() (n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, j := range l.jobs {
		if !j.ending && j.isStubborn() && slices.ContainsFunc(j.pods, l.checker.Running) {
			l.end(j, true)
			n++
		}
	}
	return n
}

func (l *load) end(j *job, forced bool) {
	j.ending, j.forced = true, forced
	for _, name := range j.pods {
		l.checker.Deleting(name)
	}
}

// clear ends every job.
func (l *load) clear() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, j := range l.jobs {
		if !j.ending {
			l.end(j, false)
		}
	}
}

func (l *load) lastError() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// reconcile takes each job a step further. A step that fails, as all do while the API server is down, is
// retried by the next call.
func (l *load) reconcile(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var list corev1.PodList
	l.err = l.env.Client.List(ctx, &list, client.InNamespace(l.env.Namespace))
	if l.err != nil {
		return
	}
	l.pods = map[string]*corev1.Pod{}
	for i := range list.Items {
		l.pods[list.Items[i].Name] = &list.Items[i]
	}
	l.jobs = slices.DeleteFunc(l.jobs, func(j *job) bool {
		return j.deleted && !slices.ContainsFunc(slices.Concat(j.pods, j.replaced), func(name string) bool {
			return l.pods[name] != nil
		})
	})
	for l.source != nil && len(l.jobs) < jobsAtOnce {
		l.add(l.source.next())
	}
	for _, j := range l.jobs {
		if err := l.step(ctx, j); err != nil {
			l.err = fmt.Errorf("job %s: %w", j.name, err)
			return
		}
	}
}

func (l *load) step(ctx context.Context, j *job) (err error) {
	if j.created == len(j.objects) && !j.ending {
		l.replaceLostPods(ctx, j)
		if l.isFinished(j) {
			l.end(j, false)
		}
	}
	switch {
	case j.deleted:
	case j.ending:
		err = l.delete(ctx, j)
		j.deleted = err == nil
	case j.created < len(j.objects):
		err, j.nudged = l.create(ctx, j), time.Now()
	}
	if err != nil || time.Since(j.nudged) < nudgeInterval {
		return err
	}
	return l.nudge(ctx, j)
}

func (l *load) replaceLostPods(ctx context.Context, j *job) {
	for _, name := range slices.Clone(j.pods) {
		if l.noteLoss(ctx, name) {
			j.pods = slices.DeleteFunc(j.pods, func(other string) bool { return other == name })
			j.replaced = append(j.replaced, name)
			l.checker.Creating(j.addPod(), j.ask)
		}
	}
}

// noteLoss tells the checker of a pod that was evicted or failed.
func (l *load) noteLoss(ctx context.Context, name string) (lost bool) {
	var refusal string
	switch pod := l.pods[name]; {
	case pod == nil || pod.DeletionTimestamp != nil:
		l.env.T.Logf("%s   %s is going: %s", now(), name, l.eventMessage(ctx, name, evict.EventEvicted))
		l.checker.Evicted(name)
		return true
	case pod.Status.Phase == corev1.PodFailed && pod.Status.Message != "":
		refusal = pod.Status.Message
	case l.checker.Unexplained(name):
		refusal = l.eventMessage(ctx, name, "UnexpectedAdmissionError")
		if refusal == "" {
			return false
		}
	case pod.Status.Phase != corev1.PodFailed:
		return false
	}
	node := l.pods[name].Spec.NodeName
	l.env.T.Logf("%s   the kubelet of %s failed %s: %s", now(), node, name, refusal)
	l.checker.Failed(name, node, refusal, boundAt(l.pods[name]))
	return true
}

// boundAt returns when a pod was bound, in whole seconds. Without a PodScheduled condition, it returns
// the earliest possible time.
func boundAt(pod *corev1.Pod) time.Time {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled {
			return condition.LastTransitionTime.Time
		}
	}
	return pod.CreationTimestamp.Time
}

// eventMessage returns the message of a pod's Event, or "" if there is none or the API server is down.
func (l *load) eventMessage(ctx context.Context, pod, reason string) string {
	var events corev1.EventList
	err := l.env.Client.List(ctx, &events, client.InNamespace(l.env.Namespace),
		client.MatchingFields{"involvedObject.name": pod, "reason": reason})
	if err != nil || len(events.Items) == 0 {
		return ""
	}
	return events.Items[0].Message
}

// isFinished reports whether a job has run for its lifetime. It is false while a pod is not running,
// so a job has to survive a reboot, and while a pod is on a dead GPU, so gpupack has to evict it.
func (l *load) isFinished(j *job) bool {
	if slices.ContainsFunc(j.pods, func(name string) bool { return !l.checker.Running(name) || l.checker.Hangs(name) }) {
		return false
	}
	if j.started.IsZero() {
		j.started = time.Now()
	}
	return l.source != nil && time.Since(j.started) >= j.life
}

func (l *load) create(ctx context.Context, j *job) error {
	for _, object := range j.objects[j.created:] {
		object.SetNamespace(l.env.Namespace)
		if pod, ok := object.(*corev1.Pod); ok {
			pod.OwnerReferences = []metav1.OwnerReference{
				{APIVersion: "v1", Kind: "ConfigMap", Name: j.owner.Name, UID: j.owner.UID, Controller: new(true)},
			}
		}
		err := l.env.Client.Create(ctx, object)
		if apierrors.IsAlreadyExists(err) {
			err = l.env.Client.Get(ctx, client.ObjectKeyFromObject(object), object)
		}
		if err != nil {
			return err
		}
		j.created++
	}
	return nil
}

func (l *load) delete(ctx context.Context, j *job) error {
	var options []client.DeleteOption
	if j.forced {
		options = append(options, client.GracePeriodSeconds(0))
	}
	for _, object := range slices.Backward(j.objects) {
		object.SetNamespace(l.env.Namespace)
		if err := client.IgnoreNotFound(l.env.Client.Delete(ctx, object, options...)); err != nil {
			return err
		}
	}
	return nil
}

// nudge makes the kubelet retry a bound pod now. After a failed Prepare or Unprepare it would otherwise
// wait a minute. Pods that wait for the scheduler are never nudged.
func (l *load) nudge(ctx context.Context, j *job) error {
	j.nudged = time.Now()
	patch := client.RawPatch(types.MergePatchType,
		fmt.Appendf(nil, `{"metadata": {"annotations": {"nudged": "%d"}}}`, j.nudged.Unix()))
	var errs []error
	for _, name := range j.pods {
		if pod := l.pods[name]; pod != nil && pod.Spec.NodeName != "" && !l.checker.Running(name) {
			errs = append(errs, client.IgnoreNotFound(l.env.Client.Patch(ctx, pod, patch)))
		}
	}
	return errors.Join(errs...)
}
