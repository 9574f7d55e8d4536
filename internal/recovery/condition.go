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

	// conditionRemovalDelay keeps the condition while a GPUNode is deleted and recreated. Remediation tools
	// count from the condition's last transition, so it must not flap.
	conditionRemovalDelay = 30 * time.Second
)

// syncCondition makes the Node's GPUFailed condition match the GPUNode. It removes the condition once no
// agent of ours serves the node.
func (s *nodeSync) syncCondition(ctx context.Context) {
	current := nodeCondition(s.node, conditionGPUFailed)
	if s.status == nil || s.status.gpus == 0 {
		if current.Type != "" {
			s.actAfter(problem{s.node.UID, "stale condition"}, conditionRemovalDelay, maxWriteBackoff, func() {
				s.patchCondition(ctx, conditionPatch{NodeCondition: current, Directive: "delete"})
			})
		}
		return
	}
	want := desiredCondition(s.status.dead)
	if conditionsEqual(current, want) ||
		want.Status == corev1.ConditionFalse && current.Type == "" && s.status.agent == nil {
		return
	}
	want.LastHeartbeatTime, want.LastTransitionTime = metav1.NewTime(s.now), metav1.NewTime(s.now)
	if current.Status == want.Status {
		want.LastTransitionTime = current.LastTransitionTime
	}
	s.actAfter(problem{s.node.UID, want.Message}, 0, maxWriteBackoff, func() {
		s.patchCondition(ctx, conditionPatch{NodeCondition: want})
	})
}

func desiredCondition(dead []deadDevice) corev1.NodeCondition {
	if len(dead) == 0 {
		return corev1.NodeCondition{
			Type: conditionGPUFailed, Status: corev1.ConditionFalse,
			Reason: "NoFatalFault", Message: "No GPU has a fatal fault",
		}
	}
	descriptions := make([]string, len(dead))
	for i := range dead {
		descriptions[i] = dead[i].description
	}
	return corev1.NodeCondition{
		Type: conditionGPUFailed, Status: corev1.ConditionTrue,
		Reason: "FatalFault", Message: "Failed: " + strings.Join(descriptions, ", "),
	}
}

func conditionsEqual(a, b corev1.NodeCondition) bool {
	return a.Status == b.Status && a.Reason == b.Reason && a.Message == b.Message
}

// conditionPatch is one item of a strategic merge patch of a Node's conditions.
type conditionPatch struct {
	corev1.NodeCondition `json:",inline"`
	Directive            string `json:"$patch,omitempty"`
}

// patchCondition writes one of the Node's conditions. A strategic merge patch is keyed by type, so it
// leaves the others alone.
func (s *nodeSync) patchCondition(ctx context.Context, condition conditionPatch) {
	var node struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   struct {
			Conditions []conditionPatch `json:"conditions"`
		} `json:"status"`
	}
	node.Metadata.UID, node.Status.Conditions = s.node.UID, []conditionPatch{condition}
	patch, err := json.Marshal(node)
	if err == nil {
		_, err = s.client.CoreV1().Nodes().Patch(ctx, s.name, types.StrategicMergePatchType,
			patch, metav1.PatchOptions{FieldManager: component}, "status")
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot write the Node's condition",
			"node", klog.KObj(s.node), "type", conditionGPUFailed)
	}
}
