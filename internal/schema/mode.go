package schema

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// ModeOf returns the agent that a node's label asks for, or "" if it has none. The agents'
// --default-mode then decides, and the node's GPUNode shows the outcome.
func ModeOf(node *corev1.Node) (v1alpha1.Mode, error) {
	switch mode := v1alpha1.Mode(node.Labels[LabelMode]); mode {
	case "", v1alpha1.ModeDevicePlugin, v1alpha1.ModeDRA:
		return mode, nil
	default:
		return "", fmt.Errorf("label %s is %q, not %q or %q",
			LabelMode, mode, v1alpha1.ModeDevicePlugin, v1alpha1.ModeDRA)
	}
}
