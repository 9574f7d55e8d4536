package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// manyT4s is large, so that the GPUs which parallel tests break do not add up to
// a mass failure.
const manyT4s = "model: T4\ncount: 24\n"

// recoveryEnv follows workloads by the label "app" of their pods.
type recoveryEnv struct{ nodeEnv }

func templateOfApp(app string, options ...lab.PodOption) corev1.PodTemplateSpec {
	pod := lab.NewPod(app, append([]lab.PodOption{labelled(app), lab.Packed}, options...)...)
	pod.Name = ""
	return corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
}

func (e recoveryEnv) deploy(app string, options ...lab.PodOption) {
	e.T.Helper()
	e.Create(&appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec:       appsv1.DeploymentSpec{Selector: selecting(app), Template: templateOfApp(app, options...)},
	})
}

func (e recoveryEnv) createClaimTemplate(name string, request objects.Request) {
	e.T.Helper()
	e.Create(&resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       resourceapi.ResourceClaimTemplateSpec{Spec: objects.Claim(name, request).Spec},
	})
}

// submitExampleJob creates the Job of the example. The workload ends well on
// SIGTERM, which would complete the Job, so it is told to wait for the kill.
func (e recoveryEnv) submitExampleJob(app string, options ...lab.PodOption) {
	e.T.Helper()
	job, ok := e.Example("job-survives-eviction.yaml")[0].(*batchv1.Job)
	if !ok {
		e.T.Fatalf("the example is no Job")
	}
	pod := &corev1.Pod{Spec: job.Spec.Template.Spec}
	pod.Spec.Containers[0].Args = []string{"stubborn"}
	for _, option := range append(options, labelled(app)) {
		option(pod)
	}
	job.Name, job.Spec.Template = app, corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
	e.Create(job)
}

// podOf waits for a pod of the workload that meets a condition, and returns its name.
func (e recoveryEnv) podOf(app string, condition func(*corev1.Pod) bool) string {
	e.T.Helper()
	var name string
	e.Eventually("a pod of "+app, func(ctx context.Context) error {
		var pods corev1.PodList
		err := e.Client.List(ctx, &pods, client.InNamespace(e.Namespace),
			client.MatchingLabels(selecting(app).MatchLabels))
		var states []string
		for _, pod := range pods.Items {
			name = pod.Name
			if condition(&pod) {
				return nil
			}
			states = append(states, name+": "+lab.Describe(&pod))
		}
		return errors.Join(err, fmt.Errorf("there are %q", states))
	})
	return name
}

// running waits until a pod of the workload runs, other than the named ones.
func (e recoveryEnv) running(app string, not ...string) lab.Container {
	e.T.Helper()
	return e.WaitRunning(e.podOf(app, func(pod *corev1.Pod) bool { return !slices.Contains(not, pod.Name) }))
}

func (e recoveryEnv) wantEvent(name, reason, text string) {
	e.T.Helper()
	if event := e.WaitEvent(name, reason); !strings.Contains(event.Message, text) {
		e.T.Errorf("the Event %s about %s says %q, want %q in it", reason, name, event.Message, text)
	}
}

// wantReplaced waits for a pod's eviction, and for its successor on another GPU.
func (e recoveryEnv) wantReplaced(app, pod, why string, gpu int) {
	e.T.Helper()
	e.wantEvent(pod, "GPUPodEvicted", why)
	if next := e.running(app, pod); len(next.GPUs) != 1 || next.GPUs[0] == gpu {
		e.T.Errorf("%s was replaced by a pod with GPUs %v, want one other than %d", pod, next.GPUs, gpu)
	}
}

// wantKept objects to a pod that has been evicted, even if it still runs.
func (e recoveryEnv) wantKept(containers ...lab.Container) {
	e.T.Helper()
	e.wantUndisturbed(containers...)
	for _, c := range containers {
		if e.Pod(c.Pod).DeletionTimestamp != nil {
			e.T.Errorf("%s is terminating", c.Pod)
		}
	}
}

// hasGPUFailed returns a condition for Poll about a Node's condition GPUFailed.
func hasGPUFailed(c client.Client, name string, status corev1.ConditionStatus, text string) func(context.Context) error {
	return func(ctx context.Context) error {
		var node corev1.Node
		if err := c.Get(ctx, client.ObjectKey{Name: name}, &node); err != nil {
			return err
		}
		for _, condition := range node.Status.Conditions {
			if condition.Type == "GPUFailed" && condition.Status == status &&
				strings.Contains(condition.Message, text) {
				return nil
			}
		}
		return fmt.Errorf("it has %v", node.Status.Conditions)
	}
}

func (e recoveryEnv) waitGPUFailed(status corev1.ConditionStatus, text string) {
	e.T.Helper()
	e.Eventually("GPUFailed to be "+string(status), hasGPUFailed(e.Client, e.node.Name, status, text))
}
