package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// roomNodes is API-only nodes with Kubernetes' controllers, which replace evicted pods.
type roomNodes struct{ apiNodes }

func freshRoomNodes(t *testing.T, shared *apicluster.Cluster) roomNodes {
	t.Helper()
	c := shared.For(t)
	for _, kind := range []client.Object{
		&appsv1.ReplicaSet{}, &batchv1.Job{}, &policyv1.PodDisruptionBudget{},
		&resourceapi.ResourceClaimTemplate{}, &corev1.Event{},
	} {
		c.Must(c.Client.DeleteAllOf(t.Context(), kind,
			client.InNamespace(apicluster.Namespace), client.PropagationPolicy(metav1.DeletePropagationBackground)))
	}
	return roomNodes{apiNodes{shared.Fresh(t), t}}
}

// defragmenting returns a scheduler that moves pods at once.
func defragmenting(flags ...string) apicluster.Scheduler {
	return apicluster.Scheduler{Flags: slices.Concat(withGangs.Flags,
		[]string{"--defragment", "--defragment-after=0", "--defragment-min-run-time=0"}, flags)}
}

// reserving returns a scheduler that reserves nodes almost at once.
func reserving(flags ...string) apicluster.Scheduler {
	return apicluster.Scheduler{Flags: slices.Concat(withGangs.Flags, []string{"--reserve-after=1s"}, flags)}
}

// service starts a ReplicaSet of one pod, and returns that once it runs. Given a node, the pod and
// its replacements prefer it.
func (c roomNodes) service(name, node string, options ...lab.PodOption) *corev1.Pod {
	c.t.Helper()
	if node != "" {
		options = append(options, preferring(corev1.LabelHostname, node))
	}
	pod := lab.NewPod("", append([]lab.PodOption{lab.Packed, labelled(name)}, options...)...)
	c.Create(&appsv1.ReplicaSet{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: appsv1.ReplicaSetSpec{
		Selector: selecting(name), Template: corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec},
	}})
	return c.waitRunningApp(name, nil)
}

// asking returns the option for a claim of a pod's own.
func (c roomNodes) asking(template string, requests ...objects.Request) lab.PodOption {
	c.Create(&resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{Name: template},
		Spec:       resourceapi.ResourceClaimTemplateSpec{Spec: objects.Claim("", requests...).Spec},
	})
	return lab.ClaimTemplate(template)
}

// waitRunningApp returns a running pod of an app, other than the one given.
func (c roomNodes) waitRunningApp(app string, other *corev1.Pod) *corev1.Pod {
	c.t.Helper()
	return c.waitPodOfApp(app, "to run", func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil && (other == nil || pod.UID != other.UID)
	})
}

func (c roomNodes) waitPodOfApp(app, what string, matches func(*corev1.Pod) bool) (found *corev1.Pod) {
	c.t.Helper()
	c.Must(lab.Poll(c.t.Context(), "a pod of "+app+" "+what, func(ctx context.Context) error {
		pods, err := c.Kube.CoreV1().Pods(apicluster.Namespace).List(ctx, metav1.ListOptions{LabelSelector: "app=" + app})
		if err != nil {
			return err
		}
		for _, pod := range pods.Items {
			if matches(&pod) {
				found = &pod
				return nil
			}
		}
		return errors.New("there is none")
	}))
	return found
}

// holdNode puts a hold with the ID "test" on a node, and waits until the scheduler has accepted it.
func (c roomNodes) holdNode(node string, h hold.Hold) {
	c.t.Helper()
	h.ID, h.DurationSeconds = "test", 600
	c.Must(hold.Client{Nodes: c.Kube.CoreV1().Nodes()}.Acquire(c.t.Context(), node, h))
	c.waitHeld(node)
}

// moved returns those of the pods that have been evicted.
func (c roomNodes) moved(pods ...*corev1.Pod) []*corev1.Pod {
	c.t.Helper()
	return slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		now, err := c.Kube.CoreV1().Pods(pod.Namespace).Get(c.t.Context(), pod.Name, metav1.GetOptions{})
		c.Must(client.IgnoreNotFound(err))
		return err == nil && now.UID == pod.UID && now.DeletionTimestamp == nil
	})
}

// wantMoves waits for the end of a plan for a pod. It checks that so many of the pods have moved, and run again.
func (c roomNodes) wantMoves(target string, count int, pods ...*corev1.Pod) (replacements []*corev1.Pod) {
	c.t.Helper()
	c.WaitBound(target)
	c.waitEventOn(target, "RoomMade")
	c.waitHeld()
	for _, pod := range c.moved(pods...) {
		replacements = append(replacements, c.waitRunningApp(pod.Labels["app"], pod))
	}
	if len(replacements) != count {
		c.t.Fatalf("%d pods have moved, want %d", len(replacements), count)
	}
	return replacements
}

func (c roomNodes) holds() map[string]*hold.Hold {
	c.t.Helper()
	nodes, err := c.Kube.CoreV1().Nodes().List(c.t.Context(), metav1.ListOptions{})
	c.Must(err)
	holds := map[string]*hold.Hold{}
	for _, node := range nodes.Items {
		if h := hold.Of(&node); h != nil {
			holds[node.Name] = h
		}
	}
	return holds
}

// waitHeld waits until just these nodes have holds, and the scheduler has accepted them.
func (c roomNodes) waitHeld(nodes ...string) {
	c.t.Helper()
	c.Must(lab.Poll(c.t.Context(), fmt.Sprint("holds on ", nodes), func(context.Context) error {
		holds := c.holds()
		isNew := func(node string) bool { return !holds[node].Accepted }
		if held := slices.Sorted(maps.Keys(holds)); !slices.Equal(held, nodes) || slices.ContainsFunc(held, isNew) {
			return fmt.Errorf("they are on %v", held)
		}
		return nil
	}))
}

// waitEventOn returns the message of an Event about an object whose name starts so.
func (c roomNodes) waitEventOn(name, reason string) (message string) {
	c.t.Helper()
	c.Must(lab.Poll(c.t.Context(), "the Event "+reason+" on "+name, func(ctx context.Context) error {
		events, err := c.Kube.CoreV1().Events(apicluster.Namespace).List(ctx,
			metav1.ListOptions{FieldSelector: "reason=" + reason})
		if err != nil {
			return err
		}
		for _, event := range events.Items {
			if strings.HasPrefix(event.InvolvedObject.Name, name) {
				message = event.Message
				return nil
			}
		}
		return errors.New("there is none")
	}))
	return message
}

func (c roomNodes) wantMetrics(m *apicluster.Monitor, lines ...string) {
	c.t.Helper()
	c.Must(lab.Poll(c.t.Context(), "the scheduler's metrics", func(ctx context.Context) error {
		text, err := m.Get(ctx, "/metrics")
		for _, line := range lines {
			if err == nil && !strings.Contains(string(text), "\n"+line+"\n") {
				err = errors.New("they lack " + line)
			}
		}
		return err
	}))
}
