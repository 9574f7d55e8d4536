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
	// agentPatience lets a new agent's pod status and its GPUNode catch up with each other.
	agentPatience = 3 * time.Second
	// An agent that lives while its kubelet is silent undoes each mark. So the patience
	// grows fourfold with each, this many times, which makes about 13 minutes.
	agentBackoffs = 4
)

// agentMode tells the chart's agent pods by their label, and is empty for other pods.
func agentMode(pod *corev1.Pod) v1alpha1.Mode {
	switch pod.Labels["app.kubernetes.io/component"] {
	case "device-plugin":
		return v1alpha1.ModeDevicePlugin
	case "dra-driver":
		return v1alpha1.ModeDRA
	}
	return ""
}

// agentIsGone is false for an agent that does not say which pod it is.
func (p *pass) agentIsGone() bool {
	agent := p.report.agent
	return agent != nil && !schema.AgentRuns(agent, p.caches.pod(agent.Namespace, agent.Pod))
}

// isTakenOver reports whether our agent has gone and another serves the GPUs. Its last
// status then says nothing of them.
func (p *pass) isTakenOver() bool {
	if p.report.notReady.Reason == "" || !p.agentIsGone() {
		return false
	}
	return clusterstate.AnotherPluginServes(p.node, p.report.notReady.LastTransitionTime.Time) ||
		p.caches.slices != nil && isNVIDIAs(clusterstate.NewPool(p.name, p.caches.slicesOf(p.name)))
}

// agentIsStarting reports whether an agent that is gone has a successor on its way.
func (p *pass) agentIsStarting() bool {
	crashing := func(state *corev1.ContainerState) bool {
		return state.Waiting != nil && state.Waiting.Reason == "CrashLoopBackOff"
	}
	return p.agentIsGone() && slices.ContainsFunc(p.caches.agentPods(p.name), func(pod *corev1.Pod) bool {
		return pod.Namespace == p.report.agent.Namespace && agentMode(pod) == p.report.mode &&
			pod.DeletionTimestamp == nil && !anyContainer(pod, crashing)
	})
}

// markAbsentAgent keeps a GPUNode from saying Serving for ever after its agent.
func (p *pass) markAbsentAgent(ctx context.Context) {
	agent := p.report.agent
	var message string
	switch {
	case agent == nil:
		return
	case nodeCondition(p.node, corev1.NodeReady).Status == corev1.ConditionUnknown:
		message = "the node has stopped reporting, so the rest of this status may be out of date"
	case p.agentIsGone():
		message = fmt.Sprintf("the agent in pod %.63s/%.253s has stopped, so the rest of this status may be out of date; "+
			"look at the agent's pods on this node", agent.Namespace, agent.Pod)
	default:
		return
	}
	p.next.agentMarks = p.last.agentMarks
	if p.report.readyAt < 0 {
		return
	}
	patience := agentPatience << (2 * min(p.last.agentMarks, agentBackoffs))
	p.await(cause{p.node.UID, v1alpha1.ReasonAgentNotRunning}, patience, longestWriteRetry, func() {
		// After a conflict, the status that came first brings another pass.
		switch err := p.patchNotReady(ctx, message); {
		case err == nil:
			p.next.agentMarks++
			klog.FromContext(ctx).Info("Marked the GPUNode as not ready", "node", klog.KObj(p.node), "message", message)
		case !apierrors.IsConflict(err):
			klog.FromContext(ctx).Error(err, "Cannot mark the GPUNode as not ready", "node", klog.KObj(p.node))
		}
	})
}

// patchNotReady fails if the GPUNode has changed since the report.
func (p *pass) patchNotReady(ctx context.Context, message string) error {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value any    `json:"value"`
	}
	patch, err := json.Marshal([]operation{
		{"replace", "/metadata/resourceVersion", p.report.ResourceVersion},
		{"replace", fmt.Sprint("/status/conditions/", p.report.readyAt), metav1.Condition{
			Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, LastTransitionTime: metav1.NewTime(p.now),
			Reason: v1alpha1.ReasonAgentNotRunning, Message: message,
		}},
		{"add", "/status/summary/free", 0},
	})
	if err != nil {
		return err
	}
	_, err = p.gpuNodes.Patch(ctx, p.name, types.JSONPatchType, patch, metav1.PatchOptions{FieldManager: component}, "status")
	return err
}
