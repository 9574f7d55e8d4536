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

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

const (
	// jobsAtOnce ask for a little more than the lab has, so that some wait.
	jobsAtOnce    = 28
	nudgeInterval = 3 * time.Second
	// patience is how long a user waits for a bound pod that gpupack may not evict, before ending its job.
	patience = 40 * time.Second
)

// load plays the cluster's users, and the controller of the jobs that Kubernetes does not manage. It replaces
// their pods that have failed or been evicted. It deletes a job only once that has run for its lifetime, so a
// stuck job is still there when the round ends.
type load struct {
	env     *lab.Env
	checker *check.Checker

	mu   sync.Mutex
	jobs []*job
	// source supplies replacements for the jobs that have finished. While it is nil, no job finishes.
	source *mix
	// pods and previousPods are the results of the last two list calls.
	pods, previousPods map[string]*corev1.Pod
	// holds is by node, and moves by pod.
	holds map[string]check.Hold
	moves map[string]moveRecord
	// err is the error of the last reconcile.
	err error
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
		l.checker.Creating(name, j.ask, j.terms)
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

// catchUp tells the checker what has happened to the jobs' pods by now.
func (l *load) catchUp(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.observe(ctx)
}

func (l *load) observe(ctx context.Context) error {
	var list corev1.PodList
	if err := l.env.Client.List(ctx, &list, client.InNamespace(l.env.Namespace)); err != nil {
		return err
	}
	// The nodes are read second, so they have the record of each move that the pods show.
	if err := l.readNodes(ctx); err != nil {
		return err
	}
	l.pods, l.previousPods = map[string]*corev1.Pod{}, l.pods
	for i := range list.Items {
		l.pods[list.Items[i].Name] = &list.Items[i]
	}
	for _, j := range l.jobs {
		if !j.ending && l.hasFailed(j) {
			l.end(j, false)
		}
		if !j.ending {
			l.replaceLostPods(ctx, j)
		}
		l.adopt(j)
	}
	return nil
}

// reconcile takes each job a step further. A step that fails, as all do while the API server is down, is
// retried by the next call.
func (l *load) reconcile(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err = l.observe(ctx); l.err != nil {
		return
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
	if j.created == len(j.objects) && !j.ending && (l.isFinished(j) || l.isAbandoned(j)) {
		l.end(j, false)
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

// isFinished reports whether a job has run for its lifetime. It is false while a pod is not running,
// so a job has to survive a reboot, and while a pod is on a dead GPU, so gpupack has to evict it.
func (l *load) isFinished(j *job) bool {
	if len(j.pods) < j.size ||
		slices.ContainsFunc(j.pods, func(name string) bool { return !l.checker.Running(name) || l.checker.Hangs(name) }) {
		return false
	}
	if j.started.IsZero() {
		j.started = time.Now()
	}
	return l.source != nil && time.Since(j.started) >= j.life
}

// isAbandoned reports whether a job's user must end it, because gpupack may not
// evict a pod that is on a dead GPU or cannot start.
func (l *load) isAbandoned(j *job) bool {
	return j.resistsEviction() && slices.ContainsFunc(j.pods, func(name string) bool {
		pod := l.pods[name]
		isBound := pod != nil && pod.Spec.NodeName != ""
		return l.checker.Hangs(name) || isBound && !l.checker.Running(name) && time.Since(boundAt(pod)) > patience
	})
}

func (l *load) create(ctx context.Context, j *job) error {
	for _, object := range j.objects[j.created:] {
		object.SetNamespace(l.env.Namespace)
		if pod, ok := object.(*corev1.Pod); ok && j.terms.Protection != check.Bare {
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
	options := []client.DeleteOption{client.PropagationPolicy(metav1.DeletePropagationBackground)}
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
