package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

const (
	// jobsAtOnce ask for a little more than the lab has, so that some wait.
	jobsAtOnce    = 28
	nudgeInterval = 3 * time.Second
)

// load is the cluster's users. It never gives up on a job that waits, so one
// that is stuck is still there when the round ends.
type load struct {
	env     *lab.Env
	checker *check.Checker

	mu   sync.Mutex
	jobs []*job
	// source replaces the jobs that have had their life. While it is nil, jobs stay.
	source *mix
	// pods is the last list, and err what went wrong in the last pass.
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

// endIf ends the jobs of which a pod matches, and returns how many there were.
func (l *load) endIf(forced bool, match func(*job, *corev1.Pod) bool) (n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, j := range l.jobs {
		if !j.ending && slices.ContainsFunc(j.pods, func(name string) bool { return l.pods[name] != nil && match(j, l.pods[name]) }) {
			l.end(j, forced)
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

// hasDRALimitOn reports whether a pod on the node has a claim for its limit. One
// that is beside the device plugin's pods was stranded by a change of mode.
func (l *load) hasDRALimitOn(node string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, pod := range l.pods {
		if pod.Spec.NodeName == node && pod.Status.ExtendedResourceClaimStatus != nil {
			return true
		}
	}
	return false
}

func (l *load) lastError() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// reconcile takes each job a step further. What fails, as all does while the API
// server is away, is tried again by the next call.
func (l *load) reconcile(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var list corev1.PodList
	if l.err = l.env.Client.List(ctx, &list, client.InNamespace(l.env.Namespace)); l.err != nil {
		return
	}
	l.pods = map[string]*corev1.Pod{}
	for i := range list.Items {
		l.pods[list.Items[i].Name] = &list.Items[i]
	}
	l.jobs = slices.DeleteFunc(l.jobs, func(j *job) bool {
		return j.deleted && !slices.ContainsFunc(j.pods, func(name string) bool { return l.pods[name] != nil })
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
	if j.created && !j.ending && (l.noteFailures(j) || l.hasHadItsLife(j)) {
		l.end(j, false)
	}
	switch {
	case j.deleted:
	case j.ending:
		err = l.delete(ctx, j)
		j.deleted = err == nil
	case !j.created:
		err = l.create(ctx, j)
		j.created, j.nudged = err == nil, time.Now()
	}
	if err != nil || time.Since(j.nudged) < nudgeInterval {
		return err
	}
	return l.nudge(ctx, j)
}

func (l *load) noteFailures(j *job) (failed bool) {
	for _, name := range j.pods {
		if pod := l.pods[name]; pod != nil && pod.Status.Phase == corev1.PodFailed {
			l.env.T.Logf("%s   the kubelet of %s failed %s: %s", now(), pod.Spec.NodeName, name, pod.Status.Message)
			l.checker.Failed(name, pod.Status.Message)
			failed = true
		}
		failed = failed || l.checker.Refused(name)
	}
	return failed
}

// hasHadItsLife is false while a pod is not running, so a job also has to come
// back from a reboot.
func (l *load) hasHadItsLife(j *job) bool {
	if slices.ContainsFunc(j.pods, func(name string) bool { return !l.checker.Running(name) }) {
		return false
	}
	if j.started.IsZero() {
		j.started = time.Now()
	}
	return l.source != nil && time.Since(j.started) >= j.life
}

func (l *load) create(ctx context.Context, j *job) error {
	for _, object := range j.objects {
		object.SetNamespace(l.env.Namespace)
		object.SetResourceVersion("")
		if err := client.IgnoreAlreadyExists(l.env.Client.Create(ctx, object)); err != nil {
			return err
		}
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

// nudge has the kubelet try a bound pod again, which after a failed Prepare or
// Unprepare it would do only a minute later. The scheduler gets no such help.
func (l *load) nudge(ctx context.Context, j *job) error {
	j.nudged = time.Now()
	patch := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"metadata": {"annotations": {"nudged": "%d"}}}`, j.nudged.Unix()))
	var errs []error
	for _, name := range j.pods {
		if pod := l.pods[name]; pod != nil && pod.Spec.NodeName != "" && !l.checker.Running(name) {
			errs = append(errs, client.IgnoreNotFound(l.env.Client.Patch(ctx, pod, patch)))
		}
	}
	return errors.Join(errs...)
}
