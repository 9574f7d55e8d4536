package recovery

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
)

const (
	// agentGoneDelay is how long an agent must be gone before its GPUNode is marked as not ready. It gives a
	// new agent's pod status and its GPUNode time to agree.
	agentGoneDelay = 3 * time.Second
	// A live agent on a node whose kubelet has stopped reporting reverts each mark. To avoid fighting it,
	// the delay grows fourfold per mark, at most this many times: to about 13 minutes.
	maxAgentBackoffSteps = 4
)

// agentMode returns the mode of one of the chart's agent pods, going by its label, and "" for any other pod.
func agentMode(pod *corev1.Pod) v1alpha1.Mode {
	switch pod.Labels["app.kubernetes.io/component"] {
	case "device-plugin":
		return v1alpha1.ModeDevicePlugin
	case "dra-driver":
		return v1alpha1.ModeDRA
	}
	return ""
}

// agentIsGone reports whether the container that wrote the GPUNode has ended. It is false if the GPUNode
// does not name its agent.
func (s *nodeSync) agentIsGone() bool {
	agent := s.status.agent
	return agent != nil && !schema.AgentRuns(agent, s.listers.pod(agent.Namespace, agent.Pod))
}

// isTakenOver reports whether our agent has gone and another serves the GPUs. The GPUNode is then stale,
// and must not cause evictions.
func (s *nodeSync) isTakenOver() bool {
	if s.status.notReady.Reason == "" || !s.agentIsGone() {
		return false
	}
	return clusterstate.AnotherPluginServes(s.node, s.status.notReady.LastTransitionTime.Time) ||
		s.listers.slices != nil && isPublishedByNVIDIA(clusterstate.NewPool(s.name, s.listers.slicesOf(s.name)))
}

// agentIsStarting reports whether the agent is gone but a replacement pod exists and is not crash-looping.
func (s *nodeSync) agentIsStarting() bool {
	crashing := func(state *corev1.ContainerState) bool {
		return state.Waiting != nil && state.Waiting.Reason == "CrashLoopBackOff"
	}
	return s.agentIsGone() && slices.ContainsFunc(s.listers.agentPods(s.name), func(pod *corev1.Pod) bool {
		return pod.Namespace == s.status.agent.Namespace && agentMode(pod) == s.status.mode &&
			pod.DeletionTimestamp == nil && !anyContainer(pod, crashing)
	})
}

// syncAgentReadiness sets the GPUNode's Ready condition to false once its agent is gone. An agent that
// crashed cannot do that itself, so the GPUNode would say Serving for ever.
func (s *nodeSync) syncAgentReadiness(ctx context.Context) {
	agent := s.status.agent
	var message string
	switch {
	case agent == nil:
		return
	case nodeCondition(s.node, corev1.NodeReady).Status == corev1.ConditionUnknown:
		message = "the node has stopped reporting, so the rest of this status may be out of date"
	case s.agentIsGone():
		message = fmt.Sprintf("the agent in pod %.63s/%.253s has stopped, "+
			"so the rest of this status may be out of date; look at the agent's pods on this node",
			agent.Namespace, agent.Pod)
	default:
		return
	}
	s.next.agentMarks = s.last.agentMarks
	if s.status.readyIndex < 0 {
		return
	}
	delay := agentGoneDelay << (2 * min(s.last.agentMarks, maxAgentBackoffSteps))
	s.actAfter(problem{s.node.UID, v1alpha1.ReasonAgentNotRunning}, delay, maxWriteBackoff, func() {
		// A conflict is not an error: the write that won triggers another sync.
		switch err := s.patchNotReady(ctx, message); {
		case err == nil:
			s.next.agentMarks++
			klog.FromContext(ctx).Info("Marked the GPUNode as not ready", "node", klog.KObj(s.node), "message", message)
		case !apierrors.IsConflict(err):
			klog.FromContext(ctx).Error(err, "Cannot mark the GPUNode as not ready", "node", klog.KObj(s.node))
		}
	})
}

// patchNotReady marks the GPUNode as not ready. It fails with a conflict if the cached GPUNode is stale.
func (s *nodeSync) patchNotReady(ctx context.Context, message string) error {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value any    `json:"value"`
	}
	patch, err := json.Marshal([]operation{
		{"replace", "/metadata/resourceVersion", s.status.ResourceVersion},
		{"replace", fmt.Sprint("/status/conditions/", s.status.readyIndex), metav1.Condition{
			Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, LastTransitionTime: metav1.NewTime(s.now),
			Reason: v1alpha1.ReasonAgentNotRunning, Message: message,
		}},
		{"add", "/status/summary/free", 0},
	})
	if err != nil {
		return err
	}
	_, err = s.gpuNodes.Patch(ctx, s.name, types.JSONPatchType,
		patch, metav1.PatchOptions{FieldManager: component}, "status")
	return err
}
