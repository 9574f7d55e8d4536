package lab

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Example returns the objects of a file in deployments/examples, as Decode does.
func (e *Env) Example(name string) []client.Object {
	e.T.Helper()
	objects, err := e.readManifest(e.Repo("deployments", "examples", name))
	e.Must(err)
	return objects
}

// Decode returns the objects of a manifest, typed where client-go knows them, and
// refuses unknown fields. The workload takes the place of every image that the
// nodes do not have.
func (e *Env) Decode(manifest string) []client.Object {
	e.T.Helper()
	objects, err := decode(e.Client.Scheme(), manifest)
	e.Must(err)
	return objects
}

// Apply creates the objects of a file in deployments/examples.
func (e *Env) Apply(example string) {
	e.T.Helper()
	e.Create(e.Example(example)...)
}

// Create creates objects in order, in the test's namespace unless they name
// another or have none.
func (e *Env) Create(objects ...client.Object) {
	e.T.Helper()
	for _, object := range objects {
		namespaced, err := e.Client.IsObjectNamespaced(object)
		e.Must(err)
		if namespaced && object.GetNamespace() == "" {
			object.SetNamespace(e.Namespace)
		}
		e.Must(e.Client.Create(e.T.Context(), object))
		if object.GetNamespace() != e.Namespace {
			e.undo.Lock()
			e.undo.objects = append(e.undo.objects, object)
			e.undo.Unlock()
		}
	}
}

// Key returns the key of an object in the test's namespace.
func (e *Env) Key(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: e.Namespace, Name: name}
}

// Pod returns a pod as it is now.
func (e *Env) Pod(name string) *corev1.Pod {
	e.T.Helper()
	pod := &corev1.Pod{}
	e.Must(e.Client.Get(e.T.Context(), e.Key(name), pod))
	return pod
}

// Run creates a pod and waits until it runs.
func (e *Env) Run(name string, options ...PodOption) Container {
	e.T.Helper()
	e.Create(NewPod(name, options...))
	return e.WaitRunning(name)
}

// WaitPod waits until a pod meets a condition.
func (e *Env) WaitPod(name, what string, condition func(*corev1.Pod) bool) *corev1.Pod {
	e.T.Helper()
	var pod *corev1.Pod
	e.Eventually(fmt.Sprintf("pod %s: %s", name, what), func(ctx context.Context) error {
		pod = &corev1.Pod{}
		if err := e.Client.Get(ctx, e.Key(name), pod); err != nil || condition(pod) {
			return err
		}
		err := errors.New("it is " + Describe(pod))
		if ended(pod) {
			return Abort(err)
		}
		return err
	})
	return pod
}

// WaitRunning waits until a pod runs, and returns what its first container got.
func (e *Env) WaitRunning(pod string) Container {
	e.T.Helper()
	return e.WaitContainer(pod, "")
}

// WaitContainer is WaitRunning for the named container.
func (e *Env) WaitContainer(podName, name string) Container {
	e.T.Helper()
	pod := e.WaitPod(podName, "running", func(pod *corev1.Pod) bool { return running(pod) == nil })
	if name == "" {
		name = pod.Spec.Containers[0].Name
	}
	c, err := e.Node(pod.Spec.NodeName).waitContainer(e.T.Context(), podName+"/"+name, func(c Container) bool {
		return c.PodUID == pod.UID && c.Name == name
	})
	e.Must(err)
	return c
}

// WaitUnschedulable waits until a scheduler has marked a pod unschedulable, and returns the reason that it gave.
func (e *Env) WaitUnschedulable(name string) string {
	e.T.Helper()
	var reason string
	pod := e.WaitPod(name, "unschedulable", func(pod *corev1.Pod) bool {
		for _, c := range pod.Status.Conditions {
			if c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable {
				reason = c.Message
			}
		}
		return reason != "" || pod.Spec.NodeName != ""
	})
	if pod.Spec.NodeName != "" {
		e.T.Fatalf("pod %s should not fit, but went to %s", name, pod.Spec.NodeName)
	}
	return reason
}

// WaitEvent waits for an Event with the given reason about the named object: one
// of the test's namespace, or a cluster-wide one such as a Node. The latter must
// have happened during the test.
func (e *Env) WaitEvent(name, reason string) corev1.Event {
	e.T.Helper()
	var namespace corev1.Namespace
	e.Must(e.Client.Get(e.T.Context(), client.ObjectKey{Name: e.Namespace}, &namespace))
	var found corev1.Event
	e.Eventually(fmt.Sprintf("Event %s about %s", reason, name), func(ctx context.Context) error {
		var events corev1.EventList
		err := e.Client.List(ctx, &events, client.MatchingFields{"involvedObject.name": name, "reason": reason})
		if err != nil {
			return err
		}
		for _, event := range slices.Backward(events.Items) {
			about := event.InvolvedObject.Namespace
			if about == e.Namespace || (about == "" && !lastSeen(&event).Before(namespace.CreationTimestamp.Time)) {
				found = event
				return nil
			}
		}
		return errors.New("there is none")
	})
	return found
}

// DeletePods deletes pods and waits until they are gone from the API.
func (e *Env) DeletePods(names ...string) {
	e.T.Helper()
	pods := e.Kube.CoreV1().Pods(e.Namespace)
	for _, name := range names {
		e.Must(pods.Delete(e.T.Context(), name, metav1.DeleteOptions{}))
	}
	for _, name := range names {
		e.Eventually("pod "+name+" to go", func(ctx context.Context) error {
			pod, err := pods.Get(ctx, name, metav1.GetOptions{})
			if err == nil {
				return errors.New("it is " + Describe(pod))
			}
			return client.IgnoreNotFound(err)
		})
	}
}

// emptyNamespace deletes the namespace, and waits only for what holds GPUs: the
// namespace controller takes several seconds even to begin.
func (e *Env) emptyNamespace(ctx context.Context) error {
	err := e.Kube.CoreV1().Namespaces().Delete(ctx, e.Namespace, metav1.DeleteOptions{})
	if err != nil && !apierrors.IsConflict(err) {
		return client.IgnoreNotFound(err)
	}
	in := client.InNamespace(e.Namespace)
	return Poll(ctx, "the pods and claims of "+e.Namespace+" to go", func(ctx context.Context) error {
		var pods corev1.PodList
		var claims resourcev1.ResourceClaimList
		if err := errors.Join(e.Client.List(ctx, &pods, in), e.Client.List(ctx, &claims, in)); err != nil {
			return err
		}
		switch {
		case slices.ContainsFunc(pods.Items, func(p corev1.Pod) bool { return p.DeletionTimestamp == nil }):
			return errors.Join(errors.New("deleting pods"),
				e.Client.DeleteAllOf(ctx, &corev1.Pod{}, in, client.GracePeriodSeconds(1)))
		case len(pods.Items) > 0:
			return fmt.Errorf("pod %s is %s", pods.Items[0].Name, Describe(&pods.Items[0]))
		case len(claims.Items) > 0:
			return errors.Join(errors.New("deleting claims"),
				e.Client.DeleteAllOf(ctx, &resourcev1.ResourceClaim{}, in))
		default:
			return nil
		}
	})
}
