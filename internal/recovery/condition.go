package recovery

import (
	"context"
	"encoding/json"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
)

const (
	// conditionGPUFailed is true on a Node while one of its GPUs has a fatal fault.
	conditionGPUFailed corev1.NodeConditionType = "GPUFailed"

	// conditionLinger outlasts a GPUNode that is made anew. Remediation tools count
	// from the condition's last transition, so it must not flap.
	conditionLinger = 30 * time.Second
)

// syncCondition keeps the Node's condition in line with the GPUNode, and removes
// it when no agent of ours speaks for the GPUs any more.
func (p *pass) syncCondition(ctx context.Context) {
	current := nodeCondition(p.node, conditionGPUFailed)
	if p.report == nil || p.report.gpus == 0 {
		if current.Type != "" {
			p.await(cause{p.node.UID, "unfounded condition"}, conditionLinger, longestWriteRetry, func() {
				p.patchCondition(ctx, conditionPatch{NodeCondition: current, Directive: "delete"})
			})
		}
		return
	}
	want := wantedCondition(p.report.dead)
	if saysTheSame(current, want) || want.Status == corev1.ConditionFalse && current.Type == "" && p.report.agent == nil {
		return
	}
	want.LastHeartbeatTime, want.LastTransitionTime = metav1.NewTime(p.now), metav1.NewTime(p.now)
	if current.Status == want.Status {
		want.LastTransitionTime = current.LastTransitionTime
	}
	p.await(cause{p.node.UID, want.Message}, 0, longestWriteRetry, func() { p.patchCondition(ctx, conditionPatch{NodeCondition: want}) })
}

func wantedCondition(dead []deadDevice) corev1.NodeCondition {
	if len(dead) == 0 {
		return corev1.NodeCondition{Type: conditionGPUFailed, Status: corev1.ConditionFalse, Reason: "NoFatalFault", Message: "No GPU has a fatal fault"}
	}
	descriptions := make([]string, len(dead))
	for i := range dead {
		descriptions[i] = dead[i].description
	}
	return corev1.NodeCondition{
		Type: conditionGPUFailed, Status: corev1.ConditionTrue, Reason: "FatalFault", Message: "Failed: " + strings.Join(descriptions, ", "),
	}
}

func saysTheSame(a, b corev1.NodeCondition) bool {
	return a.Status == b.Status && a.Reason == b.Reason && a.Message == b.Message
}

// conditionPatch is one item of a strategic merge patch of a Node's conditions.
type conditionPatch struct {
	corev1.NodeCondition `json:",inline"`
	Directive            string `json:"$patch,omitempty"`
}

// patchCondition leaves the other conditions alone, as a strategic merge goes by type.
func (p *pass) patchCondition(ctx context.Context, condition conditionPatch) {
	var node struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   struct {
			Conditions []conditionPatch `json:"conditions"`
		} `json:"status"`
	}
	node.Metadata.UID, node.Status.Conditions = p.node.UID, []conditionPatch{condition}
	patch, err := json.Marshal(node)
	if err == nil {
		_, err = p.client.CoreV1().Nodes().Patch(ctx, p.name, types.StrategicMergePatchType, patch, metav1.PatchOptions{FieldManager: component}, "status")
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot write the Node's condition", "node", klog.KObj(p.node), "type", conditionGPUFailed)
	}
}
