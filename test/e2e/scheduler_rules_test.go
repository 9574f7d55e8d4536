package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func nodesWith(key, value string) corev1.NodeSelectorTerm {
	return corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
		{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{value}},
	}}
}

func preferring(key, value string) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
				{Weight: 1, Preference: nodesWith(key, value)},
			},
		}}
	}
}

func beside(app string) []corev1.PodAffinityTerm {
	return []corev1.PodAffinityTerm{{TopologyKey: corev1.LabelHostname, LabelSelector: selecting(app)}}
}

func shunning(app string) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{
			PodAntiAffinity: &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: beside(app)},
		}
	}
}

func gatedBy(name string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: name}} }
}

func withPriority(class string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.PriorityClassName = class }
}

func quickToEnd(pod *corev1.Pod) { pod.Spec.TerminationGracePeriodSeconds = new(int64(0)) }

func wantBound(e *lab.Env, name string, node *lab.Node) {
	e.T.Helper()
	pod := e.WaitPod(name, "bound", func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
	if pod.Spec.NodeName != node.Name {
		e.T.Fatalf("pod %s went to %s, want %s", name, pod.Spec.NodeName, node.Name)
	}
}

// waitRefusing waits until the scheduler has seen that a node takes no pods.
func waitRefusing(e *lab.Env, node *lab.Node) {
	e.T.Helper()
	e.Eventually(node.Name+" to refuse pods", func(context.Context) error {
		name := "probe-" + rand.String(5)
		e.Create(lab.NewPod(name, lab.Packed, lab.OnNode(node)))
		pod := e.WaitPod(name, "decided", func(pod *corev1.Pod) bool { return len(pod.Status.Conditions) > 0 })
		e.DeletePods(name)
		if pod.Spec.NodeName != "" {
			return errors.New("it took one")
		}
		return nil
	})
}

// Packing alone would put every pod on the fuller node.
func TestSchedulerKeepsUpstreamRules(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 2, Machine: "model: T4\ncount: 16\n"})
	fuller, other := e.Plugin[0], e.Plugin[1]
	want := func(node *lab.Node, name string, options ...lab.PodOption) {
		t.Helper()
		e.Create(lab.NewPod(name, append([]lab.PodOption{lab.Packed, lab.GPUs(1)}, options...)...))
		wantBound(e, name, node)
	}
	want(fuller, "anchor", lab.GPUs(10), labelled("anchor"), lab.OnNode(fuller))
	want(other, "node-affinity", labelled("friend"), func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{nodesWith(corev1.LabelHostname, other.Name)},
			},
		}}
	})
	want(other, "pod-affinity", func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{
			PodAffinity: &corev1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: beside("friend")},
		}
	})
	want(other, "anti-affinity", shunning("anchor"))
	e.DeletePods("anti-affinity")
	want(other, "topology-spread", labelled("anchor"), func(pod *corev1.Pod) {
		pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{
			MaxSkew: 1, TopologyKey: corev1.LabelHostname,
			WhenUnsatisfiable: corev1.DoNotSchedule, LabelSelector: selecting("anchor"),
		}}
	})

	// The queue has passed the gated pod by the time that a later one is bound.
	e.Create(lab.NewPod("gated", lab.Packed, lab.GPUs(1), gatedBy("kueue.x-k8s.io/topology")))
	want(fuller, "no-rule")
	gated := e.Pod("gated")
	if gated.Spec.NodeName != "" || gated.Status.Conditions[0].Reason != corev1.PodReasonSchedulingGated {
		t.Fatalf("the gated pod is on %q with %+v", gated.Spec.NodeName, gated.Status.Conditions)
	}
	gated.Spec.SchedulingGates, gated.Spec.NodeSelector[corev1.LabelHostname] = nil, other.Name
	e.Must(e.Client.Update(t.Context(), gated))
	wantBound(e, "gated", other)

	const taint = "example.com/reserved"
	e.Must(fuller.Update(t.Context(), func(n *corev1.Node) {
		n.Spec.Taints = []corev1.Taint{{Key: taint, Effect: corev1.TaintEffectNoSchedule}}
	}))
	waitRefusing(e, fuller)
	want(other, "intolerant")
	tolerant := func(pod *corev1.Pod) {
		pod.Spec.Tolerations = []corev1.Toleration{{Key: taint, Operator: corev1.TolerationOpExists}}
	}
	job := objects.Job(lab.NewPod("drained", lab.Packed, lab.GPUs(1), labelled("drained"), tolerant), 1)
	// The workload exits with 0 when evicted, which the Job may count as a success.
	job.Spec.Completions = new(int32(2))
	e.Create(job)
	wantJobOn(e, waitJobRunning(e, "drained", 1), 1, fuller)

	_, err := e.Kubectl(t.Context(), "drain", fuller.Name, "--pod-selector=app=drained")
	e.Must(err)
	e.Eventually("the drained pod's successor on "+other.Name, func(ctx context.Context) error {
		pods, err := e.Kube.CoreV1().Pods(e.Namespace).List(ctx,
			metav1.ListOptions{LabelSelector: "app=drained", FieldSelector: "spec.nodeName=" + other.Name})
		if err == nil && len(pods.Items) == 0 {
			err = errors.New("there is none")
		}
		return err
	})
	want(other, "cordon", tolerant)

	// Autoscalers look for this reason, which WaitUnschedulable does too.
	e.Create(lab.NewPod("too-large", lab.Packed, lab.GPUs(17)))
	if reason := e.WaitUnschedulable("too-large"); !strings.Contains(reason, "Insufficient nvidia.com/gpu") {
		t.Errorf("the pod is pending because %q", reason)
	}
}

// Without the budget, the pod of lowest priority would be the one to go.
func TestSchedulerPreemption(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 2})
	class := func(value int32, policy corev1.PreemptionPolicy) lab.PodOption {
		name := fmt.Sprint(e.Namespace, "-", value)
		e.Create(&schedulingv1.PriorityClass{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Value: value, PreemptionPolicy: &policy,
		})
		e.Eventually("admission to know "+name, func(ctx context.Context) error {
			_, err := e.Kube.CoreV1().Pods(e.Namespace).Create(ctx, lab.NewPod("p", withPriority(name)),
				metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
			return err
		})
		return withPriority(name)
	}
	e.Create(&policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "protected"},
		Spec: policyv1.PodDisruptionBudgetSpec{
			MinAvailable: new(intstr.FromInt(1)), Selector: selecting("protected"),
		},
	})
	e.Create(lab.NewPod("protected", lab.Packed, lab.GPUs(8), labelled("protected")))
	victim := e.Run("victim", lab.Packed, lab.GPUs(8), class(10, corev1.PreemptLowerPriority))
	e.WaitRunning("protected")

	e.Create(lab.NewPod("patient", lab.Packed, lab.GPUs(8), class(100, corev1.PreemptNever)))
	if reason := e.WaitUnschedulable("patient"); !strings.Contains(reason, "preemptionPolicy=Never") {
		t.Errorf("the pod that never preempts is pending because %q", reason)
	}
	urgent := e.Run("urgent", lab.Packed, lab.GPUs(8), class(1000, corev1.PreemptLowerPriority))
	if urgent.Node != victim.Node {
		t.Errorf("the urgent pod went to %s, and not in the place of the pod without a budget", urgent.Node)
	}
	e.WaitRunning("protected")
}
