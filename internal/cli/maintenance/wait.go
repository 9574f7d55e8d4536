package maintenance

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

const agentPollInterval = 250 * time.Millisecond

// await waits until a running agent's status shows that it has acted on the spec.
// The wait outlasts a restart of the agent or of the API server.
func (n *Node) await(ctx context.Context, acted func() bool) error {
	obstacle, warned := "the agent has not answered", false
	err := wait.PollUntilContextCancel(ctx, agentPollInterval, true, func(ctx context.Context) (bool, error) {
		err := n.refresh(ctx)
		runs := err == nil && n.agentRuns(ctx)
		switch {
		case ctx.Err() != nil:
			return false, ctx.Err()
		case apierrors.IsNotFound(err), apierrors.IsForbidden(err):
			return false, err
		case err != nil:
			obstacle = err.Error()
		case !runs:
			obstacle = "no agent runs on " + n.name
			if !warned {
				n.warn("%s; waiting for one", obstacle)
				warned = true
			}
		case acted():
			return true, nil
		case n.object.Spec.ReleaseDriver && n.readiness().Reason == v1alpha1.ReasonDriverReleased:
			return false,
				errors.New("the spec is written, but the agent acts on it only when it has the driver again:\n  " +
					n.Kubectl.ReleaseDriver(n.name, false))
		default:
			obstacle = n.describeReadiness()
		}
		return false, nil
	})
	if wait.Interrupted(err) {
		return fmt.Errorf(
			"timed out waiting for the agent: %s\nThe spec is written, and applies once an agent acts on it", obstacle)
	}
	return err
}

// agentRuns reports whether the node has a running agent. It trusts the GPUNode if the agent's pod cannot be read.
func (n *Node) agentRuns(ctx context.Context) bool {
	agent := n.object.Status.Agent
	if reason := n.readiness().Reason; reason == v1alpha1.ReasonAgentNotRunning || reason == v1alpha1.ReasonStopping {
		return false
	}
	if agent == nil || agent.ContainerID == "" {
		return true
	}
	pod, err := n.Client.Kube.CoreV1().Pods(agent.Namespace).Get(ctx, agent.Pod, metav1.GetOptions{})
	if err != nil {
		return !apierrors.IsNotFound(err)
	}
	return schema.AgentRuns(agent, pod)
}

// readiness is zero if the GPUNode has no such condition.
func (n *Node) readiness() metav1.Condition {
	if ready := meta.FindStatusCondition(n.object.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		return *ready
	}
	return metav1.Condition{}
}

func (n *Node) describeReadiness() string {
	ready := n.readiness()
	if ready.Reason == "" {
		return "no agent has reported on the node"
	}
	return fmt.Sprintf("its status is %s: %s", ready.Reason, ready.Message)
}
