package recovery

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
)

// Where DRA serves limits, the stock scheduler binds a pod with one to any DRA node. A kubelet before
// 1.36 ignores the claim that was made for it, and any limit on a resource that its Node does not list.
// The pod would run with no GPU. If the Node lists zero GPUs, the kubelet rejects the pod instead.

// ignoresGPULimits reports whether the node's kubelet would start a pod without the GPUs of its limit.
func ignoresGPULimits(node *corev1.Node) bool {
	_, listed := node.Status.Allocatable[schema.ResourceGPU]
	return !listed && clusterstate.KubeletPredatesDRALimits(node)
}

// guardOldKubelet lists zero GPUs on a DRA node whose kubelet would ignore their limits. It goes by the
// label too, which is there before the driver has published anything.
func (s *nodeSync) guardOldKubelet(ctx context.Context) {
	label, _ := schema.ModeOf(s.node)
	usesDRA := label == v1alpha1.ModeDRA || s.status != nil && s.status.mode == v1alpha1.ModeDRA
	if !usesDRA || !ignoresGPULimits(s.node) {
		return
	}
	s.actAfter(problem{s.node.UID, "old kubelet"}, 0, maxWriteBackoff, func() {
		// The resourceVersion keeps this from replacing the count of a device plugin that has just registered.
		patch := fmt.Appendf(nil,
			`{"metadata": {"resourceVersion": %q}, "status": {"capacity": {%[2]q: "0"}, "allocatable": {%[2]q: "0"}}}`,
			s.node.ResourceVersion, schema.ResourceGPU)
		_, err := s.client.CoreV1().Nodes().Patch(ctx, s.name, types.MergePatchType,
			patch, metav1.PatchOptions{FieldManager: component}, "status")
		if err != nil && !apierrors.IsConflict(err) {
			klog.FromContext(ctx).Error(err, "Cannot list zero GPUs on the Node", "node", klog.KObj(s.node))
		}
	})
}
