package apicluster

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/test/lab"
)

// Outcome is a scheduler's decision on a pod.
type Outcome struct {
	// Node is empty for a pod that is unschedulable, and Reason says why.
	Node, Reason string
	// Failed is set if the attempt ended in an error, after which a pod is retried although nothing has changed.
	Failed bool
	// At is when it was seen.
	At time.Time
}

// Bound reports whether the pod has a node.
func (o Outcome) Bound() bool { return o.Node != "" }

// Decided reports whether the pod is bound or was turned down.
func (o Outcome) Decided() bool { return o.Bound() || o.Reason != "" }

func outcomeOf(pod *corev1.Pod) (Outcome, bool) {
	outcome := Outcome{Node: pod.Spec.NodeName, At: time.Now()}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
			outcome.Reason, outcome.Failed = c.Message, c.Reason == corev1.PodReasonSchedulerError
		}
	}
	return outcome, outcome.Decided()
}

// Place creates a pod and waits until it is bound or marked unschedulable.
func (c *Cluster) Place(pod *corev1.Pod) Outcome {
	c.tb.Helper()
	c.Create(pod)
	return c.wait(pod.Name, Outcome.Decided)
}

// WaitBound waits until a pod is bound, and returns its node.
func (c *Cluster) WaitBound(name string) string {
	c.tb.Helper()
	return c.wait(name, Outcome.Bound).Node
}

func (c *Cluster) wait(name string, final func(Outcome) bool) Outcome {
	c.tb.Helper()
	var outcome Outcome
	c.Must(lab.Poll(c.tb.Context(), "a decision on pod "+name, func(ctx context.Context) error {
		pod, err := c.Kube.CoreV1().Pods(Namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		var decided bool
		outcome, decided = outcomeOf(pod)
		if !decided || !final(outcome) {
			return errors.New("it is pending: " + outcome.Reason)
		}
		return nil
	}))
	return outcome
}
